"""onnx's version converter, on one node at a time, so that a refusal has a name and nothing else is touched."""

import onnx
import onnx_ir as ir

from onnxport.passes.constants import array_of
from onnxport.passes.editor import Editor, Operand, attributes_of
from onnxport.passes.opset.adapt import NotConvertible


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
