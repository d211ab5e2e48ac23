"""Constant folding, held to what is exactly right and keeps the file small, and merging of duplicates."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnx_ir.passes.common import NameFixPass

from onnxport.core.traversal import all_nodes
from onnxport.passes.constants import attribute, static_shape, tensor_of
from onnxport.passes.editor import Editor, Rule
from onnxport.passes.graph import is_op, remove_dead
from onnxport.passes.simplify.merging import PLAIN_TYPES, RESHAPERS, permutation, slices_of
from onnxport.passes.tidy import produce_outputs
from onnxport.processing import Array

MAX_FOLDED_INPUT = 8192
FOLDED = "onnxport.folded"
"""The key in an initializer's `meta` that marks it as a result of folding."""
_MAX_FOLDED_OUTPUT = 16384
_REPEATERS = ("ConstantOfShape", "Expand", "Tile")
_SMALL_BYTES = 4096

# onnxscript computes with onnx's reference evaluator, which for other operators does not always agree with the
# runtimes: it takes an old Softmax for a new one, for example.
_EXACT = frozenset(
    """
    Abs Add And Cast Ceil Clip Concat ConstantOfShape Cos Div Equal Exp Expand Flatten Floor Gather Greater
    GreaterOrEqual Identity Less LessOrEqual Log MatMul Max Min Mod Mul Neg Not Or Pow Range Reciprocal ReduceMax
    ReduceMin ReduceProd ReduceSum Relu Reshape Round Shape Sign Sin Size Slice Sqrt Squeeze Sub Tile Transpose
    Trilu Unsqueeze Where Xor
    """.split()  # noqa: SIM905
)
_MAY_GROW = frozenset({"ConstantOfShape", "Expand", "Range", "Tile", "Gather", "MatMul"})
_PARTLY_EVALUATED = ("Shape", "Size", "If", "CastLike", "SequenceAt", "ConcatFromSequence", "SplitToSequence")

logging.getLogger("onnxscript").addHandler(logging.NullHandler())


def fold_constants(editor: Editor, *, repeats: bool = True) -> int:
    """Fold small constants with onnxscript, where it is exactly right, and return how many nodes were removed.

    Without `repeats`, a large tensor that only repeats a small one is not stored.
    """
    model = editor.model

    def should_fold(node: ir.Node) -> bool:
        return _should_fold(node) and (repeats or not _is_a_large_repeat(node))

    if not any(_is_worth_a_try(node, should_fold) for node in all_nodes(model.graph)):
        return 0
    from onnxscript.optimizer import fold_constants as fold

    nodes = list(all_nodes(model.graph))
    weights = set(model.graph.initializers.values())
    # Where it gives up on a node, what it folded before is still right.
    with _hidden_from_the_folder(model), np.errstate(all="ignore"), suppress(RuntimeError):
        fold(model, onnx_shape_inference=True, output_size_limit=_MAX_FOLDED_OUTPUT, should_fold=should_fold)
    for gone in set(nodes).difference(all_nodes(model.graph)):  # A dropped branch still counts as a reader.
        gone.resize_inputs(0)
    remove_dead(model.graph)
    for value in set(model.graph.initializers.values()) - weights:
        value.meta[FOLDED] = True
    NameFixPass()(model)  # An If that was decided brings its branch's names into the graph around it.
    produce_outputs(Editor(model))
    editor.forget()
    return max(_count(nodes) - _count(all_nodes(model.graph)), 0)


def _count(nodes: Iterable[ir.Node]) -> int:
    return sum(node.op_type != "Constant" for node in nodes)


def _is_worth_a_try(node: ir.Node, should_fold: Callable[[ir.Node], bool]) -> bool:
    return node.op_type in _PARTLY_EVALUATED or (
        all(value is None or value.is_initializer() for value in node.inputs) and should_fold(node)
    )


def _should_fold(node: ir.Node) -> bool:
    if not is_op(node, *_EXACT) or attribute(node, "to", ir.DataType.FLOAT) not in PLAIN_TYPES:
        return False
    tensors = [value.const_value or tensor_of(value) for value in node.inputs if value is not None]
    if any(tensor is None or tensor.size > MAX_FOLDED_INPUT or tensor.dtype not in PLAIN_TYPES for tensor in tensors):
        return False
    # The size is checked beforehand, as the folder would first compute a result of any size.
    if (shape := static_shape(node.outputs[0])) is not None:
        return math.prod(shape) <= _MAX_FOLDED_OUTPUT
    return node.op_type not in _MAY_GROW and math.prod(tensor.size for tensor in tensors if tensor) <= 1 << 24


def _is_a_large_repeat(node: ir.Node) -> bool:
    result = node.outputs[0]
    count = math.prod(static_shape(result) or [])
    return is_op(node, *_REPEATERS) and count * (result.dtype or ir.DataType.FLOAT).itemsize > _SMALL_BYTES


