"""The backward pass of ONNX operators, in NumPy.

Each function takes a node, the values of its inputs, its output and the gradient there. It returns the gradients of the
leading inputs. They only weigh errors, so a few are approximate.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, tensor_of
from onnxport.processing import Array
from onnxport.quantization.gradients.steps import sum_to_shape
from onnxport.quantization.windows import Windows

Inputs = Sequence[Any]
"""An array for each input, or None for one that is left out."""
Gradients = Sequence[Array | None]
Backward = Callable[[ir.Node, Inputs, Array, Array], Gradients]


def _conv(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    data, weight = inputs[:2]
    groups = attribute(node, "group", 1)
    windows = Windows.of(node, weight.shape[2:], data.shape, output.shape)
    by_group = gradient.reshape(len(data), groups, len(weight) // groups, -1)
    kernels = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    by_tap = np.ascontiguousarray(kernels.transpose(3, 0, 2, 1))  # [taps, groups, inputs, outputs]
    whole = np.zeros((*data.shape[:2], *windows.padded_size), np.float32)
    for tap, kernel in zip(windows.taps(), by_tap, strict=True):
        share = kernel * by_group if groups == len(weight) else kernel @ by_group
        whole[tap] += share.reshape(*data.shape[:2], *output.shape[2:])
    return [whole[windows.inside]]


def _conv_transpose(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    data, weight = inputs[:2]
    groups = attribute(node, "group", 1)
    windows = Windows.of(node, weight.shape[2:], output.shape, data.shape)
    kernels = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    padded = windows.padded(gradient)
    shares = (
        np.ascontiguousarray(kernels[..., index]) @ padded[tap].reshape(len(data), groups, weight.shape[1], -1)
        for index, tap in enumerate(windows.taps())
    )
    return [np.reshape(sum(shares), data.shape)]


def _pool(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    data = inputs[0]
    windows = Windows.of(node, attribute(node, "kernel_shape"), data.shape, output.shape)
    padded = windows.padded(data, -np.inf)
    whole = np.zeros(padded.shape, np.float32)
    left = gradient.copy()
    for tap in windows.taps():
        if node.op_type == "MaxPool":
            share = left * (padded[tap] == output)
            left -= share  # Of equal values, the first takes it all.
        else:
            share = gradient / math.prod(windows.kernel)
        whole[tap] += share
    return [whole[windows.inside]]


def _reduce(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    data = inputs[0]
    if output.ndim < data.ndim:
        axes = inputs[1].tolist() if len(inputs) > 1 and inputs[1] is not None else attribute(node, "axes")
        output, gradient = (np.expand_dims(each, tuple(axes or range(data.ndim))) for each in (output, gradient))
    if "Max" in node.op_type:
        return [gradient * (data == output)]
    if node.op_type == "ReduceL2":
        return [gradient * data / output]
    count = 1 if node.op_type == "ReduceSum" else data.size // output.size
    return [np.broadcast_to(gradient / count, data.shape)]


def _matmul(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    first = np.atleast_2d(inputs[0])
    second = inputs[1][:, None] if inputs[1].ndim == 1 else inputs[1]
    gradient = gradient.reshape(*np.broadcast_shapes(first.shape[:-2], second.shape[:-2]), -1, second.shape[-1])
    found = [sum_to_shape(gradient @ second.mT, first.shape).reshape(inputs[0].shape)]
    if tensor_of(node.inputs[1]) is None:
        found.append(sum_to_shape(first.mT @ gradient, second.shape).reshape(inputs[1].shape))
    return found


def _gemm(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    found = attribute(node, "alpha", 1) * gradient @ (inputs[1] if attribute(node, "transB") else inputs[1].T)
    return [found.T if attribute(node, "transA") else found]


def _elementwise(*derivatives: Callable[..., Any]) -> Backward:
    """`derivatives` has a function for each input, of the gradient, the output and the inputs."""

    def backward(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
        return [
            sum_to_shape(derivative(gradient, output, *inputs), data.shape) if tensor_of(value) is None else None
            for derivative, value, data in zip(derivatives, node.inputs, inputs, strict=False)
        ]

    return backward


def _softmax(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    axis = attribute(node, "axis", -1)
    if node.op_type == "LogSoftmax":
        return [gradient - np.exp(output) * gradient.sum(axis, keepdims=True)]
    return [output * (gradient - (gradient * output).sum(axis, keepdims=True))]


def _batch_norm(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    factors = inputs[1] / np.sqrt(inputs[4] + attribute(node, "epsilon", 1e-5))
    return [gradient * factors.reshape(-1, *[1] * (output.ndim - 2))]


def _normalization(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    data, factors = inputs[:2]
    if node.op_type == "InstanceNormalization":
        axes, factors = tuple(range(2, data.ndim)), factors.reshape(-1, *[1] * (data.ndim - 2))
    else:
        axes = tuple(range(attribute(node, "axis", -1) % data.ndim, data.ndim))
    spread = np.sqrt(data.var(axes, keepdims=True) + attribute(node, "epsilon", 1e-5))
    unit, scaled = (data - data.mean(axes, keepdims=True)) / spread, gradient * factors
    return [(scaled - scaled.mean(axes, keepdims=True) - unit * (scaled * unit).mean(axes, keepdims=True)) / spread]


def _reshape(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    return [gradient.reshape(inputs[0].shape)]


def _transpose(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    order = attribute(node, "perm")
    return [gradient.transpose(np.argsort(order)) if order else gradient.T]


def _concat(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    axis = attribute(node, "axis")
    return np.split(gradient, np.cumsum([part.shape[axis] for part in inputs])[:-1], axis)


def _slice(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    data, starts, ends = inputs[:3]
    axes, steps = [*inputs[3:], None, None][:2]
    index = [slice(None)] * data.ndim
    for at, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[at], ends[at], 1 if steps is None else steps[at])
    whole = np.zeros(data.shape, np.float32)
    whole[tuple(index)] = gradient
    return [whole]


def _gather(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    if tensor_of(node.inputs[0]) is not None:
        return []
    whole = np.zeros(inputs[0].shape, np.float32)
    index: Any = (*[slice(None)] * (attribute(node, "axis", 0) % whole.ndim), inputs[1])
    np.add.at(whole, index, gradient)
    return [whole]


def _pad(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    data, amounts = inputs[:2]
    axes = inputs[3] if len(inputs) > 3 else None
    for axis, start in zip(range(data.ndim) if axes is None else axes, amounts, strict=False):
        gradient = gradient.take(np.arange(data.shape[axis]) + start, axis, mode="clip")
    return [gradient]


def _resize(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    """Treat every mode as nearest."""
    for axis, (before, after) in enumerate(zip(inputs[0].shape, output.shape, strict=True)):
        if before != after:
            taken = np.eye(before, dtype=np.float32)[np.arange(after) * before // after]
            gradient = np.moveaxis(np.moveaxis(gradient, axis, -1) @ taken, -1, axis)
    return [gradient]


def unknown_operator(node: ir.Node, inputs: Inputs, output: Array, gradient: Array) -> Gradients:
    """Assume that a relative error of an input, wherever it is, becomes the same relative error of the output."""
    random = np.random.default_rng(0)
    effect = float(np.linalg.norm(gradient) * np.linalg.norm(output)) / math.sqrt(max(output.size, 1))
    found: list[Array | None] = []
    for value, data in zip(node.inputs, inputs, strict=True):
        if data is None or data.dtype.kind != "f" or tensor_of(value) is not None:
            found.append(None)
        else:
            found.append(random.standard_normal(data.shape, np.float32) * (effect / (float(np.linalg.norm(data)) or 1)))
    return found


BACKWARD: Mapping[str, Backward] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Add": _elementwise(lambda g, y, a, b: g, lambda g, y, a, b: g),
    "Sub": _elementwise(lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "Mul": _elementwise(lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "Div": _elementwise(lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "Pow": _elementwise(lambda g, y, a, b: g * b * a ** (b - 1)),
    "PRelu": _elementwise(lambda g, y, a, slope: np.where(a > 0, g, g * slope)),
    "Where": _elementwise(lambda g, y, c, a, b: 0 * g, lambda g, y, c, a, b: g * c, lambda g, y, c, a, b: g * ~c),
    "Expand": _elementwise(lambda g, y, a, shape: g),
    "Neg": _elementwise(lambda g, y, a: -g),
    "Exp": _elementwise(lambda g, y, a: g * y),
    "Sqrt": _elementwise(lambda g, y, a: g / (2 * y)),
    "Erf": _elementwise(lambda g, y, a: g * np.exp(-a * a) * (2 / math.sqrt(math.pi))),
    "Softplus": _elementwise(lambda g, y, a: g * np.exp(a - y)),
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _normalization,
    "InstanceNormalization": _normalization,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "Transpose": _transpose,
    "Concat": _concat,
    "Slice": _slice,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast"), _reshape),
    **dict.fromkeys(
        ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"), _reduce
    ),
}
