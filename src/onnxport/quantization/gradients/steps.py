"""The gradient of postprocessing steps, which are plain NumPy functions: an array that records what is done to it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from onnxport.processing import Array

Backward = Callable[[Array], Array]
_ORDER = count()

_DERIVATIVES: Mapping[np.ufunc, Sequence[Callable[..., Any]]] = {
    np.add: (lambda y, a, b: 1, lambda y, a, b: 1),
    np.subtract: (lambda y, a, b: 1, lambda y, a, b: -1),
    np.multiply: (lambda y, a, b: b, lambda y, a, b: a),
    np.divide: (lambda y, a, b: np.divide(1, b), lambda y, a, b: -y / b),
    np.power: (lambda y, a, b: b * y / a,),
    np.minimum: (lambda y, a, b: a <= b, lambda y, a, b: a > b),
    np.maximum: (lambda y, a, b: a >= b, lambda y, a, b: a < b),
    np.logaddexp: (lambda y, a, b: np.exp(a - y), lambda y, a, b: np.exp(b - y)),
    np.negative: (lambda y, a: -1,),
    np.exp: (lambda y, a: y,),
    np.log: (lambda y, a: 1 / a,),
    np.sqrt: (lambda y, a: 0.5 / y,),
    np.sin: (lambda y, a: np.cos(a),),
    np.cos: (lambda y, a: -np.sin(a),),
    np.tanh: (lambda y, a: 1 - y * y,),
}
"""For each argument: the derivative, from the result and the arguments."""


class NotTraceable(TypeError):
    """A step did something whose gradient is not known here."""


class _Record:
    """One operation: for each array that it read, how the gradient gets back there."""

    def __init__(self, sources: Iterable[tuple["Traced", Backward]]) -> None:
        self.sources = [(source.record, backward) for source, backward in sources]
        self.order = next(_ORDER)


class Traced(NDArrayOperatorsMixin):
    """An array that a step can compute with. `gradients` then follows the results back to it."""

    def __init__(self, value: Array, *sources: tuple["Traced", Backward]) -> None:
        self.value = value
        self.record = _Record(sources)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size", "dtype"):
            return getattr(self.value, name)
        raise NotTraceable(name)

    def __len__(self) -> int:
        return len(self.value)

    def __array__(self, *arguments: Any, **keywords: Any) -> Array:
        raise NotTraceable("a conversion")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **keywords: Any) -> "Traced":
        values = [each.value if isinstance(each, Traced) else each for each in arguments]
        if ufunc is np.matmul and arguments[0] is self and np.ndim(values[1]) == 1:
            return Traced(self.value @ values[1], (self, lambda gradient: gradient[..., None] * values[1]))
        if ufunc not in _DERIVATIVES or method != "__call__" or keywords:
            raise NotTraceable(ufunc.__name__)
        result = ufunc(*values)

        def backward(index: int) -> Backward:
            derivative = _DERIVATIVES[ufunc][index]
            return lambda gradient: sum_to_shape(gradient * derivative(result, *values), values[index].shape)

        return Traced(result, *((each, backward(at)) for at, each in enumerate(arguments) if isinstance(each, Traced)))

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> "Traced":
        if function is not np.concatenate:
            raise NotTraceable(function.__name__)
        parts = [each if isinstance(each, Traced) else Traced(each) for each in arguments[0]]
        axis = arguments[1] if len(arguments) > 1 else keywords.get("axis", 0)
        ends = np.cumsum([part.shape[axis] for part in parts])

        def backward(index: int) -> Backward:
            return lambda gradient: np.split(gradient, ends, axis)[index]

        joined = np.concatenate([part.value for part in parts], axis)
        return Traced(joined, *((part, backward(index)) for index, part in enumerate(parts)))

    def __getitem__(self, index: Any) -> "Traced":
        shape = self.shape

        def backward(gradient: Array) -> Array:
            whole = np.zeros(shape, np.float32)
            whole[index] = gradient
            return whole

        return Traced(self.value[index], (self, backward))

    def __setitem__(self, index: Any, part: "Traced") -> None:
        def around(gradient: Array) -> Array:
            rest = gradient.copy()
            rest[index] = 0
            return rest

        self.value = self.value.copy()  # Earlier records still read the old values.
        self.value[index] = part.value
        self.record = _Record([(self, around), (part, lambda gradient: gradient[index])])

    @property
    def T(self) -> "Traced":
        return self.transpose(*reversed(range(self.ndim)))

    def transpose(self, *axes: Any) -> "Traced":
        order = np.ravel(axes)
        return Traced(self.value.transpose(order), (self, lambda gradient: gradient.transpose(np.argsort(order))))

    def reshape(self, *shape: Any) -> "Traced":
        earlier = self.shape
        return Traced(self.value.reshape(*shape), (self, lambda gradient: gradient.reshape(earlier)))

    def copy(self) -> "Traced":
        return Traced(self.value, (self, lambda gradient: gradient))

    def astype(self, dtype: Any) -> "Traced":
        return Traced(self.value.astype(dtype, copy=False), (self, lambda gradient: gradient))

    def clip(self, low: float, high: float = np.inf) -> Any:
        return np.minimum(np.maximum(self, low), high)

    def sum(self, axis: int, keepdims: bool = False) -> "Traced":
        shape = self.shape

        def backward(gradient: Array) -> Array:
            return np.broadcast_to(gradient if keepdims else np.expand_dims(gradient, axis), shape)

        return Traced(self.value.sum(axis, keepdims=keepdims), (self, backward))

    def max(self, axis: int, keepdims: bool = False) -> Array:
        """Return the maximum as a constant. A softmax subtracts it, which changes no gradient."""
        result: Array = self.value.max(axis, keepdims=keepdims)
        return result


def gradients(seeds: Iterable[tuple[Traced, Array]], inputs: Sequence[Traced]) -> list[Array]:
    """Return the gradient of `sum(result * seed)` over the pairs in `seeds`, for each of the inputs."""
    pending: dict[_Record, Array] = {}
    found: dict[_Record, Array] = {}

    def add(record: _Record, gradient: Array) -> None:
        pending[record] = pending[record] + gradient if record in pending else gradient

    for result, seed in seeds:
        add(result.record, seed)
    while pending:
        record = max(pending, key=lambda each: each.order)
        gradient = pending.pop(record)
        if not record.sources:
            found[record] = gradient
        for source, backward in record.sources:
            add(source, backward(gradient))
    return [np.nan_to_num(found.get(each.record, np.zeros(each.shape)), posinf=0, neginf=0) for each in inputs]


def sum_to_shape(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Sum a gradient over the axes along which an operand of this shape was broadcast."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    result: Array = gradient.sum(axes).reshape(shape)
    return result
