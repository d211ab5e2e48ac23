"""A sparse network in standard ONNX operators, for any number of voxels."""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxport.errors import RunError
from onnxport.formats.sparse import CONVOLUTION, COORDS, FEATURES, Layer, Network, Rows, Rulebook, Sites, coords_of
from onnxport.formats.sparse.geometry import NOWHERE
from onnxport.formats.sparse.graph import port_shape
from onnxport.passes.graph import remove_dead
from onnxport.passes.sparse.rewrites import scale_and_shift
from onnxport.passes.tape import OpTape, start_graph, zeros
from onnxport.processing import Array


class Line(NamedTuple):
    """The input rows under one line of taps."""

    inputs: ir.Value
    """[rows, taps]"""
    spread: ir.Value | None
    """Where `inputs` leaves out the sites with nothing under the line: for each site, its row in `inputs`."""


def with_zero_row(op: OpTape, matrix: ir.Value) -> ir.Value:
    """Put a row of zeros first, which the row number 0 picks."""
    return op.Pad(matrix, [1, 0, 0, 0])


class SiteIndex:
    """Adds the nodes that find sites and their neighbours, once for each set of sites.

    Rows are numbered from 1, and 0 means absent. A table of the whole grid would take hundreds of megabytes, so two
    small ones index a set of sites: one gives each column of the grid a representative row, and the other holds the
    rows of that representative's column by height. Each axis has one cell to spare, which is never written: taps that
    leave the grid are sent there.
    """

    def __init__(self, op: OpTape, sites: Sites, coords: ir.Value) -> None:
        self._op = op
        wide = op.Cast(coords, to=ir.DataType.INT64)
        self._cells = {sites: [op.Gather(wide, axis + 1, axis=1) for axis in range(3)]}
        self._tables: dict[Sites, tuple[ir.Value, ir.Value]] = {}
        self._lines: dict[Rulebook, list[Line]] = {}

    def cells(self, sites: Sites) -> list[ir.Value]:
        """Return the sites' coordinates as three vectors.

        Sites that a convolution made are in the order of their cells.
        """
        if sites not in self._cells:
            op = self._op
            keys = self._reached_keys(sites)
            rest, last = op.Div(keys, sites.grid[2]), op.Mod(keys, sites.grid[2])
            self._cells[sites] = [op.Div(rest, sites.grid[1]), op.Mod(rest, sites.grid[1]), last]
        return self._cells[sites]

    def keys(self, sites: Sites) -> ir.Value:
        """Return each site's position in the flattened grid."""
        first, second, third = self.cells(sites)
        return self._combine(self._combine(first, sites.grid[1], second), sites.grid[2], third)

    def lines(self, book: Rulebook) -> list[Line]:
        """Return the input rows under each line of taps, in the order of `Rulebook.line_matrices`."""
        if book not in self._lines:
            op = self._op
            grid = book.source.grid
            cells = self.cells(book.target)
            height, across, along = book.axes
            columns, heights = self._tables_of(book)
            taps = [np.where(book.taps(axis) == NOWHERE, grid[axis], book.taps(axis)) for axis in range(3)]

            def one_tap_each(axis: int, step: int) -> list[ir.Value]:
                return [self._look_up(tap * step, cells[axis]) for tap in taps[axis].T]  # [sites]

            # [taps, sites], because onnxruntime is slow along so short an axis as the taps.
            line = op.Concat(*(op.Unsqueeze(each, [0]) for each in one_tap_each(along, 1)), axis=0)
            pick = partial(self._pick, taps=taps[along].shape[1])
            starts = [pick(columns, op.Add(line, each)) for each in one_tap_each(across, grid[along] + 1)]
            found = [pick(heights, op.Add(start, z)) for z in one_tap_each(height, 1) for start in starts]
            centre = len(found) // 2 if book.source == book.target else None
            self._lines[book] = [
                Line(op.Transpose(rows), None) if number == centre or len(found) == 1 else self._without_empty(rows)
                for number, rows in enumerate(found)
            ]
        return self._lines[book]

    def _without_empty(self, rows: ir.Value) -> Line:
        op = self._op
        present = op.Cast(op.ReduceMax(rows, [0], keepdims=0), to=ir.DataType.BOOL)
        ones = op.Cast(present, to=ir.DataType.INT32)
        kept = op.Gather(op.Transpose(rows), self._positions(present))
        return Line(with_zero_row(op, kept), op.Mul(op.CumSum(ones, 0), ones))

    def _tables_of(self, book: Rulebook) -> tuple[ir.Value, ir.Value]:
        """Return two tables: where each column starts in the second table, and the rows by column and height."""
        op, sites = self._op, book.source
        if sites not in self._tables:
            height, across, along = (self.cells(sites)[axis] for axis in book.axes)
            levels, breadth, length = (sites.grid[axis] + 1 for axis in book.axes)
            end = op.Add(op.Shape(height), [1])
            rows = op.Range(1, op.Squeeze(end), 1)
            rows = op.Cast(rows, to=ir.DataType.INT32)
            column = self._combine(across, length, along)
            empty = zeros(op, [breadth * length], np.int32)
            starts = op.Mul(rows, np.array(levels, np.int32))
            columns = op.ScatterElements(empty, column, starts, reduction="max")
            slots = op.Add(op.Gather(columns, column), op.Cast(height, to=ir.DataType.INT32))
            heights = op.ScatterElements(zeros(op, op.Mul(end, [levels]), np.int32), slots, rows)
            self._tables[sites] = columns, heights
        return self._tables[sites]

    def _reached_keys(self, sites: Sites) -> ir.Value:
        """Return the keys of the sites that a strided convolution makes.

        Each parent site marks its few candidates in a boolean grid, and NonZero sorts them.
        """
        assert sites.parent
        op = self._op
        volume = math.prod(sites.grid)
        parts = []
        for axis, cells in enumerate(self.cells(sites.parent)):
            table = sites.candidates(axis)
            table = np.where(table == NOWHERE, volume, table * math.prod(sites.grid[axis + 1 :]))
            shape = [len(table), *(-1 if other == axis else 1 for other in range(3))]
            parts.append(op.Gather(table.reshape(shape), cells))
        keys = op.Reshape(op.Add(op.Add(parts[0], parts[1]), parts[2]), [-1])
        keys = op.Gather(keys, self._positions(op.Less(keys, volume)))
        marks = op.ConstantOfShape(op.Shape(keys), value=ir.tensor(np.ones(1, np.uint8)))
        marked = op.ScatterElements(zeros(op, [volume], np.uint8), keys, marks, reduction="max")
        return self._positions(marked)

    def _positions(self, vector: ir.Value) -> ir.Value:
        return self._op.Squeeze(self._op.NonZero(vector), [0])

    def _look_up(self, table: Array, cells: ir.Value) -> ir.Value:
        return self._op.GatherElements(table.astype(np.int32), cells)

    def _pick(self, vector: ir.Value, places: ir.Value, taps: int) -> ir.Value:
        """Gather single values. onnxruntime's own Gather makes a call for each of them."""
        op = self._op
        picked = op.GatherElements(vector, op.Reshape(places, [-1]))
        return op.Reshape(picked, [taps, -1])

    def _combine(self, major: ir.Value, size: int, minor: ir.Value) -> ir.Value:
        return self._op.Add(self._op.Mul(major, size), minor)


