"""Reading from a graph which values its inputs can take, by following each to the nodes that give it a meaning."""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxport.core.model import Model
from onnxport.data.domains import Choices, Domain, Domains, Indices, Length, Mask, Signal, domain_from_port
from onnxport.passes.constants import array_of, attribute, input_of, size_along, tensor_of
from onnxport.passes.graph import SHAPE_READERS, is_op
from onnxport.passes.shapes import infer_shapes
from onnxport.processing import Array

RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_MOVES = (*RESHAPES, "Slice", "Split", "Expand", "Tile", "Pad", "Gather", "GatherND", "Clip", "CastLike")
"""They hand on the values of their first input."""
_ORDERS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Conv", "MatMul", "Gemm", "STFT", "DFT", "Log", "Sqrt", "Sin", "Cos")
_SIZES = ("Reshape", "Expand", "Tile", "Slice", "Range", "ConstantOfShape", "TopK", "Loop", "Resize", "Pad")
_FULL_SCALES = (2**15, 2**23, 2**31)
_MAX_CHOICES = 8


@dataclass
class _Uses:
    """What the graph does with one input."""

    tables: list[Indices] = field(default_factory=list)
    classes: list[Indices] = field(default_factory=list)
    """Ranges that are worth spanning, and outside which the model still runs."""
    equal_to: list[float] = field(default_factory=list)
    thresholds: list[float] = field(default_factory=list)
    lengths: list[Length] = field(default_factory=list)
    divisors: list[float] = field(default_factory=list)
    as_mask: bool = False
    as_number: bool = False
    as_size: bool = False
    lacks_a_shape: bool = False


def input_domains(model: Model) -> Domains:
    """Return the values that each input can take, for the inputs of which the graph or the name says something."""
    values = {value.name: value for value in model.onnx.graph.inputs}
    domains = {}
    for port in model.interface().inputs:
        value = values.get(port.name)
        if value is None or value.dtype is None or port.shape is None:
            continue
        is_setting = all(size == 1 for size in port.shape)
        if value.dtype == ir.DataType.BOOL:
            found = Choices((1, 0)) if is_setting else domain_from_port(port)
        elif value.dtype.is_integer():
            uses = _follow(value)
            if uses.lacks_a_shape:  # Its table is computed.
                inferred = model.onnx.clone()
                infer_shapes(inferred)
                uses = _follow(next(each for each in inferred.graph.inputs if each.name == port.name))
            found = _integer_domain(uses, value.dtype, is_setting, domain_from_port(port))
        else:
            found = _float_domain(_follow(value)) if is_setting else None
        if found:
            domains[port.name] = found
    return domains


def _float_domain(uses: _Uses) -> Domain | None:
    """For a float setting, choose the values that it is compared with, and values on each side of them."""
    around = [limit + side * max(abs(limit), 1) / 4 for limit in uses.thresholds for side in (1, -1)]
    return _choices([*uses.equal_to, *around, *(value + 1 for value in uses.equal_to[:1])], 0)


