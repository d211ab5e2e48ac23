"""Activation functions."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import operand
from onnxport.passes.graph import is_op
from onnxport.targets.litert.graph import Grid, Operator, Tensor, compute, made_by, reshape
from onnxport.targets.litert.operators.arithmetic import apply
from onnxport.targets.litert.site import Converter, Site
from onnxport.targets.litert.views import FUSES_ACTIVATION, View, elementwise, number

RELU, RELU_N1_TO_1, RELU6 = 1, 2, 3
_FUSED: dict[tuple[float, float], tuple[str, int]] = {
    (0, math.inf): ("RELU", RELU),
    (-1, 1): ("RELU_N1_TO_1", RELU_N1_TO_1),
    (0, 6): ("RELU6", RELU6),
}
_LAYERS = ("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
PROBABILITIES = Grid(1 / 256, -128)
FIXED_GRIDS = {"Sigmoid": PROBABILITIES, "Tanh": Grid(1 / 128, 0), "LogSoftmax": Grid(1 / 16, 127)}
"""The int8 kernels of these operators write on no other grid."""
_FINE_PROBABILITIES = Grid(2**-16, -(2**15))
_ERF = (0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592))
"""Abramowitz and Stegun's formula 7.1.26, with an error below 1.5e-7."""


def is_never_negative(tensor: Tensor) -> bool:
    if tensor.grid:
        return tensor.grid.zero_point == -128
    return bool(tensor.producer and tensor.producer.options.get("fusedActivationFunction") in (RELU, RELU6))


def _has_one_reader(value: ir.Value) -> bool:
    """Whether only one node reads the tensor that holds this value."""
    node = value.producer()
    if node is None or len(value.uses()) > 1 or value.is_graph_output():
        return False
    if is_op(node, "QuantizeLinear", "DequantizeLinear", "Reshape", "Transpose"):
        return _has_one_reader(operand(node))
    return is_op(node, "Add", "Conv", "Div", "Gemm", "MatMul", "Mul", "Sub")


def _with_activation(tensor: Tensor, activation: int, grid: Grid | None) -> Tensor | None:
    """Return the tensor from a copy of its operator that applies the activation itself, if the operator can."""
    if reshaping := made_by(tensor, "RESHAPE"):
        fused = _with_activation(reshaping.inputs[0], activation, grid)
        return fused and reshape(fused, tensor.shape)
    operator = made_by(tensor, *_LAYERS, *FUSES_ACTIVATION)
    if operator is None or operator.options["fusedActivationFunction"] or not (grid or tensor.dtype == np.float32):
        return None
    options = operator.options | {"fusedActivationFunction": activation}
    return replace(operator, options=options, outputs=[]).output(tensor.shape, tensor.dtype, grid)


def _clamp(site: Site, low: float, high: float) -> View:
    view, grid = site.operand(), site.grid
    if (low, high) in _FUSED and (grid or view.tensor.dtype == np.float32):
        code, activation = _FUSED[low, high]
        fused = _has_one_reader(operand(site.node)) and _with_activation(view.tensor, activation, grid)
        return view.holding(fused or compute(code, [view.tensor], view.tensor.shape, grid))
    view = view.on_grid(grid)
    for code, bound, end in (("MAXIMUM", low, -128), ("MINIMUM", high, 127)):
        if math.isfinite(bound) and not (grid and grid.levels(bound) == end):
            view = apply(code, view, number(bound, view).on_grid(grid), grid=grid)
    return view


def _clip(site: Site) -> View:
    if all(site.is_constant(index) for index in (1, 2) if site.has(index)):
        bounds = (site.array(i, "bound").item() if site.has(i) else end for i, end in ((1, -math.inf), (2, math.inf)))
        return _clamp(site, *bounds)
    view = site.floats()
    for index, code in ((1, "MAXIMUM"), (2, "MINIMUM")):
        view = apply(code, view, site.floats(index)) if site.has(index) else view
    return view


def _plain(code: str, site: Site) -> View:
    return elementwise(code, [site.operand()], site.grid and FIXED_GRIDS.get(site.node.op_type, site.grid))


