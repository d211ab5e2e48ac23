"""The options that several targets share."""

import re
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from onnxport.options.declare import EXPORT_ONLY, AnyCase, Names, Options, Pairs, Section
from onnxport.options.general import PrecisionOptions
from onnxport.precision import Precision

WRITING = Section("What to write", 1)
REWRITING = Section("Graph rewriting", 7)


def _file_stem(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+ -]*", name):
        raise ValueError("this is a file name without a folder or a suffix")
    return name


class TargetOptions(PrecisionOptions):
    """What a target's options start from. The class attributes are also what the shell completes."""

    precisions: ClassVar[tuple[Precision, ...]] = (Precision.FP32,)
    """The number formats that the target builds. The first is the default."""
    chips: ClassVar[tuple[str, ...]] = ()


class ChipOptions(Options):
    chip: Annotated[
        str | None, AnyCase, WRITING.flag("The chip, such as rk3588. `check` takes several, with commas.", "NAME")
    ] = None


class ToolkitOptions(Options):
    toolkit_option: Annotated[
        Pairs,
        WRITING.flag("A setting for the vendor's toolkit, such as optimization_level=2. Repeatable.", "KEY=VALUE"),
    ] = Field({})


class NameOptions(Options):
    name: Annotated[
        str,
        AfterValidator(_file_stem),
        WRITING.flag("The stem of the model files. Default: model.", "STEM"),
        EXPORT_ONLY,
    ] = "model"


class MetaOptions(Options):
    meta: Annotated[Pairs, WRITING.flag("Metadata to write into the model. Repeatable.", "KEY=VALUE"), EXPORT_ONLY] = (
        Field({})
    )


class OpsetOptions(Options):
    opset: Annotated[
        int | None,
        Field(ge=11),
        REWRITING.flag("The ONNX opset to write, from 11 up.", "N", ("--opset-version",)),
        EXPORT_ONLY,
    ] = None


class RewriteOptions(TargetOptions, NameOptions):
    """For a target that starts from a graph of standard ONNX."""

    bake_normalization: Annotated[
        bool,
        REWRITING.flag("Move the mean and std into the graph.", aliases=("--normalization-in-onnx",)),
        EXPORT_ONLY,
    ] = False
    simplify: Annotated[bool, REWRITING.flag("Leave the graph as the source has it."), EXPORT_ONLY] = True
    skip_pass: Annotated[Names, REWRITING.flag("Leave out one simplifying pass. Repeatable.", "NAME"), EXPORT_ONLY] = (
        Field([])
    )
