"""Recording what a module does to its voxels. Every torch call is seen, so that none can go missing."""

import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from spconv.pytorch import SparseConvTensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils import _pytree as pytree

from onnxport.errors import OnnxportError
from onnxport.formats.sparse import FEATURES, Network, Rows, Sites, convolution
from onnxport.formats.sparse.network import Kind
from onnxport.sources.pytorch.failures import frames_of, source_line
from onnxport.sources.spconv.cpu import convolve, on_cpu
from onnxport.sources.spconv.operations import RECORDERS, Recorder, Traced, as_array

_DENSE = SparseConvTensor.dense
_READ_VALUES = {"item", "tolist", "numpy", "array", "bool", "float", "int", "index", "equal", "allclose"}
_HINT = "Rewrite it with the operations that docs/lidar.md lists, or end the module before it."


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
        """The layer that makes a tensor or a sparse tensor."""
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
            name, result = self._network.unused_name(self._paths.get(id(conv), "conv")), convolve(conv, x)
            try:
                source = self.name_of(x)
                if conv.transposed:
                    raise OnnxportError(f"The transposed convolution {name!r} is not supported.")
            except OnnxportError as error:
                self._bind(result.features, _Unrecorded(error.message))
                return result
            weight, bias = as_array(conv.weight), None if conv.bias is None else as_array(conv.bias)
            kind: Kind = "submanifold" if conv.subm or conv.conv1x1 else "inverse" if conv.inverse else "strided"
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
