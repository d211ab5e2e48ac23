"""Converting a graph to float16, and back to float32."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.messages import some_of
from onnxport.core.traversal import all_graphs, all_nodes, subgraphs
from onnxport.formats.onnx.tensors import swap_tensors
from onnxport.passes.constants import attribute, operand, tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.graph import data_inputs, is_op, remove_dead
from onnxport.passes.opset.schemas import schema_of
from onnxport.passes.precision.formats import FULL, HALF, quantized_operators, weight_bytes
from onnxport.passes.precision.ranges import Ranges
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.tidy import inline_functions

_MAX_MAGNITUDE = float(np.finfo(np.float16).max) / 2
"""Half of the range is left for inputs that are larger than the samples."""
_FEW_BYTES = 4096
_MIN_MAGNITUDE = float(np.finfo(np.float16).tiny)
# These would turn a guarded value that underflowed back into a division by zero.
_NEED_THE_EPSILON = ("Sqrt", "Pow", "Log", "Reciprocal", "Div", "Expand", "Max", "Clip")


def to_half(model: ir.Model, ranges: Ranges) -> int:
    """Convert a graph to float16, with float32 at its ends and wherever float16 would overflow or lose an epsilon.

    `ranges` comes from `measure_ranges`. Return how many nodes stay in float32 for the sake of their values.
    """
    infer_shapes(model)
    graph, editor = model.graph, Editor(model)
    twins: dict[ir.Value, ir.Value] = {}
    kept: set[ir.Node] = set()
    signal = {value for value in graph.inputs if value.dtype in (FULL, ir.DataType.UINT8)}

    def twin(value: ir.Value, reader: ir.Node) -> ir.Value:
        if value not in twins:
            if (weight := tensor_of(value)) is None:
                twins[value] = editor.add(reader, "Cast", value, to=HALF)
            else:
                twins[value] = editor.constant(reader, _halved(weight))
        return twins[value]

    for node in list(graph):
        # Lengths and positions are whole numbers in floats, and float16 counts only to 2048.
        if not any(value in signal or _is_a_weight(value) for value in data_inputs(node)):
            continue
        signal.update(node.outputs)
        if not (positions := _convertible_inputs(node, editor.opset)):
            continue
        reads_a_kept_node = any(value and value.producer() in kept for value in node.inputs)
        if _is_out_of_range(node, ranges) or (is_op(node, *_NEED_THE_EPSILON) and reads_a_kept_node):
            kept.add(node)
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and index in positions:
                node.replace_input_with(index, twin(value, node))
        for value in node.outputs:
            if value.dtype == FULL and value.name:
                full = _back_to_full(value, node, editor)
                twins[full] = value
                signal.add(full)
    remove_dead(graph)
    return len(kept)


def warn_if_not_halved(model: ir.Model, job: Job) -> None:
    """Warn if, after `to_half`, less than half of the weights' bytes are float16."""
    sizes = weight_bytes(model)
    if sizes[HALF] >= sizes.total() / 2 or sizes.total() < _FEW_BYTES:
        return
    if operators := quantized_operators(model):
        cause = f"the source is already quantised ({some_of(list(operators))})"
    else:
        readers = Counter(
            node.op_type if node.graph is model.graph else f"{node.op_type} in a subgraph"
            for node in all_nodes(model.graph)
            if any(map(_is_a_weight, filter(None, node.inputs)))
        )
        where = f" ({some_of([name for name, _ in readers.most_common()])})" if readers else ""
        cause = f"the rest are not floats, would overflow, or belong to nodes that cannot be converted{where}"
    converted = f"Only {sizes[HALF]:,}" if sizes[HALF] else "None"
    job.warn(f"{converted} of the {sizes.total():,} bytes of weights are fp16: {cause}.")


def _is_a_weight(value: ir.Value) -> bool:
    tensor = tensor_of(value)
    return tensor is not None and tensor.dtype == FULL and sum(size > 1 for size in tensor.shape.numpy()) > 1


