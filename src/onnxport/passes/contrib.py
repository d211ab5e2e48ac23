"""The fused operators that onnxruntime's optimiser saves for transformers, as standard ones for other runtimes.

The simplifier's `unfuse` has those for convolutions, which onnxruntime fuses again by itself.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.passes.constants import attribute, input_of, operand, rank_of, size_along, static_shape
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_used, remove_dead
from onnxport.passes.opset.decompose import DECOMPOSITIONS, number
from onnxport.passes.opset.schemas import NotConvertible, known_rank
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.simplify.unfuse import unfuse

_LAYER_NORM_IS_STANDARD_FROM = 17
Expansion = Callable[[ir.Node, Editor], ir.Value]


def _add_decomposed(
    node: ir.Node, editor: Editor, op_type: str, *inputs: ir.Value | None, **attributes: object
) -> ir.Value:
    """Add an operator of a late opset, written out in operators that every opset has."""
    value = editor.add(node, op_type, *inputs, **attributes)
    added = value.producer()
    assert added is not None
    DECOMPOSITIONS[op_type](added, editor)
    value.type, value.shape = operand(added).type, inputs[0].shape if inputs[0] else None
    return value


def _sum(node: ir.Node, editor: Editor, first: ir.Value, *others: ir.Value | None) -> ir.Value:
    for other in filter(None, others):
        first = editor.add(node, "Add", first, other)
    return first


def _gelu(node: ir.Node, editor: Editor) -> ir.Value:
    x = _sum(node, editor, operand(node), input_of(node, 1))
    return _add_decomposed(node, editor, "Gelu", x, approximate="tanh" if node.op_type == "FastGelu" else "none")


def _quick_gelu(node: ir.Node, editor: Editor) -> ir.Value:
    return _add_decomposed(node, editor, "Swish", operand(node), alpha=attribute(node, "alpha", 1.702))


def _matmul(node: ir.Node, editor: Editor) -> ir.Value:
    if attribute(node, "transBatchA") or attribute(node, "transBatchB"):
        raise NotConvertible("it moves the batch axis")
    factors = [operand(node), operand(node, 1)]
    for index, flag in enumerate(("transA", "transB")):
        if attribute(node, flag) and (rank := known_rank(factors[index])) > 1:
            factors[index] = editor.add(node, "Transpose", factors[index], perm=[*range(rank - 2), rank - 1, rank - 2])
    product = editor.add(node, "MatMul", *factors)
    alpha = attribute(node, "alpha", 1.0)
    return product if alpha == 1 else editor.add(node, "Mul", product, number(alpha, factors[0]))


def _norm(node: ir.Node, editor: Editor) -> ir.Value:
    is_rms = "Simplified" in node.op_type
    x = operand(node)
    weights = node.inputs[1:]
    epsilon = 1e-5
    if node.op_type.startswith("Skip"):
        bias_index = 3 if is_rms else 4
        x = _sum(node, editor, x, node.inputs[1], input_of(node, bias_index))
        weights = node.inputs[2:bias_index]
        epsilon = 1e-12
        for total in node.outputs[3:]:
            total.replace_all_uses_with(x)
    settings = {"axis": attribute(node, "axis", -1), "epsilon": attribute(node, "epsilon", epsilon)}
    return _add_decomposed(
        node, editor, "RMSNormalization" if is_rms else "LayerNormalization", x, *weights, **settings
    )


def _embedding(node: ir.Node, editor: Editor) -> ir.Value:
    tokens, segments, words, positions, segment_table, scale, bias = (input_of(node, index) for index in range(7))
    if (length := size_along(tokens, 1)) is None:
        raise NotConvertible("its length is dynamic")
    found = [editor.add(node, "Gather", positions, input_of(node, 8) or np.arange(length))]
    if segments:
        found.append(editor.add(node, "Gather", segment_table, segments))
    total = _sum(node, editor, editor.add(node, "Gather", words, tokens), *found)
    if len(node.outputs) > 1 and (mask := input_of(node, 7)):
        inputs, attributes = editor.with_axes("ReduceSum", mask, [1])
        node.outputs[1].replace_all_uses_with(editor.add(node, "ReduceSum", *inputs, keepdims=0, **attributes))
    for output in node.outputs[2:]:
        output.replace_all_uses_with(total)
    return _add_decomposed(
        node, editor, "LayerNormalization", total, scale, bias, epsilon=attribute(node, "epsilon", 1e-12)
    )


def _attention(node: ir.Node, editor: Editor) -> ir.Value:
    """Write out an encoder's Attention. It may have no mask, one of ones and zeros, or the length of each row."""
    x = operand(node)
    mask = input_of(node, 3)
    heads = attribute(node, "num_heads")
    shape = static_shape(x)
    is_plain = not (attribute(node, "unidirectional") or attribute(node, "do_rotary") or any(node.inputs[4:]))
    width = size_along(node.inputs[1], 1)
    if not (is_plain and shape and width) or len(set(attribute(node, "qkv_hidden_sizes", []))) > 1:
        raise NotConvertible("it is not a plain encoder's")
    batch, length, _ = shape
    size = width // 3 // heads
    packed = _sum(node, editor, editor.add(node, "MatMul", x, node.inputs[1]), input_of(node, 2))

    def part(index: int, order: list[int]) -> ir.Value:
        ends = (np.array([end]) for end in (index * width // 3, (index + 1) * width // 3, 2))
        sliced = editor.add(node, "Slice", packed, *ends)
        by_head = editor.add(node, "Reshape", sliced, np.array([batch, length, heads, size]))
        return editor.add(node, "Transpose", by_head, perm=order)

    scores = editor.add(node, "MatMul", part(0, [0, 2, 1, 3]), part(1, [0, 2, 3, 1]))  # [batch, heads, length, length]
    scores = editor.add(node, "Mul", scores, number(attribute(node, "scale") or 1 / math.sqrt(size), x))
    if mask is not None:
        if static_shape(mask) not in ([batch], [batch, length]):
            raise NotConvertible("its mask has another form")
        kept = editor.add(node, "Reshape", editor.add(node, "Cast", mask, to=x.dtype), np.array([batch, 1, 1, -1]))
        if rank_of(mask) == 1:
            positions = np.arange(length, dtype=number(1, x).dtype)
            kept = editor.add(node, "Cast", editor.add(node, "Less", positions, kept), to=x.dtype)
        hidden = editor.add(node, "Sub", number(1, x), kept)
        penalty = editor.add(node, "Mul", hidden, number(attribute(node, "mask_filter_value", -1e4), x))
        scores = editor.add(node, "Add", scores, penalty)
    mixed = editor.add(node, "MatMul", editor.add(node, "Softmax", scores, axis=3), part(2, [0, 2, 1, 3]))
    by_position = editor.add(node, "Transpose", mixed, perm=[0, 2, 1, 3])  # [batch, length, heads, size]
    return editor.add(node, "Reshape", by_position, np.array([batch, length, -1]))


_EXPANSIONS: dict[str, Expansion] = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    **{f"{skip}{kind}LayerNormalization": _norm for skip in ("", "Skip") for kind in ("", "Simplified")},
    "QuickGelu": _quick_gelu,
    "FusedMatMul": _matmul,
    "EmbedLayerNormalization": _embedding,
    "Attention": _attention,
}


def _is_contrib(node: ir.Node, opset: int) -> bool:
    """Whether the node is one of onnxruntime's that can be written out.

    It puts two of them into the standard domain.
    """
    is_early = node.op_type == "LayerNormalization" and opset < _LAYER_NORM_IS_STANDARD_FROM
    is_own = node.domain == "com.microsoft" or node.op_type == "SimplifiedLayerNormalization" or is_early
    return is_own and node.op_type in _EXPANSIONS


def _expand_contrib(model: Model, job: Job) -> str | None:
    """Write out each node of `_EXPANSIONS` in the main graph, unless its extra outputs are read or it is unusual."""
    count = 0
    for onnx in model.graphs.values():
        editor = Editor(onnx)
        if not any(_is_contrib(node, editor.opset) for node in onnx.graph):
            continue
        count += unfuse(editor)
        for node in [node for node in onnx.graph if _is_contrib(node, editor.opset)]:
            if any(value and static_shape(value) is None for value in node.inputs):
                infer_shapes(onnx)  # It stopped at the earlier ones.
            with suppress(NotConvertible):  # The node then stays, and the target names it.
                result = _EXPANSIONS[node.op_type](node, editor)
                if not any(map(is_used, node.outputs[1:])):
                    node.resize_outputs(1)
                    node.domain, node.version = "", None
                    count += editor.replace_op(node, "Identity", result)
                    output = node.outputs[0]
                    output.type = result.type or output.type
                    output.shape = result.shape or output.shape
        remove_dead(onnx.graph)
    return f"wrote {count} of onnxruntime's fused node(s) as standard ones" if count else None


EXPAND_CONTRIB = Pass("expand-contrib", _expand_contrib)
