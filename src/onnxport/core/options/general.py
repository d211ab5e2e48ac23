"""Options that say what to write and how to check it."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from onnxport.core.options.declare import AnyCase, Files, Flag, OptionGroup, Pairs

Precision = Literal["fp32", "fp16", "int8"]


def _file_stem(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+ -]*", name):
        raise ValueError("this is a file name without a folder or a suffix")
    return name


class TargetOptions(OptionGroup):
    """What to write"""

    chip: Annotated[str | None, AnyCase, Flag("The chip to build for, such as rk3588.", "NAME")] = None
    precision: Annotated[Precision | None, AnyCase, Flag("The number format. Default: the target's own.", "FORMAT")] = (
        None
    )
    meta: Annotated[Pairs, Flag("Metadata to write into the model. Repeatable.", "KEY=VALUE")] = Field({})
    name: Annotated[str, AfterValidator(_file_stem), Flag("The stem of the model files. Default: model.", "STEM")] = (
        "model"
    )


class VerifyOptions(OptionGroup):
    """Verification"""

    samples: Annotated[
        Files, Flag("Real inputs: a file, a folder or a list file. Repeatable.", "PATH", ("--input-img",))
    ] = Field([])
    tolerance: Annotated[
        float | None,
        Field(gt=0, lt=1),
        Flag("The largest relative L2 error that passes. Default: 1e-4 in fp32, 1e-2 in fp16.", "X"),
    ] = None
    save_samples: Annotated[
        bool, Flag("Store inputs and expected outputs in the bundle, for a check on the device.")
    ] = False
    verify: Annotated[bool, Flag("Write the files without comparing them with the source.")] = True
