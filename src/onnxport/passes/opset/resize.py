"""Resize and Upsample, whose inputs and whose default way of sampling changed several times."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, operand, size_along, static_shape
from onnxport.passes.editor import Editor, Operand, attributes_of
from onnxport.passes.opset.adapt import Adapter, InTheWay, known_rank

_ONLY_IN = {"tf_half_pixel_for_nn": range(11, 13), "half_pixel_symmetric": range(19, 1000)}


def _resize(node: ir.Node, editor: Editor, current: int) -> object:
    attributes: dict[str, Any] = dict(attributes_of(node, without=["scales"]))
    roi: Operand
    scales: Operand
    sizes: Operand
    if current < 11:
        roi, scales, sizes = None, input_of(node, 1) or np.array(attribute(node, "scales"), np.float32), None
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": _old_rounding(node)}
    else:
        roi, scales, sizes = (None if static_shape(v) == [0] else v for v in (input_of(node, i) for i in (1, 2, 3)))
    mode = attribute(node, "coordinate_transformation_mode")
    if editor.opset not in _ONLY_IN.get(mode, [editor.opset]):
        raise InTheWay(f"the mode {mode} does not exist there")
    if editor.opset < 18 and attributes.pop("axes", None) is not None:
        if mode == "tf_crop_and_resize":
            raise InTheWay("it crops along some axes only")
        roi, scales, sizes = None, _for_all_axes(node, 2) if scales else None, _for_all_axes(node, 3) if sizes else None
    if editor.opset < 13:  # These two inputs were not optional.
        roi, scales = (np.zeros(0, np.float32) if each is None else each for each in (roi, scales))
    return editor.replace_op(node, "Resize", node.inputs[0], roi, scales, sizes, **attributes)


def _old_rounding(node: ir.Node) -> str:
    """onnxruntime rounds an old nearest-neighbour Resize down when it enlarges and up when it shrinks."""
    scales = array_of(input_of(node, 1))
    if node.op_type == "Upsample" or attribute(node, "mode", "nearest") != "nearest":
        return "floor"
    if scales is None or scales.min() < 1 < scales.max():
        raise InTheWay("it is unknown whether it enlarges or shrinks, and opset 10 rounds the two differently")
    return "ceil" if scales.min() < 1 else "floor"


def _for_all_axes(node: ir.Node, index: int) -> Operand:
    x, given = operand(node), array_of(node.inputs[index])
    if given is None:
        raise InTheWay("its scales or sizes for some axes must be constant")
    full = [1 if index == 2 else size_along(x, axis) for axis in range(known_rank(x))]
    for axis, value in zip(attribute(node, "axes"), given.tolist(), strict=True):
        full[axis] = value
    if None in full:
        raise InTheWay("the sizes of the axes that it leaves alone are unknown")
    return np.array(full, given.dtype)


ADAPTERS: dict[str, Adapter] = {"Resize": _resize, "Upsample": _resize}
