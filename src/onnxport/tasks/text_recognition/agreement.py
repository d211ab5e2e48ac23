"""How far two readings of a line are the same text."""

from collections.abc import Sequence

import numpy as np

from onnxport.core.messages import counted
from onnxport.core.panels import Panel, Span, Texts
from onnxport.processing import Array
from onnxport.processing.text_lines import FRAME_PROBABILITIES
from onnxport.program.ports import Interface
from onnxport.tasks.detectors import weights
from onnxport.tasks.parts import Agreement, Comparison, DecodedMeasure
from onnxport.tasks.text_recognition.results import decoding_of, line_text

_MIN_CHARACTERS = 10
_WORD = 4
"""Errors come in runs, so for the interval, one answer is about a word and not one character."""
_LOWEST_PROBABILITY = 1e-8
_MAX_LINES = 12


class CharacterAgreement(DecodedMeasure):
    """1 minus the character error rate, with the source's characters as the reference."""

    key = "characters"
    title = "character agreement"
    answers_decide = True
    default_threshold = 0.97
    smooth_values = (FRAME_PROBABILITIES,)
    score_column = None

    def smooth_answer(self, values: Sequence[Array]) -> Sequence[Array]:
        """The squared error of the roots is the Hellinger distance, which also sees a rival class that grows."""
        return [np.sqrt(np.maximum(values[0], _LOWEST_PROBABILITY))]

    def importances(self, answer: Sequence[Array], interface: Interface) -> Sequence[Array]:
        return [np.full(answer[0].shape, 1 / len(answer[0]), np.float32)]

    def compare(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        from rapidfuzz.distance import Levenshtein

        errors = Levenshtein.distance(_classes(expected), _classes(actual))
        length = max(len(expected), len(actual))
        share = 1.0
        threshold = decoding_of(interface)[0].line_threshold
        if threshold and length and not (len(expected) and len(actual)):
            # A line near the threshold comes and goes in any correct build.
            share = float(weights(np.concatenate([expected, actual])[:, 1].mean(), threshold))
        return Agreement(1 - errors / max(length, 1), weight=share * length, answer_weight=share * _WORD)

    def too_little(self, expected: Sequence[Array], interface: Interface) -> str | None:
        if (found := sum(map(len, expected))) >= _MIN_CHARACTERS:
            return None
        return f"the source reads only {counted(found, 'character')} in {counted(len(expected), 'sample')}"

    def panel(self, comparison: Comparison) -> Panel | None:
        if not comparison.is_decoded:
            return None
        interface = comparison.interface
        pairs = [pair for pair in comparison.pairs if len(pair.expected) or len(pair.actual)]
        pairs.sort(key=lambda pair: self.compare(pair.expected, pair.actual, interface).value)
        classes = decoding_of(interface)[1].classes or []
        rows = [(pair.sample.name, _marked(pair.expected, pair.actual, classes)) for pair in pairs[:_MAX_LINES]]
        note = "The lines that differ the most come first. Of a long line, this is the first window."
        return Panel("Lines of text", Texts(rows), note) if rows else None


def _classes(characters: Array) -> list[int]:
    return [int(label) for label in characters[:, 0]]


def _marked(expected: Array, actual: Array, classes: list[str]) -> list[tuple[str, list[Span]]]:
    """Return both texts word by word, marked where the other text differs."""
    from rapidfuzz.distance import Levenshtein

    def span(words: list[str], change: str) -> Span:
        return Span(" ".join(words), "plain" if change == "equal" else "marked")

    source, export = (line_text(each, classes).split(" ") for each in (expected, actual))
    changes = Levenshtein.opcodes(source, export).as_list()
    return [
        ("Source", [span(source[start:end], change) for change, start, end, _, _ in changes if end > start]),
        ("Export", [span(export[start:end], change) for change, _, _, start, end in changes if end > start]),
    ]
