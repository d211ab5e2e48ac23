"""Nodes that return their input. Constants must match exactly: `x + 1e-10` is not `x`."""

from collections.abc import Callable

import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, integers, operand, same_size, size_along
from onnxport.passes.editor import Editor, Rule
from onnxport.passes.graph import is_op
from onnxport.passes.simplify.merging import RESHAPERS, TO_THE_END, permutation, slices_of

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}
_SAMPLES_IN_PLACE = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def _keeps_shape(node: ir.Node) -> bool:
    before, after = operand(node).shape, node.outputs[0].shape
    return before is not None and after is not None and len(before) == len(after) and all(map(same_size, before, after))


def _takes_everything(node: ir.Node) -> bool:
    parts = slices_of(node)
    return parts is not None and all(
        (part.start, part.step) == (0, 1) and part.stop >= (size_along(node.inputs[0], axis) or TO_THE_END)
        for axis, part in parts.items()
    )


def is_inference_dropout(dropout: ir.Node) -> bool:
    """Whether a Dropout is known not to be in training mode."""
    training = array_of(input_of(dropout, 2))
    return input_of(dropout, 2) is None or (training is not None and not training.any())


def _pools_one_element(node: ir.Node) -> bool:
    sizes = {*attribute(node, "kernel_shape"), *attribute(node, "strides", [])}
    return sizes == {1} and not any(attribute(node, "pads", []))


def _resizes_by_one(node: ir.Node) -> bool:
    scales = array_of(input_of(node, 2))
    by_one = _keeps_shape(node) if input_of(node, 3) else scales is not None and set(scales.tolist()) == {1}
    mode = attribute(node, "coordinate_transformation_mode", "half_pixel")
    return by_one and mode in _SAMPLES_IN_PLACE and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"


_DOES_NOTHING: dict[str, Callable[[ir.Node], bool]] = {
    "Identity": lambda node: True,
    "Dropout": is_inference_dropout,
    "Cast": lambda node: bool(operand(node).dtype == attribute(node, "to")),
    "Transpose": lambda node: (order := permutation(node)) is not None and order == sorted(order),
    "Pad": lambda node: (amounts := integers(node, "pads", 1)) is not None and not any(amounts),
    "Slice": _takes_everything,
    "Split": lambda node: len(node.outputs) == 1,
    "Relu": lambda node: is_op(operand(node).producer(), "Relu"),
    "Resize": _resizes_by_one,
    **dict.fromkeys(("MaxPool", "AveragePool"), _pools_one_element),
    **dict.fromkeys(("Concat", "Sum", "Mean", "Min", "Max"), lambda node: len(node.inputs) == 1),
    **dict.fromkeys((*RESHAPERS, "Expand", "Tile"), _keeps_shape),
}


def _unchanged_operand(node: ir.Node) -> ir.Value | None:
    """Return the operand that an arithmetic node gives back unchanged, as in `x * 1`, if there is one.

    `x + 0` counts too, although it turns a negative zero into a positive one.
    """
    sides = (0, 1) if node.op_type in ("Add", "Mul") else (0,)
    for side in sides:
        value = operand(node, side)
        constant = array_of(node.inputs[1 - side])
        if constant is None or not constant.size or constant.flat[0] != _NEUTRAL[node.op_type]:
            continue
        if not (constant == _NEUTRAL[node.op_type]).all():
            continue
        if constant.ndim == 0:
            return value
        if value.shape is not None and constant.ndim <= len(value.shape):  # It must not broadcast the value.
            sizes = zip(constant.shape[::-1], value.shape[::-1], strict=False)
            if all(size == 1 or same_size(size, full) for size, full in sizes):
                return value
    return None


def _remove(node: ir.Node, editor: Editor) -> bool:
    if node.op_type in _NEUTRAL:
        value = _unchanged_operand(node)
    else:
        value = node.inputs[0] if _DOES_NOTHING[node.op_type](node) else None
    return value is not None and editor.bypass(node, value)


REMOVE_NO_OPS = Rule("remove-no-ops", (*_NEUTRAL, *_DOES_NOTHING), _remove, "removed {}")
