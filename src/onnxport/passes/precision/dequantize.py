"""A model that is quantised already: in the one form that NPU toolkits read, or in floats again."""

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.passes.constants import array_of, attribute, input_of, operand, tensor_of
from onnxport.passes.editor import Editor, attributes_of
from onnxport.passes.graph import is_op, remove_dead
from onnxport.processing import Array

_ELEMENTWISE = ("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "Softmax", "MatMul")
_KEEP_THE_SCALE = (
    "MaxPool",
    "Resize",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Slice",
    "Split",
    "Gather",
    "Identity",
)
_ANY_SIZE = 1 << 40
_BOUNDS_ARE_INPUTS_FROM = 11


def as_qdq(onnx: ir.Model) -> int:
    """Write each QLinear operator as its float form between DequantizeLinear and QuantizeLinear, which defines it."""
    editor = Editor(onnx)
    count = 0
    for node in list(onnx.graph):
        plain = node.op_type.removeprefix("QLinear") if node.op_type != "QGemm" else "Gemm"
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            node.domain, node.version = "", None
        elif plain != node.op_type and plain in (*_ELEMENTWISE, "Conv", "Gemm", "Concat"):
            count += _unfuse(node, plain, editor)
        elif is_op(node, *_KEEP_THE_SCALE):
            count += _move_in_floats(node, editor)
    return count


def _unfuse(node: ir.Node, plain: str, editor: Editor) -> bool:
    """Write a QLinear node as the operator `plain` between DequantizeLinear and QuantizeLinear."""
    inputs = list(node.inputs)
    bias = None
    if attribute(node, "channels_last"):
        return False
    if plain == "Concat":
        result, inputs = inputs[:2], inputs[2:]
    elif plain == "Gemm":
        inputs, bias, result = inputs[:6], input_of(node, 6), inputs[7:]
    else:
        end = 6 if plain in ("Add", "Mul", "MatMul", "Conv") else 3
        inputs, result, bias = inputs[:end], inputs[end : end + 2], input_of(node, end + 2)
    weight_axis = 0 if plain == "Conv" or attribute(node, "transB") else -1
    floats = [_dequantized(node, editor, *inputs[at : at + 3], axis=weight_axis) for at in range(0, len(inputs), 3)]
    if bias is not None:
        scales = [array_of(value) for value in (inputs[1], inputs[4])]
        if scales[0] is None or scales[1] is None:
            return False
        scale = np.float32(attribute(node, "alpha", 1)) * scales[0] * scales[1]
        # Rockchip's toolkit needs the zero point written out.
        parameters = (editor.constant(node, each) for each in (scale, np.zeros_like(scale, np.int32)))
        floats.append(_dequantized(node, editor, bias, *parameters, axis=-1))
    attributes = attributes_of(node, without=["channels_last", "opset"])
    node.domain, node.version = "", None
    if not any(result):  # QGemm may give floats.
        return editor.replace_op(node, plain, *floats, **attributes)
    return editor.replace_op(node, "QuantizeLinear", editor.add(node, plain, *floats, **attributes), *result)


def _dequantized(node: ir.Node, editor: Editor, *operands: ir.Value | None, axis: int) -> ir.Value:
    """Add a DequantizeLinear of data, scale and zero point. `axis` is for a weight with a scale for each channel."""
    data, scale = (tensor_of(value) for value in operands[:2])
    if data is None or scale is None or scale.size == 1:
        return editor.add(node, "DequantizeLinear", *operands)
    return editor.add(node, "DequantizeLinear", *operands, axis=axis % len(data.shape))


def _move_in_floats(node: ir.Node, editor: Editor) -> bool:
    """Put a node that only moves quantised values between DequantizeLinear and QuantizeLinear."""
    source = operand(node).producer()
    if source is None or not is_op(source, "QuantizeLinear") or attribute(node, "mode", "nearest") != "nearest":
        return False
    scale = tensor_of(source.inputs[1])
    if scale is None or scale.size > 1 or (is_op(node, "MaxPool") and len(node.outputs) > 1):
        return False
    node.replace_input_with(0, editor.add(node, "DequantizeLinear", node.inputs[0], *source.inputs[1:]))
    for output in node.outputs:
        whole = ir.Value(name=output.name, type=output.type, shape=output.shape)
        output.replace_all_uses_with(whole, replace_graph_outputs=True)
        output.name, output.type = editor.name(f"{whole.name}_float"), ir.TensorType(ir.DataType.FLOAT)
        node.append(ir.node("QuantizeLinear", [output, *source.inputs[1:]], outputs=[whole]))
    return True


def dequantize(onnx: ir.Model) -> int:
    """Give the weights their float values, and stop rounding the tensors between the layers."""
    as_qdq(onnx)
    editor = Editor(onnx)
    count = sum(_in_floats(node, editor) for node in editor.nodes("DequantizeLinear"))
    count += sum(_without_rounding(node, editor) for node in editor.nodes("DynamicQuantizeLinear"))
    remove_dead(onnx.graph)
    return count


def _in_floats(node: ir.Node, editor: Editor) -> bool:
    """Replace a DequantizeLinear by its float weight, or by the tensor before its QuantizeLinear."""
    source = operand(node).producer()
    scale = array_of(node.inputs[1], _ANY_SIZE)
    zero = np.uint8(0) if input_of(node, 2) is None else array_of(node.inputs[2], _ANY_SIZE)
    if scale is None or zero is None or attribute(node, "block_size"):
        return False
    if (weight := array_of(node.inputs[0], _ANY_SIZE)) is not None:
        shape = [1] * weight.ndim
        if scale.size > 1:
            shape[attribute(node, "axis", 1)] = -1
        centred = weight.astype(np.float64) - np.reshape(zero, shape).astype(np.float64)
        return editor.bypass(node, editor.constant(node, (centred * scale.reshape(shape)).astype(scale.dtype)))
    if source is None or not is_op(source, "QuantizeLinear"):
        return False
    if scale.size > 1 or tensor_of(source.inputs[0]) is not None:
        return editor.bypass(node, operand(source))
    # Quantisers leave out a Relu or a Clip, and let the range do its work.
    limits = np.iinfo(zero.dtype)
    low, high = (np.array((end - zero.item()) * scale.item(), scale.dtype) for end in (limits.min, limits.max))
    if editor.opset >= _BOUNDS_ARE_INPUTS_FROM:
        return editor.replace_op(node, "Clip", source.inputs[0], low, high)
    return editor.replace_op(node, "Clip", source.inputs[0], min=low.item(), max=high.item())


def _without_rounding(node: ir.Node, editor: Editor) -> bool:
    """Make the integer products behind a DynamicQuantizeLinear float ones.

    The float tensor stands in for the integers, at a scale of 1. The Mul after each product applies the rest.
    """
    integers, scale, _ = node.outputs
    products = integers.consumers()
    if not all(is_op(product, "ConvInteger", "MatMulInteger") for product in products):
        return False
    for product in products:
        editor.replace_op(
            product, product.op_type.removesuffix("Integer"), *_factors(product, editor), **attributes_of(product)
        )
        product.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
    scale.replace_all_uses_with(editor.constant(products[0] if products else node, np.array(1, np.float32)))
    return True


def _factors(product: ir.Node, editor: Editor) -> list[ir.Value | Array]:
    """Return the two factors of a ConvInteger or MatMulInteger as floats, less their zero points."""
    factors: list[ir.Value | Array] = []
    for index in (0, 1):
        value, zero = operand(product, index), input_of(product, index + 2)
        if (source := value.producer()) and is_op(source, "DynamicQuantizeLinear"):
            factors.append(operand(source))
        elif (weight := array_of(value, _ANY_SIZE)) is not None:
            offset = np.asarray(array_of(zero) if zero else 0, np.float32)
            by_row = is_op(product, "ConvInteger") or index == 0
            factors.append(weight - (offset.reshape(-1, *[1] * (weight.ndim - 1)) if by_row else offset))
        else:
            factor = editor.add(product, "Cast", value, to=ir.DataType.FLOAT)
            if zero:
                factor = editor.add(product, "Sub", factor, editor.add(product, "Cast", zero, to=ir.DataType.FLOAT))
            factors.append(factor)
    return factors


def _to_qdq(model: Model, job: Job) -> str | None:
    """Write integer nodes in QDQ form, and give weights their float values if no activation is quantised.

    A model whose weights alone are quantised computes in floats, so that is exact too.
    """
    changes = []
    for onnx in model.graphs.values():
        if count := as_qdq(onnx):
            changes.append(f"wrote {count} integer node(s) with QuantizeLinear and DequantizeLinear")
        quantizes_activations = any(is_op(node, "QuantizeLinear", "DynamicQuantizeLinear") for node in onnx.graph)
        if not quantizes_activations and (count := dequantize(onnx)):
            changes.append(f"gave {count} weight(s) their float values")
    return "; ".join(changes) or None


TO_QDQ = Pass("to-qdq", _to_qdq)
