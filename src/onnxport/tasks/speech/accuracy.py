"""Word error rate against transcripts, without regard to case and punctuation."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from onnxport.core.accuracy import Metrics, SampleScore, Score
from onnxport.core.running import Sample
from onnxport.core.text import some_of
from onnxport.data.listing import visible_files
from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text
from onnxport.formats.speech_manifest import Clip, read_speech_manifest
from onnxport.formats.tables import refuse_spreadsheet
from onnxport.tasks.headings import TRANSCRIPT
from onnxport.tasks.label_tables import read_label_table
from onnxport.tasks.labels import LabelEntry, SampleIndex, match_labels, require_labels
from onnxport.tasks.parts import MOST_WORST_SAMPLES, Metric, Warn
from onnxport.tasks.speech.results import Transcription
from onnxport.tasks.speech.words import characters, normalized_words, split_words

_FORM = (
    "Give a folder with a .txt file for each recording, a NeMo manifest, or a list with lines such as: clip1|the words"
)
_TAG = re.compile(r"<[^<>\s]+>")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_NOT_SPEECH = re.compile(
    r"(\w+[ _-])?(noise|laugh(s|ter)?|music|sil(ence)?|unk|cough|breath|applause|inaudible|unintelligible|spn|nsn)",
    re.IGNORECASE,
)
_TIMIT_SPAN = re.compile(r"0 \d{4,} ")
_TIMED_SEGMENT = re.compile(r"[^\s,;|]+ [12AB] (\S+ )?\d+\.\d+ \d+\.\d+( |$)")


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


class WordErrorRate(Metric[str, tuple[str, str], Transcription]):
    name, title = "wer", "word error rate"
    perfect = 0.0

    def read_labels(self, path: Path, samples: Sequence[Sample], warn: Warn) -> dict[str, str]:
        require_labels(path)
        refuse_spreadsheet(path)
        if path.is_dir():
            entries = [_beside(file, path) for file in visible_files(path) if file.suffix.lower() == ".txt"]
        else:
            entries = _in_file(path, samples)
        labels = _spoken(match_labels(entries, samples, path, _FORM, warn))
        if not any(map(normalized_words, labels.values())):
            raise OnnxportError(f"{entries[0].where}: this transcript is empty, and so are all the others.", _FORM)
        if empty := [name for name, text in labels.items() if not normalized_words(text)]:
            warn(f"These transcripts have no words, so their recordings count as silence: {some_of(empty)}.")
        return labels

    def grade(self, label: str, result: Transcription) -> tuple[str, str]:
        return label, _without_markup(result.text)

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


def _without_markup(text: str) -> str:
    """Without tags such as <PERIOD>, and events such as [noise]."""
    text = _BRACKETS.sub(lambda found: " " if _NOT_SPEECH.fullmatch(found[1]) else found[0], _TAG.sub(" ", text))
    return " ".join(text.split())


def _spoken(entries: Mapping[str, LabelEntry]) -> dict[str, str]:
    """The words of each transcript, without what a corpus adds to them."""
    is_timit = all(_TIMIT_SPAN.match(entry.value) for entry in entries.values())
    texts = {}
    for name, entry in entries.items():
        texts[name] = _without_markup(entry.value.split(" ", 2)[2] if is_timit else entry.value)
        if found := _BRACKETS.search(texts[name]):
            raise OnnxportError(
                f"{entry.where}: it is unclear whether {found[0][:100]} is spoken.",
                "If it is, remove the brackets. Otherwise remove it all, or write [noise].",
            )
    return texts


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
    first_line = " ".join(next((line for line in text.splitlines() if not line.startswith(";;")), "").split())
    if path.suffix.lower() in (".stm", ".ctm") or _TIMED_SEGMENT.match(first_line):
        raise OnnxportError(
            f"{path} has a channel and times before the words, as in NIST's STM and CTM, and that format is not read.",
            "Give one line for each recording, with only its name and all of its words: clip1|the words",
        )
    return read_label_table(path, samples, TRANSCRIPT)
