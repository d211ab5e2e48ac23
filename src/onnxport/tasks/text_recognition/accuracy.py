"""The character error rate against labels. Case and punctuation count."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxport.core.messages import Warn
from onnxport.core.records import Metrics, SampleScore, Score
from onnxport.core.running import Sample
from onnxport.data.listing import visible_files
from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text
from onnxport.formats.tables import refuse_spreadsheet
from onnxport.labels.matching import LabelEntry, match_labels, require_labels
from onnxport.labels.rows import TRANSCRIPT
from onnxport.labels.tables import read_label_table
from onnxport.processing import Array
from onnxport.tasks.parts import MAX_WORST_SAMPLES, Metric
from onnxport.tasks.text_recognition.results import TextLine

_FORM = "Give a list with lines such as: line1.png, a tab, and the text. Or give a folder with a .txt file for each."
TextPair = tuple[str, str]
"""The label, and what the model read."""


class CharacterErrorRate(Metric[str, TextPair, TextLine]):
    name = "cer"
    title = "character error rate"
    perfect = 0.0

    def read_labels(self, path: Path, samples: Sequence[Sample], warn: Warn) -> dict[str, str]:
        if not self.port.classes:
            raise OnnxportError(
                "This model does not say which character each class is, so its answers cannot be compared with labels.",
                "Export it with --classes FILE.",
            )
        require_labels(path)
        refuse_spreadsheet(path)
        if path.is_dir():
            entries = [_read_text_file(file, path) for file in visible_files(path) if file.suffix.lower() == ".txt"]
        else:
            entries = read_label_table(path, samples, TRANSCRIPT)
        matched = match_labels(entries, samples, path, _FORM, warn)
        labels = {name: _normalized(entry.value) for name, entry in matched.items()}
        if not any(labels.values()):
            raise OnnxportError(f"{entries[0].where}: this label is empty, and so are all the others.", _FORM)
        return labels

    def grade(self, label: str, result: TextLine) -> TextPair:
        return label, _normalized(result.text)

    def score(self, grades: Mapping[str, TextPair]) -> Score:
        wrong = {name: _rate([pair]) for name, pair in grades.items() if pair[0] != pair[1]}
        metrics = Metrics.of(
            chance=1.0,
            cer_without_case=_rate((label.lower(), text.lower()) for label, text in grades.values()),
            line_accuracy=1 - len(wrong) / len(grades),
            worst_samples=[
                SampleScore(sample=name, value=wrong[name], expected=grades[name][0], predicted=grades[name][1])
                for name in sorted(wrong, key=lambda name: -wrong[name])[:MAX_WORST_SAMPLES]
            ],
        )
        return Score(metric=self.name, value=_rate(grades.values()), samples=len(grades), metrics=metrics)

    def resampling(self, grades: Mapping[str, TextPair]) -> Callable[[Array], Array]:
        errors, lengths = _errors_and_lengths(grades.values())
        return lambda counts: counts @ errors / np.maximum(counts @ lengths, 1)


def _errors_and_lengths(pairs: Iterable[TextPair]) -> Array:
    """Return the edit distance of each pair and the length of its label, as [2, pairs]."""
    from rapidfuzz.distance import Levenshtein

    return np.array([(Levenshtein.distance(label, text), len(label)) for label, text in pairs]).T


def _rate(pairs: Iterable[TextPair]) -> float:
    errors, length = _errors_and_lengths(pairs).sum(1)
    return float(errors / max(length, 1))


def _normalized(text: str) -> str:
    """Remove what a picture does not show: how an accent is encoded, and how many spaces there are in a row."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _read_text_file(file: Path, folder: Path) -> LabelEntry:
    """Read the label of the picture with this file's name. Tesseract calls such files NAME.gt.txt."""
    name = file.relative_to(folder).with_suffix("").as_posix().removesuffix(".gt")
    return LabelEntry(name, read_text(file).strip(), str(file))
