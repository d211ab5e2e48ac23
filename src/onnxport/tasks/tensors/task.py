"""Plain tensors: outputs whose numbers are the answer, such as the map of a LiDAR backbone."""

import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from onnxport.core.panels import Gallery, Panel, Scatter
from onnxport.core.running import Run
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Interface, Output
from onnxport.tasks.drawing import birds_eye, heat_map
from onnxport.tasks.parts import (
    Comparison,
    Head,
    Measure,
    OutputPair,
    Printer,
    Task,
)
from onnxport.tasks.results import Result, ResultFile

_FURTHEST, _DRAWN = 20, 160


class RelativeError(Measure):
    """The measure for plain numbers: 1 minus the relative L2 error."""

    key = "numbers"
    title = "1 - relative L2"

    def panel(self, comparison: Comparison) -> Panel | None:
        pairs = comparison.pairs
        metrics = comparison.metrics
        if pairs and comparison.source.kind == "points" and min(pair.expected.ndim for pair in pairs) >= 4:
            note = (
                "Each cell shows its largest magnitude over all channels. Source and export share a scale. "
                "The difference has its own, so it is bright however small it is."
            )
            return Panel(f"{metrics.output} from above", Gallery([*map(_maps, pairs[:2])]), note)
        if not pairs or metrics.verdict != "failed" or comparison.port.label_steps or comparison.is_decoded:
            return None
        scatter = _scatter(next((pair for pair in pairs if pair.sample.name == metrics.sample), pairs[0]))
        note = (
            f"Each point is one output value. The plot shows a random selection, and the {_FURTHEST} that differ most. "
            "Values that agree lie on the line."
        )
        return Panel(f"Values of {metrics.output}", scatter, note) if scatter else None


@dataclass(frozen=True)
class PlainOutputs(Result):
    sounds: dict[str, Array] = field(default_factory=dict, repr=False)
    """For a stream of audio: the outputs that have a value for each new sample, such as a denoiser's, as recordings."""
    sample_rate: int | None = None

    files_hold_answer = False

    @classmethod
    def predict(cls, name: str, run: Run, values: Tensors, interface: Interface, port: Output | None) -> Self:
        outputs = run(values)
        heard = next((each for each in interface.inputs if each.kind == "audio" and each.hop), None)
        if heard is None:
            return cls(name, outputs, port)
        floats = {str(key): value for key, value in outputs.items() if value.dtype.kind == "f"}
        length = len(values[heard.key])
        sounds = {key: each.ravel()[:length] for key, each in floats.items() if math.prod(each.shape[1:]) == heard.hop}
        return cls(name, outputs, port, sounds=sounds, sample_rate=heard.sample_rate)

    def draw(self, values: Tensors, interface: Interface) -> Array | None:
        maps = [value for value in self.outputs.values() if value.ndim >= 4]
        return birds_eye(maps[0]) if maps and interface.inputs[0].kind == "points" else None

    def files(self) -> list[ResultFile]:
        if self.picture is not None:
            return [ResultFile("map", ".png", Image.fromarray(self.picture).save)]
        return [ResultFile(key, ".wav", partial(self._write_sound, key)) for key in self.sounds]

    def _write_sound(self, key: str, path: Path) -> None:
        import soundfile

        soundfile.write(path, self.sounds[key].astype(np.float32), self.sample_rate, "FLOAT", format="WAV")


def first_values(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    return [f"{names[at]}: {list(each.shape)} = {each.ravel()[:5].tolist()}" for at, each in enumerate(results)]


def _maps(pair: OutputPair) -> tuple[str, list[tuple[str, str]]]:
    """Draw both maps and their difference from above, as a row of a gallery."""
    # Plane by plane: a whole map can take hundreds of megabytes.
    planes = np.zeros((3, *pair.expected.shape[-2:]), np.float32)
    for index in np.ndindex(pair.expected.shape[:-2]):
        expected, actual = (array[index].astype(np.float32, copy=False) for array in (pair.expected, pair.actual))
        for plane, values in zip(planes, (expected, actual, expected - actual), strict=True):
            np.maximum(plane, np.abs(values), out=plane)
    tops = [float(plane.max(initial=0, where=np.isfinite(plane))) for plane in planes]
    return pair.sample.name, [
        (f"Source, up to {planes[0].max():.3g}", heat_map(planes[0], tops[0], "size")),
        (f"Export, up to {planes[1].max():.3g}", heat_map(planes[1], tops[0], "size")),
        (f"Difference, up to {planes[2].max():.2g}", heat_map(planes[2], tops[2], "error")),
    ]


def _scatter(pair: OutputPair) -> Scatter | None:
    """Pick values to plot against each other: random ones, and those that differ most."""
    expected, actual = (array.astype(np.float32).ravel() for array in (pair.expected, pair.actual))
    errors = np.abs(expected - actual)
    usable = np.flatnonzero(np.isfinite(errors))
    if not usable.size:
        return None
    worst = usable[np.argpartition(-errors[usable], min(_FURTHEST, usable.size - 1))[:_FURTHEST]]
    chosen = np.union1d(np.random.default_rng(0).choice(usable, _DRAWN), worst)
    return Scatter(pair.sample.name, list(zip(expected[chosen].tolist(), actual[chosen].tolist(), strict=True)))


TASK = Task("tensors", Head(RelativeError()), result=PlainOutputs, printer=Printer(first_values))