def _halved(weight: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.LazyTensor(lambda: ir.Tensor(weight.numpy().astype(np.float16)), HALF, ir.Shape(weight.shape.numpy()))


def _back_to_full(value: ir.Value, node: ir.Node, editor: Editor) -> ir.Value:
    """Make `value` float16, and give its name and readers to a float32 copy."""
    full = ir.Value(name=value.name, type=ir.TensorType(FULL), shape=value.shape)
    value.replace_all_uses_with(full, replace_graph_outputs=True)
    value.name, value.type, value.shape = editor.name(f"{value.name}_half"), ir.TensorType(HALF), None
    node.append(ir.node("Cast", [value], {"to": FULL}, outputs=[full], name=editor.name(f"{full.name}_cast")))
    return full


def _convertible_inputs(node: ir.Node, opset: int) -> list[int]:
    """The inputs that take the type of the node's float outputs with them. Empty if the node must stay."""
    schema = schema_of(node.op_type, opset) if is_op(node, node.op_type) else None
    if schema is None or any(subgraphs(node)) or is_op(node, "Cast", "CastLike", "Range"):
        return []
    if any(value is not None and value.name and value.type is None for value in (*node.inputs, *node.outputs)):
        return []

    def formal(formals: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> onnx.defs.OpSchema.FormalParameter:
        return formals[min(index, len(formals) - 1)]

    first = node.inputs[0] if node.inputs else None
    results = [formal(schema.outputs, i) for i, value in enumerate(node.outputs) if value.dtype == FULL]
    kinds = {each.type_str for each in results}
    if first is not None and first.dtype == FULL:
        kinds.add(schema.inputs[0].type_str)
    positions = [
        i
        for i, value in enumerate(node.inputs)
        if value and value.dtype == FULL and formal(schema.inputs, i).type_str in kinds
    ]
    driven = {formal(schema.inputs, i).type_str for i in positions}
    plain = all(
        isinstance(value.type, ir.TensorType) for value in (*node.inputs, *node.outputs) if value and value.name
    )
    allowed = all("tensor(float16)" in formal(schema.inputs, i).types for i in positions)
    return positions if plain and allowed and driven == kinds else []


def _is_out_of_range(node: ir.Node, ranges: Ranges) -> bool:
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.dtype == FULL:
            weight = tensor_of(value)
            largest = (
                ranges.get(str(value.name), 1.0) if weight is None else float(np.abs(weight.numpy()).max(initial=0))
            )
            if largest > _MAX_MAGNITUDE or 0 < largest < _MIN_MAGNITUDE:
                return True
    return False


def to_full(model: ir.Model) -> None:
    """Convert a float16 graph to float32, which is all that the int8 quantisers read.

    Its inputs and outputs keep their types.
    """
    inline_functions(model)
    graph, editor = model.graph, Editor(model)
    inputs = [value for value in graph.inputs if value.dtype == HALF]
    outputs = [value for value in graph.outputs if value.dtype == HALF and value.producer()]
    swap_tensors(model, _widened)
    for each in all_graphs(graph):
        for value in (*each.inputs, *each.initializers.values(), *(value for node in each for value in node.outputs)):
            if value.type == ir.TensorType(HALF):
                value.type = ir.TensorType(FULL)
        for node in each:
            for name in ("to", "dtype"):
                if attribute(node, name) == HALF:
                    node.attributes[name] = ir.AttrInt64(name, FULL)
    for node in editor.nodes("Cast"):  # A weight that was only stored in float16 becomes the layer's own.
        weight = tensor_of(operand(node))
        if weight is not None and weight.dtype == attribute(node, "to"):
            editor.bypass(node, operand(node))

    for value in inputs:
        full = ir.val(editor.name(f"{value.name}_full"), FULL, value.shape)
        for reader, index in list(value.uses()):
            reader.replace_input_with(index, full)
        value.type = ir.TensorType(HALF)
        graph.insert_before(graph[0], ir.node("Cast", [value], {"to": FULL}, outputs=[full], name=full.name))
    for value in outputs:
        half = ir.val(str(value.name), HALF, value.shape)
        value.name = editor.name(f"{half.name}_full")
        graph.outputs[graph.outputs.index(value)] = half
        graph.append(ir.node("Cast", [value], {"to": HALF}, outputs=[half], name=editor.name(f"{half.name}_cast")))


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype != HALF:
        return tensor
    shape = ir.Shape(tensor.shape.numpy())
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float32)), FULL, shape, name=tensor.name)
