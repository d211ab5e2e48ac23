"""The conditions that limits.toml names. Each returns what is wrong with a node, or None."""

import math
from collections.abc import Callable, Collection
from typing import Any

import onnx
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, integers, rank_of, static_shape, tensor_of
from onnxport.passes.simplify.fusing import pad_amounts, pads_with_zeros
from onnxport.passes.simplify.merging import permutation
from onnxport.targets.kneron.chips import Chip
from onnxport.targets.kneron.pools import Pool, times


def _shapes(node: ir.Node) -> list[tuple[int, int]]:
    """The size of each axis before and after the node. Empty if unknown."""
    before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    return list(zip([1] * (len(after) - len(before)) + before, after, strict=True)) if before and after else []


def _rank(node: ir.Node, span: list[int]) -> str | None:
    rank = rank_of(node.outputs[0])
    wanted = str(span[1]) if span[0] == span[1] else f"at most {span[1]}"
    return None if rank is None or span[0] <= rank <= span[1] else f"with {rank} axes (it takes {wanted})"


def _attributes(node: ir.Node, allowed: dict[str, list[Any]]) -> str | None:
    for name, values in allowed.items():
        value = permutation(node) if name == "perm" else attribute(node, name)
        if value is None and (default := onnx.defs.get_schema(node.op_type).attributes[name].default_value).type:
            value = onnx.helper.get_attribute_value(default)
        value = value.decode() if isinstance(value, bytes) else value
        if value not in values:
            return f"with {name}={value} (it takes {' or '.join(map(str, values))})"
    return None


def _kernel(node: ir.Node, most: int) -> str | None:
    kernel = (static_shape(node.inputs[1]) or [])[2:]
    return f"with a {times(kernel)} kernel (the limit is {most})" if max(kernel, default=0) > most else None


def _strides(node: ir.Node, most: list[int]) -> str | None:
    strides = attribute(node, "strides", [])
    over = any(stride > limit for stride, limit in zip(strides[::-1], most[::-1], strict=False))
    return f"with a {times(strides)} stride (the limit is {times(most)})" if over else None


def _square_stride(node: ir.Node, span: list[float]) -> str | None:
    strides = attribute(node, "strides", [1, 1])
    wanted = f"{span[0]}x{span[0]}" if span[0] == span[1] else "square ones"
    fits = len(set(strides)) == 1 and span[0] <= strides[0] <= span[1]
    return None if fits else f"with a {times(strides)} stride (it takes {wanted})"


def _area(node: ir.Node, most: int) -> str | None:
    sizes = (static_shape(node.inputs[0]) or [])[2:]
    return f"over {times(sizes)} values (the limit is {most})" if math.prod(sizes) > most else None


def _fewest_rows(node: ir.Node, fewest: int) -> str | None:
    rows = (static_shape(node.inputs[0]) or [])[2:3]
    return f"over {rows[0]} rows (it needs at least {fewest})" if rows and rows[0] < fewest else None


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


def _enlarged_axes(node: ir.Node, most: int) -> str | None:
    if sum(after > before for before, after in _shapes(node)) > most:
        return "that enlarges rows and columns at once"
    return None


def _step(node: ir.Node, wanted: int) -> str | None:
    return None if set(integers(node, "steps", 4, [wanted]) or []) == {wanted} else f"with another step than {wanted}"


_CONDITIONS: dict[str, Callable[[ir.Node, Any], str | None]] = {
    "average_pool": lambda node, shapes: None if (pool := Pool.of(node)).fits_as_average(shapes) else pool.problem(),
    "max_pool": lambda node, shapes: None if (pool := Pool.of(node)).fits_as_max(shapes) else pool.problem(),
    "keeps_batch": lambda node, _: "that moves the batch axis" if (permutation(node) or [0])[0] else None,
    **{
        check.__name__.removeprefix("_"): check
        for check in (
            *(_rank, _attributes, _kernel, _strides, _square_stride, _area, _fewest_rows, _channels, _clip_from),
            *(_first_changed_axis, _indices, _product_rank, _zero_padding, _exponent, _reduced_axes, _zero_phase),
            *(_no_negative_phase, _never_shrinks, _enlarged_axes, _step),
        )
    },
}


def problem_of(node: ir.Node, chip: Chip, *, ignoring: Collection[str] = ()) -> str | None:
    """Why the node will not run on this chip's NPU. `ignoring` names conditions."""
    if node.domain not in ("", "ai.onnx") or node.op_type not in chip.operators:
        return f"The {chip} does not support {node.op_type}."
    limits = chip.operators[node.op_type]
    problems = (_CONDITIONS[name](node, limit) for name, limit in limits.items() if name not in ignoring)
    problem = next(filter(None, problems), None)
    return problem and f"The {chip} does not support {node.op_type} {problem}."
