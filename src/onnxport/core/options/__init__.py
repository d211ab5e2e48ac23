"""Every option of an export. A route says which of them it honours; any other is an error."""

from onnxport.core.options.general import (
    Precision,
    PrecisionOptions,
    TargetOptions,
    TaskOptions,
    VerifyOptions,
    is_quantized,
)
from onnxport.core.options.graph import CutOptions, ImageOptions, RewriteOptions
from onnxport.core.options.lidar import LidarOptions
from onnxport.core.options.pytorch import PytorchOptions, SegmentationOptions
from onnxport.core.options.speech import SpeechOptions

__all__ = ["Options", "Precision", "is_quantized"]


class Options(
    TargetOptions,
    TaskOptions,
    VerifyOptions,
    PrecisionOptions,
    ImageOptions,
    CutOptions,
    RewriteOptions,
    PytorchOptions,
    SegmentationOptions,
    LidarOptions,
    SpeechOptions,
):
    """The groups appear in `--help` in this order."""
