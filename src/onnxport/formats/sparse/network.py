"""A sparse network as a list of layers, with the shape of every tensor."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from onnxport.errors import RunError
from onnxport.formats.sparse.geometry import Grid, Rulebook, Sites, Window
from onnxport.options.lidar import Order
from onnxport.processing import Array
from onnxport.processing.points import MAX_GRID

FEATURES, COORDS = "voxel_features", "voxel_coords"
CONVOLUTION = "SparseConvolution"
ELEMENTWISE = ("Add", "Mul", "Relu", "Sigmoid", "Tanh", "LeakyRelu")
Kind = Literal["submanifold", "strided", "inverse"]
_MAX_DENSE = 1 << 30


def coords_of(output: str) -> str:
    """The name of the coordinates that go with a sparse output whose rows are not the input's."""
    return f"{output}_coords"


@dataclass(frozen=True)
class Rows:
    """One row of features for each site."""

    sites: Sites
    channels: int


@dataclass(frozen=True)
class Dense:
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Layer:
    """`op` and `attributes` are named as in libspconv where it has the operator, and else as in ONNX."""

    op: str
    name: str
    """Also the name of its one output."""
    inputs: tuple[str, ...]
    weights: tuple[Array, ...] = ()
    """A convolution's [out, k0, k1, k2, in] and bias, or BatchNormalization's scale, shift, mean and variance."""
    attributes: dict[str, Any] = field(default_factory=dict)
    kind: Kind = "submanifold"
    window: Window = field(default_factory=lambda: Window((1, 1, 1)))

    def with_attributes(self, **attributes: Any) -> Self:
        return replace(self, attributes=self.attributes | attributes)


def convolution(
    name: str, source: str, weight: Array, bias: Array | None, kind: Kind = "submanifold", **geometry: Grid
) -> Layer:
    """Make a convolution of the tensor `source`. `geometry` may give the window's stride, padding and dilation."""
    window = Window(weight.shape[1:4], **geometry)
    weights = (weight, np.zeros(len(weight), weight.dtype) if bias is None else bias)
    window = window.centred() if kind == "submanifold" else window
    return Layer(CONVOLUTION, name, (source,), weights, {"activation": "None"}, kind, window)


