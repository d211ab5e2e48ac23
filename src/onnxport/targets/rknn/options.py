"""The options of the RKNN target."""

from typing import Annotated

from pydantic import Field

from onnxport.options.declare import Pairs
from onnxport.options.targets import WRITING, ChipOptions, MetaOptions, OpsetOptions, RewriteOptions
from onnxport.precision import Precision
from onnxport.targets.rknn.chips import CHIPS


class RknnOptions(RewriteOptions, OpsetOptions, MetaOptions, ChipOptions):
    precisions = (Precision.FP16, Precision.INT8)
    chips = CHIPS

    toolkit_option: Annotated[
        Pairs,
        WRITING.flag("A setting for the vendor's toolkit, such as optimization_level=2. Repeatable.", "KEY=VALUE"),
    ] = Field({})
