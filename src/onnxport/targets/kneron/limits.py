"""Holding a graph against a chip's documented limits: the conditions that limits.toml names, and the findings."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from onnxport.core.model import shape_of
from onnxport.core.names import node_name
from onnxport.core.records import Finding
from onnxport.passes.constants import array_of, attribute, input_of, integers, rank_of, static_shape, tensor_of
from onnxport.passes.graph import is_op
from onnxport.passes.simplify.fusing import pad_amounts, pads_with_zeros
from onnxport.passes.simplify.merging import permutation
from onnxport.program.ports import shape_text
from onnxport.targets.kneron.chips import CHIPS, Chip, find_chip

OPSETS = range(8, 19)
BY_EXPORT = "`onnxport export --to kneron` rewrites it."
_TO_POSTPROCESSING = "If it is at the end, export with --task, which moves it into the processing steps."
_REMEDIES = {
    **dict.fromkeys(("ArgMax", "Softmax", "LogSoftmax"), _TO_POSTPROCESSING),
    "Resize": "Train with a bilinear resize that has align_corners=True, or a nearest one by a whole factor. "
    "If it is bilinear and at the end, export with --task, which moves it into the processing steps.",
    "GlobalAveragePool": "Use a smaller input.",
    "Cast": "Keep the model in float32 throughout.",
}


def times(sizes: list[int]) -> str:
    """Write sizes as in "3x3"."""
    return "x".join(map(str, sizes))


@dataclass(frozen=True)
class Pool:
    """The window of a pooling node. The methods take `shapes`, the chip's entry for that operator in limits.toml."""

    kernel: list[int]
    strides: list[int]
    rounds_up: bool = False
    counts_padding: bool = False
    dilated: bool = False

    @classmethod
    def of(cls, node: ir.Node) -> "Pool":
        kernel = attribute(node, "kernel_shape")
        return cls(
            kernel,
            attribute(node, "strides", [1] * len(kernel)),
            rounds_up=bool(attribute(node, "ceil_mode", 0)),
            counts_padding=bool(attribute(node, "count_include_pad", 0)),
            dilated=max(attribute(node, "dilations", [1])) > 1,
        )

    def is_small(self, shapes: str) -> bool:
        if len(self.kernel) != 2 or self.dilated or max(*self.kernel, *self.strides) > 3:
            return False
        (rows, columns), (down, across) = self.kernel, self.strides
        if shapes == "square":
            return rows == columns and down == across <= rows
        return (rows, down) == (columns, across) or columns == across == 1 or (rows == down == 1 and columns == across)

    @property
    def only_skips(self) -> bool:
        return not self.rounds_up and set(self.kernel) == {1} and min(self.strides) > 1

    def fits_as_average(self, shapes: str) -> bool:
        wide = len(set(self.strides)) == 1 and self.strides[0] > 3 and not (self.rounds_up or self.counts_padding)
        return wide or self.only_skips or self.is_small(shapes)

    def fits_as_max(self, shapes: str) -> bool:
        return (min(self.kernel) > 3 and not self.rounds_up) or self.only_skips or self.is_small(shapes)

    def problem(self) -> str:
        flags = [name for name, on in (("ceil_mode", self.rounds_up), ("count_include_pad", self.counts_padding)) if on]
        with_flags = f", and {' and '.join(flags)}" if flags else ""
        return f"with a {times(self.kernel)} kernel and a {times(self.strides)} stride{with_flags}"


def _shapes(node: ir.Node) -> list[tuple[int, int]]:
    """Return the size of each axis before and after the node, or nothing if a shape is unknown."""
    before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    return list(zip([1] * (len(after) - len(before)) + before, after, strict=True)) if before and after else []


def _rank(node: ir.Node, span: list[int]) -> str | None:
    rank = rank_of(node.outputs[0])
    wanted = str(span[1]) if span[0] == span[1] else f"at most {span[1]}"
    return None if rank is None or span[0] <= rank <= span[1] else f"with {rank} axes (it takes {wanted})"


def _attributes(node: ir.Node, allowed: dict[str, list[Any]]) -> str | None:
    for name, values in allowed.items():
        value = permutation(node) if name == "perm" else attribute(node, name)
        if value is None:
            default = onnx.defs.get_schema(node.op_type).attributes[name].default_value
            if default.type:
                value = onnx.helper.get_attribute_value(default)
        value = value.decode() if isinstance(value, bytes) else value
        if value not in values:
            return f"with {name}={value} (it takes {' or '.join(map(str, values))})"
    return None


def _kernel(node: ir.Node, limit: int) -> str | None:
    kernel = (static_shape(node.inputs[1]) or [])[2:]
    return f"with a {times(kernel)} kernel (the limit is {limit})" if max(kernel, default=0) > limit else None


