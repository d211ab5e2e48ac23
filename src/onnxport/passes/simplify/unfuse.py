"""The FusedConv and FusedGemm that onnxruntime's optimiser saves, as the standard operators that they stand for."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.core.traversal import all_nodes
from onnxport.passes.constants import attribute, input_of
from onnxport.passes.editor import Editor, attributes_of

_PARAMETERS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}
_BOUNDS_ARE_INPUTS_FROM = 11


def unfuse(editor: Editor) -> int:
    """Write out each FusedConv and FusedGemm whose activation is known, and return their count."""
    fused = [
        node
        for node in all_nodes(editor.model.graph)
        if node.domain == "com.microsoft" and node.op_type in ("FusedConv", "FusedGemm")
    ]
    return sum(_unfuse(node, editor) for node in fused)


def _unfuse(node: ir.Node, editor: Editor) -> bool:
    activation = attribute(node, "activation")
    if (names := _PARAMETERS.get(activation)) is None:
        return False
    values = attribute(node, "activation_params") or [attribute(node, f"activation_{name}") for name in names]
    if len(values) != len(names) or None in values:
        return False
    own = attributes_of(node, without=[name for name in node.attributes if name.startswith("activation")])
    result = editor.add(node, node.op_type.removeprefix("Fused"), *node.inputs[:3], **own)
    if (residual := input_of(node, 3)) is not None:
        result = editor.add(node, "Add", result, residual)
    node.domain, node.version = "", None
    if activation == "Clip" and editor.opset >= _BOUNDS_ARE_INPUTS_FROM:
        dtype = next((value.dtype for value in node.inputs if value and value.dtype), ir.DataType.FLOAT)
        return editor.replace_op(node, "Clip", result, *(np.array(value, dtype.numpy()) for value in values))
    parameters: dict[str, Any] = dict(zip(names, values, strict=True))
    return editor.replace_op(node, activation, result, **parameters)
