"""Options for networks of ordinary dense operators."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from onnxport.core.options.declare import AnyCase, Flag, Names, Numbers, OptionGroup, as_list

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


def _above_zero(values: list[float] | None) -> list[float] | None:
    if values is not None and min(values, default=0) <= 0:
        raise ValueError("every value must be above zero")
    return values


def _as_resize_mode(value: Any) -> Any:
    return value.lower().replace("_", "-").replace("centre", "center") if isinstance(value, str) else value


class ImageOptions(OptionGroup):
    """What the source network expects"""

    shape: Annotated[
        dict[str, list[PositiveInt]],
        BeforeValidator(_as_shapes),
        Flag("Fix an input's shape: 1x3x112x112, or HxW for an image model. Repeatable.", "[NAME=]SHAPE"),
    ] = Field({})
    mean: Annotated[Numbers | None, Flag("Subtracted from 0-255 pixels: one value, or one per channel.", "X[,X,X]")] = (
        None
    )
    std: Annotated[
        Numbers | None,
        AfterValidator(_above_zero),
        Flag("What the pixels are then divided by: one value, or one per channel.", "X[,X,X]"),
    ] = None
    channel_order: Annotated[Literal["rgb", "bgr"] | None, AnyCase, Flag("rgb (the default) or bgr.", "ORDER")] = None

    resize: Annotated[
        ResizeMode | None,
        BeforeValidator(_as_resize_mode),
        Flag(
            "How a picture gets the input's size: stretch (the default), letterbox, letterbox-corner or center-crop.",
            "MODE",
        ),
    ] = None
    pad_value: Annotated[
        int | None, Field(ge=0, le=255), Flag("The grey level of a letterbox's padding. Default: 114.", "N")
    ] = None


class CutOptions(OptionGroup):
    """Cutting"""

    inputs: Annotated[Names, Flag("Start the graph at this tensor. Repeatable.", "NAME")] = Field([])
    outputs: Annotated[Names, Flag("End the graph at this tensor. Repeatable.", "NAME")] = Field([])
    cut_l2_norm: Annotated[
        bool, Flag("Remove a trailing L2 normalisation. With --outputs, that names the tensor before it.")
    ] = False


class RewriteOptions(OptionGroup):
    """Graph rewriting"""

    opset: Annotated[
        int | None, Field(ge=11), Flag("The ONNX opset to write, from 11 up.", "N", ("--opset-version",))
    ] = None
    bake_normalization: Annotated[
        bool, Flag("Move the mean and std into the graph.", aliases=("--normalization-in-onnx",))
    ] = False
    dequantize: Annotated[bool, Flag("Turn a quantised ONNX file back into a float model, and export that.")] = False
    simplify: Annotated[bool, Flag("Leave the graph as the source has it.")] = True
    skip_pass: Annotated[Names, Flag("Leave out one simplifying pass. Repeatable.", "NAME")] = Field([])