def _strides(node: ir.Node, limit: list[int]) -> str | None:
    strides = attribute(node, "strides", [])
    over = any(stride > largest for stride, largest in zip(strides[::-1], limit[::-1], strict=False))
    return f"with a {times(strides)} stride (the limit is {times(limit)})" if over else None


def _square_stride(node: ir.Node, span: list[float]) -> str | None:
    strides = attribute(node, "strides", [1, 1])
    wanted = f"{span[0]}x{span[0]}" if span[0] == span[1] else "square ones"
    fits = len(set(strides)) == 1 and span[0] <= strides[0] <= span[1]
    return None if fits else f"with a {times(strides)} stride (it takes {wanted})"


def _area(node: ir.Node, limit: int) -> str | None:
    sizes = (static_shape(node.inputs[0]) or [])[2:]
    return f"over {times(sizes)} values (the limit is {limit})" if math.prod(sizes) > limit else None


def _fewest_rows(node: ir.Node, min_rows: int) -> str | None:
    rows = (static_shape(node.inputs[0]) or [])[2:3]
    return f"over {rows[0]} rows (it needs at least {min_rows})" if rows and rows[0] < min_rows else None


def _channels(node: ir.Node, wanted: int) -> str | None:
    channels = (static_shape(node.inputs[0]) or [])[1:2]
    return f"with {channels[0]} channels (it takes {wanted})" if channels not in ([], [wanted]) else None


def _clip_from(node: ir.Node, wanted: float) -> str | None:
    low = array_of(input_of(node, 1))
    value = attribute(node, "min") if low is None else low.item()
    return None if value == wanted else f"with min={'-inf' if value is None else value} (it takes {wanted})"


def _first_changed_axis(node: ir.Node, first: int) -> str | None:
    changed = [axis for axis, (before, after) in enumerate(_shapes(node)) if before != after]
    return f"along axis {changed[0]}" if changed and changed[0] < first else None


def _indices(node: ir.Node, count: int) -> str | None:
    indices = tensor_of(node.inputs[1])
    return None if indices is not None and indices.size == count else "with anything but one constant index"


def _product_rank(node: ir.Node, span: list[int]) -> str | None:
    if (weight := tensor_of(node.inputs[1])) is None:
        rank = rank_of(node.outputs[0])
        return None if rank is None or span[0] <= rank <= span[1] else f"of two tensors with {rank} axes"
    shape = list(weight.shape.numpy())
    return None if len(shape) == 2 or (len(shape) == 4 and shape[:2] == [1, 1]) else f"with a {times(shape)} weight"


def _zero_padding(node: ir.Node, limit: dict[str, int]) -> str | None:
    rank = rank_of(node.inputs[0])
    amounts = pad_amounts(node, rank) if rank else None
    if not rank or amounts is None or not pads_with_zeros(node):
        return "with anything but a fixed number of zeros"
    if amounts[0] or amounts[rank]:
        return "along the batch axis"
    largest = max(amounts[limit["from_axis"] : rank] + amounts[rank + limit["from_axis"] :], default=0)
    return f"by {largest} (the limit is {limit['most']})" if largest > limit["most"] else None


def _exponent(node: ir.Node, wanted: int) -> str | None:
    exponent = array_of(node.inputs[1])
    return None if exponent is not None and (exponent == wanted).all() else f"with another exponent than {wanted}"


def _reduced_axes(node: ir.Node, span: list[float]) -> str | None:
    rank = rank_of(node.inputs[0]) or 4
    axes = [axis % rank for axis in integers(node, "axes", 1) or range(rank)]
    return next((f"along axis {axis}" for axis in axes if not span[0] <= axis <= span[1]), None)


def _zero_phase(node: ir.Node, _: bool) -> str | None:
    mode = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if mode not in ("asymmetric", "align_corners"):
        return f"with coordinate_transformation_mode={mode}"
    floors = attribute(node, "mode", "nearest") != "nearest" or attribute(node, "nearest_mode") == "floor"
    return None if floors else "with another nearest_mode than floor"


def _no_negative_phase(node: ir.Node, _: bool) -> str | None:
    mode = attribute(node, "coordinate_transformation_mode", "half_pixel")
    enlarges = any(after > before for before, after in _shapes(node))
    centred = mode in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    return f"that enlarges with coordinate_transformation_mode={mode}" if enlarges and centred else None


def _never_shrinks(node: ir.Node, _: bool) -> str | None:
    return next((f"that shrinks axis {axis}" for axis, (old, new) in enumerate(_shapes(node)) if new < old), None)


def _enlarged_axes(node: ir.Node, limit: int) -> str | None:
    if sum(after > before for before, after in _shapes(node)) > limit:
        return "that enlarges rows and columns at once"
    return None


