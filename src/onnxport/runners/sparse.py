"""Our own executor for sparse networks, in NumPy on the CPU.

Sites are sorted keys, and a convolution is split into blocks that fit the cache.
"""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor as Pool
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from onnxport.core.running import Run, Runner
from onnxport.errors import RunError
from onnxport.formats.libspconv import read_libspconv
from onnxport.formats.sparse import CONVOLUTION, COORDS, FEATURES, Layer, Network, Rows, Rulebook, Sites, coords_of
from onnxport.formats.sparse.geometry import NOWHERE
from onnxport.processing import Array, Tensors

_BLOCK = 2048
_OFF_GRID = -(1 << 60)
"""Stays negative when the other two axes are added."""
Line = tuple[int, Array | None, Array]
"""A line of taps: its number, the block's rows that have an input under it (None for all), and those inputs."""


def _key_parts(cells: Array, sites: Sites, axis: int) -> Array:
    return np.where(cells == NOWHERE, _OFF_GRID, cells * math.prod(sites.grid[axis + 1 :]))


def reached_keys(sites: Sites, parent_keys: Array) -> Array:
    """Return the sorted keys of the sites that a strided convolution makes from those of its input."""
    assert sites.parent
    cells = np.unravel_index(parent_keys, sites.parent.grid)
    a, b, c = (_key_parts(sites.candidates(axis), sites, axis).T[:, cells[axis]] for axis in range(3))
    keys = (a[:, None, None] + b[:, None] + c).ravel()
    keys = np.sort(keys[keys >= 0])
    result: Array = keys[np.diff(keys, prepend=-1) > 0]
    return result


class Neighbours:
    """For each block of output rows, the input rows under each line of taps. Row `len(source)` means none."""

    def __init__(self, rulebook: Rulebook, source: Array, target: Array, pool: Pool) -> None:
        self._rulebook = rulebook
        self._pool = pool
        self._count = len(target)
        self._source = np.append(source, np.iinfo(np.int64).max)
        self._parts = [_key_parts(rulebook.taps(axis), rulebook.source, axis).T for axis in range(3)]
        self._blocks = list(pool.map(self._search, (target[at : at + _BLOCK] for at in range(0, len(target), _BLOCK))))

    def _search(self, keys: Array) -> list[Line]:
        cells = np.unravel_index(keys, self._rulebook.target.grid)
        height, across, along = (self._parts[axis][:, cells[axis]] for axis in self._rulebook.axes)
        wanted = (height[:, None, None] + across[:, None] + along).reshape(-1, len(along), len(keys))
        found = np.searchsorted(self._source, wanted)
        none = len(self._source) - 1
        present = self._source.take(found) == wanted
        found = np.where(present, found, none)
        lines: list[Line] = []
        for number, has_input in enumerate(present.any(1)):
            rows = np.flatnonzero(has_input)
            if len(rows) > 0.9 * len(keys):  # Multiplying a few zeros costs less than scattering the rest.
                lines.append((number, None, found[number].T.copy()))
            elif len(rows):
                lines.append((number, rows, found[number].T[rows]))
        return lines

    def convolve(self, features: Array, weight: Array, bias: Array) -> Array:
        padded = np.concatenate([features, np.zeros((1, features.shape[1]), np.float32)])
        matrices = self._rulebook.line_matrices(weight)
        result = np.empty((self._count, len(weight)), np.float32)
        whole_row = np.dtype((np.void, 4 * len(weight)))  # `put` copies these much faster than indexing copies rows.

        def run_block(index: int) -> None:
            block = result[index * _BLOCK : (index + 1) * _BLOCK]
            block[:] = bias
            with np.errstate(all="ignore"):
                for number, rows, inputs in self._blocks[index]:
                    product = padded.take(inputs, 0).reshape(len(inputs), -1) @ matrices[number]
                    if rows is None:
                        block += product
                    else:
                        product += block.take(rows, 0)
                        block.view(whole_row).put(rows, product.view(whole_row))

        list(self._pool.map(run_block, range(len(self._blocks))))
        return result


_LEVELS = 127