def _integer_domain(uses: _Uses, dtype: ir.DataType, is_setting: bool, by_port: Domain | None) -> Domain | None:
    """Choose the domain of an integer input.

    `is_setting` says that it has one element, and `by_port` is what its name and type suggest.
    """
    limits = np.iinfo(dtype.numpy())
    if isinstance(by_port, Mask) and not uses.tables:
        return by_port
    if uses.lengths and not uses.tables:
        return uses.lengths[0]
    if isinstance(by_port, Length) and not uses.tables:
        return by_port
    if ranges := uses.tables or uses.classes:
        first = max(limits.min, *(each.first for each in ranges))
        end = min(limits.max + 1, *(each.first + each.count for each in ranges))
        return Indices(end - first, first) if end > first else None
    compared = [*uses.equal_to, *uses.thresholds]
    is_masked = uses.as_mask and limits.bits > 16 and set(compared) <= {0, 1}
    if not is_setting and (is_masked or (compared and set(compared) <= {0, 1} and not uses.as_number)):
        return Mask() if limits.bits > 16 else by_port
    if compared and is_setting:
        # Half of a sample rate or a size is more likely to be another valid one than its neighbour is.
        other = [next(n for n in (value // 2, value + 1, max(compared) + 1) if n not in compared) for value in compared]
        around = [math.floor(limit) + step for limit in uses.thresholds for step in (1, -1, 0)]
        values = [*uses.equal_to, *around, *other[:1]]
        return _choices([n for n in values if limits.min <= n <= limits.max], min(0, *compared))
    if limits.bits <= 16 or uses.as_size:
        return by_port
    if uses.as_number or compared:
        return _signal(uses, limits.min, limits.max)
    return None


def _choices(values: list[float], min_integer: float) -> Choices | None:
    kept = [value for value in dict.fromkeys(values) if value >= min_integer or isinstance(value, float)]
    return Choices(tuple(kept[:_MAX_CHOICES])) if kept else None


def _signal(uses: _Uses, min_value: int, max_value: int) -> Signal:
    """Guess the range of a signal.

    A divisor is most often the full scale. Without one, the range of a pixel is a careful guess.
    """
    divisor = max(uses.divisors, default=0)
    if full := next((scale for scale in _FULL_SCALES if math.isclose(divisor, scale, rel_tol=1e-3)), None):
        return Signal(max(-full, min_value), min(full - 1, max_value))
    compared = [2 * value for value in (*uses.equal_to, *uses.thresholds)]
    high = max(round(divisor) if divisor > 1 else 0, *compared, 0) or 255
    return Signal(int(max(min([0, *compared]), min_value)), int(min(high, max_value)))


def _follow(start: ir.Value) -> _Uses:
    """Follow an input through the nodes that hand its values on, and collect what the graph does with them."""
    uses = _Uses()
    seen = {start}
    waiting = [(start, 0, False)]  # A value, what was added to the input on the way, and whether it became a float.
    while waiting:
        value, offset, is_float = waiting.pop()
        for node, position in value.uses():
            if node.domain not in ("", "ai.onnx") or is_op(node, *SHAPE_READERS):
                continue
            other = _constant(input_of(node, 1 - position)) if position < 2 else None
            _note_lookups(uses, node, position, other, offset)
            _note_comparisons(uses, node, position, other, offset)
            _note_arithmetic(uses, node, position, other, is_float)
            if (added := _offset_added(node, position, other, is_float)) is not None:
                to_float = is_op(node, "Cast") and ir.DataType(attribute(node, "to")).is_floating_point()
                waiting += [(each, offset + added, is_float or to_float) for each in node.outputs if each not in seen]
                seen.update(node.outputs)
    return uses


def _offset_added(node: ir.Node, position: int, other: Array | None, is_float: bool) -> int | None:
    """What the node adds to the values that it hands on. None if it makes something else of them."""
    if is_op(node, "Cast"):
        return None if attribute(node, "to") == ir.DataType.BOOL else 0
    if is_op(node, "Concat", "Min", "Max") or (is_op(node, *_MOVES) and position == 0):
        return 0
    if is_op(node, "Where") and position:
        return 0
    if other is None or other.size != 1 or other.dtype.kind not in "iu" or is_float:
        return None
    if is_op(node, "Add") or (is_op(node, "Sub") and position == 0):
        return int(other.item()) * (1 if is_op(node, "Add") else -1)
    return None


def _note_lookups(uses: _Uses, node: ir.Node, position: int, other: Array | None, offset: int) -> None:
    if is_op(node, "Gather", "GatherElements") and position == 1:
        if rows := _table_size(node.inputs[0], attribute(node, "axis", 0)):
            # Negative indices are valid ONNX, but a real input has none.
            uses.tables.append(Indices(rows - max(offset, 0), max(-offset, 0)))
        else:
            uses.as_size = uses.lacks_a_shape = True
    elif is_op(node, "OneHot", "Mod") and position == 0 and other is not None and other.size == 1:
        uses.classes.append(Indices(max(int(other.item()), 1) * (4 if is_op(node, "Mod") else 1), -offset))
    elif is_op(node, "LSTM", "GRU", "RNN") and position == 4:
        uses.lengths.append(Length(size_along(node.inputs[0], attribute(node, "layout", 0))))
    elif is_op(node, *_SIZES) and (position or is_op(node, "Range", "ConstantOfShape", "Loop")):
        uses.as_size = True


def _note_comparisons(uses: _Uses, node: ir.Node, position: int, other: Array | None, offset: int) -> None:
    if not is_op(node, "Equal", *_ORDERS):
        return
    if other is None:
        source = _before_reshapes(node.inputs[1 - position])
        counter = source.producer() if source else None
        if counter is not None and is_op(counter, "Range"):
            end = _constant(counter.inputs[1])
            if not is_op(node, "Equal"):
                uses.lengths.append(Length(None if end is None else int(end.item())))
            elif end is not None:
                uses.classes.append(Indices(max(int(end.item()), 1), -offset))
        return
    values = [value - offset for value in np.unique(other[np.isfinite(other)]).tolist()]
    if len(values) <= 2 and is_op(node, "Equal"):
        uses.equal_to.extend(values)
    elif len(values) <= 2:
        uses.thresholds.extend(values)
    elif is_op(node, "Equal") or values != list(range(len(values))):
        uses.classes.append(Indices(int(values[-1] - values[0]) + 1, int(values[0])))
    else:
        uses.lengths.append(Length(len(values)))


def _note_arithmetic(uses: _Uses, node: ir.Node, position: int, other: Array | None, is_float: bool) -> None:
    scalar = float(other.item()) if other is not None and other.size == 1 else None
    is_inverted = is_op(node, "Sub") and position == 1 and scalar == 1
    is_gate = is_op(node, "Mul") and other is None and node.inputs[0] is not node.inputs[1]
    if is_inverted or is_gate or (is_op(node, "Cast") and attribute(node, "to") == ir.DataType.BOOL):
        uses.as_mask = True
    elif is_float and is_op(node, *_ARITHMETIC):
        uses.as_number = True
        if scalar and (is_op(node, "Mul") or (is_op(node, "Div") and position == 0)):
            uses.divisors.append(abs(1 / scalar if is_op(node, "Mul") else scalar))


def _before_reshapes(value: ir.Value | None) -> ir.Value | None:
    while value and (node := value.producer()) and is_op(node, *RESHAPES, "Cast", "CastLike", "Expand"):
        value = node.inputs[0]
    return value


def _constant(value: ir.Value | None) -> Array | None:
    array = array_of(_before_reshapes(value))
    return array if array is not None and array.dtype.kind in "fiu" else None


def _table_size(table: ir.Value | None, axis: int) -> int | None:
    while table and (node := table.producer()) and is_op(node, "Identity", "Cast", "DequantizeLinear"):
        table = node.inputs[0]
    if (tensor := tensor_of(table)) is not None and -len(tensor.shape) <= axis < len(tensor.shape):
        return int(tensor.shape.numpy()[axis])
    return size_along(table, axis)