def _step(node: ir.Node, wanted: int) -> str | None:
    return None if set(integers(node, "steps", 4, [wanted]) or []) == {wanted} else f"with another step than {wanted}"


def _average_pool(node: ir.Node, shapes: str) -> str | None:
    pool = Pool.of(node)
    return None if pool.fits_as_average(shapes) else pool.problem()


def _max_pool(node: ir.Node, shapes: str) -> str | None:
    pool = Pool.of(node)
    return None if pool.fits_as_max(shapes) else pool.problem()


def _keeps_batch(node: ir.Node, _: bool) -> str | None:
    axes = permutation(node)
    return "that moves the batch axis" if axes and axes[0] != 0 else None


_CONDITIONS: dict[str, Callable[[ir.Node, Any], str | None]] = {
    "area": _area,
    "attributes": _attributes,
    "average_pool": _average_pool,
    "channels": _channels,
    "clip_from": _clip_from,
    "enlarged_axes": _enlarged_axes,
    "exponent": _exponent,
    "fewest_rows": _fewest_rows,
    "first_changed_axis": _first_changed_axis,
    "indices": _indices,
    "keeps_batch": _keeps_batch,
    "kernel": _kernel,
    "max_pool": _max_pool,
    "never_shrinks": _never_shrinks,
    "no_negative_phase": _no_negative_phase,
    "product_rank": _product_rank,
    "rank": _rank,
    "reduced_axes": _reduced_axes,
    "square_stride": _square_stride,
    "step": _step,
    "strides": _strides,
    "zero_padding": _zero_padding,
    "zero_phase": _zero_phase,
}
"""By their names in limits.toml. Each takes a node and its limit, and returns what is wrong with the node, or None."""


def problem_of(node: ir.Node, chip: Chip, *, ignoring: Collection[str] = ()) -> str | None:
    """Return why the node will not run on this chip's NPU, or None. `ignoring` names conditions to skip."""
    if node.domain not in ("", "ai.onnx") or node.op_type not in chip.operators:
        return f"The {chip} does not support {node.op_type}."
    for name, limit in chip.operators[node.op_type].items():
        if name not in ignoring and (problem := _CONDITIONS[name](node, limit)):
            return f"The {chip} does not support {node.op_type} {problem}."
    return None


def faulty_nodes(model: ir.Model, chip: Chip) -> list[tuple[ir.Node, str]]:
    """Return the nodes that the chip's NPU will not run, each with the reason."""
    nodes = (node for node in model.graph.all_nodes() if not is_op(node, "Constant"))
    return [(node, problem) for node in nodes if (problem := problem_of(node, chip))]


def findings_of(model: ir.Model, chip: Chip, rewritten: Collection[str | None] = ()) -> list[Finding]:
    """List what in the model breaks the chip's documented limits.

    `rewritten` names the tensors whose nodes an export would bring within the limits.
    """
    findings = []
    for value in model.graph.inputs:
        if static_shape(value) is None:
            problem = f"Input {value.name!r} has dynamic dimensions: {shape_text(shape_of(value))}."
            findings.append(Finding(problem=problem, remedy="Export it with --shape."))
    if (opset := model.opset_imports.get("")) not in OPSETS:
        problem = f"The opset is {opset}, and Kneron's toolchain reads {OPSETS[0]} to {OPSETS[-1]}."
        findings.append(Finding(problem=problem, remedy=BY_EXPORT))
    for node, problem in faulty_nodes(model, chip):
        name = node.outputs[0].name
        remedy = BY_EXPORT if name in rewritten else _remedy(node, chip)
        findings.append(Finding(node=node_name(node) or name, operator=node.op_type, problem=problem, remedy=remedy))
    if chip.megabytes and (size := megabytes_at_8_bits(model)) > chip.megabytes:
        problem = f"The weights take {size:.0f} MB at 8 bits, and the {chip} has {chip.megabytes} MB for models."
        findings.append(Finding(problem=problem, remedy="Use a smaller model or a larger chip."))
    return findings


def megabytes_at_8_bits(model: ir.Model) -> float:
    """Return the size of the weights at one byte each. The compiled model cannot be smaller."""
    values = {value for node in model.graph.all_nodes() for value in node.inputs}
    return sum(tensor.size for value in values if (tensor := tensor_of(value)) is not None) / 1e6


def _remedy(node: ir.Node, chip: Chip) -> str:
    remedy = _REMEDIES.get(
        node.op_type, "Change that layer of the model, or accept a CPU node if the compiler has one."
    )
    able = [str(other) for other in map(find_chip, CHIPS) if problem_of(node, other) is None]
    return f"{remedy} These chips support it: {', '.join(able)}." if able else remedy
