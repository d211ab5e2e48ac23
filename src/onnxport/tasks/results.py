"""What a bundle makes of one input. A task's own subclass adds its answer, and says how to print and save that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from onnxport.core.arrays import finite
from onnxport.core.running import Run, Sample
from onnxport.errors import OnnxportError
from onnxport.processing import Array, Tensors
from onnxport.program import Interface, Output
from onnxport.tasks import all_tasks

Json = dict[str, Any]
_MAX_LISTED = 5


@dataclass(frozen=True)
class Summary:
    """What `run` says of an output or a result: as keys for --json, and in words."""

    json: Json
    text: str


@dataclass(frozen=True)
class ResultFile:
    """A file that `run -o` writes, as `INPUT.part.suffix`."""

    part: str
    suffix: str
    write: Callable[[Path], object]
    folder: str = ""


@dataclass(frozen=True)
class Result:
    """What a bundle makes of one input."""

    name: str
    """The name of the input."""
    outputs: Tensors = field(default_factory=dict)
    """The outputs under the source's names, after postprocessing."""
    port: Output | None = field(default=None, repr=False)
    """The output that holds the answer, with the names of its classes. None if no output fits the task."""
    picture: Array | None = None
    """RGB pixels that `draw` made, such as the mask or the boxes over the input."""
    seconds: float | None = field(default=None, kw_only=True)
    """For a frame of a video, its time from the start."""
    embeddings: Array | None = field(default=None, kw_only=True, repr=False)
    """Vectors of length 1, [N, size]: one for each region of an application, or for each row of an embedding."""
    identities: list[str | None] | None = field(default=None, kw_only=True)
    """With a gallery: the name for each embedding, or None if it is unknown."""
    similarities: list[float] | None = field(default=None, kw_only=True)
    """With a gallery: the cosine of each embedding with the nearest one there."""

    files_hold_answer: ClassVar[bool] = True
    """False where `files` only illustrate the outputs, so that `run -o` must write those too."""

    @classmethod
    def predict(cls, name: str, run: Run, values: Tensors, interface: Interface, port: Output | None) -> Self:
        """Run the model on the sample with this `name` and these `values`, and decode its answer."""
        return cls(name, run(values), port)

    @classmethod
    def of_answer(cls, name: str, answer: Array, port: Output) -> Self:
        """The result that holds this value of `Task.answer`, for a stage of an application."""
        return cls(name, {port.key: answer}, port)

    @classmethod
    def of_sample(cls, sample: Sample, predict: Callable[[Sample], Self], interface: Interface) -> Self:
        """The result for a whole sample. A task may cut a large one up, and `predict` each piece."""
        return predict(sample)

    def subject(self) -> "Result | None":
        """What the label of the input is about. None if an application has found no region."""
        return self

    def draw(self, values: Tensors, interface: Interface) -> Array | None:
        """The answer as a picture. `values` are those of the sample."""
        return None

    def match_keys(self) -> Json:
        """What a gallery has added, for --json."""
        return {} if self.identities is None else {"identities": self.identities, "similarities": self.similarities}

    def matches_in_words(self) -> list[str]:
        """The same, as a text for each embedding."""
        pairs = zip(self.identities or [], self.similarities or [], strict=True)
        return [f"{'unknown' if name is None else name} ({similarity:.2f})" for name, similarity in pairs]

    def summary(self) -> Summary | None:
        """The answer, for `run`. Its keys join those of the input's entry in --json."""
        return None

    @staticmethod
    def summarize_output(value: Array, port: Output, first: Array) -> Summary | None:
        """What one output shows, if it belongs to this task. `first` is that output for the command's first input."""
        return None

    def files(self) -> list[ResultFile]:
        """What `run -o` writes. If there are none, it writes the outputs."""
        return []

    def frame_files(self) -> list[ResultFile]:
        """What `run -o` writes for a frame of a video: the part of the answer that `summary` cannot hold."""
        return []

    def crops(self, values: Tensors, interface: Interface) -> list[ResultFile] | None:
        """What `run --crops` writes. None for a task that finds no regions in pictures."""
        return None

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """The parts that only other tasks have are None, so a program can ask any result for its `boxes`."""
            if name in result_attributes():
                return None
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def require_one_picture(name: str, pixels: Array) -> None:
    """Raise if the batch of the sample `name` holds different pictures. A fixed batch may repeat one."""
    if (pixels != pixels[:1]).any():
        raise OnnxportError(f"{name} holds {len(pixels)} pictures.", "Give them one at a time.")


def unit_vectors(rows: Array) -> Array:
    """Return each row as a float32 vector of length 1. A row of zeros stays as it is."""
    vectors = finite(rows).reshape(len(rows), math.prod(rows.shape[1:]))
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300), np.float32)


def class_entry(label: int, port: Output) -> Json:
    """Return a class as `run --json` gives it: its number, and its name if it has one."""
    names = port.classes or []
    return {"label": int(label), "name": names[label] if 0 <= label < len(names) else None}


def result_attributes() -> set[str]:
    """The names of the parts of every task's result, and of an application's."""
    results = [task.result for task in all_tasks()]
    computed = {name for each in results for name, part in vars(each).items() if isinstance(part, cached_property)}
    return {"texts", "answers", *computed} | {each.name for result in results for each in fields(result)}


def json_number(value: Any) -> float | None:
    """The value, or None if it is not finite: JSON has no NaN."""
    return float(value) if np.isfinite(value) else None


def number_text(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def first_few(texts: Sequence[str]) -> str:
    """A list in words, which ends in dots if it is long."""
    shown = ", ".join(texts[:_MAX_LISTED])
    return f"{shown}, ..." if len(texts) > _MAX_LISTED else shown