def round_to_int8(layer: Layer, operands: list[Array]) -> list[Array]:
    """Return a layer's operands as an int8 engine of libspconv would hold them, by the ranges that the file gives."""
    attributes = layer.attributes
    if attributes.get("precision") != "int8":
        return operands
    if layer.op == CONVOLUTION:
        x, weight, bias = operands
        ranges = np.reshape(attributes["weight_dynamic_ranges"], (-1, 1, 1, 1, 1))
        return [_on_levels(x, attributes["input_dynamic_range"]), _on_levels(weight, ranges), bias]
    return [_on_levels(x, attributes[f"input{index}_dynamic_range"]) for index, x in enumerate(operands)]


def _on_levels(values: Array, largest: Array | float) -> Array:
    step = np.asarray(largest, np.float32) / _LEVELS
    return np.asarray(np.clip(np.rint(values / step), -_LEVELS, _LEVELS) * step, np.float32)


Hook = Callable[[Layer, list[Array]], list[Array]]
"""Sees a layer's tensors, and returns those to go on with. Sparse rows are in the order of their cells."""
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
}


def _unchanged(layer: Layer, tensors: list[Array]) -> list[Array]:
    return tensors


@dataclass(frozen=True)
class Executor:
    """Runs a sparse network layer by layer. Call it with the voxels' features and coordinates."""

    network: Network
    half: bool = False
    """Round the input and each layer's result as fp16 storage does. Sums are kept in fp32."""
    warn: Callable[[str], None] = lambda warning: None
    """Is told when `output_bound` cuts sites off, and where fp16 first overflows."""
    before: Hook = _unchanged
    """Gets a layer's inputs, then its weights. It must not change them in place."""
    after: Hook = _unchanged
    """Gets a layer's result, as a list of one."""
    threads: int | None = None

    def __call__(self, inputs: Tensors) -> Tensors:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # The products are small, so threads do better on a block each than inside BLAS.
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(self.threads or min(cores, 8)) as pool:
            return _Frame(self, inputs, pool).run()

    def site_counts(self, coords: Array) -> list[int]:
        """The size of each set of sites, whatever the bounds. No features are computed."""
        keys = {Sites(self.network.grid): _sorted_keys(coords, self.network)[0]}
        for shape in self.network.shapes.values():
            if isinstance(shape, Rows) and shape.sites.parent and shape.sites not in keys:
                keys[shape.sites] = reached_keys(shape.sites, keys[shape.sites.parent])
        return [len(each) for each in keys.values()]


def _sorted_keys(coords: Array, network: Network) -> tuple[Array, Array]:
    """The cells as sorted keys, and the input row of each."""
    if coords.ndim != 2 or coords.shape[1] != 4 or coords[:, 0].any():
        raise RunError("The coordinates must be [N, 4], with batch index 0 in the first column.")
    if (off := ((coords[:, 1:] < 0) | (coords[:, 1:] >= network.grid)).any(1)).any():
        raise RunError(f"The voxel {coords[off][0, 1:].tolist()} is off the grid {list(network.grid)}.")
    keys = np.ravel_multi_index(tuple(coords[:, 1:].T), network.grid)
    order = np.argsort(keys)
    if repeats := np.count_nonzero(np.diff(keys[order]) == 0):
        raise RunError(f"Some voxels have duplicate coordinates: {repeats:,} in all.")
    return keys[order], order


