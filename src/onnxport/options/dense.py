"""What the sources and the tasks share: how a network takes its input, where it is cut, and what its answer is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from onnxport.options.declare import (
    EXPORT_ONLY,
    NOT_A_KEYWORD,
    AnyCase,
    File,
    Names,
    Numbers,
    Options,
    Pairs,
    Section,
    as_list,
)
from onnxport.options.general import TASK_SECTION, Measure

INPUT = Section("What the source network expects", 5)
CUTTING = Section("Cutting", 6)
STREAMS = Section("Models with state", 6)
UNNAMED = ""
ResizeMode = Literal["stretch", "letterbox", "letterbox-corner", "center-crop"]
DEFAULT_PAD_VALUE = 114


def _as_shapes(value: Any) -> Any:
    if not isinstance(value, Mapping):
        entries = list(as_list(value))
        if entries and all(isinstance(entry, int) for entry in entries):
            return {UNNAMED: entries}
        value = dict(str(entry).rpartition("=")[::2] for entry in entries)
        if len(value) < len(entries):
            raise ValueError("one input has two shapes; write each as NAME=1x3x112x112")
    return {
        name: re.split(r"\s*[xX,*]\s*", sizes.strip("[]() ")) if isinstance(sizes, str) else sizes
        for name, sizes in value.items()
    }


def _as_entries(value: Any) -> Any:
    return [f"{key}={each}" for key, each in value.items()] if isinstance(value, Mapping) else as_list(value)


def _above_zero(values: list[float] | None) -> list[float] | None:
    if values is not None and min(values, default=0) <= 0:
        raise ValueError("every value must be above zero")
    return values


def _as_resize_mode(value: Any) -> Any:
    return value.lower().replace("_", "-").replace("centre", "center") if isinstance(value, str) else value


Shapes = Annotated[
    dict[str, list[PositiveInt]],
    BeforeValidator(_as_shapes),
    INPUT.flag("Fix an input's shape: 1x3x112x112, or HxW for an image model. Repeatable.", "[NAME=]SHAPE"),
]
Outputs = Annotated[Names, CUTTING.flag("End the graph at this tensor. Repeatable.", "NAME")]
CutL2Norm = Annotated[
    bool,
    CUTTING.flag("Remove a trailing L2 normalisation. With --outputs, that names the tensor before it."),
    EXPORT_ONLY,
]
Classes = Annotated[File | None, TASK_SECTION.flag("The names of the classes: one a line, or YAML or JSON.", "FILE")]


class ShapeOptions(Options):
    shape: Shapes = Field({})


class NormalizationOptions(Options):
    mean: Annotated[
        Numbers | None, INPUT.flag("Subtracted from 0-255 pixels: one value, or one per channel.", "X[,X,X]")
    ] = None
    std: Annotated[
        Numbers | None,
        AfterValidator(_above_zero),
        INPUT.flag("What the pixels are then divided by: one value, or one per channel.", "X[,X,X]"),
    ] = None
    channel_order: Annotated[
        Literal["rgb", "bgr"] | None, AnyCase, INPUT.flag("rgb (the default) or bgr.", "ORDER")
    ] = None
    resize: Annotated[
        ResizeMode | None,
        BeforeValidator(_as_resize_mode),
        INPUT.flag(
            "How a picture gets the input's size: stretch (the default), letterbox, letterbox-corner or center-crop.",
            "MODE",
        ),
    ] = None


class ImageOptions(NormalizationOptions):
    pad_value: Annotated[
        int | None, Field(ge=0, le=255), INPUT.flag("The grey level of a letterbox's padding. Default: 114.", "N")
    ] = None


class BoxOptions(Options):
    score_threshold: Annotated[
        float | None,
        Field(ge=0, lt=1),
        TASK_SECTION.flag("The score above which a box counts. Default: the family's.", "X"),
    ] = None
    iou_threshold: Annotated[
        float | None,
        Field(gt=0, le=1),
        TASK_SECTION.flag("The overlap above which NMS drops a box. Default: the family's.", "X"),
    ] = None


@dataclass(frozen=True)
class NamedTask:
    """The task that the user asked for, with --task or with an option that only this task takes."""

    name: str
    flags: tuple[str, ...]
    """Those that ask for it, as the user would type them."""
    options: Options
    """Of the class that the task declares."""


class SourceOptions(Options):
    named_task: Annotated[NamedTask | None, NOT_A_KEYWORD] = None

    @property
    def task_name(self) -> str | None:
        return self.named_task.name if self.named_task else None


class AnyTaskOptions(SourceOptions, ShapeOptions, ImageOptions):
    """For a network of ordinary operators. Its source also takes the options of every task."""

    classes: Classes = None
    measure: Measure = None
    inputs: Annotated[Names, CUTTING.flag("Start the graph at this tensor. Repeatable.", "NAME")] = Field([])
    outputs: Outputs = Field([])


class StreamOptions(Options):
    state: Annotated[
        list[str],
        BeforeValidator(_as_entries),
        STREAMS.flag("Feed an output back to an input. auto pairs them by their names. Repeatable.", "IN=OUT"),
    ] = Field([])
    sample_rate: Annotated[
        int | None, Field(ge=1000, le=384_000), STREAMS.flag("The rate at which the model takes audio.", "HZ")
    ] = None
    chunk: Annotated[
        int | None, Field(gt=0, le=1 << 24), STREAMS.flag("The number of new audio samples in each step.", "N")
    ] = None
    context: Annotated[
        int | None, Field(ge=0, le=1 << 24), STREAMS.flag("The number of earlier samples that come before those.", "N")
    ] = None


class DenseOptions(AnyTaskOptions, StreamOptions):
    constant: Annotated[
        Pairs, INPUT.flag("Fix an input that is a setting, and make it part of the graph. Repeatable.", "NAME=VALUE")
    ] = Field({})
    cut_l2_norm: CutL2Norm = False

    @property
    def cut_outputs(self) -> list[str]:
        """Where the graph is to end. With --cut-l2-norm, --outputs names the tensor before the norm instead."""
        return [] if self.cut_l2_norm else self.outputs

    @property
    def is_cut(self) -> bool:
        return bool(self.inputs or self.cut_outputs)
