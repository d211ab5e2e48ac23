"""Embeddings: a vector for each input, whose direction says which inputs are alike."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from onnxport.core.arrays import finite
from onnxport.core.job import Job
from onnxport.core.messages import agreement_text
from onnxport.core.model import Model
from onnxport.core.panels import Cell, Panel, Span, Table
from onnxport.core.running import Run
from onnxport.options import Options
from onnxport.passes.graph import is_op
from onnxport.passes.l2_norm import Norm, find_norm
from onnxport.passes.shapes import infer_shapes
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Dimension, Interface, Output
from onnxport.tasks.embedding.accuracy import Rank1, nearest_neighbours, unit_vector
from onnxport.tasks.graphs import is_float, last_operation, outputs_of, row_length
from onnxport.tasks.parts import (
    DEFAULT_THRESHOLD,
    Accumulator,
    Agreement,
    Comparison,
    Head,
    Measure,
    Recognizer,
    Task,
)
from onnxport.tasks.results import Result, Summary, json_number, number_text, unit_vectors

_MAX_ROWS = 8
_MAX_KEPT_VALUES = 1 << 19


class CosineSimilarity(Measure):
    key = "embedding"
    title = "embedding similarity"
    default_threshold = 0.95
    min_axes = 1

    def agreement(self, expected: Array, actual: Array, limit: float) -> Agreement:
        """Return the mean cosine of the rows."""
        first, second = (finite(rows).reshape(len(rows) if rows.ndim > 1 else 1, -1) for rows in (expected, actual))
        lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
        both_zero = ~first.any(1) & ~second.any(1)
        cosines = np.divide((first * second).sum(1), lengths, out=both_zero.astype(float), where=lengths > 0)
        return Agreement(min(1.0, float(cosines.mean())))

    def accumulator(self) -> Accumulator:
        return _Neighbours()

    def panel(self, comparison: Comparison) -> Panel | None:
        pairs = comparison.pairs[:_MAX_ROWS]
        source_side = [unit_vector(pair.expected) for pair in pairs]
        export_side = [unit_vector(pair.actual) for pair in pairs]
        cosines = [[_cosine(a, b) for b in export_side] for a in source_side]
        lowest = min((value for row in cosines for value in row if value is not None), default=0.0)

        def cell(value: float | None) -> Cell:
            shade = 0.0 if value is None else min((value - lowest) / max(1 - lowest, 1e-6), 1) ** 2
            return Cell.of("-" if value is None else f"{value:.2f}", shade)

        rows = [
            [
                Cell([Span(str(index + 1), "soft"), Span(pair.sample.name)]),
                *map(cell, cosines[index]),
                Cell([Span(agreement_text(cosines[index][index]), "strong")]),
            ]
            for index, pair in enumerate(pairs)
        ]
        table = Table(["Source ↓ Export →", *(str(index + 1) for index in range(len(rows))), "With itself"], rows)
        note = "The cosine between the source's embedding of one sample and the export's of another."
        return Panel(f"Similarity of {comparison.metrics.output}", table, note) if rows else None


class Vectors(Head[Options]):
    takes = "an output with one vector of floats for each input"

    def fits(self, port: Output, interface: Interface) -> bool:
        return is_float(port) and row_length(port) not in (0, 1)


class EmbeddingRecognizer(Recognizer):
    def mark(self, model: Model, job: Job, *, is_cut: bool) -> None:
        """An output that ends in an L2 norm is an embedding, whether the norm is cut off or not."""
        for index, (own, port) in enumerate(outputs_of(model)):
            last = last_operation(model, port)
            if not own.task and row_length(port) not in (0, 1) and is_op(last, "Div", "Mul", "LpNormalization"):
                copy = model.clone()
                infer_shapes(copy.onnx)
                if isinstance(find_norm(copy, copy.onnx.graph.outputs[index], job), Norm):
                    own.task = self.head.measure.key

    def recognises(self, interface: Interface) -> bool:
        answer = self.head.answer(interface)
        return (
            answer is not None and self.head.owns(answer) and all(row_length(port) != 0 for port in interface.outputs)
        )

    def likelihood(self, shape: Sequence[Dimension], dtype: str) -> int:
        if len(shape) != 2 or "float" not in dtype or not isinstance(shape[1], int) or shape[1] < 2:
            return 0
        return 1 if shape[1] % 64 else 3


class Embedded(Result):
    @classmethod
    def of_answer(cls, name: str, answer: Array, port: Output) -> Self:
        return cls(name, {port.key: answer}, port, embeddings=unit_vectors(np.atleast_2d(answer)))

    @classmethod
    def predict(cls, name: str, run: Run, values: Tensors, interface: Interface, port: Output | None) -> Self:
        outputs = run(values)
        embeddings = unit_vectors(np.atleast_2d(outputs[port.key])) if port else None
        return cls(name, outputs, port, embeddings=embeddings)

    def summary(self) -> Summary | None:
        return None if self.identities is None else Summary(self.match_keys(), ", ".join(self.matches_in_words()))

    @staticmethod
    def summarize_output(value: Array, port: Output, first: Array) -> Summary | None:
        if not value.size:
            return None
        json = {"length": json_number(np.linalg.norm(np.atleast_2d(value)[0].astype(np.float64)))}
        text = f"length {number_text(json['length'])}"
        if value is not first and value.shape[1:] == first.shape[1:] and first.size:
            json["similarity_to_first"] = _cosine(unit_vector(value), unit_vector(first))
            text += f"; similarity to the first {number_text(json['similarity_to_first'])}"
        return Summary(json, text)


def _cosine(first: Array, second: Array) -> float | None:
    return min(float(first @ second), 1.0) if first.shape == second.shape and first.any() and second.any() else None


class _Neighbours(Accumulator):
    """Holds the error against the distance between samples, and reports how many keep their nearest neighbour.

    The second decides nothing: among near duplicates, any rounding changes which one is nearest.
    """

    def __init__(self) -> None:
        self._pairs: list[Array] = []

    def add(self, expected: Array, actual: Array) -> None:
        if (len(self._pairs) + 1) * expected.size <= _MAX_KEPT_VALUES:
            self._pairs.append(np.array([unit_vector(expected), unit_vector(actual)], np.float32))

    @property
    def _can_compare(self) -> bool:
        return len(self._pairs) >= 3 and len({pair.shape for pair in self._pairs}) == 1

    def metrics(self) -> dict[str, float]:
        if not self._can_compare:
            return {}
        source_side, export_side = (nearest_neighbours(side)[0] for side in np.stack(self._pairs, 1))
        return {"same nearest neighbour": float(np.mean(source_side == export_side))}

    def problem(self, threshold: float) -> str | None:
        """Where all embeddings share a large part, a high cosine can hide an error as large as their differences."""
        if not self._can_compare:
            return None
        source_side, export_side = np.stack(self._pairs, 1).astype(np.float64)
        count = len(source_side)
        own = (source_side * export_side).sum(1).mean()
        between = (np.square(source_side.sum(0)).sum() - count) / (count * (count - 1))
        if own >= DEFAULT_THRESHOLD or 1 - own <= 2 * (1 - threshold) * (1 - between):
            return None
        return f"a cosine of {own:.4f} is too low for a source whose different samples already have {between:.4f}"


_HEAD = Vectors(CosineSimilarity())
TASK = Task("embedding", _HEAD, EmbeddingRecognizer(_HEAD), Embedded, Rank1, gives_embeddings=True)
