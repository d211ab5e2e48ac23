"""The options of the ncnn target."""

from onnxport.options.targets import OpsetOptions, RewriteOptions
from onnxport.precision import Precision


class NcnnOptions(RewriteOptions, OpsetOptions):
    precisions = (Precision.FP32, Precision.FP16, Precision.INT8)
