"""Word error rate against transcripts, without regard to case and punctuation."""

import re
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
from onnxport.formats.speech_manifest import Clip, read_speech_manifest
from onnxport.formats.tables import refuse_spreadsheet
from onnxport.tasks.base import MOST_WORST_SAMPLES, Metric, Result, Warn
from onnxport.tasks.headings import TRANSCRIPT
from onnxport.tasks.label_tables import read_label_table
from onnxport.tasks.labels import LabelEntry, SampleIndex, match_labels, require_labels
from onnxport.tasks.speech.words import characters, normalized_words, split_words

_FORM = (
    "Give a folder with a .txt file for each recording, a NeMo manifest, or a list with lines such as: clip1|the words"
)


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
        refuse_spreadsheet(path)
        if path.is_dir():
            entries = [_beside(file, path) for file in visible_files(path) if file.suffix.lower() == ".txt"]
        else:
            entries = _in_file(path, samples)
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
            cer=_rate(Errors.between(characters(said), characters(heard)) for said, heard in texts.values()),
            wer_as_written=_rate(Errors.between(*map(split_words, pair)) for pair in grades.values()),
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


def _in_file(path: Path, samples: Sequence[Sample]) -> list[LabelEntry]:
    text, index = read_text(path).strip(), SampleIndex(samples, path.parent)
    if '"audio_filepath"' in text and re.search(r"^\W*\{", text, re.MULTILINE):
        return [_from_manifest(clip, path) for clip in read_speech_manifest(path)]
    if index.knows(path.stem) and path.suffix.lower() == ".txt" and not re.search(r"[\n|\t]", text):
        return [_beside(path, path.parent)]
    return read_label_table(path, samples, TRANSCRIPT)
