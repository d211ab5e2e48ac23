"""Every option of an export. A route says which of them it honours; any other is an error."""

from onnxport.core.options.general import Precision, TargetOptions, VerifyOptions
from onnxport.core.options.graph import CutOptions, ImageOptions

__all__ = ["Options", "Precision"]


class Options(TargetOptions, VerifyOptions, ImageOptions, CutOptions):
    """The groups appear in `--help` in this order."""
