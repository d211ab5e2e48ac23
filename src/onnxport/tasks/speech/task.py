"""Speech recognition: the words in a recording."""

from pathlib import Path

from onnxport.core.manifest import Transcript
from onnxport.core.panels import Panel, Span, Texts
from onnxport.options import Options
from onnxport.processing import Array
from onnxport.program.ports import Interface, Output
from onnxport.tasks.parts import (
    Agreement,
    Comparison,
    Head,
    Measure,
    Printer,
    Recognizer,
    Task,
)
from onnxport.tasks.speech.accuracy import WordErrorRate, split_words
from onnxport.tasks.speech.results import Transcription, in_pieces, transcript_lines

_MAX_TRANSCRIPTS = 12
_MAX_WORDS = 400


class WordAgreement(Measure):
    key = "transcript"
    title = "word agreement"
    default_threshold = 0.96

    def agreement(self, expected: Array, actual: Array, limit: float) -> Agreement:
        """Return 1 minus the word error rate, with the source's words as the reference."""
        from rapidfuzz.distance import Levenshtein

        reference, hypothesis = split_words(str(expected.item())), split_words(str(actual.item()))
        errors = Levenshtein.distance(reference, hypothesis)
        words = max(len(reference), 1)
        return Agreement(1 - errors / words, errors > 0, words if reference or hypothesis else 1e-9, answer_weight=1)

    def panel(self, comparison: Comparison) -> Panel | None:
        transcripts = comparison.metrics.transcripts
        differing_first = sorted(transcripts, key=lambda each: each.reference in (None, each.candidate))
        rows = [(each.sample, _marked_words(each)) for each in differing_first[:_MAX_TRANSCRIPTS]]
        more = len(transcripts) - len(rows)
        note = f"{more} more are in onnxport.json." if more else ""
        return Panel("Transcripts", Texts(rows), note) if rows else None


class Words(Head[Options]):
    takes = "a recogniser, from a recording to its words"

    def fits(self, port: Output, interface: Interface) -> bool:
        return self.owns(port)


class SpeechRecognizer(Recognizer):
    def recognises(self, interface: Interface) -> bool:
        return self.head.answer(interface) is not None


def _marked_words(transcript: Transcript) -> list[tuple[str, list[Span]]]:
    """Return both texts in runs of words, marked where the other text differs. Long runs lose their middle."""
    from rapidfuzz.distance import Levenshtein

    def run(words: list[str], change: str) -> Span:
        half = _MAX_WORDS // 2
        shown = words if len(words) <= _MAX_WORDS else [*words[:half], "[…]", *words[-half:]]
        return Span(" ".join(shown), "plain" if change == "equal" else "marked")

    export_words = transcript.candidate.split()
    source_words = export_words if transcript.reference is None else transcript.reference.split()
    changes = Levenshtein.opcodes(source_words, export_words).as_list()
    source = [run(source_words[start:end], change) for change, start, end, _, _ in changes if end > start]
    export = [run(export_words[start:end], change) for change, _, _, start, end in changes if end > start]
    if transcript.reference is None:
        return [("Export", export)]
    return [("Source", source), ("Export", export)]


_HEAD = Words(WordAgreement())
TASK = Task(
    "speech",
    _HEAD,
    SpeechRecognizer(_HEAD),
    Transcription,
    WordErrorRate,
    Printer(transcript_lines, Path(__file__).with_name("answer.c"), is_text=True),
    wrapping=in_pieces,
)
