"""Recording what a module does to its voxels. Every torch call is seen, so that none can go missing."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from spconv.pytorch import SparseConvTensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils import _pytree as pytree

from onnxport.errors import OnnxportError
from onnxport.formats.sparse import FEATURES, Network, Rows, Sites, convolution
from onnxport.formats.sparse.network import Kind
from onnxport.processing import Array
from onnxport.sources.pytorch.failures import frames_of, source_line
from onnxport.sources.spconv.calling import convolve, on_cpu

_DENSE = SparseConvTensor.dense
_READ_VALUES = {"item", "tolist", "numpy", "array", "bool", "float", "int", "index", "equal", "allclose"}
_HINT = "Rewrite it with the operations that docs/sources.md lists, or end the module before it."


@dataclass(frozen=True)
class Traced:
    """Stands for a tensor of the network among a function's arguments. Any other argument is a constant."""

    name: str


def as_array(constant: Any) -> Array:
    if isinstance(constant, Traced):
        raise ValueError("needs a constant where it is given a computed tensor")
    return np.array(constant.detach().numpy() if isinstance(constant, torch.Tensor) else constant, np.float32)


@dataclass(frozen=True)
class Recorder:
    """Records one call of a torch function as layers. `result` is what the call returned.

    Each method has the parameters of the functions that it stands for. A form that has no layer raises ValueError or
    TypeError.
    """

    network: Network
    result: Any

    def layer(self, op: str, *inputs: Traced, weights: tuple[Array, ...] = (), **attributes: Any) -> Traced:
        if not all(isinstance(each, Traced) for each in inputs):
            raise ValueError("is given a constant tensor")
        name = self.network.unused_name(op.lower())
        return Traced(self.network.new(op, name, *(each.name for each in inputs), weights=weights, **attributes))

    def same(self, input: Traced, *args: Any, **kwargs: Any) -> Traced:
        return input

    def dropout(self, input: Traced, p: float = 0.5, training: bool = True, inplace: bool = False) -> Traced:
        if training and p:
            raise ValueError("is random even in eval mode")
        return input

    def relu(self, input: Traced, inplace: bool = False) -> Traced:
        return self.layer("Relu", input)

    def sigmoid(self, input: Traced) -> Traced:
        return self.layer("Sigmoid", input)

    def tanh(self, input: Traced) -> Traced:
        return self.layer("Tanh", input)

    def leaky_relu(self, input: Traced, negative_slope: float = 0.01, inplace: bool = False) -> Traced:
        return self.layer("LeakyRelu", input, alpha=float(negative_slope))

    def add(self, input: Any, other: Any, *, alpha: float = 1) -> Traced:
        other = self.mul(other, alpha) if isinstance(other, Traced) else as_array(other) * alpha
        if isinstance(input, Traced) and isinstance(other, Traced):
            return self.layer("Add", input, other)
        return self._affine(input, 1, other) if isinstance(input, Traced) else self._affine(other, 1, input)

    def sub(self, input: Any, other: Any, *, alpha: float = 1) -> Traced:
        return self.add(input, other, alpha=-alpha)

    def rsub(self, input: Any, other: Any) -> Traced:
        return self.sub(other, input)

    def neg(self, input: Traced) -> Traced:
        return self.mul(input, -1)

    def mul(self, input: Any, other: Any) -> Traced:
        if isinstance(input, Traced) and isinstance(other, Traced):
            return self.layer("Mul", input, other)
        return self._affine(input, other, 0) if isinstance(input, Traced) else self._affine(other, input, 0)

    def div(self, input: Traced, other: Any) -> Traced:
        return self.mul(input, 1 / as_array(other))

    def batch_norm(
        self,
        input: Traced,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Traced:
        if training:
            raise ValueError("uses the statistics of each frame")
        parts = (1 if weight is None else weight, 0 if bias is None else bias, running_mean, running_var)
        channels = self.network.rows(input.name).channels
        weights = tuple(np.broadcast_to(as_array(part), (1, channels))[0] for part in parts)
        return self.layer("BatchNormalization", input, weights=weights, epsilon=float(eps))

    def linear(self, input: Traced, weight: Any, bias: Any = None) -> Traced:
        matrix = as_array(weight)[:, None, None, None]
        shift = None if bias is None else as_array(bias)
        return Traced(self.network.add(convolution(self.network.unused_name("linear"), input.name, matrix, shift)))

    def cat(self, tensors: Sequence[Traced], dim: int = 0, axis: int = 0) -> Traced:
        return (
            tensors[0] if len(tensors) == 1 else self.layer("Concat", *tensors, axis=(dim or axis) % self.result.ndim)
        )

    def reshape(self, input: Traced, *args: Any, **kwargs: Any) -> Traced:
        return self.layer("Reshape", input, dims=list(self.result.shape))

    def permute(self, input: Traced, *axes: Any, dims: Sequence[int] = ()) -> Traced:
        return self.layer("Transpose", input, dims=[int(axis) % self.result.ndim for axis in np.ravel(axes or dims)])

    def transpose(self, input: Traced, dim0: int, dim1: int) -> Traced:
        dims = list(range(self.result.ndim))
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
        return self.permute(input, dims)

    def _affine(self, input: Traced, scale: Any, shift: Any) -> Traced:
        if (as_array(scale) == 1).all() and not as_array(shift).any():
            return input
        return self.batch_norm(input, 0, 1, scale, shift, eps=0)


_SPELLINGS = {
    "same": "contiguous clone detach float to type type_as cpu",
    "add": "add radd iadd",
    "sub": "sub isub subtract",
    "mul": "mul rmul imul multiply",
    "div": "div idiv truediv itruediv divide",
    "cat": "cat concat concatenate",
    "reshape": "reshape view flatten unflatten squeeze unsqueeze",
    "transpose": "transpose swapaxes",
    **{name: name for name in ("dropout", "relu", "sigmoid", "tanh", "leaky_relu", "batch_norm", "linear")},
    **{name: name for name in ("rsub", "neg", "permute")},
}
RECORDERS: dict[str, Callable[..., Traced]] = {
    spelling: getattr(Recorder, method) for method, spellings in _SPELLINGS.items() for spelling in spellings.split()
}
"""By the function's name without the underscores around it, which covers its in-place and operator forms."""


@dataclass(frozen=True)
class _Unrecorded:
    """A tensor that depends on the input in a way that we cannot write. It is an error only if an output needs it."""

    reason: str
    from_features: bool = True


_COORDINATES = _Unrecorded("A value is computed from the coordinates, which are no tensor of the graph.", False)


def _here() -> str:
    where = source_line(frames_of(traceback.extract_stack()))
    return f" At {where}" if where else ""


class Tracer(TorchFunctionMode):  # type: ignore[misc]
    """Adds a layer to `network` for each torch call that depends on `features`. It sees every call."""

    def __init__(self, network: Network, module: Any, features: Any, coords: Any) -> None:
        super().__init__()
        self._network = network
        self._paths = {id(part): path or "conv" for path, part in module.named_modules()}
        # The tensor is kept, so that its id is not used again.
        self._known: dict[int, tuple[Any, int, Traced | _Unrecorded]] = {}
        self._indices = {Sites(network.grid): coords.clone()}
        self._paused = False
        self._weights: defaultdict[str, set[int]] = defaultdict(set)
        """For each layer, the tensors that went into it, by their ids."""
        self._made_from: dict[int, tuple[Any, set[int]]] = {}
        self._bind(features, Traced(FEATURES))
        self._bind(coords, _COORDINATES)

    @contextmanager
    def recording(self) -> Iterator[None]:
        def dense(x: Any, channels_first: bool = True) -> Any:
            return self._dense(x, channels_first)

        with on_cpu(self._convolution), patch.object(SparseConvTensor, "dense", dense), self:
            yield

    def name_of(self, value: Any) -> str:
        """Return the layer that makes a tensor or a sparse tensor. Raises if that was not recorded."""
        is_sparse = isinstance(value, SparseConvTensor)
        found = self._look_up(value.features if is_sparse else value)
        if not isinstance(found, Traced):
            reason = found.reason if isinstance(found, _Unrecorded) else "A tensor does not come from the voxels."
            raise OnnxportError(reason, _HINT)
        if is_sparse:
            shape = self._network.shapes[found.name]
            has_grid = isinstance(shape, Rows) and tuple(value.spatial_shape) == shape.sites.grid
            if not (isinstance(shape, Rows) and has_grid and torch.equal(value.indices, self._indices[shape.sites])):
                raise OnnxportError(
                    f"The sites of {found.name!r} were changed by an operation that was not recorded, "
                    f"such as pooling or an edit of the indices.{_here()}",
                    _HINT,
                )
        return found.name

    def weights_behind(self, layers: set[str]) -> set[int]:
        """The ids of the parameters that these layers were made from."""
        return {weight for layer in layers for weight in self._weights[layer]}

    def _origins(self, arguments: Any) -> set[int]:
        tensors = [each for each in pytree.tree_leaves(arguments) if torch.is_tensor(each)]
        return {origin for each in tensors for origin in self._made_from.get(id(each), (None, {id(each)}))[1]}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        traced_args, traced_kwargs = pytree.tree_map_only(torch.Tensor, self._look_up, (args, kwargs))
        inputs = [
            each for each in pytree.tree_leaves((traced_args, traced_kwargs)) if type(each) in (Traced, _Unrecorded)
        ]
        result = func(*args, **kwargs)
        if not inputs:
            if torch.is_tensor(result):  # Such as a parameter in another shape.
                self._made_from[id(result)] = result, self._origins((args, kwargs))
            return result
        full_name = (resolve_name(func) or getattr(func, "__name__", "?")).removesuffix(".__get__")
        name = full_name.rpartition(".")[2].strip("_")
        from_features = [each for each in inputs if isinstance(each, Traced) or each.from_features]
        made = [each for each in pytree.tree_leaves(args[0] if name == "setitem" else result) if torch.is_tensor(each)]
        if not made and from_features and name in _READ_VALUES:
            raise OnnxportError(
                f"{full_name} reads the features into Python, which cannot be recorded.{_here()}", _HINT
            )
        unrecorded = next((each for each in (*from_features, *inputs) if isinstance(each, _Unrecorded)), None)
        for tensor in made:
            if unrecorded:
                self._bind(tensor, _Unrecorded(unrecorded.reason, bool(from_features)))
                continue
            try:
                if name not in RECORDERS or tensor.dtype != torch.float32:
                    raise ValueError("was not recorded: onnxport has no sparse form of it")
                unchanged = RECORDERS[name] is Recorder.reshape and tensor.shape == args[0].shape
                recorder = Recorder.same if unchanged else RECORDERS[name]
                traced = recorder(Recorder(self._network, tensor), *traced_args, **traced_kwargs)
                self._weights[traced.name] |= self._origins((args, kwargs))
                self._bind(tensor, traced)
            except (ValueError, TypeError, AttributeError, OnnxportError) as error:
                cause = str(error) if type(error) is ValueError else f"was not recorded in this form: {error}"
                self._bind(tensor, _Unrecorded(f"{full_name} {cause.rstrip('.')}.{_here()}"))
        return result

    def _bind(self, tensor: Any, value: Traced | _Unrecorded) -> None:
        self._known[id(tensor)] = tensor, tensor._version, value

    def _look_up(self, tensor: Any) -> Any:
        _, version, value = self._known.get(id(tensor), (None, tensor._version, tensor))
        if version != tensor._version and isinstance(value, Traced):
            return _Unrecorded(f"{value.name!r} was changed in place through a view, which was not recorded.{_here()}")
        return value

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _convolution(self, conv: Any, x: Any) -> Any:
        with self._pause():
            name = self._network.unused_name(self._paths.get(id(conv), "conv"))
            result = convolve(conv, x)
            try:
                source = self.name_of(x)
                if conv.transposed:
                    raise OnnxportError(f"The transposed convolution {name!r} is not supported.")
            except OnnxportError as error:
                self._bind(result.features, _Unrecorded(error.message))
                return result
            weight = as_array(conv.weight)
            bias = None if conv.bias is None else as_array(conv.bias)
            kind: Kind = "strided"
            if conv.subm or conv.conv1x1:
                kind = "submanifold"
            elif conv.inverse:
                kind = "inverse"
            if conv.conv1x1:  # spconv reads this weight's memory as (in, out), whatever its shape says.
                weight = weight.reshape(conv.in_channels, conv.out_channels).T[:, None, None, None]
            geometry = {key: tuple(map(int, getattr(conv, key))) for key in ("stride", "padding", "dilation")}
            self._network.add(convolution(name, source, weight, bias, kind, **geometry))
            self._weights[name] = {id(parameter) for parameter in conv.parameters()}
            self._indices.setdefault(self._network.rows(name).sites, result.indices.clone())
            self._bind(result.features, Traced(name))
            if result.indices is not x.indices:
                self._bind(result.indices, _COORDINATES)
            return result

    def _dense(self, x: Any, channels_first: bool) -> Any:
        with self._pause():
            result = _DENSE(x, channels_first)
            recorder = Recorder(self._network, result)
            try:
                dense = recorder.layer("ScatterDense", Traced(self.name_of(x)))
                self._bind(result, dense if channels_first else recorder.permute(dense, 0, 2, 3, 4, 1))
            except OnnxportError as error:
                self._bind(result, _Unrecorded(error.message))
            return result