_OPSET = 18
_MAX_COLUMNS = 1 << 28


def lower(network: Network, metadata: Mapping[str, str]) -> ir.Model:
    """Write a sparse network in standard ONNX operators, for any number of voxels."""
    if math.prod(sorted(network.grid)[1:]) > _MAX_COLUMNS:
        raise RunError(f"The grid {list(network.grid)} is too wide for the tables that index it.", "Use larger voxels.")
    features = ir.val(FEATURES, ir.DataType.FLOAT, ir.Shape(["N", network.channels]))
    coords = ir.val(COORDS, ir.DataType.INT32, ir.Shape(["N", 4]))
    op = start_graph("backbone", [features, coords], _OPSET)
    index = SiteIndex(op, Sites(network.grid), coords)
    values = {FEATURES: features}
    for layer in network.layers:
        op.scope = layer.name
        values[layer.name] = _layer(op, index, network, layer, [values[name] for name in layer.inputs])

    def output(value: ir.Value, name: str, dtype: ir.DataType, shape: list[int | str]) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)
        op.graph.outputs.append(value)

    for name in network.outputs:
        shape = port_shape(network, name)
        output(values[name], name, ir.DataType.FLOAT, shape)
        if network.has_own_coords(name):
            output(_coords(op, index, network.rows(name).sites), coords_of(name), ir.DataType.INT32, [shape[0], 4])
    remove_dead(op.graph)
    return ir.Model(op.graph, ir_version=8, producer_name="onnxport", metadata_props=dict(metadata))


def _layer(op: OpTape, index: SiteIndex, network: Network, layer: Layer, inputs: list[ir.Value]) -> ir.Value:
    x = inputs[0]
    if layer.op == CONVOLUTION:
        return _convolution(op, index, network.rulebook(layer), layer, x)
    match layer.op:
        case "BatchNormalization":
            scale, shift = scale_and_shift(layer)
            return op.Add(op.Mul(x, scale), shift)
        case "ScatterDense":
            return _dense(op, index, network.rows(layer.inputs[0]), x)
        case "Reshape":
            return op.Reshape(x, layer.attributes["dims"])
        case "Transpose":
            return op.Transpose(x, perm=layer.attributes["dims"])
    attributes = {key: layer.attributes[key] for key in ("axis", "alpha") if key in layer.attributes}
    return op.call(layer.op, *inputs, **attributes)


def _convolution(op: OpTape, index: SiteIndex, book: Rulebook, layer: Layer, x: ir.Value) -> ir.Value:
    """One product for each line of taps, over the sites that have an input under it."""
    weight, bias = layer.weights
    matrices = [op.constant(matrix) for matrix in book.line_matrices(weight)]
    total = op.constant(bias)
    if book.is_pointwise:
        total = op.Add(op.MatMul(x, matrices[0]), total)
    else:
        padded = with_zero_row(op, x)
        terms = []
        for line, matrix in zip(index.lines(book), matrices, strict=True):
            product = op.MatMul(op.Flatten(op.Gather(padded, line.inputs)), matrix)  # [rows, out]
            terms.append(product if line.spread is None else op.Gather(product, line.spread))
        # onnxruntime works on a node's later input first. With the sums written last, it holds one term at a time.
        for term in terms:
            total = op.Add(total, term)
    return op.Relu(total) if layer.attributes.get("activation") == "ReLU" else total


def _dense(op: OpTape, index: SiteIndex, rows: Rows, x: ir.Value) -> ir.Value:
    empty = zeros(op, [math.prod(rows.sites.grid), rows.channels], np.float32)
    cells = op.ScatterND(empty, op.Unsqueeze(index.keys(rows.sites), [1]), x)
    return op.Reshape(op.Transpose(cells, perm=[1, 0]), [1, rows.channels, *rows.sites.grid])


def _coords(op: OpTape, index: SiteIndex, sites: Sites) -> ir.Value:
    cells = op.Concat(*(op.Unsqueeze(each, [1]) for each in index.cells(sites)), axis=1)
    return op.Pad(op.Cast(cells, to=ir.DataType.INT32), [0, 1, 0, 0])
