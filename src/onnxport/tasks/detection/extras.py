"""The columns after a box's scores: keypoints, the weights of a mask, or an angle. They stay with their box."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from onnxport.core.arrays import are_scores, correlation
from onnxport.processing import Array, DecodingStep, heads
from onnxport.processing.boxes import NonMaxSuppression, RestoreBoxes
from onnxport.processing.decoders import BoxForm, DecodeWithExtras, Size
from onnxport.processing.instance_masks import MakeMasks, TakePrototypes
from onnxport.processing.keypoints import RestoreKeypoints
from onnxport.processing.oriented_boxes import OrientedNms, RestoreCorners
from onnxport.tasks.detection.graph import LARGEST_SHARE, SELECTING, Observation, is_a_grid

COLUMN_NAME = re.compile(r"keypoints\d+x[23]|weights|angle")
"""What --decoder calls the extras."""


@dataclass(frozen=True)
class Extras:
    """Those of a plain detector, which has none."""

    count: int = 0
    """The number of columns."""

    stated_as: ClassVar[str] = "detect"
    """The `task` in Ultralytics' metadata."""
    outputs: ClassVar[str] = ""
    """What a model with such extras gives, in words for messages."""
    head: ClassVar[type[heads.Yolov8Head | heads.PoseHead | heads.OrientedHead]] = heads.Yolov8Head

    @classmethod
    def choices(cls, width: int, seen: Observation) -> Iterator["Extras"]:
        """Yield the extras that a table of so many columns may end in, by the shapes of the outputs."""
        yield Extras()

    @property
    def column_name(self) -> str:
        return ""

    @property
    def are_places(self) -> Array:
        """For each column, whether it is an x or a y."""
        return np.zeros(self.count, bool)

    @property
    def head_settings(self) -> Sequence[Mapping[str, Any]]:
        """The settings of `head` for each way in which a known family computes the extras from its maps."""
        return [{}]

    def fit(self, rows: Array, operators: Set[str]) -> bool:
        """Whether the table can end in these extras, where no known head shows it. `operators` are the tail's."""
        return True

    def go_with(self, form: BoxForm) -> bool:
        """Whether a table with these extras can hold its boxes in this form."""
        return True

    def are_as_stated(self, metadata: Mapping[str, str]) -> bool:
        return metadata.get("task") == self.stated_as and "names" in metadata

    def factors(self, rows: Array, box_scale: Sequence[float], size: Size) -> list[float]:
        """Return what each column is multiplied by, so that places become pixels."""
        return [1.0] * self.count

    def angle(self, values: Array, settings: Mapping[str, Any]) -> float:
        """Return how far the head with these `settings` turns a box whose extras have these `values` in the maps."""
        return 0.0

    def steps(self, size: Size, **selection: Any) -> list[DecodingStep]:
        """Return the steps from the candidates to the answer. `selection` holds the settings of the NMS."""
        return [NonMaxSuppression(**selection), RestoreBoxes()]


