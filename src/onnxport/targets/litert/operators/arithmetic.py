"""Arithmetic, comparisons and logic, value by value."""

from functools import partial
from functools import reduce as fold

import numpy as np
import onnx_ir as ir

from onnxport.passes.graph import is_op
from onnxport.targets.litert.graph import Grid, Unsupported, constant
from onnxport.targets.litert.site import Converter, Site, grid_of
from onnxport.targets.litert.views import View, elementwise, number

_COMPARISONS = {
    "And": "LOGICAL_AND",
    "Equal": "EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Not": "LOGICAL_NOT",
    "Or": "LOGICAL_OR",
    "Xor": "NOT_EQUAL",
}
_LACKS_INT64 = ("ABS", "DIV", "POW", "SIGN")


def apply(code: str, *operands: View | float, grid: Grid | None = None) -> View:
    """Add an operator on views and plain numbers. Integers that it has no kernel for go through int32."""
    like = next(each for each in operands if isinstance(each, View))
    views = [each if isinstance(each, View) else number(each, like) for each in operands]
    dtype = like.tensor.dtype
    if not _is_small_integer(like) and not (dtype == np.int64 and code in _LACKS_INT64):
        return elementwise(code, views, grid)
    return elementwise(code, [view.cast(np.int32) for view in views]).cast(dtype)


def _is_small_integer(view: View) -> bool:
    """The kernels would take it for a quantised tensor."""
    return view.tensor.dtype.kind in "iu" and view.tensor.dtype.itemsize < 4 and view.grid is None


def _operands(site: Site) -> list[View]:
    return [site.operand(index) for index in range(len(site.node.inputs))]


def _floats(site: Site) -> list[View]:
    return [site.floats(index) for index in range(len(site.node.inputs))]


def _in_either_format(code: str, site: Site) -> View:
    return apply(code, *_operands(site), grid=site.grid)


def _in_float(code: str, site: Site) -> View:
    return apply(code, *_floats(site))


def _compare(code: str, site: Site) -> View:
    return elementwise(code, [v.cast(np.int32) if _is_small_integer(v) else v for v in _floats(site)], dtype=bool)


def _extreme(code: str, site: Site) -> View:
    """In int8, these compare the integers, so all need one grid."""
    return fold(partial(apply, code, grid=site.grid), (view.on_grid(site.grid) for view in _operands(site)))


def _sum(site: Site) -> View:
    if len(site.node.inputs) == 2:
        return _in_either_format("ADD", site)
    return fold(partial(apply, "ADD"), _floats(site))


def _mean(site: Site) -> View:
    return apply("DIV", fold(partial(apply, "ADD"), _floats(site)), len(site.node.inputs))


def _divide(site: Site) -> View:
    if site.grid and site.is_constant(1):
        return apply("MUL", site.view(), View.plain(constant(1 / site.array(1, "divisor"))), grid=site.grid)
    return _in_float("DIV", site)


def _power(site: Site) -> View:
    exponent = site.array(1, "exponent") if site.is_constant(1) else None
    if exponent is not None and exponent.size == 1 and exponent.ndim <= site.view().rank and exponent.item() == 2:
        return apply("MUL", site.operand(), site.operand(), grid=site.grid)
    base, power = _floats(site)
    if base.tensor.dtype.kind != "f" and power.tensor.dtype.kind == "f":
        return apply("POW", base.cast(power.tensor.dtype), power).cast(base.tensor.dtype)
    return apply("POW", base, power.cast(base.tensor.dtype))


def _remainder(site: Site) -> View:
    dividend, divisor = _floats(site)
    if not site.attribute("fmod"):
        return apply("FLOOR_MOD", dividend, divisor)
    return apply("MUL", apply("SIGN", dividend), apply("FLOOR_MOD", apply("ABS", dividend), apply("ABS", divisor)))


def _negate(site: Site) -> View:
    return apply("MUL", site.view(), -1, grid=site.grid) if site.grid else _in_float("NEG", site)


def _cast_node(site: Site) -> View:
    if site.node.op_type == "CastLike":
        dtype = site.floats(1).tensor.dtype
    else:
        dtype = ir.DataType(site.attribute("to")).numpy()
    return site.view() if site.view().grid and dtype == np.float32 else site.view().cast(dtype)


def _is_infinite(site: Site) -> View:
    if not (site.attribute("detect_negative", 1) and site.attribute("detect_positive", 1)):
        raise Unsupported("it must look for both signs")
    size = apply("ABS", site.floats())
    return elementwise("GREATER", [size, number(float(np.finfo(np.float32).max), size)], dtype=bool)


def _quantize(site: Site) -> View:
    grid, output = grid_of(site.node), site.node.outputs[0]
    if not output.is_graph_output() and all(is_op(node, "DequantizeLinear") for node in output.consumers()):
        return site.view().on_grid(grid)
    # The integers themselves are wanted.
    levels = apply("ADD", apply("ROUND", apply("DIV", site.floats(), grid.scale)), grid.zero_point)
    levels = apply("MINIMUM", apply("MAXIMUM", levels, -128), 127)
    if output.dtype == ir.DataType.INT8:
        return levels.cast(np.int8)
    return apply("ADD", levels, 128).cast(np.uint8)


def _dequantize(site: Site) -> View:
    """After a QuantizeLinear, the tensor stays in int8 until a reader needs floats."""
    view, grid = site.view(), grid_of(site.node)
    if view.grid is None:
        zero_point = grid.zero_point + (128 if view.tensor.dtype == np.uint8 else 0)
        return apply("MUL", apply("SUB", view.cast(np.float32), zero_point), grid.scale)
    if view.grid != grid:
        raise Unsupported("it must have the scale of the QuantizeLinear before it")
    return view


CONVERTERS: dict[str, Converter] = {
    **{name: partial(_in_either_format, name.upper()) for name in ("Abs", "Add", "Exp", "Log", "Mul", "Sub")},
    **{name: partial(_in_float, name.upper()) for name in ("Ceil", "Cos", "Floor", "Round", "Sign", "Sin", "Sqrt")},
    **{name: partial(_compare, code) for name, code in _COMPARISONS.items()},
    "Atan": lambda site: apply("ATAN2", site.floats(), View.plain(constant(np.ones(site.view().shape, np.float32)))),
    "Cast": _cast_node,
    "CastLike": _cast_node,
    "DequantizeLinear": _dequantize,
    "Div": _divide,
    "IsInf": _is_infinite,
    "IsNaN": lambda site: elementwise("NOT_EQUAL", [site.floats()] * 2, dtype=bool),
    "Max": partial(_extreme, "MAXIMUM"),
    "Mean": _mean,
    "Min": partial(_extreme, "MINIMUM"),
    "Mod": _remainder,
    "Neg": _negate,
    "Pow": _power,
    "QuantizeLinear": _quantize,
    "Reciprocal": lambda site: apply("DIV", 1, site.floats()),
    "Sum": _sum,
    "Tan": lambda site: apply("DIV", _in_float("SIN", site), _in_float("COS", site)),
}