def _hard_sigmoid(site: Site) -> View:
    """It is relu6(6 * alpha * x + 6 * beta) / 6. In int8, both products keep their integers and change the scale."""
    slope, offset = 6 * site.attribute("alpha", 0.2), 6 * site.attribute("beta", 0.5)
    view, grid = (site.operand(), site.grid) if slope > 0 else (site.floats(), None)
    if not math.isclose(slope, 1, rel_tol=1e-7):
        view = apply("MUL", view, slope, grid=view.grid and view.grid.times(slope))
    clamped = elementwise("ADD", [view, number(offset, view)], grid and grid.times(6), fusedActivationFunction=RELU6)
    return apply("MUL", clamped, 1 / 6, grid=grid)


def _leaky_relu(site: Site) -> View:
    return elementwise("LEAKY_RELU", [site.operand()], site.grid, alpha=site.attribute("alpha", 0.01))


def _gelu(site: Site) -> View:
    return elementwise("GELU", [site.operand()], site.grid, approximate=site.attribute("approximate") == "tanh")


def _elu(view: View, alpha: float, width: float = 1) -> View:
    """Return x where that is positive, and else alpha * (exp(x / width) - 1)."""
    below = apply("ELU", apply("DIV", apply("MINIMUM", view, 0), width))
    return apply("ADD", apply("RELU", view), apply("MUL", below, alpha))


def _elu_node(site: Site) -> View:
    alpha = site.attribute("alpha", 1)
    return _plain("ELU", site) if alpha == 1 else _elu(site.floats(), alpha)


def _selu(site: Site) -> View:
    return apply("MUL", _elu(site.floats(), site.attribute("alpha", 1.67326319)), site.attribute("gamma", 1.05070102))


def _softplus(view: View) -> View:
    """Written so that the exponential cannot overflow."""
    small = apply("EXP", apply("NEG", apply("ABS", view)))
    return apply("ADD", apply("RELU", view), apply("LOG", apply("ADD", small, 1)))


def _erf(site: Site) -> View:
    view, (factor, coefficients) = site.floats(), _ERF
    t = apply("DIV", 1, apply("ADD", apply("MUL", apply("ABS", view), factor), 1))
    polynomial = apply("MUL", t, coefficients[0])
    for coefficient in coefficients[1:]:
        polynomial = apply("MUL", apply("ADD", polynomial, coefficient), t)
    rest = apply("MUL", polynomial, apply("EXP", apply("NEG", apply("MUL", view, view))))
    return apply("MUL", apply("SIGN", view), apply("SUB", 1, rest))


def _softmax(site: Site) -> View:
    view, grid = site.operand().with_last(site.attribute("axis", -1)), site.grid
    operator = Operator("SOFTMAX", [view.tensor], {"beta": 1.0})
    if grid and grid.scale < PROBABILITIES.scale / 2:
        # Attention spreads over hundreds of places, and steps of 1/256 would lose it. 16 bits lead to a finer grid.
        return view.holding(operator.output(view.tensor.shape, np.int16, _FINE_PROBABILITIES)).on_grid(grid)
    return view.holding(operator.output(view.tensor.shape, view.tensor.dtype, grid and PROBABILITIES))


def _log_softmax(site: Site) -> View:
    view = site.operand().with_last(site.attribute("axis", -1))
    return elementwise("LOG_SOFTMAX", [view], site.grid and FIXED_GRIDS["LogSoftmax"])


CONVERTERS: dict[str, Converter] = {
    "Celu": lambda site: _elu(site.floats(), site.attribute("alpha", 1), site.attribute("alpha", 1)),
    "Clip": _clip,
    "Elu": _elu_node,
    "Erf": _erf,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": partial(_plain, "HARD_SWISH"),
    "LeakyRelu": _leaky_relu,
    "LogSoftmax": _log_softmax,
    "Mish": lambda site: apply("MUL", site.floats(), apply("TANH", _softplus(site.floats()))),
    "PRelu": lambda site: apply("PRELU", site.operand(), site.operand(1), grid=site.grid),
    "Relu": lambda site: _clamp(site, 0, math.inf),
    "Selu": _selu,
    "Sigmoid": partial(_plain, "LOGISTIC"),
    "Softmax": _softmax,
    "Softplus": lambda site: _softplus(site.floats()),
    "Softsign": lambda site: apply("DIV", site.floats(), apply("ADD", apply("ABS", site.floats()), 1)),
    "Tanh": partial(_plain, "TANH"),
}
