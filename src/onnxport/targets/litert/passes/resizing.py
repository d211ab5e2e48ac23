"""Resize in one of LiteRT's three modes, and with Gather or MatMul where it is none of them.

ONNX has dozens of modes, and many agree at a given size. So onnxruntime is asked which inputs make each output.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, operand, static_shape
from onnxport.passes.editor import Editor, Rule, attributes_of
from onnxport.passes.observe import evaluate_operator
from onnxport.processing import Array
from onnxport.targets.litert.operators.pooling import NEAREST_MODES
from onnxport.targets.litert.passes.layers import reshaped

_MAX_MATRIX = 1 << 25
_ROUNDING = 1e-4
"""Both runtimes compute a place in float32, and a place can be in the thousands."""


def _response(size: int, amount: list[Any], settings: Mapping[str, Any], opset: int) -> Array | None:
    """Resize along one axis. For `nearest`, return the input that each output is, and else the matrix of weights.

    `amount` has the scales and the sizes for a tensor of four axes, of which the last is resized.
    """
    is_nearest = settings["mode"] == "nearest"
    if not is_nearest and size**2 > _MAX_MATRIX:
        return None
    probe = np.arange(size, dtype=np.float32) if is_nearest else np.eye(size, dtype=np.float32)
    scale, length = amount
    rows = 1 if is_nearest else size
    scales = None if scale is None else np.array([1, 1, 1, scale], np.float32)
    sizes = None if scale is not None else np.array([1, rows, 1, length], np.int64)
    found = evaluate_operator("Resize", [probe.reshape(1, rows, 1, size), None, scales, sizes], settings, opset)
    return None if found is None else found.reshape(rows, -1)


def _in_litert(size: int, length: int, mode: str, coordinates: str, opset: int) -> Array | None:
    """Return what `_response` gives for LiteRT's kernel."""
    if mode == "linear":
        return _response(size, [None, length], {"mode": mode, "coordinate_transformation_mode": coordinates}, opset)
    # In float32, as the kernel computes. An NPU computes exactly, so the two must agree.
    places = np.arange(length) + (0.5 if coordinates == "half_pixel" else 0)
    shrink = int(coordinates == "align_corners" and length > 1)
    found = []
    for dtype in (np.float32, np.longdouble):
        moved = np.multiply(places, np.divide(size - shrink, length - shrink, dtype=dtype), dtype=dtype)
        found.append(np.floor(moved + (0.5 if coordinates == "align_corners" else 0)).clip(0, size - 1))
    return found[0][None] if np.array_equal(*found) else None


def _resize(node: ir.Node, editor: Editor) -> bool:
    value, before, after = operand(node), static_shape(operand(node)), static_shape(node.outputs[0])
    settings = {name: attribute(node, name) for name in attributes_of(node, without=["axes"])}
    mode = settings.setdefault("mode", "nearest")
    is_cropping = settings.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if not before or not after or is_cropping or settings.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    axes = [axis % len(before) for axis in attribute(node, "axes", range(len(before)))]
    given = array_of(input_of(node, 2))
    scales = dict(zip(axes, given.tolist(), strict=True)) if given is not None and given.size else {}
    responses = {}
    for axis in axes:
        if before[axis] != after[axis] or scales.get(axis, 1) != 1:
            response = _response(before[axis], [scales.get(axis), after[axis]], settings, editor.opset)
            if response is None or response.shape[1] != after[axis]:
                return False
            responses[axis] = response

    def is_same(coordinates: str) -> bool:
        own = [_in_litert(before[axis], after[axis], mode, coordinates, editor.opset) for axis in responses]
        pairs = zip(own, responses.values(), strict=True)
        return all(first is not None and np.allclose(first, second, rtol=0, atol=_ROUNDING) for first, second in pairs)

    has_kernel = mode != "cubic" and len(before) in (3, 4) and not responses.keys() & {0, 1}
    if has_kernel and (coordinates := next(filter(is_same, NEAREST_MODES), None)):
        own = {"mode": mode, "coordinate_transformation_mode": coordinates}
        own |= {"nearest_mode": NEAREST_MODES[coordinates]} if mode == "nearest" else {}
        if len(before) == 4:
            return editor.replace_op(node, "Resize", value, None, None, np.array(after, np.int64), **own)
        rows = reshaped(node, editor, value, *before[:2], 1, -1)
        rows = editor.add(node, "Resize", rows, None, None, np.array([*after[:2], 1, after[2]], np.int64), **own)
        return editor.replace_op(node, "Reshape", rows, np.array(after, np.int64))
    for axis, response in responses.items():
        if mode == "nearest":
            value = editor.add(node, "Gather", value, response[0].astype(np.int64), axis=axis)
        else:
            order = [*range(axis), *range(axis + 1, len(before)), axis]
            value = editor.add(node, "MatMul", editor.add(node, "Transpose", value, perm=order), response)
            value = editor.add(node, "Transpose", value, perm=np.argsort(order).tolist())
    return editor.replace_op(node, "Identity", value)


def _half_pixel(node: ir.Node, editor: Editor) -> bool:
    """TensorFlow's nearest neighbour is a standard mode under another name, which newer opsets lack."""
    modes = [attribute(node, name) for name in ("coordinate_transformation_mode", "nearest_mode")]
    if modes != ["tf_half_pixel_for_nn", "floor"] or attribute(node, "mode", "nearest") != "nearest":
        return False
    same = {"mode": "nearest", "coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_ceil"}
    return editor.replace_op(node, "Resize", *node.inputs, **same)


RESIZE = Rule("resize", ("Resize",), _resize, "wrote {} Resize node(s) in a form that LiteRT has")
HALF_PIXEL = Rule("half-pixel", ("Resize",), _half_pixel, "gave {} Resize node(s) the standard name of their mode")
