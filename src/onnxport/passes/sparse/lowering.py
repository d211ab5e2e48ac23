"""A sparse network in standard ONNX operators, for any number of voxels."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxport.errors import RunError
from onnxport.formats.sparse import CONVOLUTION, COORDS, FEATURES, Layer, Network, Rows, Rulebook, Sites, coords_of
from onnxport.formats.sparse.graph import port_shape
from onnxport.passes.graph import remove_dead
from onnxport.passes.sparse.fuse import scale_and_shift
from onnxport.passes.sparse.neighbours import SiteIndex, with_zero_row
from onnxport.passes.tape import OpTape, start_graph, zeros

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
