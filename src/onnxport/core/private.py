"""What a manifest may say of the user's samples and labels: counts, metrics over all of them, and one digest."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxport.core.manifest import DataRecord, Manifest, SourceRecord
from onnxport.core.messages import counted
from onnxport.core.records import Metrics

_DATA_FILES = ("samples", "calibration", "labels", "classes")
DATA_OPTIONS = frozenset(_DATA_FILES)
"""The options whose values are the names of the user's files and folders."""
_PART_OF_A_FILE = re.compile(r"(\[\d+\]|\[-?[\d.]+ s\])*(, variation \d+)?$")
_LEFT_OUT = "A message about the samples or the labels is only in the private report."


@dataclass
class PrivateText:
    """The words that came from samples and labels, noted where those are read."""

    names: dict[str, int] = field(default_factory=dict)
    """Every name that a sample was given, with the number that stands for it."""
    sentences: set[str] = field(default_factory=set)
    """Whatever a reader of samples or labels said. It may quote anything, so none of it is passed on."""
    _count: int = 0

    def add_sample(self, name: str, other_names: Iterable[str] = ()) -> None:
        """Give the next number to a sample. `other_names` are those of its files."""
        if name not in self.names:
            self._count += 1
            self.names[name] = self._count
        for other in other_names:
            self.names.setdefault(other, self.names[name])

    def numbered(self, sample: str) -> str:
        """Return a sample's name with a number in place of its file. The name of a generated input stays as it is."""
        file = whole_file(sample)
        if file in self.names:
            return f"sample {self.names[file]}{sample[len(file) :]}"
        return self.hidden(sample)

    def hidden(self, text: str) -> str:
        """Return the text without the private sentences, and with the samples numbered."""
        for sentence in sorted(self.sentences, key=len, reverse=True):
            text = text.replace(sentence, _LEFT_OUT)
        names = sorted((name for name in self.names if name in text), key=len, reverse=True)
        if not names:
            return text
        pattern = rf"(?<!\w)({'|'.join(map(re.escape, names))})(?!\w)"
        return re.sub(pattern, lambda match: f"sample {self.names[match[0]]}", text)


def whole_file(sample: str) -> str:
    """Return a sample's name without its place in a stack, recording or video, and the number of its variation."""
    return _PART_OF_A_FILE.sub("", sample, count=1)


def data_record(source: SourceRecord, options: Mapping[str, Any]) -> DataRecord:
    """Return the counts and the digest of the files that `source` lists. `options` are as a manifest records them."""
    files = source.model_dump(mode="json", include=set(_DATA_FILES))
    content = [[files.get(key, {}) for key in _DATA_FILES], [options.get(key) for key in sorted(DATA_OPTIONS)]]
    return DataRecord(
        samples=len(source.samples),
        calibration=len(source.calibration),
        has_labels=bool(source.labels),
        sha256=hashlib.sha256(json.dumps(content).encode()).hexdigest(),
    )


def without_private(manifest: Manifest, private: PrivateText) -> Manifest:
    """Return a copy of the manifest that can be handed over."""

    def hidden(text: str | None) -> str | None:
        return private.hidden(text) if text else text

    public = manifest.model_copy(deep=True)
    for key in _DATA_FILES:
        setattr(public.source, key, {})
    public.options = {key: value for key, value in manifest.options.items() if key not in DATA_OPTIONS}
    public.doubts = list(dict.fromkeys(map(private.hidden, public.doubts)))
    public.board_doubts = list(dict.fromkeys(map(private.hidden, public.board_doubts)))
    if public.reason:
        lines = private.hidden(public.reason).split("\n  ")
        public.reason = "\n  ".join(dict.fromkeys(lines))
    public.warnings = [private.hidden(each) for each in manifest.warnings if each not in private.sentences]
    if left_out := len(manifest.warnings) - len(public.warnings):
        public.warnings.append(f"The private report has {counted(left_out, 'warning')} on the samples or the labels.")
    for step in public.steps:
        step.change = private.hidden(step.change)
    for check in public.checks:
        check.samples = [private.numbered(name) for name in check.samples]
        check.reason, check.note = hidden(check.reason), private.hidden(check.note)
        for output in check.outputs:
            output.reason, output.obstacle = hidden(output.reason), hidden(output.obstacle)
            output.transcripts = []
            if output.sample:
                output.sample = private.numbered(output.sample)
    if divergence := public.first_divergence:
        divergence.sample, divergence.reason = private.numbered(divergence.sample), private.hidden(divergence.reason)
    if budget := public.budget:
        budget.calibration_samples = [private.numbered(name) for name in budget.calibration_samples]
        budget.choice_samples = [private.numbered(name) for name in budget.choice_samples]
        for trial in budget.trials:
            trial.reason = hidden(trial.reason)
    if application := public.application:
        application.calibration_samples = [private.numbered(name) for name in application.calibration_samples]
    if public.accuracy:
        public.accuracy.metrics = _public_metrics(public.accuracy.metrics, manifest)
    return public


def _public_metrics(metrics: Metrics, manifest: Manifest) -> Metrics:
    """Return the metrics over all samples, with those of each class only if the model itself has all their names."""
    public = Metrics.of(chance=metrics.chance, accept_rates=metrics.accept_rates, **(metrics.model_extra or {}))
    ports = list(manifest.outputs)
    for interface in manifest.companions.values():
        ports += interface.outputs
    stated = {name for port in ports for name in port.classes or ()}
    if stated.issuperset(each.name for each in metrics.classes):
        public.classes = metrics.classes
    if metrics.confusion and stated.issuperset(metrics.confusion.classes):
        public.confusion = metrics.confusion
    return public
