"""The options for an ONNX file."""

from typing import Annotated

from onnxport.options import EXPORT_ONLY
from onnxport.options.dense import DenseOptions
from onnxport.options.targets import REWRITING


class OnnxFileOptions(DenseOptions):
    dequantize: Annotated[
        bool, REWRITING.flag("Turn a quantised ONNX file back into a float model, and export that."), EXPORT_ONLY
    ] = False
