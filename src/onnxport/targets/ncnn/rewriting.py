"""The passes that bring a graph into the forms that pnnx converts. Each is exact."""

import math
import sys

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import (
    array_of,
    attribute,
    input_of,
    integers,
    operand,
    size_along,
    static_shape,
    tensor_of,
)
from onnxport.passes.editor import Editor, Rule, attributes_of
from onnxport.passes.graph import is_op

_SPLIT_IS_AN_INPUT = 13
_SOFTMAX_HAS_ONE_AXIS = 13
_LARGEST_TRIED_INDEX = 10


def _strided_slice(node: ir.Node, editor: Editor) -> bool:
    """Write a Slice with a step, as in YOLO's Focus layer, as a crop and a pool of one pixel.

    ncnn's Crop has no step.
    """
    x, starts, steps = operand(node), integers(node, "starts", 1), integers(node, "steps", 4)
    shape = static_shape(x)
    if not starts or not steps or max(steps) == 1 or min(steps) < 1 or not shape or len(shape) != 4:
        return False
    axes = integers(node, "axes", 3, list(range(len(starts))))
    strides = dict(zip((axis % 4 for axis in axes or ()), steps, strict=False))
    if not strides or x.dtype != ir.DataType.FLOAT or max(strides.get(0, 1), strides.get(1, 1)) > 1:
        return False
    window = editor.add(node, "Slice", *node.inputs[:4], np.ones(len(steps), np.int64))
    return editor.replace_op(
        node, "MaxPool", window, kernel_shape=[1, 1], strides=[strides.get(2, 1), strides.get(3, 1)]
    )


def _plain_gemm(node: ir.Node, editor: Editor) -> bool:
    """Write a Gemm as a linear layer: weights by rows, a vector for a bias, and no factors.

    pnnx gets no other form right.
    """
    weight, shape = array_of(input_of(node, 1), sys.maxsize), static_shape(node.outputs[0])
    bias = array_of(input_of(node, 2), sys.maxsize) if input_of(node, 2) else np.zeros((), np.float32)
    if weight is None or bias is None or not shape or attribute(node, "transA", 0) or bias.shape[:-1] not in ((), (1,)):
        return False
    alpha, beta, by_rows = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0), attribute(node, "transB", 0)
    if (alpha, beta, by_rows, bias.shape) == (1, 1, 1, (shape[1],)):
        return False
    rows = np.ascontiguousarray(alpha * (weight if by_rows else weight.T))
    vector = np.ascontiguousarray(np.broadcast_to(beta * bias, (1, shape[1]))[0])
    return editor.replace_op(node, "Gemm", operand(node), rows, vector, transB=1)


def _explicit_pads(node: ir.Node, editor: Editor) -> bool:
    """Write out the padding of a pool, since pnnx ignores its auto_pad."""
    mode, before, after = attribute(node, "auto_pad", ""), static_shape(operand(node)), static_shape(node.outputs[0])
    if not mode.startswith("SAME") or not before or not after or max(attribute(node, "dilations", [1])) > 1:
        return False
    kernel = attribute(node, "kernel_shape")
    sizes = zip(before[2:], after[2:], kernel, attribute(node, "strides", [1] * len(kernel)), strict=True)
    totals = [max((made - 1) * stride + window - given, 0) for given, made, window, stride in sizes]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    settings = attributes_of(node, without=("auto_pad", "ceil_mode", "pads"))
    return editor.replace_op(
        node, node.op_type, operand(node), pads=less + more if mode == "SAME_UPPER" else more + less, **settings
    )


def _embedding(node: ir.Node, editor: Editor) -> bool:
    """Write a Gather from a table in the form that pnnx takes for an embedding.

    pnnx knows a look-up only without an axis. It tries random indices, and crashes if a short table lacks one.
    """
    table, is_fed = tensor_of(operand(node)), operand(node, 1).is_graph_input()
    if table is None or len(table.shape) != 2 or attribute(node, "axis", 0) or not is_fed:
        return False
    if (lacking := _LARGEST_TRIED_INDEX + 1 - table.shape.numpy()[0]) > 0:
        return editor.replace_op(node, "Gather", np.pad(table.numpy(), ((0, lacking), (0, 0))), operand(node, 1))
    return node.attributes.pop("axis", None) is not None


