"""Word error rate against transcripts, without regard to case and punctuation."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from onnxport.core.messages import Warn, some_of
from onnxport.core.records import Metrics, SampleScore, Score
from onnxport.core.running import Sample
from onnxport.data.listing import visible_files
from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text
from onnxport.formats.speech_manifest import Clip, read_speech_manifest
from onnxport.formats.tables import refuse_spreadsheet
from onnxport.labels.matching import LabelEntry, SampleIndex, match_labels, require_labels
from onnxport.labels.rows import TRANSCRIPT
from onnxport.labels.tables import read_label_table
from onnxport.processing import Array
from onnxport.tasks.parts import MAX_WORST_SAMPLES, Metric
from onnxport.tasks.speech.results import Transcription
from onnxport.tasks.speech.words import UNSPACED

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

_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_NEEDLESS_SPACE = re.compile(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])")
_OTHER_BREAKS = "~\u200b"
"""Unicode does not call these punctuation: the Japanese wave dash as Windows types it, and a space without width."""


@dataclass(frozen=True)
class Errors:
    """The edit distance between a reference and a hypothesis, and the length of the reference."""

    errors: int
    length: int

    @classmethod
    def between(cls, reference: Sequence[str], hypothesis: Sequence[str]) -> Self:
        from rapidfuzz.distance import Levenshtein

        return cls(Levenshtein.distance(reference, hypothesis), len(reference))


def _rate(parts: Iterable[Errors]) -> float:
    errors, length = np.sum([(part.errors, part.length) for part in parts], 0)
    return float(errors / max(length, 1))


class WordErrorRate(Metric[str, tuple[str, str], Transcription]):
    name = "wer"
    title = "word error rate"
    perfect = 0.0

    def read_labels(self, path: Path, samples: Sequence[Sample], warn: Warn) -> dict[str, str]:
        require_labels(path)
        refuse_spreadsheet(path)
        if path.is_dir():
            entries = [_read_text_file(file, path) for file in visible_files(path) if file.suffix.lower() == ".txt"]
        else:
            entries = _read_transcripts(path, samples)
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
        words = {name: Errors.between(reference, hypothesis) for name, (reference, hypothesis) in texts.items()}
        wrong = sorted((name for name in words if words[name].errors), key=lambda name: -_rate([words[name]]))
        metrics = Metrics.of(
            chance=1.0,
            cer=_rate(
                Errors.between(characters(reference), characters(hypothesis))
                for reference, hypothesis in texts.values()
            ),
            wer_as_written=_rate(Errors.between(*map(split_words, pair)) for pair in grades.values()),
            worst_samples=[
                SampleScore(
                    sample=name, value=_rate([words[name]]), expected=grades[name][0], predicted=grades[name][1]
                )
                for name in wrong[:MAX_WORST_SAMPLES]
            ],
        )
        return Score(metric=self.name, value=_rate(words.values()), samples=len(grades), metrics=metrics)

    def resampling(self, grades: Mapping[str, tuple[str, str]]) -> Callable[[Array], Array]:
        words = [Errors.between(*map(normalized_words, pair)) for pair in grades.values()]
        errors, lengths = np.array([(each.errors, each.length) for each in words]).T
        return lambda counts: counts @ errors / np.maximum(counts @ lengths, 1)


def _without_markup(text: str) -> str:
    """Remove tags such as <PERIOD>, and events such as [noise]."""
    text = _BRACKETS.sub(lambda found: " " if _NOT_SPEECH.fullmatch(found[1]) else found[0], _TAG.sub(" ", text))
    return " ".join(text.split())


def _spoken(entries: Mapping[str, LabelEntry]) -> dict[str, str]:
    """Return the words of each transcript, without what a corpus adds to them."""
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


def _read_text_file(file: Path, folder: Path) -> LabelEntry:
    """Read a text file that holds the transcript of the recording with its name."""
    return LabelEntry(file.relative_to(folder).with_suffix("").as_posix(), " ".join(read_text(file).split()), str(file))


def _from_manifest(clip: Clip, path: Path) -> LabelEntry:
    if clip.text is None:
        raise OnnxportError(f"{path}, line {clip.line}: there is no text.", "Give each recording its transcript.")
    return LabelEntry(clip.file, clip.text, f"{path}, line {clip.line}")


def _read_transcripts(path: Path, samples: Sequence[Sample]) -> list[LabelEntry]:
    """Read the transcripts in one file: a NeMo manifest, a single transcript, or a table."""
    text = read_text(path).strip()
    index = SampleIndex(samples, path.parent)
    if '"audio_filepath"' in text and re.search(r"^\W*\{", text, re.MULTILINE):
        return [_from_manifest(clip, path) for clip in read_speech_manifest(path)]
    if index.knows(path.stem) and path.suffix.lower() == ".txt" and not re.search(r"[\n|\t]", text):
        return [_read_text_file(path, path.parent)]
    first_line = " ".join(next((line for line in text.splitlines() if not line.startswith(";;")), "").split())
    if path.suffix.lower() in (".stm", ".ctm") or _TIMED_SEGMENT.match(first_line):
        raise OnnxportError(
            f"{path} has a channel and times before the words, as in NIST's STM and CTM, and that format is not read.",
            "Give one line for each recording, with only its name and all of its words: clip1|the words",
        )
    return read_label_table(path, samples, TRANSCRIPT)


def split_words(text: str) -> list[str]:
    """Split a text into words. A character of Chinese, Japanese, Thai or a like script counts as a word."""
    return _WORD.findall(text)


def normalized_words(text: str) -> list[str]:
    """Return the words in lower case and of ordinary width. Apostrophes are dropped, and other punctuation splits."""
    text = re.sub("[\uff00-\uffef]+", lambda found: unicodedata.normalize("NFKC", found[0]), text)
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFC", text).lower())
    return split_words("".join(" " if _is_punctuation(letter) else letter for letter in text))


def characters(words: list[str]) -> str:
    """Return what the character error rate counts: the words, with spaces only where the script has them."""
    return _NEEDLESS_SPACE.sub("", " ".join(words))


def _is_punctuation(letter: str) -> bool:
    return unicodedata.category(letter).startswith("P") or letter in _OTHER_BREAKS
