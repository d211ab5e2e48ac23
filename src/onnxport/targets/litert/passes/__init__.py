"""The rewrites before conversion. They come before the quantiser too, so that it rounds what LiteRT computes."""

from onnxport.targets.litert.passes.activations import FUSE_ACTIVATIONS
from onnxport.targets.litert.passes.layers import BATCH_NORM, EINSUM, GEMM, GROUPED_TRANSPOSED_CONV, LINEAR
from onnxport.targets.litert.passes.recurrent import UNROLL
from onnxport.targets.litert.passes.resizing import RESIZE

LOWERING = (FUSE_ACTIVATIONS, UNROLL, EINSUM, GEMM, LINEAR, BATCH_NORM, GROUPED_TRANSPOSED_CONV, RESIZE)
