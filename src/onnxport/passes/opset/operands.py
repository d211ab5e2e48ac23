"""Operators whose attributes became inputs, or that gained an attribute which older opsets must spell out."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, input_of, integers, operand, size_along
from onnxport.passes.editor import Editor, attributes_of
from onnxport.passes.graph import is_used
from onnxport.passes.opset.adapt import Adapter, NotConvertible, crosses, known, known_rank
from onnxport.passes.simplify.affine import is_inference_norm
from onnxport.passes.simplify.no_ops import is_inference_dropout
from onnxport.passes.simplify.pad import pad_amounts

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_SAME_ON_ONE_ELEMENT = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")


def _axes(node: ir.Node, editor: Editor, current: int) -> object:
    """Move the axes of a Squeeze, an Unsqueeze or a reduction between the attribute and the input."""
    if not crosses(13 if node.op_type in ("Squeeze", "Unsqueeze", "ReduceSum") else 18, current, editor.opset):
        return None
    x = operand(node)
    axes = known(integers(node, "axes", 1, []), "axes")
    others = attributes_of(node, without=["axes", "noop_with_empty_axes"])
    if not axes and attribute(node, "noop_with_empty_axes", 0):
        if node.op_type not in _SAME_ON_ONE_ELEMENT:
            raise NotConvertible("it reduces over no axis")
        return editor.replace_op(node, "Identity", x)
    inputs, attributes = editor.with_axes(node.op_type, x, axes) if axes else ([x], {})
    return editor.replace_op(node, node.op_type, *inputs, **attributes, **others)


def split_sizes(node: ir.Node) -> list[int] | None:
    """Return the length of each part of a Split, if that is known."""
    if "split" in node.attributes or input_of(node, 1):
        return integers(node, "split", 1)
    if (size := size_along(node.inputs[0], attribute(node, "axis", 0))) is None:
        return None
    each = -(-size // len(node.outputs))
    return [max(0, min(each, size - each * index)) for index in range(len(node.outputs))]


def _split(node: ir.Node, editor: Editor, current: int) -> object:
    x = operand(node)
    axis = attribute(node, "axis", 0)
    given = input_of(node, 1)
    if editor.opset >= 13 and given is not None:
        return None
    if "split" not in node.attributes and given is None and (editor.opset >= 18 or current < 18):
        count = len(node.outputs) if editor.opset >= 18 else None
        return editor.replace_op(node, "Split", x, axis=axis, num_outputs=count)
    sizes = known(split_sizes(node), "sizes")
    if editor.opset >= 13:
        return editor.replace_op(node, "Split", x, np.array(sizes, np.int64), axis=axis)
    return editor.replace_op(node, "Split", x, axis=axis, split=sizes)


def _pad(node: ir.Node, editor: Editor, current: int) -> object:
    if crosses(11, current, editor.opset):
        return _old_pad(node, editor, current)
    if editor.opset < 19 and attribute(node, "mode") == "wrap":
        raise NotConvertible("the mode wrap does not exist there")
    if editor.opset >= 18 or input_of(node, 3) is None:
        return None
    amounts = np.array(known(pad_amounts(node, known_rank(operand(node))), "pads and axes"), np.int64)
    return editor.replace_op(node, "Pad", node.inputs[0], amounts, node.inputs[2], **attributes_of(node))


def _old_pad(node: ir.Node, editor: Editor, current: int) -> object:
    """Turn the attributes of a Pad from before opset 11 into inputs.

    onnx's converter keeps a value that the mode ignores, and makes any other a float32.
    """
    if editor.opset < current:
        raise NotConvertible("its pads are an attribute there")
    x = operand(node)
    mode = attribute(node, "mode", "constant")
    value = attribute(node, "value", 0.0)
    amounts = np.array(attribute(node, "pads") or attribute(node, "paddings"), np.int64)
    fill = None
    if mode == "constant" and value:
        fill = np.array(value, (x.dtype or ir.DataType.FLOAT).numpy())
    return editor.replace_op(node, "Pad", x, amounts, fill, mode=mode)


def _reshape(node: ir.Node, editor: Editor, current: int) -> object:
    if editor.opset >= 14 or not attribute(node, "allowzero", 0):
        return None
    # torch sets allowzero on every Reshape. A computed size of zero then means an empty tensor, which an
    # old Reshape refuses rather than gets wrong.
    if 0 in (integers(node, "shape", 1) or []):
        raise NotConvertible("it makes an axis of length zero")
    return editor.replace_op(node, "Reshape", *node.inputs)


def _shape(node: ir.Node, editor: Editor, current: int) -> object:
    if editor.opset >= 15 or (attribute(node, "start", 0), attribute(node, "end")) == (0, None):
        return None
    bounds = (np.array([each], np.int64) for each in (attribute(node, "start", 0), attribute(node, "end", 2**63 - 1)))
    return editor.replace_op(node, "Slice", editor.add(node, "Shape", node.inputs[0]), *bounds)


def _batch_norm(node: ir.Node, editor: Editor, current: int) -> object:
    if not is_inference_norm(node) and (crosses(14, current, editor.opset) or current < 9):
        raise NotConvertible("it is in training mode, or has statistics for each position")
    without = ["spatial"] if editor.opset >= 14 else ["spatial", "training_mode"]
    return editor.replace_op(node, node.op_type, *node.inputs, **attributes_of(node, without=without))


def _dropout(node: ir.Node, editor: Editor, current: int) -> object:
    if not crosses(12, current, editor.opset):
        return None
    if not is_inference_dropout(node) or any(map(is_used, node.outputs[1:])):
        raise NotConvertible("it is in training mode, or its mask is used")
    node.resize_outputs(1)
    return editor.replace_op(node, "Identity", node.inputs[0])


def _scatter(node: ir.Node, editor: Editor, current: int) -> None:
    if editor.opset < 18 and attribute(node, "reduction") in ("max", "min"):
        raise NotConvertible("that reduction does not exist there")


def _mod(node: ir.Node, editor: Editor, current: int) -> None:
    dtype = operand(node).dtype
    if editor.opset < current and not attribute(node, "fmod", 0) and dtype and dtype.is_floating_point():
        raise NotConvertible("it takes floats only with fmod there")


def _quantize(node: ir.Node, editor: Editor, current: int) -> object:
    if editor.opset >= 13:
        return None
    if known_rank(operand(node, 1)) and size_along(node.inputs[1], 0) != 1:
        raise NotConvertible("it has a scale for each channel")
    return editor.replace_op(node, node.op_type, *node.inputs, **attributes_of(node, without=["axis"]))


ADAPTERS: dict[str, Adapter] = {
    **dict.fromkeys(("Squeeze", "Unsqueeze", *(f"Reduce{kind}" for kind in _REDUCTIONS)), _axes),
    **dict.fromkeys(("ScatterND", "ScatterElements"), _scatter),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantize),
    "Mod": _mod,
    "Split": _split,
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "BatchNormalization": _batch_norm,
    "Dropout": _dropout,
}
