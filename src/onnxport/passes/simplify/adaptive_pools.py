"""Adaptive average pooling that torch's exporter unrolled, back into a product for each axis.

Where the bins do not divide the map, the exporter moves rows and columns to the front and picks every bin's cells with
one GatherND. It then takes their mean, or masks them, adds them one by one and divides. Its versions and optimisers
spell that differently, so the nodes are recognised by what they compute.

In a product, an infinite or NaN value spoils every bin of its channel, and not only its own.
"""

from collections import deque
from graphlib import TopologicalSorter

import numpy as np
import onnx_ir as ir

from onnxport.passes.axis_products import averaging_matrix, multiply_along
from onnxport.passes.constants import operand, same_size, size_along, tensor_of
from onnxport.passes.editor import Editor, Rule
from onnxport.passes.graph import is_op
from onnxport.passes.observe import evaluate
from onnxport.processing import Array

_AVERAGES = ("Div", "ReduceMean")
_MOVES = ("GatherND", "Gather", "Slice", "Split", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Identity")
_LINEAR_IN = {**dict.fromkeys((*_MOVES, *_AVERAGES), (0,)), "Add": (0, 1), "Where": (1, 2)}
"""The inputs in which each operator is linear, while the others are constant."""
_BUILDS_INDICES = ("Unsqueeze", "Concat", "Expand", "Max", "Shape")
"""A large table of indices is not folded."""
_TINY = 1e-40
"""The size of the test values, so that any constant that is added to them shows."""


def _first_average(gather: ir.Node) -> ir.Node | None:
    pending, seen = deque([gather]), {gather}
    while pending:
        if is_op(node := pending.popleft(), *_AVERAGES):
            return node
        readers = (reader for reader in node.successors() if is_op(reader, *_LINEAR_IN) and reader not in seen)
        for reader in readers:
            seen.add(reader)
            pending.append(reader)
    return None


def _linear_part(cells: ir.Value, end: ir.Node) -> list[ir.Node] | None:
    """The nodes from `cells` to `end` in order, if they read nothing else that varies and are linear in it."""
    feeders: dict[ir.Node, list[ir.Node]] = {}
    pending = [end]
    while pending:
        if (node := pending.pop()) in feeders:
            continue
        computed = [value for value in node.inputs if value and value is not cells and tensor_of(value) is None]
        feeders[node] = [producer for value in computed if (producer := value.producer())]
        if len(feeders[node]) < len(computed) or not is_op(node, *_LINEAR_IN, *_BUILDS_INDICES):
            return None
        pending += feeders[node]
    nodes = list(TopologicalSorter(feeders).static_order())
    varying = {cells}
    for node in nodes:
        if read := {index for index, value in enumerate(node.inputs) if value in varying}:
            if not read.issubset(_LINEAR_IN.get(node.op_type, ())):
                return None
            varying.update(node.outputs)
    return nodes


def _computes(nodes: list[ir.Node], cells: ir.Value, rows: Array, columns: Array, opset: int) -> bool:
    """Whether the nodes multiply `cells` by the matrices `rows` and `columns`.

    Two linear functions that agree on a random input are the same. In float64, rounding hides no difference.
    """
    shape = [size_along(cells, axis) or 2 for axis in range(len(cells.shape or ()))]
    x = _TINY * np.random.default_rng(0).uniform(1, 2, shape)
    feeds = {cells: x}
    for node in nodes:
        for value in node.inputs:
            if value is not None and (tensor := tensor_of(value)) is not None:
                array = tensor.numpy()
                feeds[value] = array.astype(np.float64) if tensor.dtype.is_floating_point() else array
    actual = evaluate(nodes, feeds, opset)
    expected = np.einsum("hw...,hi,wj->...ij", x, rows, columns, optimize=True)
    return actual is not None and actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-11, atol=0)


def _roll_up(gather: ir.Node, editor: Editor) -> bool:
    """Replace the nodes from a GatherND to the next mean or division, if they compute an adaptive average pool."""
    cells = operand(gather)  # [height, width, batch, channels]
    end = _first_average(gather)
    if end is None or cells.shape is None or cells.dtype is None or not cells.dtype.is_floating_point():
        return False
    pooled = end.outputs[0]  # [batch, channels, bins, bins]
    rank = len(cells.shape)
    if rank < 3 or pooled.shape is None or len(pooled.shape) != rank:
        return False
    sizes = [(size_along(cells, axis), size_along(pooled, axis - 2)) for axis in (0, 1)]
    matrices = [averaging_matrix(length, bins) for length, bins in sizes if length and bins]
    if len(matrices) < 2 or not all(map(same_size, cells.shape[2:], pooled.shape[:-2])):
        return False
    rows, columns = matrices
    nodes = _linear_part(cells, end)
    if nodes is None or not _computes(nodes, cells, rows, columns, editor.opset):
        return False
    x = editor.add(end, "Transpose", cells, perm=[*range(2, rank), 0, 1])  # It cancels with the exporter's.
    for axis, matrix in ((rank - 1, columns), (rank - 2, rows)):
        if matrix.shape[0] != matrix.shape[1]:
            x = multiply_along(end, editor, x, axis, rank, matrix.astype(cells.dtype.numpy()))
    return editor.replace_with_producer(end, x)


ROLL_UP_POOLS = Rule("roll-up-pools", ("GatherND",), _roll_up, "made {} unrolled adaptive pool(s) into products")