@dataclass(frozen=True)
class Keypoints(Extras):
    values: Literal[2, 3] = 3
    """For each keypoint: x, y and any visibility."""

    stated_as, head = "pose", heads.PoseHead
    outputs = "[1, 4 + classes + keypoints, N] or [1, N, 6 + keypoints], with 2 or 3 values for each keypoint"

    @classmethod
    def choices(cls, width: int, seen: Observation) -> Iterator[Extras]:
        yield from (cls(count, 3) for count in range(3, width - 4, 3))
        yield from (cls(count, 2) for count in range(2, width - 4, 2))

    @property
    def column_name(self) -> str:
        return f"keypoints{self.count // self.values}x{self.values}"

    @property
    def are_places(self) -> Array:
        return np.arange(self.count) % self.values < 2

    @property
    def head_settings(self) -> Sequence[Mapping[str, Any]]:
        yolov8, yolo26 = {"gain": 2, "offset": 0}, {"gain": 1, "offset": 0.5}
        return [{"values": self.values, **each} for each in (yolov8, yolo26)]

    def fit(self, rows: Array, operators: Set[str]) -> bool:
        if operators & SELECTING and rows.shape[1] != 6 + self.count:
            return False
        if not len(rows):
            return True
        own = rows[:, -self.count :]
        if self.values == 3 and not are_scores(own[:, 2::3]):
            return False
        if operators & SELECTING:  # The chosen rows may all lie in one place, so only their units show anything.
            return len(set(np.abs(own[:, self.are_places]).max(0) < LARGEST_SHARE)) == 1

        def follows_the_box(column: int, axis: int) -> bool:
            return correlation(rows[:, column], rows[:, axis]) > 0.7

        first = rows.shape[1] - self.count
        points = range(first, rows.shape[1], self.values)
        leaves_one_out = first - self.values > 4 and follows_the_box(first - self.values, 0)
        return not leaves_one_out and all(follows_the_box(x, 0) and follows_the_box(x + 1, 1) for x in points)

    def are_as_stated(self, metadata: Mapping[str, str]) -> bool:
        shape = re.findall(r"\d+", metadata.get("kpt_shape", ""))
        return super().are_as_stated(metadata) and shape == [str(self.count // self.values), str(self.values)]

    def factors(self, rows: Array, box_scale: Sequence[float], size: Size) -> list[float]:
        """Files from TensorFlow have boxes from 0 to 1, and keypoints either so or in pixels."""
        if len(rows):
            are_shares = np.median(np.abs(rows[:, -self.count :][:, self.are_places])) < LARGEST_SHARE
            box_scale = size[::-1] if are_shares else (1, 1)
        return [*map(float, box_scale), 1.0][: self.values] * (self.count // self.values)

    def steps(self, size: Size, **selection: Any) -> list[DecodingStep]:
        return [NonMaxSuppression(**selection), RestoreKeypoints(values=self.values)]


@dataclass(frozen=True, kw_only=True)
class MaskWeights(Extras):
    prototypes: TakePrototypes

    stated_as = "segment"
    outputs = "[1, 4 + classes + weights, N] or [1, N, 6 + weights], and prototypes [1, weights, H, W]"

    @classmethod
    def choices(cls, width: int, seen: Observation) -> Iterator[Extras]:
        for name, output in seen.outputs.items():
            if output.ndim != 4:
                continue
            # The shape may fit either layout, as [1, 32, 32, 32] does. A convolution gives NCHW.
            if name in seen.transposed:
                count, grid, prototypes = output.shape[3], output.shape[1:3], TakePrototypes(output=name, layout="NHWC")
            else:
                count, grid, prototypes = output.shape[1], output.shape[2:], TakePrototypes(output=name, layout="NCHW")
            if count < width - 4 and is_a_grid(grid, seen.size):
                yield cls(count, prototypes=prototypes)

    @property
    def column_name(self) -> str:
        return "weights"

    def fit(self, rows: Array, operators: Set[str]) -> bool:
        return not are_scores(rows[:, -self.count :])

    def steps(self, size: Size, **selection: Any) -> list[DecodingStep]:
        return [self.prototypes, NonMaxSuppression(**selection), MakeMasks(size=size)]


@dataclass(frozen=True)
class Angle(Extras):
    count: int = 1

    stated_as, head = "obb", heads.OrientedHead
    outputs = "[1, 4 + classes + 1, N] or [1, N, 7], with an angle in radians at the end"

    @classmethod
    def choices(cls, width: int, seen: Observation) -> Iterator[Extras]:
        if width > 5:
            yield cls()

    @property
    def column_name(self) -> str:
        return "angle"

    @property
    def head_settings(self) -> Sequence[Mapping[str, Any]]:
        return [{"angle_is_logit": True}, {"angle_is_logit": False}]

    def fit(self, rows: Array, operators: Set[str]) -> bool:
        """A score would pass for an angle, so the graph must turn something."""
        return {"Sin", "Cos"} <= operators and bool(np.abs(rows[:, -1]).max(initial=0) <= 2 * np.pi)

    def go_with(self, form: BoxForm) -> bool:
        return form == "center"

    def angle(self, values: Array, settings: Mapping[str, Any]) -> float:
        return float(heads.head_angle(values, **settings)[0])

    def steps(self, size: Size, **selection: Any) -> list[DecodingStep]:
        return [OrientedNms(**selection), RestoreCorners()]


def extras_of(steps: Sequence[DecodingStep]) -> Extras:
    """Return the extras that a detector's decoding steps read."""
    count = next((len(step.extras) for step in steps if isinstance(step, DecodeWithExtras)), 0)
    for step in steps:
        match step:
            case RestoreKeypoints():
                return Keypoints(count, step.values)
            case TakePrototypes():
                return MaskWeights(count, prototypes=step)
            case RestoreCorners():
                return Angle()
    return Extras()
