"""Layers in the forms that LiteRT has kernels for."""

import math
import sys

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, operand, static_shape, tensor_of
from onnxport.passes.editor import Editor, Rule, attributes_of, sole_producer
from onnxport.passes.graph import is_used
from onnxport.passes.opset.decompose import number


def reshaped(node: ir.Node, editor: Editor, value: ir.Value, *shape: int) -> ir.Value:
    return editor.add(node, "Reshape", value, np.array(shape, np.int64))


def _gemm(node: ir.Node, editor: Editor) -> bool:
    """Take apart a Gemm that is more than a linear layer."""
    alpha, beta, bias = attribute(node, "alpha", 1), attribute(node, "beta", 1), input_of(node, 2)
    has_plain_bias = bias is None or ((tensor := tensor_of(bias)) is not None and math.prod(tensor.shape[:-1]) == 1)  # type: ignore[arg-type]
    is_quantized = any(
        each and (made := each.producer()) and made.op_type == "DequantizeLinear" for each in node.inputs
    )
    has_weights = is_quantized or (tensor_of(node.inputs[1]) is not None and has_plain_bias)
    if has_weights and (alpha, beta) == (1, 1) and not attribute(node, "transA"):
        return False
    factors = [
        editor.add(node, "Transpose", value, perm=[1, 0]) if attribute(node, flag) else value
        for value, flag in zip(node.inputs, ("transA", "transB"), strict=False)
    ]
    result = editor.add(node, "MatMul", *factors)
    if alpha != 1:
        result = editor.add(node, "Mul", result, number(alpha, operand(node)))
    if bias:
        result = editor.add(
            node, "Add", result, bias if beta == 1 else editor.add(node, "Mul", bias, number(beta, bias))
        )
    return editor.replace_with_producer(node, result)


def _linear(add: ir.Node, editor: Editor) -> bool:
    """Write a MatMul and its bias as one Gemm, so that int8 does not round between the two."""
    for index in (0, 1):
        product, bias = sole_producer(add, index, "MatMul"), array_of(add.inputs[1 - index], sys.maxsize)
        weights, shape = tensor_of(product.inputs[1] if product else None), static_shape(add.outputs[0])
        if not product or weights is None or bias is None or not shape or len(weights.shape) != 2:
            continue
        if bias.shape == (weights.shape[1],) and weights.dtype == ir.DataType.FLOAT:
            rows = reshaped(add, editor, operand(product), -1, weights.shape.numpy()[0])
            layer = editor.add(add, "Gemm", rows, product.inputs[1], add.inputs[1 - index])
            layer.producer().name = product.name  # type: ignore[union-attr]
            return editor.replace_op(add, "Reshape", layer, np.array(shape, np.int64))
    return False


def _batch_norm(node: ir.Node, editor: Editor) -> bool:
    """On maps, it becomes a depthwise convolution, whose int8 weights have a scale for each channel."""
    arrays = [array for value in node.inputs[1:] if (array := array_of(value, sys.maxsize)) is not None]
    shape = static_shape(operand(node))
    if len(arrays) < 4 or not shape or attribute(node, "training_mode") or any(map(is_used, node.outputs[1:])):
        return False
    scale, bias, mean, variance = (array.astype(np.float64) for array in arrays)
    factors = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    factors, offsets = factors.astype(arrays[0].dtype), (bias - mean * factors).astype(arrays[0].dtype)
    ones = [1] * (len(shape) - 2)
    node.resize_outputs(1)
    if len(shape) in (3, 4):
        return editor.replace_op(node, "Conv", operand(node), factors.reshape(-1, 1, *ones), offsets, group=shape[1])
    product = editor.add(node, "Mul", operand(node), factors.reshape(-1, *ones))
    return editor.replace_op(node, "Add", product, offsets.reshape(-1, *ones))


def _grouped_transposed_conv(node: ir.Node, editor: Editor) -> bool:
    """LiteRT's has no groups, so zeros stand between the channels of different groups."""
    groups, weights = attribute(node, "group", 1), array_of(node.inputs[1], sys.maxsize)
    if groups == 1 or weights is None:
        return False
    by_group = weights.reshape(groups, -1, *weights.shape[1:])
    dense = np.einsum("gio...,gh->giho...", by_group, np.eye(groups, dtype=weights.dtype))
    dense = dense.reshape(len(weights), -1, *weights.shape[2:])
    others = attributes_of(node, without=["group"])
    return editor.replace_op(node, "ConvTranspose", operand(node), dense, input_of(node, 2), **others)


def _einsum(node: ir.Node, editor: Editor) -> bool:
    """Write a product of two tensors as a MatMul, unless an index is repeated or summed within one of them."""
    equation = attribute(node, "equation").replace(" ", "")
    shapes = [shape for value in node.inputs if (shape := static_shape(value))]
    if len(node.inputs) != 2 or len(shapes) != 2 or "->" not in equation:
        return False
    terms = equation.replace("->", ",").split(",")
    hidden = len(shapes[0]) - len(terms[0].replace("...", ""))
    left, right, result = (term.replace("...", "0123456789"[:hidden]) for term in terms)
    batch = [index for index in result if index in left and index in right]
    rows, columns = ([index for index in result if index not in other] for other in (right, left))
    summed = [index for index in left if index not in result]
    sizes = dict(zip(left + right, shapes[0] + shapes[1], strict=False))
    factors = ((left, (batch, rows, summed)), (right, (batch, summed, columns)))
    for (term, groups), shape in zip(factors, shapes, strict=True):
        if sorted(term) != sorted(index for group in groups for index in group) or len(set(term)) < len(term):
            return False
        if [sizes.get(index) for index in term] != shape:
            return False
    matrices = []
    for value, (term, groups) in zip(node.inputs, factors, strict=True):
        ordered = editor.add(node, "Transpose", value, perm=[term.index(index) for group in groups for index in group])
        matrices.append(reshaped(node, editor, ordered, *(math.prod(sizes[i] for i in group) for group in groups)))
    order = [*batch, *rows, *columns]
    product = reshaped(node, editor, editor.add(node, "MatMul", *matrices), *(sizes[index] for index in order))
    if list(result) == order:
        return editor.replace_with_producer(node, product)
    return editor.replace_op(node, "Transpose", product, perm=[order.index(index) for index in result])


GEMM = Rule("plain-gemm", ("Gemm",), _gemm, "wrote {} Gemm node(s) with MatMul")
LINEAR = Rule("linear-layers", ("Add",), _linear, "joined {} matrix product(s) with their bias")
BATCH_NORM = Rule("batch-norm", ("BatchNormalization",), _batch_norm, "wrote {} as a scale and a shift")
GROUPED_TRANSPOSED_CONV = Rule(
    "transposed-conv-groups", ("ConvTranspose",), _grouped_transposed_conv, "wrote {} without groups"
)
EINSUM = Rule("einsum", ("Einsum",), _einsum, "wrote {} with MatMul")
