"""The options of the RKNN target."""

from onnxport.options.targets import ChipOptions, MetaOptions, OpsetOptions, RewriteOptions, ToolkitOptions
from onnxport.precision import Precision
from onnxport.targets.rknn.chips import CHIPS


class RknnOptions(RewriteOptions, OpsetOptions, MetaOptions, ChipOptions, ToolkitOptions):
    precisions = (Precision.FP16, Precision.INT8)
    chips = CHIPS
