"""The options of the ONNX target."""

from onnxport.options.targets import MetaOptions, OpsetOptions, RewriteOptions
from onnxport.precision import Precision


class OnnxOptions(RewriteOptions, OpsetOptions, MetaOptions):
    precisions = (Precision.FP32, Precision.FP16, Precision.INT8)
