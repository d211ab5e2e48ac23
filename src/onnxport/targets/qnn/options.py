"""The options of the QNN target."""

from onnxport.options.targets import ChipOptions, RewriteOptions
from onnxport.precision import Precision
from onnxport.targets.qnn.chips import CHIPS


class QnnOptions(RewriteOptions, ChipOptions):
    precisions = (Precision.FP16, Precision.W8A16, Precision.W8A8)
    chips = CHIPS
