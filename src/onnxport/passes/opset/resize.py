"""Resize and Upsample, whose inputs and whose default way of sampling changed several times."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, operand, size_along, static_shape
from onnxport.passes.editor import Editor, Operand, attributes_of
from onnxport.passes.opset.adapt import Adapter, NotConvertible, known_rank

_OPSETS_OF_RESIZE_MODE = {"tf_half_pixel_for_nn": range(11, 13), "half_pixel_symmetric": range(19, 1000)}


def _resize(node: ir.Node, editor: Editor, current: int) -> object:
    """Adapt Resize and Upsample, whose inputs and whose default way of sampling changed several times."""
    attributes: dict[str, Any] = dict(attributes_of(node, without=["scales"]))
    roi: Operand
    scales: Operand
    sizes: Operand
    if current < 11:
        roi = sizes = None
        scales = input_of(node, 1) or np.array(attribute(node, "scales"), np.float32)
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": _old_rounding(node)}
    else:
        given = [input_of(node, index) for index in (1, 2, 3)]
        roi, scales, sizes = (None if static_shape(value) == [0] else value for value in given)
    mode = attribute(node, "coordinate_transformation_mode")
    if mode in _OPSETS_OF_RESIZE_MODE and editor.opset not in _OPSETS_OF_RESIZE_MODE[mode]:
        raise NotConvertible(f"the mode {mode} does not exist there")
    if editor.opset < 18 and attributes.pop("axes", None) is not None:
        if mode == "tf_crop_and_resize":
            raise NotConvertible("it crops along some axes only")
        roi = None
        scales = _for_all_axes(node, 2) if scales else None
        sizes = _for_all_axes(node, 3) if sizes else None
    if editor.opset < 13:  # These two inputs were not optional.
        roi, scales = (np.zeros(0, np.float32) if each is None else each for each in (roi, scales))
    return editor.replace_op(node, "Resize", node.inputs[0], roi, scales, sizes, **attributes)


def _old_rounding(node: ir.Node) -> str:
    """Return the `nearest_mode` that does what a node from before opset 11 did.

    onnxruntime rounds an old nearest-neighbour Resize down when it enlarges and up when it shrinks.
    """
    scales = array_of(input_of(node, 1))
    if node.op_type == "Upsample" or attribute(node, "mode", "nearest") != "nearest":
        return "floor"
    if scales is None or scales.min() < 1 < scales.max():
        raise NotConvertible("it is unknown whether it enlarges or shrinks, and opset 10 rounds the two differently")
    return "ceil" if scales.min() < 1 else "floor"


def _for_all_axes(node: ir.Node, index: int) -> Operand:
    """Extend the scales (input 2) or the sizes (input 3) of a Resize with `axes` to every axis."""
    x, given = operand(node), array_of(node.inputs[index])
    if given is None:
        raise NotConvertible("its scales or sizes for some axes must be constant")
    full = [1 if index == 2 else size_along(x, axis) for axis in range(known_rank(x))]
    for axis, value in zip(attribute(node, "axes"), given.tolist(), strict=True):
        full[axis] = value
    if None in full:
        raise NotConvertible("the sizes of the axes that it leaves alone are unknown")
    return np.array(full, given.dtype)


ADAPTERS: dict[str, Adapter] = {"Resize": _resize, "Upsample": _resize}
