"""Reading a libspconv ONNX file as NVIDIA's parser does: in file order, and only the attributes that it knows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxport.core.records import Finding, finding_sentences
from onnxport.errors import OnnxportError, RunError
from onnxport.formats import onnx_wire as wire
from onnxport.formats.files import require_content
from onnxport.formats.libspconv.contract import EXPORT_AGAIN, activation_count, attributes_read, contract_violations
from onnxport.formats.onnx import looks_like_onnx
from onnxport.formats.sparse import CONVOLUTION, FEATURES, Dense, Grid, Layer, Network, Rulebook
from onnxport.formats.sparse.graph import layer_of
from onnxport.options.lidar import Order

_GRAPH, _NODE, _OP_TYPE = 7, 1, 4
_DEFAULT_BOUND = 150_000
_FIRST_NODES = 32
"""A sparse network starts with a convolution, so that a large dense model is ruled out by its first few nodes."""


def looks_like_libspconv(path: Path) -> bool:
    """Whether the file is ONNX with a SparseConvolution among its first nodes."""
    if not looks_like_onnx(path):
        return False
    try:
        with wire.mapped(path) as data:

            def inside(start: int, end: int, number: int) -> Iterator[tuple[int, int]]:
                return ((field.payload, field.end) for field in wire.fields(data, start, end) if field.number == number)

            nodes = (node for graph in inside(0, len(data), _GRAPH) for node in inside(*graph, _NODE))
            ops = (op for node in islice(nodes, _FIRST_NODES) for op in inside(*node, _OP_TYPE))
            return any(data[start : min(end, start + 64)] == CONVOLUTION.encode() for start, end in ops)
    except OnnxportError:
        return False


@dataclass(frozen=True)
class LibspconvFile:
    path: Path
    proto: onnx.ModelProto

    @property
    def metadata(self) -> dict[str, str]:
        return {str(entry.key): str(entry.value) for entry in self.proto.metadata_props}

    def attributes(self, op: str, name: str) -> list[object]:
        """Return the value of an attribute for each node of type `op` that has it."""
        found = (attributes_read(node).get(name) for node in self.proto.graph.node if node.op_type == op)
        return [value for value in found if value is not None]

    @property
    def stated_grid(self) -> Grid | None:
        """The grid that the file states, if any.

        The application gives the engine its grid, but exporters note it on the first convolution.
        """
        first = next((node.attribute for node in self.proto.graph.node if node.op_type == CONVOLUTION), ())
        return next((tuple(a.ints) for a in first if a.name == "input_spatial_shape" and len(a.ints) == 3), None)

    @property
    def order(self) -> Order:
        formats = self.attributes("ScatterDense", "format") or [self.metadata.get("coordinate_order")]
        return "xyz" if formats[0] == "xyz" else "zyx"

    def network(self, grid: Grid | None) -> Network:
        """Return the network on this grid. Raise `RunError` unless it is clear what libspconv would compute."""
        network, findings = self.interpret(grid)
        if network is None or findings:
            raise RunError(
                f"libspconv cannot run {self.path.name}. {finding_sentences(findings)[0]}",
                f"For every finding, run: onnxport check {self.path.name} --to libspconv",
            )
        for layout in self.attributes("ScatterDense", "output_layout"):
            if layout in ("NCHW32", "NHWzC"):
                raise RunError(f"{self.path.name} has the output layout {layout}, and onnxport runs only NCHW.")
        return network

    def interpret(self, grid: Grid | None) -> tuple[Network | None, list[Finding]]:
        """Return the network, if one can be built, and what is wrong with the file.

        Without a grid, one that is large enough stands in, and the dense part is left out.
        """
        graph = self.proto.graph
        if findings := contract_violations(graph):
            return None, findings
        layers = list(self._layers())
        try:
            first = next((layer for layer in layers if layer.op == CONVOLUTION), None)
            if first is None:
                raise RunError("The file has no SparseConvolution.")
            network = Network(grid or (1 << 14,) * 3, self.order, first.weights[0].shape[-1])
            for layer in layers:
                if grid or (layer.op != "ScatterDense" and network.shapes.keys() >= set(layer.inputs)):
                    network.add(layer)
        except RunError as error:
            return None, [Finding(problem=error.message, remedy=EXPORT_AGAIN)]
        network.outputs = list(dict.fromkeys(value.name for value in graph.output if value.name in network.shapes))
        return network, [
            Finding(node=layer.name, operator=layer.op, problem=problem, remedy=remedy)
            for layer, problem, remedy in (*_rulebook_clashes(network), *_wrong_dense_shapes(network))
        ]

    def _layers(self) -> Iterator[Layer]:
        graph = self.proto.graph
        tensors = {tensor.name: tensor for tensor in reversed(graph.initializer)}
        for node in graph.node:
            activations = node.input[: activation_count(node.op_type)]
            attributes = attributes_read(node)
            if not attributes.get("weight_dynamic_ranges"):  # An empty list has no type to be written again with.
                attributes.pop("weight_dynamic_ranges", None)
            inputs = tuple(FEATURES if name == graph.input[0].name else str(name) for name in activations)
            stored = [tensors[name] for name in node.input[1:3]] if node.op_type == CONVOLUTION else []
            weights = tuple(np.frombuffer(t.raw_data, "<f2").reshape(t.dims).astype(np.float32) for t in stored)
            if stored:
                attributes = {"output_bound": _DEFAULT_BOUND, **attributes}
            yield layer_of(node.op_type.removeprefix("Quant"), str(node.output[0]), inputs, weights, attributes)


def _rulebook_clashes(network: Network) -> Iterator[tuple[Layer, str, str]]:
    named: dict[str, Rulebook] = {}
    for layer in network.convolutions():
        name = layer.attributes.get("rulebook", "")
        book = network.rulebook(layer)
        if book.inverse:
            if named.get(name) != Rulebook(book.target, book.source, book.window):
                yield layer, "It does not name the rulebook of the convolution that it inverts.", "Give both one name."
        elif name and named.setdefault(name, book) != book:
            problem = f"The rulebook {name!r} was built for other sites or another kernel, and would be reused."
            yield layer, problem, "Give it a name of its own."


def _wrong_dense_shapes(network: Network) -> Iterator[tuple[Layer, str, str]]:
    for layer in network.layers:
        if layer.op != "ScatterDense":
            continue
        stated = tuple(layer.attributes["output_shape"])
        grid = network.rows(layer.inputs[0]).sites.grid
        if Dense(stated) != network.shapes[layer.name] or tuple(layer.attributes["input_spatial_shape"]) != grid:
            problem = f"Its shapes do not match the {list(grid)} cells that the grid {list(network.grid)} leads to."
            yield layer, problem, "After changing the range or the voxel size, export again."


def read_libspconv(path: Path) -> LibspconvFile:
    require_content(path)
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.node or not proto.graph.output:
        raise OnnxportError(f"{path} is not a complete ONNX model.", "Download or export it again.")
    return LibspconvFile(path, proto)
