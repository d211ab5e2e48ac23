"""The files of NVIDIA's libspconv: its dialect of ONNX, and its tensor files."""

from onnxport.formats.libspconv.read import LibspconvFile, looks_like_libspconv, read_libspconv
from onnxport.formats.libspconv.tensors import read_tensor, write_tensor

__all__ = ["LibspconvFile", "looks_like_libspconv", "read_libspconv", "read_tensor", "write_tensor"]
