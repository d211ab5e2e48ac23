"""The source's answers beside the export's, in the form that suits the task. Each kind has its template."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxport.core.exhibit import Exhibit
from onnxport.core.interface import Input, Output
from onnxport.core.manifest import Check, Manifest, OutputFigures, Transcript
from onnxport.core.steps import Array
from onnxport.report.charts import Chart, Mark, linear_axis

_MOST_PANELS, _MOST_PICTURES, _MOST_ROWS, _MOST_CLASSES, _MOST_TRANSCRIPTS, _MOST_WORDS = 3, 3, 8, 12, 12, 400


@dataclass(frozen=True)
class Panel:
    template: str
    title: str
    check: Check
    content: dict[str, Any]


@dataclass(frozen=True)
class _Pair:
    exhibit: Exhibit
    expected: Array
    actual: Array

    @property
    def name(self) -> str:
        return self.exhibit.sample.name


def panels_for(manifest: Manifest, exhibits: Sequence[Exhibit]) -> list[Panel]:
    panels = [
        _transcripts(check, figures.transcripts)
        for check in manifest.checks
        for figures in check.outputs
        if figures.transcripts
    ]
    # The check that failed says the most, and after it that of the file that is deployed.
    compared = [check for check in manifest.checks if check.decisive and check.outputs]
    check = min(compared, key=lambda c: (c.verdict != "failed", c.file != manifest.target.file), default=None)
    if check is None:
        return panels
    own = [e for e in exhibits if (e.subject, e.file, e.runtime) == (check.subject, check.file, check.runtime)]
    own.sort(key=lambda each: (not each.failed, each.sample.generated, each.sample.extreme))
    for figures in sorted(check.outputs, key=lambda each: each.verdict != "failed"):
        pairs = list(_pairs(own, figures.output))
        with np.errstate(all="ignore"):
            if pairs and len(panels) < _MOST_PANELS and (panel := _panel(manifest, check, figures, pairs)):
                panels.append(panel)
    return panels


def _pairs(exhibits: Sequence[Exhibit], key: str) -> Iterator[_Pair]:
    """Only numbers in the same shape can be drawn side by side. The check says what is wrong with the rest."""
    for exhibit in exhibits:
        expected, actual = exhibit.expected.get(key), exhibit.actual.get(key)
        if expected is None or actual is None or expected.shape != actual.shape or not expected.size:
            continue
        if expected.dtype.kind in "fiub" and actual.dtype.kind in "fiub":
            yield _Pair(exhibit, expected, actual)


def _panel(manifest: Manifest, check: Check, figures: OutputFigures, pairs: list[_Pair]) -> Panel | None:
    interface, key = manifest.interface_of(check.file), figures.output
    port = next((port for port in interface.outputs if key in (port.key, port.labels_key)), Output(name=key))
    source = interface.inputs[0] if interface.inputs else Input(name="")
    axes = {pair.expected.ndim for pair in pairs}
    whole = all(array.dtype.kind != "f" for pair in pairs for array in (pair.expected, pair.actual))
    labels = key == port.labels_key or port.task == "labels" or figures.measure == "label agreement"
    if labels and (axes == {4} or (whole and min(axes) >= 2)):
        return Panel("segmentation", f"Labels from {port.key}", check, _segmentation(pairs, source, port))
    if source.kind == "points" and min(axes) >= 4:
        return Panel("maps", f"{key} from above", check, {"rows": [*map(_maps, pairs[:2])]})
    if port.task == "embedding" or figures.measure == "embedding similarity":
        return Panel("similarity", f"Similarity of {key}", check, _similarity(pairs[:_MOST_ROWS]))
    if figures.measure == "top-1 agreement" and axes == {2} and source.kind != "points" and not port.graph:
        rows = [(p.name, _highest(p.expected, port), _highest(p.actual, port)) for p in pairs[:_MOST_ROWS]]
        return Panel("scores", f"Highest values of {key}", check, {"rows": rows})
    if figures.verdict == "failed" and not port.label_steps:
        pair = next((pair for pair in pairs if pair.name == figures.sample), pairs[0])
        if chart := _scatter(pair):
            return Panel("values", f"Values of {key}", check, {"sample": pair.name, "chart": chart})
    return None


def _label_map(array: Array) -> Array:
    """That of the first picture in the batch. Floats are scores, with the classes along axis 1."""
    return np.asarray(array[0].argmax(0) if array.dtype.kind == "f" else array[(0,) * (array.ndim - 2)])


def _segmentation(pairs: list[_Pair], source: Input, port: Output) -> dict[str, Any]:
    from onnxport.report import pictures

    real = [pair for pair in pairs if pair.exhibit.failed or not pair.exhibit.sample.generated]
    rows, areas = [], dict[int, int]()
    for pair in (real or pairs)[:_MOST_PICTURES]:
        expected, actual = _label_map(pair.expected), _label_map(pair.actual)
        given = pair.exhibit.sample.values.get(source.key, np.empty(0))
        is_picture = source.kind == "image" and given.ndim == 4 and given.size and given.shape[3] in (1, 3)
        under, wrong = pictures.backdrop(given[0] if is_picture else None, expected), expected != actual
        count = int(np.count_nonzero(wrong))
        views = [
            ("Source", pictures.overlay(under, expected, port.palette)),
            ("Export", pictures.overlay(under, actual, port.palette)),
            (
                f"{count:,} of {wrong.size:,} pixels differ" if count else "No pixel differs",
                pictures.differing(under, wrong),
            ),
        ]
        rows.append((pair.name, views))
        for label, area in zip(*np.unique([expected[::2, ::2], actual[::2, ::2]], return_counts=True), strict=True):
            areas[int(label)] = areas.get(int(label), 0) + int(area)
    largest = sorted(areas, key=lambda label: -areas[label])[:_MOST_CLASSES]
    legend = [(_class_name(label, port), pictures.colour_of(label, port.palette)) for label in largest]
    return {"rows": rows, "legend": legend, "more": len(areas) - len(largest)}


def _class_name(label: int, port: Output) -> str:
    return port.classes[label] if port.classes and 0 <= label < len(port.classes) else f"#{label}"


def _maps(pair: _Pair) -> tuple[str, list[tuple[str, str]]]:
    from onnxport.report import pictures

    # Plane by plane: a whole map can take hundreds of megabytes.
    shape = pair.expected.shape[-2:]
    planes = np.zeros((3, *shape), np.float32)
    for index in np.ndindex(pair.expected.shape[:-2]):
        expected, actual = (array[index].astype(np.float32, copy=False) for array in (pair.expected, pair.actual))
        for plane, values in zip(planes, (expected, actual, expected - actual), strict=True):
            np.maximum(plane, np.abs(values), out=plane)
    tops = [float(plane.max(initial=0, where=np.isfinite(plane))) for plane in planes]
    return pair.name, [
        (f"Source, up to {planes[0].max():.3g}", pictures.heat_map(planes[0], tops[0], "size")),
        (f"Export, up to {planes[1].max():.3g}", pictures.heat_map(planes[1], tops[0], "size")),
        (f"Difference, up to {planes[2].max():.2g}", pictures.heat_map(planes[2], tops[2], "error")),
    ]


def _similarity(pairs: list[_Pair]) -> dict[str, Any]:
    def unit(array: Array) -> Array:
        row = np.asarray(array[0] if array.ndim > 1 else array, np.float64).ravel()
        return np.asarray(row / np.linalg.norm(row))

    theirs, ours = [unit(pair.expected) for pair in pairs], [unit(pair.actual) for pair in pairs]
    cosines = [[min(float(a @ b), 1.0) if a.shape == b.shape else np.nan for b in ours] for a in theirs]
    lowest = min((value for row in cosines for value in row if np.isfinite(value)), default=0.0)

    def cell(value: float) -> tuple[float | None, float]:
        """The cosine, and how strongly to shade it."""
        return (value, min((value - lowest) / max(1 - lowest, 1e-6), 1) ** 2) if np.isfinite(value) else (None, 0.0)

    return {"rows": [(pair.name, [*map(cell, row)]) for pair, row in zip(pairs, cosines, strict=True)]}


def _highest(scores: Array, port: Output) -> list[tuple[str, float]]:
    row = scores[0].astype(np.float64)
    return [(_class_name(int(index), port), float(row[index])) for index in np.argsort(-row, kind="stable")[:3]]


def _scatter(pair: _Pair) -> Chart | None:
    """A random draw from the values, and the ones that are furthest off."""
    expected, actual = (array.astype(np.float32).ravel() for array in (pair.expected, pair.actual))
    errors = np.abs(expected - actual)
    usable = np.flatnonzero(np.isfinite(errors))
    if not usable.size:
        return None
    worst = usable[np.argpartition(-errors[usable], min(20, usable.size - 1))[:20]]
    chosen = np.union1d(np.random.default_rng(0).choice(usable, 160), worst)
    both = np.array([expected[chosen], actual[chosen]], np.float64)
    low, high = float(both.min()), float(both.max())
    marks = [Mark(x, y, "small") for x, y in both.T.tolist()]
    return Chart(linear_axis("source", low, high), linear_axis("export", low, high), marks, [(low, low), (high, high)])


def _transcripts(check: Check, transcripts: Sequence[Transcript]) -> Panel:
    differing_first = sorted(transcripts, key=lambda each: each.reference in (None, each.candidate))
    rows = [(each, *_marked_words(each)) for each in differing_first[:_MOST_TRANSCRIPTS]]
    return Panel("transcripts", "Transcripts", check, {"rows": rows, "more": len(transcripts) - len(rows)})


def _marked_words(transcript: Transcript) -> tuple[list[tuple[str, bool]], list[tuple[str, bool]]]:
    """Both texts in runs of words, each with whether the other text lacks it. Long runs lose their middle."""

    def run(words: list[str]) -> str:
        half = _MOST_WORDS // 2
        return " ".join(words if len(words) <= _MOST_WORDS else [*words[:half], "[…]", *words[-half:]])

    ours = transcript.candidate.split()
    theirs = ours if transcript.reference is None else transcript.reference.split()
    changes = difflib.SequenceMatcher(None, theirs, ours, autojunk=len(ours) > 2000).get_opcodes()
    return (
        [(run(theirs[start:end]), change != "equal") for change, start, end, _, _ in changes if end > start],
        [(run(ours[start:end]), change != "equal") for change, _, _, start, end in changes if end > start],
    )