class _Frame:
    """One run of an executor, on one point cloud."""

    def __init__(self, executor: Executor, inputs: Tensors, pool: ThreadPoolExecutor) -> None:
        self._executor = executor
        self._network = executor.network
        self._pool = pool
        keys, self._order = _sorted_keys(inputs[COORDS], self._network)
        if (shape := inputs[FEATURES].shape) != (len(keys), self._network.channels):
            raise RunError(f"The features are {list(shape)}, and must be {[len(keys), self._network.channels]}.")
        self._keys = {Sites(self._network.grid): keys}
        self._neighbours: dict[Rulebook, Neighbours] = {}
        self._has_overflowed = False
        self._tensors = {FEATURES: inputs[FEATURES][self._order].astype(np.float32)}

    def run(self) -> Tensors:
        executor, tensors = self._executor, self._tensors
        readers = self._network.readers()
        with np.errstate(all="ignore"):
            tensors[FEATURES] = self._stored(FEATURES, tensors[FEATURES])
            for layer in self._network.layers:
                operands = executor.before(layer, [*(tensors[name] for name in layer.inputs), *layer.weights])
                result = self._compute(layer, operands)
                if layer.op not in ("Relu", "ScatterDense", "Reshape", "Transpose"):  # These make no new values.
                    result = self._stored(layer.name, result)
                (tensors[layer.name],) = executor.after(layer, [result])
                for name in layer.inputs:
                    readers[name] -= 1
                    if not readers[name]:
                        del tensors[name]
        return dict(self._outputs())

    def _stored(self, name: str, tensor: Array) -> Array:
        if not self._executor.half:
            return tensor
        rounded = tensor.astype(np.float16).astype(np.float32)
        if not self._has_overflowed and np.isinf(rounded).any():
            self._has_overflowed = True
            self._executor.warn(f"The values of {name!r} overflow fp16. --to onnx computes in fp32.")
        return rounded

    def _outputs(self) -> Iterator[tuple[str, Array]]:
        for name in self._network.outputs:
            shape, tensor = self._network.shapes[name], self._tensors[name]
            if isinstance(shape, Rows) and shape.sites.parent:
                cells = np.unravel_index(self._keys[shape.sites], (1, *shape.sites.grid))
                yield coords_of(name), np.stack(cells, 1).astype(np.int32)
            elif isinstance(shape, Rows):
                tensor = tensor[np.argsort(self._order)]
            yield name, tensor

    def _compute(self, layer: Layer, operands: list[Array]) -> Array:
        x, attributes = operands[0], layer.attributes
        match layer.op:
            case "BatchNormalization":
                _, scale, shift, mean, variance = operands
                result: Array = (x - mean) * (scale / np.sqrt(variance + np.float32(attributes["epsilon"]))) + shift
                return result
            case "LeakyRelu":
                return np.where(x < 0, x * np.float32(attributes["alpha"]), x)
            case "Concat":
                return np.concatenate(operands, attributes["axis"])
            case "Reshape":
                return x.reshape(attributes["dims"])
            case "Transpose":
                return x.transpose(attributes["dims"])
            case "ScatterDense":
                sites = self._network.rows(layer.inputs[0]).sites
                dense = np.zeros((1, x.shape[1], *sites.grid), np.float32)
                dense.reshape(x.shape[1], -1)[:, self._keys[sites]] = x.T
                return dense
        return self._convolve(layer, *operands) if layer.op == CONVOLUTION else _FUNCTIONS[layer.op](*operands)

    def _convolve(self, layer: Layer, x: Array, weight: Array, bias: Array) -> Array:
        book = self._network.rulebook(layer)
        bound = layer.attributes.get("output_bound")
        keys = self._keys
        is_new = book.target not in keys
        reached = reached_keys(book.target, keys[book.source]) if is_new else keys[book.target]
        if bound is not None and len(reached) > bound:
            self._executor.warn(
                f"Layer {layer.name!r} has {len(reached):,} sites, and its output_bound of {bound:,} truncates them. "
                "Raise it with --output-bound."
            )
        if is_new:
            keys[book.target] = reached[:bound]
        if book.is_pointwise:
            result: Array = x @ weight[:, 0, 0, 0].T + bias
        else:
            if book not in self._neighbours:
                self._neighbours[book] = Neighbours(book, keys[book.source], keys[book.target], self._pool)
            result = self._neighbours[book].convolve(x, weight, bias)
        if bound is not None:
            result[bound:] = 0
        return np.maximum(result, 0, out=result) if layer.attributes.get("activation") == "ReLU" else result


def sparse_runner(executor: Executor) -> Runner:
    return Runner(_name(executor.half), lambda: nullcontext(executor))


def libspconv_runner(path: Path, grid: tuple[int, ...], warn: Callable[[str], None], *, int8: bool = False) -> Runner:
    """Return a runner of a libspconv file, which it reads as NVIDIA's parser does.

    `grid` is what the application passes to the engine.
    """

    @contextmanager
    def open_file() -> Iterator[Run]:
        before = round_to_int8 if int8 else _unchanged
        yield Executor(read_libspconv(path).network(grid), half=True, warn=warn, before=before)

    name = _name(half=True)
    return Runner(f"{name}, int8 simulated" if int8 else name, open_file)


def _name(half: bool) -> str:
    return f"onnxport's sparse executor, {'fp16 storage' if half else 'fp32'}"
