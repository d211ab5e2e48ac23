"""What goes into a model and what comes out, with the caller's part on either side."""

from typing import Literal

from pydantic import BaseModel, Field

from onnxport.processing import Call, DecodingStep, Derived, Key, LabelStep, Normalize, PortStep, Role
from onnxport.processing.base import optional as optional

Dimension = int | str | None
DataKind = Literal["tensor", "image", "points", "audio", "text"]


class Port(BaseModel):
    name: str
    shape: list[Dimension] | None = None
    dtype: str | None = None
    graph: str | None = optional()
    """The network that it belongs to, in a speech model."""
    source_name: str | None = optional()
    """What the source calls the value on the far side of the processing steps, where that differs."""

    @property
    def key(self) -> str:
        """The name under which samples and results hold this port's value."""
        return self.source_name or self.name


class Scale(BaseModel):
    """The size to which a whole picture was brought in testing. With `keep_ratio`, a bound on its two sides."""

    height: int
    width: int
    keep_ratio: bool


class Bound(BaseModel):
    """The smallest and the largest size of an open axis at which a graph computes what its source does."""

    min: int | None = optional()
    max: int | None = optional()

    def admits(self, size: int) -> bool:
        return (self.min or 0) <= size <= (self.max or size)

    def __str__(self) -> str:
        if self.min and self.max:
            return f"from {self.min} to {self.max}"
        return f"at least {self.min}" if self.min else f"at most {self.max}"


class Input(Port):
    kind: DataKind = "tensor"
    """What `preprocess` starts from."""
    layout: Literal["NCHW", "NHWC"] | None = optional()
    preprocess: list[PortStep] = Field(default_factory=list)
    needs_normalization: bool = optional(False)
    """Whether it takes pictures although nothing has stated their mean and std."""
    preparation_assumed: bool = optional(False)
    """Whether `preprocess` is only the most common one for such a detector."""
    baked: Normalize | None = optional()
    """The source's mean and std, where the graph now applies them."""
    absorbed: list[PortStep] = optional([])
    """The source's processing steps that the target's file now takes itself."""
    sample_rate: int | None = optional()
    hop: int | None = optional()
    """For the input of a stream: how far along its first axis each step moves."""
    scale: Scale | None = optional()
    window: tuple[int, int] | None = optional()
    """Height and width of the window that slides over a larger picture. Logits are averaged where windows overlap."""
    stride: tuple[int, int] | None = optional()
    point_columns: int | None = optional()
    """Of the .bin files that the export was given, where the user stated it."""
    bounds: dict[str, Bound] = optional({})
    """For the dynamic dimensions that have one, by their names in `shape`."""

    @property
    def picture_key(self) -> Derived:
        """The key under which a sample also holds the picture that a tensor was made from."""
        return Derived(Role.PICTURE, self.key)


class Output(Port):
    task: str | None = optional()
    """The measure by which it is compared, where the user, the metadata or the graph says so."""
    postprocess: list[PortStep] = Field(default_factory=list)
    classes: list[str] | None = optional()
    palette: list[tuple[int, int, int]] | None = optional()
    """An RGB colour for each class."""

    @property
    def score_steps(self) -> list[PortStep]:
        """The part of `postprocess` that leads to the source's own output."""
        return [step for step in self.postprocess if not isinstance(step, LabelStep)]

    @property
    def label_steps(self) -> list[LabelStep]:
        """The rest, which goes on from there to labels."""
        return [step for step in self.postprocess if isinstance(step, LabelStep)]

    @property
    def labels_key(self) -> Derived:
        """The key under which results hold what `label_steps` make."""
        return Derived(Role.LABELS, self.key)

    @property
    def scores_key(self) -> Derived | None:
        """The key under which results also hold the network's own output, where a step decides from it."""
        if any(step.decides for step in self.postprocess):
            return Derived(Role.SCORES, self.key)
        return None


class Interface(BaseModel):
    inputs: list[Input]
    outputs: list[Output]
    postprocess: list[DecodingStep] = optional([])
    """The steps from all the outputs together to the answer."""

    @property
    def answer_calls(self) -> list[Call]:
        return [call for step in self.postprocess for call in step.answer_calls()]

    @property
    def answer_key(self) -> Derived | None:
        """The key under which results hold what `postprocess` makes."""
        if not self.postprocess:
            return None
        return Derived(Role.ANSWER, str(self.answer_calls[-1].gives[0]))

    @property
    def measures(self) -> dict[Key, str]:
        """The name of the agreement measure of each result that has one."""
        measures: dict[Key, str] = {port.key: port.task for port in self.outputs if port.task}
        for port in self.outputs:
            if port.label_steps:
                measures[port.labels_key] = "labels"
        return measures


def shape_text(shape: list[Dimension] | tuple[int, ...] | None) -> str:
    if shape is None:
        return "unknown shape"
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"