@contextmanager
def _hidden_from_the_folder(model: ir.Model) -> Iterator[None]:
    """Hide the nodes that onnxscript gets wrong.

    It drops the Abs of `size - 5` as if that were a size, and a CastLike's attributes.
    """
    hidden = [node for node in all_nodes(model.graph) if _is_folded_wrongly(node)]
    for node in hidden:
        node.domain = "hidden"
    try:
        yield
    finally:
        for node in hidden:
            node.domain = ""


def _is_folded_wrongly(node: ir.Node) -> bool:
    if is_op(node, "Abs"):
        return not _is_float(node.inputs[0]) and tensor_of(node.inputs[0]) is None
    if is_op(node, "CastLike"):
        return bool(attribute(node, "saturate", 1) != 1 or attribute(node, "round_mode", "up") != "up")
    return False


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
}
_MAX_FOLD_DEPTH = 8
"""Each fold calls the one before, so a long chain would run out of stack."""


def _numpy_function(node: ir.Node, dtype: ir.DataType, shape: Sequence[int]) -> Callable[..., Array] | None:
    if node.op_type in RESHAPERS:
        return lambda data, *rest: data.reshape(shape)
    if node.op_type == "Transpose":
        order = permutation(node)
        return lambda data: data.transpose(order)
    if node.op_type == "Concat":
        axis = attribute(node, "axis")
        return lambda *parts: np.concatenate(parts, axis)
    if node.op_type == "Slice":
        parts = slices_of(node)
        if not parts or any(part.step < 1 for part in parts.values()):
            return None
        return lambda data, *rest: data[tuple(parts.get(axis, slice(None)) for axis in range(data.ndim))]
    return _ARITHMETIC[node.op_type] if dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE) else None


def _fold_weight(node: ir.Node, editor: Editor) -> bool:
    """Fold an operation whose inputs are all weights, one of them large, unless the file would grow.

    The result is computed when it is written, one weight at a time.
    """
    inputs = [value for value in node.inputs if value is not None]
    if not all(value.is_initializer() for value in inputs) or (shape := static_shape(node.outputs[0])) is None:
        return False
    tensors = [tensor for value in inputs if (tensor := tensor_of(value)) is not None]
    large = [value for value, tensor in zip(inputs, tensors, strict=False) if tensor.size > MAX_FOLDED_INPUT]
    if len(tensors) < len(inputs) or not large or math.prod(shape) > sum(tensor.size for tensor in tensors):
        return False
    dtype = tensors[0].dtype
    depth = 1 + max(tensor.meta.get("folds", 0) for tensor in tensors)
    if depth > _MAX_FOLD_DEPTH or dtype == ir.DataType.STRING or dtype.bitwidth < 8 or not all(map(_is_freed, large)):
        return False
    if (function := _numpy_function(node, dtype, shape)) is None:
        return False

    def compute() -> ir.TensorProtocol:
        with np.errstate(all="ignore"):
            return ir.Tensor(np.ascontiguousarray(function(*(tensor.numpy() for tensor in tensors))), dtype)

    folded = ir.LazyTensor(compute, dtype, ir.Shape(shape))
    folded.meta["folds"] = depth
    return editor.replace_op(node, "Identity", folded)


def _is_freed(weight: ir.Value) -> bool:
    """Whether the file ends up no larger: the weight has one reader, or is only cut into parts."""
    readers = weight.consumers()
    if len(readers) == 1:
        return True
    parts = [static_shape(reader.outputs[0]) if reader.op_type == "Slice" else None for reader in readers]
    return None not in parts and sum(math.prod(part or []) for part in parts) <= math.prod(static_shape(weight) or [0])


FOLD_WEIGHTS = Rule(
    "fold-weights",
    (*RESHAPERS, "Transpose", "Concat", "Slice", *_ARITHMETIC),
    _fold_weight,
    "folded {} operation(s) on weights",
)


_MAX_DEDUPLICATED_SIZE = 256


def merge_duplicates(editor: Editor) -> int:
    """Merge equal small constants and equal nodes, with onnx-ir's passes. Return how many nodes were removed."""
    model = editor.model
    before = len(model.graph)
    common.DeduplicateInitializersPass(size_limit=_MAX_DEDUPLICATED_SIZE)(model)
    _merge_folded_constants(model.graph)
    # It would merge nodes that differ only in which optional outputs they have, and random Dropouts.
    if _may_have_twins(model.graph) and not any(
        node.op_type == "Dropout" or not all(value.name for value in node.outputs) for node in model.graph
    ):
        common.CommonSubexpressionEliminationPass()(model)
    return max(before - len(model.graph), 0)


def _merge_folded_constants(graph: ir.Graph) -> None:
    """Merge the equal results of folding, whatever their size.

    Folding computes the same table once for each block of a model.
    """
    first: dict[tuple[ir.DataType, tuple[int, ...], bytes], ir.Value] = {}
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or not value.meta.get(FOLDED) or value.is_graph_output():
            continue
        content = (tensor.dtype, tuple(tensor.shape.numpy()), tensor.tobytes())
        same = first.setdefault(content, value)
        if same is not value:
            value.replace_all_uses_with(same)
            del graph.initializers[name]


def _may_have_twins(graph: ir.Graph) -> bool:
    return len({(node.op_type, node.inputs) for node in graph}) < len(graph)
