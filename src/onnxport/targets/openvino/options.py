"""The options of the OpenVINO target."""

from onnxport.options.targets import OpsetOptions, RewriteOptions
from onnxport.precision import Precision


class OpenvinoOptions(RewriteOptions, OpsetOptions):
    precisions = (Precision.FP32, Precision.FP16, Precision.INT8)
