"""Matrix products with 8-bit weights, quantised one at a time as they are written.

onnxruntime's own quantiser holds the whole model several times over. The weights are unsigned, with 128 for zero,
because its signed kernels overflow on x86 processors without VNNI.
"""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, input_of, operand, tensor_of
from onnxport.passes.editor import Editor
from onnxport.processing import Array

_ZERO = 128
_MIN_WEIGHT_SIZE = 1024


def quantize_products(model: ir.Model, *, weights_only: bool = False) -> int:
    """Quantise the weight of each large Gemm and MatMul, with a scale for each output channel, and return their count.

    Unless `weights_only`, the other factor is quantised at run time.
    """
    editor = Editor(model)
    count = 0
    inputs: dict[ir.Value, tuple[ir.Value, ...]] = {}
    for node in editor.nodes("Gemm", "MatMul"):
        weight = tensor_of(node.inputs[1])
        if weight is None or node.graph is not model.graph or not _is_plain(node, weight):
            continue
        quantized, scales = _quantized(weight, transposed=bool(attribute(node, "transB", 0)))
        x, bias = operand(node), input_of(node, 2)
        if weights_only:
            restored = editor.add(
                node, "DequantizeLinear", quantized, scales, np.full(len(scales), _ZERO, np.uint8), axis=1
            )
            editor.replace_op(node, node.op_type, x, restored, bias)
        else:
            if x not in inputs:
                inputs[x] = _quantized_at_run_time(x, node, editor)
            values, scale, zero = inputs[x]
            # onnxruntime fuses exactly this sequence into one kernel.
            product = editor.add(node, "MatMulInteger", values, quantized, zero, np.array(_ZERO, np.uint8))
            factors = (editor.add(node, "Cast", product, to=ir.DataType.FLOAT), editor.add(node, "Mul", scale, scales))
            if bias is None:
                editor.replace_op(node, "Mul", *factors)
            else:
                editor.replace_op(node, "Add", editor.add(node, "Mul", *factors), bias)
        count += 1
    return count


def _is_plain(node: ir.Node, weight: ir.TensorProtocol) -> bool:
    settings = (attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0))
    is_matrix = len(weight.shape) == 2 and weight.dtype == ir.DataType.FLOAT
    return is_matrix and weight.size >= _MIN_WEIGHT_SIZE and settings == (1, 1, 0)


def _quantized(weight: ir.TensorProtocol, *, transposed: bool) -> tuple[ir.TensorProtocol, Array]:
    """The weight as [inputs, outputs], and the scale of each output."""
    largest = np.abs(weight.numpy()).max(axis=1 if transposed else 0)
    scales = np.where(largest > 0, largest / 127, 1).astype(np.float32)

    def compute() -> ir.TensorProtocol:
        levels = (np.rint(weight.numpy() / (scales[:, None] if transposed else scales)) + _ZERO).astype(np.uint8)
        return ir.Tensor(np.ascontiguousarray(levels.T) if transposed else levels)

    shape = weight.shape.numpy()
    return ir.LazyTensor(compute, ir.DataType.UINT8, ir.Shape(shape[::-1] if transposed else shape)), scales


def _quantized_at_run_time(x: ir.Value, reader: ir.Node, editor: Editor) -> tuple[ir.Value, ...]:
    outputs = [ir.Value(name=editor.name(f"{x.name}_{part}")) for part in ("quantized", "scale", "zero")]
    reader.prepend(ir.node("DynamicQuantizeLinear", [x], outputs=outputs, name=editor.name(f"{x.name}_quantize")))
    return tuple(outputs)