class Network:
    """A sparse network for batch 1, with three spatial axes."""

    def __init__(self, grid: Grid, order: Order, channels: int) -> None:
        if len(grid) != 3 or not all(0 < size <= MAX_GRID for size in grid):
            raise RunError(f"The grid {list(grid)} is not three sizes from 1 to {MAX_GRID}.")
        self.grid, self.order, self.channels = grid, order, channels
        self.layers: list[Layer] = []
        self.outputs: list[str] = []
        self.shapes: dict[str, Rows | Dense] = {FEATURES: Rows(Sites(grid), channels)}

    def add(self, layer: Layer) -> str:
        """Append a layer, and return the name of its output. Raise `RunError` if it does not fit its inputs."""
        try:
            if layer.name in self.shapes:
                raise ValueError("has the name of an earlier tensor")
            self.shapes[layer.name] = self._shape_after(layer)
        except ValueError as error:
            raise RunError(f"{layer.op} {layer.name!r} {error}.") from None
        self.layers.append(layer)
        return layer.name

    def new(self, op: str, name: str, *inputs: str, weights: tuple[Array, ...] = (), **attributes: Any) -> str:
        """Make a layer and add it."""
        return self.add(Layer(op, name, inputs, weights, attributes))

    def unused_name(self, wanted: str) -> str:
        names = (wanted if count == 1 else f"{wanted}_{count}" for count in range(1, len(self.shapes) + 2))
        return next(name for name in names if name not in self.shapes)

    def with_layers(self, layers: list[Layer], renamed: dict[str, str] | None = None) -> Self:
        """Return a network with the same inputs and outputs around other layers.

        Layers that no output needs are left out. `renamed` maps old names of tensors to new ones.
        """
        names = renamed or {}
        needed = set(self.outputs)
        for layer in reversed(layers):
            if layer.name in needed:
                needed.update(layer.inputs)
        network = type(self)(self.grid, self.order, self.channels)
        for layer in layers:
            if layer.name not in needed:
                continue
            inputs = tuple(names.get(name, name) for name in layer.inputs)
            network.add(replace(layer, name=names.get(layer.name, layer.name), inputs=inputs))
        network.outputs = [names.get(name, name) for name in self.outputs]
        return network

    def readers(self) -> Counter[str]:
        """How often each tensor is read. Being an output counts."""
        return Counter([*self.outputs, *(name for layer in self.layers for name in layer.inputs)])

    def convolutions(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.op == CONVOLUTION]

    def rows(self, name: str) -> Rows:
        """Return the shape of a sparse tensor. Raise ValueError for a dense one."""
        shape = self.shapes[name]
        if not isinstance(shape, Rows):
            raise ValueError("takes a sparse tensor, and is given a dense one")
        return shape

    def has_own_coords(self, name: str) -> bool:
        """Whether the tensor is sparse, and has other sites than the network's input."""
        shape = self.shapes[name]
        return isinstance(shape, Rows) and shape.sites.parent is not None

    def rulebook(self, layer: Layer) -> Rulebook:
        """Return the rulebook of a convolution. Raise ValueError if its geometry is impossible."""
        sites, window = self.rows(layer.inputs[0]).sites, layer.window
        if min(*window.kernel, *window.stride, *window.dilation) < 1 or min(window.padding) < 0:
            raise ValueError("has an impossible kernel, stride, padding or dilation")
        if layer.kind == "submanifold":
            if not all(size % 2 for size in window.kernel):
                raise ValueError("is a submanifold convolution with an even kernel, which has no centre")
            return Rulebook(sites, sites, window.centred())
        if layer.kind == "inverse":
            if not sites.parent or not sites.window or sites.window.kernel != window.kernel:
                raise ValueError("is an inverse convolution, and no convolution with its kernel made its input's sites")
            return Rulebook(sites, sites.parent, sites.window, inverse=True)
        grid = window.output_grid(sites.grid)
        if not all(0 < size <= MAX_GRID for size in grid):
            raise ValueError(f"turns the grid {list(sites.grid)} into {list(grid)}")
        return Rulebook(sites, Sites(grid, sites, window), window)

    def compress_height(self, source: str, name: str) -> str:
        """Add the layers that turn `source` into a bird's-eye map.

        That is [1, channels * height, ...], with channel `c * height + z`.
        """
        rows = self.rows(source)
        dense = self.new("ScatterDense", f"{name}.dense", source)
        grid = rows.sites.grid
        if self.order == "xyz":
            dense = self.new("Transpose", f"{name}.height_first", dense, dims=[0, 1, 4, 2, 3])
            grid = (grid[2], *grid[:2])
        return self.new("Reshape", name, dense, dims=[1, rows.channels * grid[0], *grid[1:]])

    def _shape_after(self, layer: Layer) -> Rows | Dense:
        shapes = [self.shapes[name] for name in layer.inputs]
        if len({shape.sites if isinstance(shape, Rows) else None for shape in shapes}) > 1:
            raise ValueError("joins tensors that do not have the same sites")
        if layer.op in ELEMENTWISE:
            if len(set(shapes)) > 1:
                raise ValueError("joins tensors of different sizes")
            return shapes[0]
        if isinstance(shapes[0], Dense) and layer.op in ("Concat", "Reshape", "Transpose"):
            return _rearranged(layer, [shape.shape for shape in shapes if isinstance(shape, Dense)])
        rows = self.rows(layer.inputs[0])
        if layer.op == CONVOLUTION:
            weight, bias = layer.weights
            if weight.shape[4] != rows.channels or bias.shape != weight.shape[:1]:
                raise ValueError(f"has weights for {weight.shape[4]} channels, and is given {rows.channels}")
            return Rows(self.rulebook(layer).target, len(weight))
        if layer.op == "BatchNormalization":
            if any(weight.shape != (rows.channels,) for weight in layer.weights):
                raise ValueError(f"does not have the {rows.channels} channels of its input")
            return rows
        if layer.op == "Concat" and layer.attributes["axis"] == 1:
            return Rows(rows.sites, sum(self.rows(name).channels for name in layer.inputs))
        if layer.op == "ScatterDense":
            shape = (1, rows.channels, *rows.sites.grid)
            if math.prod(shape) > _MAX_DENSE:
                raise ValueError(f"makes a dense tensor of {list(shape)}, which is over 4 GiB")
            return Dense(shape)
        raise ValueError("cannot take the rows of a sparse tensor")


def _rearranged(layer: Layer, shapes: list[tuple[int, ...]]) -> Dense:
    first = shapes[0]
    if layer.op == "Concat":
        axis = layer.attributes["axis"]
        return Dense((*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :]))
    dims = list(layer.attributes["dims"])
    if layer.op == "Transpose":
        if sorted(dims) != list(range(len(first))):
            raise ValueError(f"has dims {dims}, which do not order {len(first)} axes")
        return Dense(tuple(first[axis] for axis in dims))
    sizes = dims.copy()
    known = -math.prod(dims)  # The product of the other sizes, if one is -1.
    if dims.count(-1) == 1 and known > 0:
        sizes[dims.index(-1)] = math.prod(first) // known
    if min(sizes, default=0) < 1 or math.prod(sizes) != math.prod(first):
        raise ValueError(f"has dims {dims}, which do not fit {list(first)}")
    return Dense(tuple(sizes))


LAYOUTS = {
    "spconv 2.2 (out, k, k, k, in)": (0, 1, 2, 3, 4),
    "spconv 1.x (k, k, k, in, out)": (4, 0, 1, 2, 3),
    "spconv 2.1 (k, k, k, out, in)": (3, 0, 1, 2, 4),
}
"""How versions of spconv store a weight, each with its transposition to (out, k, k, k, in). A checkpoint has one."""


def shape_under(layout: str, stored: Sequence[int]) -> tuple[int, ...]:
    """Return a weight's shape as (out, k, k, k, in) if it was stored in `layout`, or () without five axes."""
    return tuple(stored[axis] for axis in LAYOUTS[layout]) if len(stored) == 5 else ()
