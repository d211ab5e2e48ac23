"""The options of the sherpa-onnx target."""

from onnxport.options.targets import MetaOptions, TargetOptions
from onnxport.precision import Precision


class SherpaOptions(TargetOptions, MetaOptions):
    precisions = (Precision.FP32, Precision.FP16, Precision.INT8)
