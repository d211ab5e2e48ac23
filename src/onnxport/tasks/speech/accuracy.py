"""Word error rate against transcripts, without regard to case and punctuation."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from onnxport.core.accuracy import Metrics, SampleScore, Score
from onnxport.core.errors import OnnxportError
from onnxport.core.running import Sample
from onnxport.data.listing import visible_files
from onnxport.formats.files import read_text
from onnxport.formats.speech_manifest import JSON_LINES_SUFFIXES, Clip, read_speech_manifest
from onnxport.tasks.base import MOST_WORST_SAMPLES, Metric, Result, Warn
from onnxport.tasks.labels import LabelEntry, SampleIndex, match_labels, require_labels

_FORM = (
    "Give a folder with a .txt file for each recording, a NeMo manifest, or a list with lines such as: clip1|the words"
)
_HEADING = re.compile(r'"?((audio|wav|clip|utt\w*|file)[ _]?)?(file[ _]?)?(name|path|id)?"?', re.IGNORECASE)
_LINE = re.compile(r"(.+?)\s*[|\t]\s*(.*)|(\S+?)\s*[,;]\s*(.*)|(\S+)\s+(.*)")


def normalized_words(text: str) -> list[str]:
    """In lower case. An apostrophe is dropped, and other punctuation parts words."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFC", text).lower())
    return "".join(" " if unicodedata.category(letter).startswith("P") else letter for letter in text).split()


@dataclass(frozen=True)
class Errors:
    errors: int
    length: int

    @classmethod
    def between(cls, said: Sequence[str], heard: Sequence[str]) -> Self:
        from rapidfuzz.distance import Levenshtein

        return cls(Levenshtein.distance(said, heard), len(said))


def _rate(parts: Iterable[Errors]) -> float:
    errors, length = np.sum([(part.errors, part.length) for part in parts], 0)
    return float(errors / max(length, 1))


class WordErrorRate(Metric[str, tuple[str, str]]):
    name, title = "wer", "word error rate"
    perfect = 0.0

    def read_labels(self, path: Path, samples: Sequence[Sample], warn: Warn) -> dict[str, str]:
        require_labels(path)
        if path.is_dir():
            entries = [_beside(file, path) for file in visible_files(path) if file.suffix.lower() == ".txt"]
        elif path.suffix.lower() in JSON_LINES_SUFFIXES or read_text(path).lstrip().startswith("{"):
            entries = [_from_manifest(clip, path) for clip in read_speech_manifest(path)]
        else:
            entries = _from_list(path, samples)
        labels = {name: entry.value for name, entry in match_labels(entries, samples, path, _FORM, warn).items()}
        if not any(map(normalized_words, labels.values())):
            raise OnnxportError(f"{entries[0].where}: this transcript is empty, and so are all the others.", _FORM)
        return labels

    def grade(self, label: str, result: Result) -> tuple[str, str]:
        return label, result.text or ""

    def score(self, grades: Mapping[str, tuple[str, str]]) -> Score:
        texts = {name: [normalized_words(text) for text in pair] for name, pair in grades.items()}
        words = {name: Errors.between(said, heard) for name, (said, heard) in texts.items()}
        wrong = sorted((name for name in words if words[name].errors), key=lambda name: -_rate([words[name]]))
        metrics = Metrics.of(
            chance=1.0,
            cer=_rate(Errors.between(" ".join(said), " ".join(heard)) for said, heard in texts.values()),
            wer_as_written=_rate(Errors.between(said.split(), heard.split()) for said, heard in grades.values()),
            worst_samples=[
                SampleScore(
                    sample=name, value=_rate([words[name]]), expected=grades[name][0], predicted=grades[name][1]
                )
                for name in wrong[:MOST_WORST_SAMPLES]
            ],
        )
        return Score(metric=self.name, value=_rate(words.values()), samples=len(grades), metrics=metrics)


def _beside(file: Path, folder: Path) -> LabelEntry:
    return LabelEntry(file.relative_to(folder).with_suffix("").as_posix(), " ".join(read_text(file).split()), str(file))


def _from_manifest(clip: Clip, path: Path) -> LabelEntry:
    if clip.text is None:
        raise OnnxportError(f"{path}, line {clip.line}: there is no text.", "Give each recording its transcript.")
    return LabelEntry(clip.file, clip.text, f"{path}, line {clip.line}")


def _one_column(text: str, where: str) -> str:
    """LJ Speech has the words twice: as they were printed, and with numbers and abbreviations spelt out."""
    from rapidfuzz.fuzz import partial_ratio

    columns = [column.strip() for column in text.split("|") if column.strip()] or [""]
    has_numbers = " " in columns[0] and any(map(str.isdigit, columns[0]))
    if columns[1:] and not has_numbers and partial_ratio(columns[0], columns[-1]) < 60:
        raise OnnxportError(f"{where}: it is unclear which column holds the words.", "Keep two columns: name|text")
    return columns[-1]


def _from_list(path: Path, samples: Sequence[Sample]) -> list[LabelEntry]:
    index, entries = SampleIndex(samples, path.parent), list[LabelEntry]()
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line.strip("|,;") and not line.startswith("#")]
    if len(lines) == 1 and index.knows(path.stem) and "|" not in lines[0][1]:
        return [_beside(path, path.parent)]
    for number, line in lines:
        found = _LINE.fullmatch(line)
        name, text = [part for part in found.groups() if part is not None] if found else (line, "")
        is_heading = _HEADING.fullmatch(name) or not (re.search(r"[|\t]", line) or re.search(r"\d$|\.\w{3,4}$", name))
        if is_heading and not entries and not index.knows(name):
            continue
        where = f"{path}, line {number}"
        entries.append(LabelEntry(name.strip('"'), _one_column(text, where), where))
    return entries
