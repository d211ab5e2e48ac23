"""Adapters for the operators that changed between opsets.

An attribute became an input, a default changed, or an attribute was added that older opsets must spell out.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, integers, operand, size_along, static_shape
from onnxport.passes.editor import Editor, Operand, attributes_of
from onnxport.passes.graph import is_used
from onnxport.passes.opset.schemas import NotConvertible, crosses, known, known_rank
from onnxport.passes.simplify.fusing import is_inference_norm, pad_amounts
from onnxport.passes.simplify.no_ops import is_inference_dropout

Adapter = Callable[[ir.Node, Editor, int], object]
"""Rewrites a node of the given opset so that it means the same in `editor.opset`."""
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


def _softmax(node: ir.Node, editor: Editor, current: int) -> object:
    """Adapt Softmax and its kin. Before opset 13 they work on all axes from `axis` on, and since then on that alone."""
    if not crosses(13, current, editor.opset):
        return None
    x = operand(node)
    op = node.op_type
    axis = attribute(node, "axis", -1 if current >= 13 else 1)
    if axis == -1 or (x.shape is not None and all(size == 1 for size in x.shape[axis % len(x.shape) + 1 :])):
        return editor.replace_op(node, op, x, axis=axis if x.shape is None else axis % len(x.shape))
    if current < 13:
        rows = editor.add(node, op, editor.add(node, "Flatten", x, axis=axis), axis=1)
        shape = static_shape(x)
        return editor.replace_op(
            node, "Reshape", rows, np.array(shape, np.int64) if shape else editor.add(node, "Shape", x)
        )
    swap = list(range(known_rank(x)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    last = editor.add(node, op, editor.add(node, "Transpose", x, perm=swap), axis=len(swap) - 1)
    return editor.replace_op(node, "Transpose", last, perm=swap)


def convert_with_onnx(node: ir.Node, editor: Editor, current: int) -> None:
    """Convert one node with onnx's version converter, so that a refusal has a name and nothing else is touched."""
    inputs = list(dict.fromkeys(filter(None, node.inputs)))
    constants = {value.name: array for value in inputs if (array := array_of(value)) is not None}
    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node)],
        "node",
        [ir.serde.serialize_value(value) for value in inputs if value.name not in constants],
        [ir.serde.serialize_value(value) for value in node.outputs if value.name],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", current)])
    try:
        converted = ir.serde.deserialize_model(onnx.version_converter.convert_version(model, editor.opset)).graph
    except Exception as error:  # It raises whatever its C++ side does.
        raise NotConvertible(
            f"onnx's converter says: {str(error).rpartition('failed: ')[2].strip().rstrip('.')}"
        ) from None

    operands: dict[str | None, Operand] = {name: value.const_value for name, value in converted.initializers.items()}
    operands |= {value.name: value for value in inputs}

    def inputs_of(new: ir.Node) -> list[Operand]:
        return [None if value is None else operands[value.name] for value in new.inputs]

    *earlier, last = converted
    for each in earlier:
        tensor = ir.convenience.get_const_tensor(each.outputs[0])
        operands[each.outputs[0].name] = tensor or editor.add(
            node, each.op_type, *inputs_of(each), **attributes_of(each)
        )
    editor.replace_op(node, last.op_type, *inputs_of(last), **attributes_of(last))


ADAPTERS: dict[str, Adapter] = {
    **dict.fromkeys(("Squeeze", "Unsqueeze", *(f"Reduce{kind}" for kind in _REDUCTIONS)), _axes),
    **dict.fromkeys(("ScatterND", "ScatterElements"), _scatter),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantize),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    "Mod": _mod,
    "Split": _split,
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "BatchNormalization": _batch_norm,
    "Dropout": _dropout,
}
