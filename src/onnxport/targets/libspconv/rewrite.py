"""Exact rewrites into the few operators that libspconv has."""

from collections import Counter
from dataclasses import replace

import numpy as np

from onnxport.core.job import Job, Pass
from onnxport.core.model import MAIN, Model
from onnxport.errors import RunError
from onnxport.formats.sparse import CONVOLUTION, Dense, Layer, Network, Rows, convolution, from_graph, to_graph
from onnxport.passes.sparse import network_pass
from onnxport.passes.sparse.rewrites import fuse, scale_and_shift
from onnxport.processing import Array
from onnxport.processing.points import SwapMapAxes

USE_ONNX = "Export it with --to onnx instead."
_ON_ROWS, _ON_DENSE = (CONVOLUTION, "Add", "Relu", "ScatterDense"), ("Reshape", "Transpose")


def _rewrite(network: Network) -> tuple[Network, str | None]:
    """Write Concat and BatchNormalization as convolutions. Raises for any other layer that libspconv lacks."""
    concats: dict[str, tuple[str, ...]] = {}
    layers: list[Layer] = []
    done = Counter[str]()
    for layer in network.layers:
        shape = network.shapes[layer.inputs[0]]
        if isinstance(shape, Rows) and layer.op == "Concat":
            # For readers other than the convolutions below: an identity matrix, split in the same way.
            concats[layer.name] = layer.inputs
            identity = _pointwise(layer, np.eye(network.rows(layer.name).channels), None)
            layers += _as_sum(identity, layer.inputs, network)
            done["Concat"] += 1
        elif layer.op == CONVOLUTION and layer.inputs[0] in concats and layer.kind != "strided":
            # Two strided convolutions may each order their sites in another way, so their sum is not safe.
            layers += _as_sum(layer, concats[layer.inputs[0]], network)
        elif layer.op == "BatchNormalization":
            scale, shift = scale_and_shift(layer)
            layers.append(_pointwise(layer, np.diag(scale), shift))
            done[layer.op] += 1
        elif layer.op in (_ON_ROWS if isinstance(shape, Rows) else _ON_DENSE):
            layers.append(layer)
        else:
            where = " on a dense tensor" if isinstance(shape, Dense) else ""
            raise RunError(f"libspconv has no {layer.op}{where}, which layer {layer.name!r} needs.", USE_ONNX)
    counts = " and ".join(f"{count} {op}" for op, count in done.items())
    return fuse(network.with_layers(layers))[0], f"wrote {counts} as convolutions" if done else None


def _pointwise(layer: Layer, matrix: Array, bias: Array | None) -> Layer:
    return convolution(layer.name, layer.inputs[0], matrix[:, None, None, None], bias)


def _as_sum(layer: Layer, parts: tuple[str, ...], network: Network) -> list[Layer]:
    """Write a convolution of a concatenation as the sum of a convolution of each of its `parts`."""
    weight, bias = layer.weights
    ends = np.cumsum([network.rows(part).channels for part in parts])
    linear = layer.with_attributes(activation="None")
    layers: list[Layer] = []
    for index, (part, piece) in enumerate(zip(parts, np.split(weight, ends[:-1], axis=-1), strict=True)):
        own_bias = bias if index == 0 else bias * 0
        term = replace(linear, name=f"{layer.name}/part{index}", inputs=(part,), weights=(piece, own_bias))
        if index == 0:
            layers.append(term)
        else:
            layers += [term, Layer("Add", f"{layer.name}/sum{index}", (layers[-1].name, term.name))]
    if layer.attributes.get("activation") == "ReLU":
        return [*layers, Layer("Relu", layer.name, (layers[-1].name,))]
    return [*layers[:-1], replace(layers[-1], name=layer.name)]


def _swap_in_postprocessing(model: Model, job: Job) -> str | None:
    """Move the swap of x and y at the end of an xyz network into a postprocessing step.

    libspconv can bring the height to the front, but cannot swap those two.
    """
    network = from_graph(model.onnx)
    layers = {layer.name: layer for layer in network.layers}
    readers = network.readers()
    swapped = []
    for port in model.outputs:
        if network.order != "xyz":
            continue
        reshape = layers.get(port.name)
        transpose = layers.get(reshape.inputs[0]) if reshape and reshape.op == "Reshape" else None
        if not (reshape and transpose and transpose.op == "Transpose" and readers[transpose.name] == 1):
            continue
        before, after = network.shapes[transpose.name], network.shapes[port.name]
        assert isinstance(before, Dense)
        assert isinstance(after, Dense)
        reverses = list(transpose.attributes["dims"]) == [0, 1, 4, 3, 2]
        if reverses and before.shape[-2:] == after.shape[-2:] and readers[port.name] == 1:
            layers[transpose.name] = transpose.with_attributes(dims=[0, 1, 4, 2, 3])
            layers[port.name] = reshape.with_attributes(dims=[*after.shape[:-2], after.shape[-1], after.shape[-2]])
            port.postprocess.insert(0, SwapMapAxes())
            swapped.append(port.name)
    model.graphs[MAIN] = to_graph(network.with_layers(list(layers.values())), model.onnx.metadata_props)
    return f"left swapping x and y of {', '.join(swapped)} to the caller" if swapped else None


KNOWN_OPERATORS = network_pass("libspconv_operators", _rewrite)
SWAP_IN_POSTPROCESSING = Pass("map_axes", _swap_in_postprocessing)
