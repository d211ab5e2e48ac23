"""ONNX files, read and written without ever holding all the weights."""

from onnxport.formats.onnx.read import OnnxFile, read_onnx
from onnxport.formats.onnx.tensors import FileTensor, Skeleton
from onnxport.formats.onnx.write import lowest_ir_version, write_onnx
from onnxport.formats.onnx_wire import looks_like_onnx

__all__ = [
    "FileTensor",
    "OnnxFile",
    "Skeleton",
    "looks_like_onnx",
    "lowest_ir_version",
    "read_onnx",
    "write_onnx",
]
