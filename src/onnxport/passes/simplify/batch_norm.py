"""BatchNormalization into the Conv, ConvTranspose, Gemm or BatchNormalization that only it reads."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute
from onnxport.passes.editor import Editor, Rule, sole_producer
from onnxport.passes.simplify.affine import LAYERS, absorb, as_layer, is_inference_norm


def _fuse_batch_norm(node: ir.Node, editor: Editor) -> bool:
    """Fold a BatchNormalization into the Conv, ConvTranspose, Gemm or BatchNormalization that only it reads."""
    layer = as_layer(sole_producer(node, 0, *LAYERS))
    if layer is None or not is_inference_norm(node):
        return False
    found = [array for value in node.inputs[1:] if (array := array_of(value)) is not None]
    if [array.shape for array in found] != [(layer.channels,)] * 4:
        return False
    gain, bias, mean, variance = (array.astype(np.float64) for array in found)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return absorb(layer, node, scale, bias - mean * scale, editor)


FUSE_BATCH_NORM = Rule("fuse-batch-norm", ("BatchNormalization",), _fuse_batch_norm, "folded {} into the layer before")
