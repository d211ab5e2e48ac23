"""Rank-1 accuracy: how often a sample's nearest neighbour among the others has its identity."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from onnxport.core.arrays import finite, peak
from onnxport.core.messages import Warn, some_of
from onnxport.core.records import ClassScore, Metrics, SampleScore, Score
from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.labels.classes import spelling
from onnxport.labels.rows import IDENTITY
from onnxport.labels.tables import read_word_labels
from onnxport.processing import Array
from onnxport.tasks.embedding.accept_rates import accept_rates
from onnxport.tasks.graphs import row_length
from onnxport.tasks.parts import MAX_WORST_SAMPLES, Metric, weighted_mean
from onnxport.tasks.results import Result

_BLOCK = 256


def unit_vector(output: Array) -> Array:
    """Return the first row of an output, scaled to length 1. A row of zeros stays as it is."""
    row = finite(output[0] if output.ndim > 1 else output).ravel()
    row /= peak(row) or 1
    return np.asarray(row / (np.linalg.norm(row) or 1))


def nearest_neighbours(vectors: Array) -> tuple[Array, Array]:
    """Return for each unit vector the position of the nearest other one, and the cosine to it."""
    found = []
    cosines = []
    for start in range(0, len(vectors), _BLOCK):
        block = vectors[start : start + _BLOCK] @ vectors.T
        block[np.arange(len(block)), start + np.arange(len(block))] = -np.inf
        found.append(block.argmax(1))
        cosines.append(block.max(1))
    return np.concatenate(found), np.concatenate(cosines)


def _hits(vectors: Array, neighbours: Array, identities: Sequence[object]) -> Array:
    """Return whether each sample's neighbour has its identity. A vector of zeros finds nobody, and nobody finds it."""
    known, has_vector = np.array(identities), np.asarray(vectors.any(1))
    return np.asarray((known[neighbours] == known) & has_vector & has_vector[neighbours])


def _one_frame_a_video(samples: Sequence[Sample]) -> list[Sample]:
    """Keep the middle frame of each video. With more, a query would only have to find its own near copy."""
    videos: dict[Path | None, list[Sample]] = {}
    for sample in samples:
        if sample.seconds is not None:
            videos.setdefault(sample.file, []).append(sample)
    middles = [frames[len(frames) // 2] for frames in videos.values()]
    return [sample for sample in samples if sample.seconds is None] + middles


class Rank1(Metric[str, tuple[str, Array], Result]):
    name = "rank1"
    title = "rank-1 accuracy"
    counts_samples = True

    def read_labels(self, path: Path, samples: Sequence[Sample], warn: Warn) -> dict[str, str]:
        entries = read_word_labels(path, _one_frame_a_video(samples), warn, IDENTITY)
        spelt: dict[str, str] = {}
        # Folders whose names differ in case are different folders. In a typed table that is a slip.
        same = str if path.is_dir() else spelling
        labels = {name: spelt.setdefault(same(entry.value), entry.value) for name, entry in entries.items()}
        counts = Counter(labels.values())
        if len(counts) < 2 or max(counts.values()) < 2:
            raise OnnxportError(
                f"{path} has {len(counts):,} identities in {len(labels):,} samples, so no search can be scored.",
                "Give at least two identities, and two samples of one of them.",
            )
        if single := [identity for identity, count in counts.items() if count == 1]:
            warn(f"These identities have one sample, so they are not used as queries: {some_of(single)}.")
        return labels

    def group(self, label: str) -> str:
        return label

    def grade(self, label: str, result: Result) -> tuple[str, Array]:
        return label, unit_vector(result.outputs[self.port.key]).astype(np.float32)

    def grade_missed(self, label: str) -> tuple[str, Array]:
        return label, np.zeros(int(row_length(self.port) or 1), np.float32)

    def score(self, grades: Mapping[str, tuple[str, Array]]) -> Score:
        names = list(grades)
        identities = [identity for identity, _ in grades.values()]
        counts = Counter(identities)
        queries = [index for index, identity in enumerate(identities) if counts[identity] > 1]
        if not queries or len(counts) < 2:
            raise OnnxportError(
                f"The {len(names):,} samples left after calibration have too few identities to score a search.",
                "Give at least four identities with two samples each, because half of them are used for calibration.",
            )
        vectors = np.stack([vector for _, vector in grades.values()])
        neighbours, cosines = nearest_neighbours(vectors)
        hits = _hits(vectors, neighbours, identities)
        missed = [index for index in queries if not hits[index]]
        has_vector = np.asarray(vectors.any(1))
        misses = Counter(identities[index] for index in missed)
        classes = [ClassScore(name=name, value=1 - misses[name] / n, samples=n) for name, n in counts.items() if n > 1]
        worst = [
            SampleScore(
                sample=names[index],
                value=0,
                expected=identities[index],
                predicted=f"{identities[neighbours[index]]} ({names[neighbours[index]]}, cosine {cosines[index]:.3f})"
                if has_vector[index]
                else "no embedding",
            )
            for index in sorted(missed, key=lambda index: -cosines[index])[:MAX_WORST_SAMPLES]
        ]
        metrics = Metrics.of(
            chance=np.mean([(counts[identities[index]] - 1) / (len(names) - 1) for index in queries]),
            classes=sorted(classes, key=lambda each: (each.value, -each.samples)),
            worst_samples=worst,
            accept_rates=accept_rates(vectors[has_vector], list(compress(identities, has_vector))),
        )
        return Score(metric=self.name, value=1 - len(missed) / len(queries), samples=len(queries), metrics=metrics)

    def resampling(self, grades: Mapping[str, tuple[str, Array]]) -> Callable[[Array], Array]:
        """Draw only the queries. A sample that was drawn twice would be its own neighbour."""
        identities = np.unique([identity for identity, _ in grades.values()], return_inverse=True)[1]
        vectors = np.stack([vector for _, vector in grades.values()])
        hits = _hits(vectors, nearest_neighbours(vectors)[0], identities.tolist())
        return weighted_mean(hits, np.bincount(identities)[identities] > 1)
