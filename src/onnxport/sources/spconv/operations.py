"""The layers that torch's functions become. Each recorder has the parameters of the functions that it stands for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxport.formats.sparse import Network, convolution
from onnxport.processing import Array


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
    """Records one call. A form that has no layer raises ValueError or TypeError."""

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
        matrix, shift = as_array(weight)[:, None, None, None], None if bias is None else as_array(bias)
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
