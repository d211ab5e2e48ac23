"""The source's answers beside the export's. The task whose measure judged an output draws it."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from onnxport.core.manifest import Check, Manifest
from onnxport.core.panels import Panel
from onnxport.core.running import SampleResult
from onnxport.processing import Key
from onnxport.program.ports import Output
from onnxport.tasks import FALLBACK, find_task, task_with_measure
from onnxport.tasks.parts import Comparison, OutputPair

_MOST_PANELS = 3


def panels_for(manifest: Manifest, results: Sequence[SampleResult]) -> list[tuple[Check, Panel]]:
    # The check that failed says the most, and after it that of the file that is deployed.
    compared = [check for check in manifest.checks if check.decisive and check.outputs]
    main = min(compared, key=lambda c: (c.verdict != "failed", c.file != manifest.target.file), default=None)
    with_words = [check for check in manifest.checks if any(output.transcripts for output in check.outputs)]
    shown = with_words + ([main] if main and main not in with_words else [])
    with np.errstate(all="ignore"):
        return [(check, panel) for check in shown for panel in islice(_panels(manifest, check, results), _MOST_PANELS)]


def _panels(manifest: Manifest, check: Check, results: Sequence[SampleResult]) -> Iterator[Panel]:
    own = [
        each for each in results if (each.part, each.file, each.runtime) == (check.subject, check.file, check.runtime)
    ]
    own.sort(key=lambda each: (not each.failed, each.sample.generated, each.sample.extreme))
    program = manifest.program
    interface = program.networks.get(check.file) if check.file not in program.order else program.interface
    interface = interface or program.networks[str(manifest.target.file)]
    decoded = interface.answer_key
    for metrics in sorted(check.outputs, key=lambda each: (each.verdict != "failed", each.key != decoded)):
        key = metrics.key
        port = next((port for port in interface.outputs if key in (port.key, port.labels_key)), Output(name=str(key)))
        comparison = Comparison(metrics, list(_pairs(own, key, key == decoded)), interface, port)
        task = task_with_measure(metrics.measure or interface.measures.get(key))
        if task is None:
            task = find_task(manifest.task if metrics.transcripts and manifest.task else FALLBACK)
        panel = task.for_interface(interface).measure.panel(comparison)
        if panel := panel or find_task(FALLBACK).measure.panel(comparison):
            yield panel


def _pairs(results: Sequence[SampleResult], key: Key, is_answer: bool) -> Iterator[OutputPair]:
    """Only numbers in the same shape can be drawn side by side. The check says what is wrong with the rest."""
    for result in results:
        expected, actual = result.expected.get(key), result.actual.get(key)
        if expected is None or actual is None or not (is_answer or (expected.shape == actual.shape and expected.size)):
            continue
        if expected.dtype.kind in "fiub" and actual.dtype.kind in "fiub":
            yield OutputPair(result.sample, expected, actual, result.failed)