def _explicit_split(node: ir.Node, editor: Editor) -> bool:
    """Give a Split the sizes of its parts.

    pnnx writes a Split into equal parts without their sizes, and ncnn crashes on that.
    """
    axis = attribute(node, "axis", 0)
    sizes = [size_along(part, axis) for part in node.outputs]
    if integers(node, "split", 1) or None in sizes:
        return False
    if editor.opset < _SPLIT_IS_AN_INPUT:
        return editor.replace_op(node, "Split", operand(node), axis=axis, split=sizes)
    return editor.replace_op(node, "Split", operand(node), np.array(sizes, np.int64), axis=axis)


def _reduce_two_axes(node: ir.Node, editor: Editor) -> bool:
    """Give a sum or a mean over one axis a second axis of size 1.

    pnnx loses the axis if it is the only one, and is an input of the node.
    """
    axes, before, after = integers(node, "axes", 1), static_shape(operand(node)), static_shape(node.outputs[0])
    if "axes" in node.attributes or not axes or len(axes) > 1 or not before or not after:
        return False
    axis = axes[0] % len(before)
    if axis == 0:
        return False
    folded = [before[0], math.prod(before[1:axis]), before[axis], 1, math.prod(before[axis + 1 :])]
    reshaped = editor.add(node, "Reshape", operand(node), np.array(folded))
    reduced = editor.add(node, node.op_type, reshaped, np.array([2, 3]), keepdims=1)
    return editor.replace_op(node, "Reshape", reduced, np.array(after))


def _batch_first_product(node: ir.Node, editor: Editor) -> bool:
    """Put the batch first again, where a converter from TensorFlow has moved it for the product of an attention.

    pnnx takes another axis for the batch then, and leaves the softmax out. `node` ends the part that is moved.
    """
    between, product = list[ir.Node](), operand(node).producer()
    while product and _ignores_the_order_of_axes(product, editor):
        between.insert(0, product)
        product = operand(product).producer()
    shape, last = static_shape(node.outputs[0]), attribute(node, "perm", [])
    if not (product and shape and is_op(product, "MatMul")):
        return False
    first, second = operand(product), operand(product, 1)
    rows, columns = static_shape(first) or [], static_shape(second) or []
    left, right = first.producer(), second.producer()
    if not (left and right and len(rows) == len(columns) == 4):
        return False
    of_left, of_right = (attribute(each, "perm", [1] * 4) for each in (left, right))
    if of_left[2] == 0 and rows[2] == 1 and is_op(right, "Reshape") and columns[:2] == [rows[0], 1]:
        order = [1, 2, 0, 3]  # [heads, N, 1, C] x [heads, 1, C, M]
        first = editor.add(node, "Transpose", operand(left), perm=[0, *of_left[:2], of_left[3]])
        second = editor.add(node, "Reshape", operand(right), np.array([1, rows[0], *columns[2:]]))
    elif of_right[3] == 0 and rows[0] == columns[3] == 1 and last:
        order = [3, 1, 2, 0]  # [1, heads, N, C] x [M, heads, C, 1]
        second = editor.add(node, "Transpose", operand(right), perm=[0, *of_right[1:3], of_right[0]])
    else:
        return False
    result = editor.add(node, "MatMul", first, second)
    for each in between:
        settings = {"axis": order[attribute(each, "axis", -1)]} if is_op(each, "Softmax") else {}
        result = editor.add(node, each.op_type, result, *each.inputs[1:], **settings)
    if is_op(node, "Reshape"):
        return editor.replace_op(node, "Reshape", result, np.array(shape))
    return editor.replace_op(node, "Transpose", result, perm=[order[axis] for axis in last or (3, 2, 1, 0)])


def _ignores_the_order_of_axes(node: ir.Node, editor: Editor) -> bool:
    if is_op(node, "Softmax"):
        return editor.opset >= _SOFTMAX_HAS_ONE_AXIS
    return is_op(node, "Mul") and static_shape(operand(node, 1)) == []


QUIRKS = (
    Rule(
        "batch-first-products",
        ("Reshape", "Transpose"),
        _batch_first_product,
        "moved the batch to the front in {} MatMul",
    ),
    Rule("reduce-two-axes", ("ReduceSum", "ReduceMean"), _reduce_two_axes, "gave {} reduction(s) a second axis"),
    Rule("explicit-split", ("Split",), _explicit_split, "wrote out the sizes of {} Split"),
    Rule("strided-slices", ("Slice",), _strided_slice, "wrote {} Slice with a step as a crop and a pool"),
    Rule("plain-gemm", ("Gemm",), _plain_gemm, "wrote {} Gemm as a linear layer"),
    Rule("explicit-pads", ("MaxPool", "AveragePool"), _explicit_pads, "wrote out the padding of {} pool(s)"),
    Rule("embeddings", ("Gather",), _embedding, "wrote {} Gather as an embedding"),
)
