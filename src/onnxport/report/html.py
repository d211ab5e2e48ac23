"""report.html: the manifest for people, in one file that has no script and needs no network."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from pydantic import BaseModel
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Number, Operator, String, is_token_subtype

from onnxport.codegen.languages import code_in_every_language
from onnxport.core.manifest import Application, Check, Manifest, VerificationResult
from onnxport.core.messages import agreement_text, counted, log, some_of
from onnxport.core.panels import Panel
from onnxport.core.records import finding_sentences, findings_by_kind
from onnxport.core.running import SampleResult
from onnxport.processing import Key
from onnxport.program.application import region_step
from onnxport.program.ports import Output
from onnxport.report import charts, wording
from onnxport.report.accuracy import SIDES, accept_rate_lines, accuracy_tables, accuracy_text, further_metrics_text
from onnxport.report.application import final_answer_lines, stage_rows
from onnxport.report.quantization import REPAIRS, gain_text, plots_of
from onnxport.report.wording import cost_metrics, heaviest_layers
from onnxport.routes import find_target
from onnxport.tasks import FALLBACK, find_task, task_with_measure
from onnxport.tasks.parts import Comparison, OutputPair

T = TypeVar("T")
_TEMPLATES = Path(__file__).with_name("templates")
_OPERATOR_ROWS = 10

_MAX_PANELS = 3

_CLASSES = {
    Comment.Preproc: "keyword",
    Comment: "comment",
    String: "string",
    Keyword: "keyword",
    Operator.Word: "keyword",
    Number: "number",
}


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # Each template is compiled once and rendered once.
    )
    environment.globals |= {
        "wording": wording,
        "agreement_text": agreement_text,
        "counted": counted,
        "some_of": some_of,
        "gain_text": gain_text,
        "repair_meanings": REPAIRS,
        "cost_metrics": cost_metrics,
        "heaviest_layers": heaviest_layers,
        "error_place": charts.error_place,
        "tokens": tokens,
        "scatter": charts.scatter_chart,
    }
    return environment


def render_report(manifest: Manifest, results: Sequence[SampleResult] = ()) -> str:
    """Return the page for a manifest. `results` are the samples that the checks kept, for the pictures."""
    if manifest.application:
        return _application_page(manifest, manifest.application)
    gaps: list[str] = []
    target = find_target(manifest.target.name)
    is_illustrated = manifest.source.data is None or manifest.contents == "private"
    has_files = manifest.verdict != "failed" and manifest.target.file

    def part(name: str, make: Callable[[], T]) -> T | None:
        """Return `make()`, or None if it raises. No export is lost over a picture: the page says what it lacks."""
        try:
            return make()
        except Exception as error:
            log.debug("The report lacks %s: %r", name, error)
            gaps.append(f"A bug in onnxport ({type(error).__name__}) kept {name} out of this report. Please report it.")
            return None

    divergence = manifest.first_divergence
    budget = manifest.budget
    quantization = budget.quantization if budget else None
    limit = next((check.limits.relative_l2 for check in manifest.checks if check.verdict == "failed"), None)
    findings = part("the findings", lambda: target.findings(manifest) if manifest.target.file else []) or []
    said_as_findings = set(finding_sentences(findings))
    page = partial(
        _environment().get_template("report.html").render,
        manifest=manifest,
        style=(_TEMPLATES / "report.css").read_text(encoding="utf-8"),
        warnings=[warning for warning in manifest.warnings if warning not in said_as_findings],
        findings=findings_by_kind(findings),
        caveats=target.caveats,
        steps_around=part("the steps", lambda: wording.steps_around(manifest)) or [],
        code=part("the code", lambda: code_in_every_language(manifest, target) if has_files else None) or ([], []),
        panels=part("the pictures", lambda: panels_for(manifest, results) if is_illustrated else []),
        is_illustrated=is_illustrated,
        accuracy=accuracy_parts(manifest),
        layers_chart=part("the plot of layers", lambda: charts.layers_chart(divergence, limit) if divergence else None),
        trials_chart=part("the plot of trials", lambda: charts.trials_chart(budget) if budget else None),
        quantization_plots=part("the quantiser's plots", lambda: plots_of(quantization) if quantization else None),
        operators=_operators(manifest),
        records=_records(manifest),
        gaps=gaps,
    )
    text = part("the details", page) or _environment().get_template("bare.html").render(manifest=manifest, gaps=gaps)
    return wording.printable(text)


def render_page(template: str, **values: Any) -> str:
    style = (_TEMPLATES / "report.css").read_text(encoding="utf-8")
    return wording.printable(_environment().get_template(template).render(style=style, **values))


def _application_page(manifest: Manifest, application: Application) -> str:
    return render_page(
        "application.html",
        manifest=manifest,
        final_answer=final_answer_lines(manifest),
        region_step=region_step(manifest.program).describe(),
        stage_rows=stage_rows(application),
        accuracy=accuracy_parts(manifest),
    )


def accuracy_parts(result: VerificationResult, sides: tuple[str, str] = SIDES) -> tuple[Any, ...] | None:
    """Return what accuracy.html shows."""
    if (accuracy := result.accuracy) is None:
        return None
    rates = accuracy.metrics.accept_rates
    return (
        accuracy_text(result, sides),
        further_metrics_text(accuracy.metrics),
        accuracy_tables(accuracy.metrics),
        accept_rate_lines(rates),
        charts.accept_rates_chart(rates) if rates else None,
    )


def _operators(manifest: Manifest) -> dict[str, Any]:
    """Return the table of operators before and after. In a long list, rare ones that did not change go apart."""
    before, after = Counter(manifest.operators.before), Counter(manifest.operators.after)
    larger = before | after
    same = {name: count for name, count in larger.most_common()[_OPERATOR_ROWS:] if before[name] == after[name]}
    rows = [(name, before[name], after[name]) for name, _ in larger.most_common() if name not in same]
    return {"rows": rows, "same": same, "most": max(larger.values(), default=1), "all": (before.total(), after.total())}


def _lists_records(value: Any) -> bool:
    """Whether the value lists records, such as files with their hashes. The report shows those elsewhere."""
    entries = list(value.values()) if isinstance(value, dict) else value
    return isinstance(entries, list) and all(isinstance(entry, dict | BaseModel) for entry in entries)


def _records(manifest: Manifest) -> dict[str, dict[str, str]]:
    """Return what it takes to repeat the export, as texts under the titles of their sections."""

    def texts(values: dict[str, Any]) -> dict[str, str]:
        return {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            for key, value in values.items()
            if value is not None and not isinstance(value, BaseModel) and not _lists_records(value)
        }

    options = {"--" + name.replace("_", "-"): value for name, value in manifest.options.items()}
    sides = {"Source": dict(manifest.source), "Target": dict(manifest.target), "Options": options}
    return {title: texts(values) for title, values in (sides | {"Versions": manifest.versions}).items() if values}


def panels_for(manifest: Manifest, results: Sequence[SampleResult]) -> list[tuple[Check, Panel]]:
    """Return the source's answers beside the export's, for the checks that say the most."""
    # The check that failed says the most, and after it that of the file that is deployed.
    compared = [check for check in manifest.checks if check.decisive and check.outputs]
    main = min(compared, key=lambda c: (c.verdict != "failed", c.file != manifest.target.file), default=None)
    with_words = [check for check in manifest.checks if any(output.transcripts for output in check.outputs)]
    shown = list(with_words)
    if main and main not in with_words:
        shown.append(main)
    with np.errstate(all="ignore"):
        return [(check, panel) for check in shown for panel in islice(_panels(manifest, check, results), _MAX_PANELS)]


def _panels(manifest: Manifest, check: Check, results: Sequence[SampleResult]) -> Iterator[Panel]:
    """Yield a panel for each output of a check. The task whose measure compared the output draws it."""
    own = [
        each for each in results if (each.part, each.file, each.runtime) == (check.subject, check.file, check.runtime)
    ]
    own.sort(key=lambda each: (not each.failed, each.sample.generated, each.sample.extreme))
    program = manifest.program
    interface = program.networks.get(check.file) if check.file not in program.order else program.interface
    interface = interface or program.networks[str(manifest.target.file)]
    decoded = interface.answer_key
    for metrics in sorted(check.outputs, key=lambda each: (each.verdict != "failed", each.key != decoded)):
        # A tensor's own name may look like the title of a derived value.
        key = metrics.output if any(port.key == metrics.output for port in interface.outputs) else metrics.key
        port = next((port for port in interface.outputs if key in (port.key, port.labels_key)), Output(name=str(key)))
        comparison = Comparison(metrics, list(_pairs(own, key, key == decoded)), interface, port)
        task = task_with_measure(metrics.measure or interface.measures.get(key))
        if task is None:
            task = find_task(manifest.task if metrics.transcripts and manifest.task else FALLBACK)
        panel = task.for_interface(interface).measure.panel(comparison)
        if panel is None:
            panel = find_task(FALLBACK).measure.panel(comparison)
        if panel:
            yield panel


def _pairs(results: Sequence[SampleResult], key: Key, is_answer: bool) -> Iterator[OutputPair]:
    """Yield both sides' values of one output where they can be drawn: numbers, in one shape unless `is_answer`."""
    for result in results:
        expected, actual = result.expected.get(key), result.actual.get(key)
        if expected is None or actual is None or not (is_answer or (expected.shape == actual.shape and expected.size)):
            continue
        if expected.dtype.kind in "fiub" and actual.dtype.kind in "fiub":
            yield OutputPair(result.sample, expected, actual, result.failed)


def tokens(code: str, language: str) -> list[tuple[str | None, str]]:
    """Split code into pieces, each with its class in the style sheet."""
    found = get_lexer_by_name(language, stripnl=False).get_tokens(code)
    return [(_class_of(token), text) for token, text in found]


@cache
def _class_of(token: Any) -> str | None:
    return next((name for kind, name in _CLASSES.items() if is_token_subtype(token, kind)), None)
