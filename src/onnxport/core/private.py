"""What a manifest may say of the user's samples and labels: counts, figures over all of them, and one digest."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxport.core.accuracy import Metrics
from onnxport.core.manifest import DataRecord, Manifest, SourceRecord
from onnxport.core.text import counted

_DATA_FILES = ("samples", "calibration", "labels", "classes")
DATA_OPTIONS = frozenset(_DATA_FILES)
"""The options whose values are the names of the user's files and folders."""
_PART_OF_A_FILE = re.compile(r"(\[\d+\])*(, variation \d+)?$")
_LEFT_OUT = "The private report has a remark on the samples or the labels."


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
        """A sample's name with a number in place of its file. That of a generated input stays as it is."""
        file = whole_file(sample)
        if file in self.names:
            return f"sample {self.names[file]}{sample[len(file) :]}"
        return self.hidden(sample)

    def hidden(self, text: str) -> str:
        """The text without the private sentences, and with the samples numbered."""
        for sentence in sorted(self.sentences, key=len, reverse=True):
            text = text.replace(sentence, _LEFT_OUT)
        names = sorted((name for name in self.names if name in text), key=len, reverse=True)
        if not names:
            return text
        pattern = rf"(?<!\w)({'|'.join(map(re.escape, names))})(?!\w)"
        return re.sub(pattern, lambda match: f"sample {self.names[match[0]]}", text)


def whole_file(sample: str) -> str:
    """A sample's name without its place in a stack or a recording, and without the number of its variation."""
    return _PART_OF_A_FILE.sub("", sample, count=1)


def data_record(source: SourceRecord, options: Mapping[str, Any]) -> DataRecord:
    """The counts and the digest for a source that lists its files, and for the options as a manifest records them."""
    files = source.model_dump(mode="json", include=set(_DATA_FILES))
    content = [[files.get(key, {}) for key in _DATA_FILES], [options.get(key) for key in sorted(DATA_OPTIONS)]]
    return DataRecord(
        samples=len(source.samples),
        calibration=len(source.calibration),
        has_labels=bool(source.labels),
        sha256=hashlib.sha256(json.dumps(content).encode()).hexdigest(),
    )


def without_private(manifest: Manifest, private: PrivateText) -> Manifest:
    """A copy of the manifest that can be handed over."""

    def hidden(text: str | None) -> str | None:
        return text and private.hidden(text)

    public = manifest.model_copy(deep=True)
    for key in _DATA_FILES:
        setattr(public.source, key, {})
    public.options = {key: value for key, value in manifest.options.items() if key not in DATA_OPTIONS}
    public.doubts = list(dict.fromkeys(map(private.hidden, public.doubts)))
    public.reason = public.reason and "\n  ".join(dict.fromkeys(private.hidden(public.reason).split("\n  ")))
    public.warnings = [private.hidden(each) for each in manifest.warnings if each not in private.sentences]
    if left_out := len(manifest.warnings) - len(public.warnings):
        public.warnings.append(f"The private report has {counted(left_out, 'warning')} on the samples or the labels.")
    for step in public.steps:
        step.change = private.hidden(step.change)
    for check in public.checks:
        check.samples = [private.numbered(name) for name in check.samples]
        check.reason, check.note = hidden(check.reason), private.hidden(check.note)
        for output in check.outputs:
            output.reason, output.transcripts = hidden(output.reason), []
            output.sample = output.sample and private.numbered(output.sample)
    if divergence := public.first_divergence:
        divergence.sample, divergence.reason = private.numbered(divergence.sample), private.hidden(divergence.reason)
    if budget := public.budget:
        budget.calibration_samples = [private.numbered(name) for name in budget.calibration_samples]
        for trial in budget.trials:
            trial.reason = hidden(trial.reason)
    if public.accuracy:
        public.accuracy.metrics = _public_metrics(public.accuracy.metrics, manifest)
    return public


def _public_metrics(metrics: Metrics, manifest: Manifest) -> Metrics:
    """The figures over all samples, and those of each class if the model itself has all of these names."""
    public = Metrics.of(chance=metrics.chance, **(metrics.model_extra or {}))
    interfaces = [manifest.outputs, *(interface.outputs for interface in manifest.companions.values())]
    stated = {name for ports in interfaces for port in ports for name in port.classes or ()}
    if stated.issuperset(each.name for each in metrics.classes):
        public.classes = metrics.classes
    if metrics.confusion and stated.issuperset(metrics.confusion.classes):
        public.confusion = metrics.confusion
    return public
