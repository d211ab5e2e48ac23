"""Inputs from a fixed seed, chosen to tell apart models that agree on plain noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.core.running import Sample
from onnxport.data.domains import (
    Choices,
    Domain,
    Domains,
    Indices,
    Length,
    Mask,
    Random,
    Shape,
    Signal,
    domain_from_port,
)
from onnxport.errors import OnnxportError
from onnxport.processing import Array, Tensors
from onnxport.processing.image import interpolate
from onnxport.program.images import channel_count, fitting, image_axes, image_layout, pixels_for
from onnxport.program.ports import Input, shape_text

MIN_SAMPLES = 4
"""With fewer samples, a constant output or a small channel cannot be told from chance."""
_MAX_ELEMENTS = 1 << 28
_STEPS = 32
"""Of a sequence for a model with state."""


def _signed(scale: float) -> Callable[[Random, Shape], Array]:
    return lambda random, shape: np.asarray(scale * random.standard_normal(shape))


@dataclass(frozen=True)
class _Kind:
    name: str
    values: Callable[[Random, Shape], Array]
    """For a tensor, and for an image when `picture` is None."""
    picture: int | None = None
    """How many patches across a picture has. Pictures span the real range of an image input."""
    extreme: bool = False
    resized: bool = False


_ZEROS = _Kind("zeros", lambda random, shape: np.zeros(shape))
_KINDS = (
    _Kind("signed values", _signed(1)),
    _Kind("typical input 1", lambda random, shape: np.asarray(random.random(shape)), picture=4),
    _Kind("typical input 2", _signed(1), picture=64),
    _Kind("typical input 3", _signed(0.5), picture=12, resized=True),
    _Kind("typical input 4", lambda random, shape: np.asarray(random.uniform(-1, 1, shape)), picture=2),
    _ZEROS,
    _Kind("small values", _signed(1e-3), extreme=True),
    _Kind("large values", _signed(100), extreme=True),
)


def generate_samples(ports: Sequence[Input], domains: Domains) -> list[Sample]:
    """Generate one sample of each kind. `domains` holds what the graph says of the values of its inputs."""
    random = np.random.default_rng(0)
    samples = []
    for number, kind in enumerate(_KINDS):
        shapes = concrete_shapes(ports, second=kind.resized)
        known = _with_lengths(ports, shapes, domains)
        values, nudged = Tensors(), Tensors()
        for port in ports:
            if port.kind == "image" and kind.picture:
                values[port.key] = nudged[port.key] = generate_picture(port, shapes[port.key], kind.picture, random)
                continue
            tensor = _tensor(kind, number, port, shapes[port.key], known.get(port.name), random)
            moved = nudge(tensor, random)
            if port.kind == "image":
                tensor, moved = pixels_for(tensor, port), pixels_for(moved, port)
            values[port.key] = tensor
            nudged[port.key] = moved
        no_picture = kind.picture is None and any(port.kind == "image" for port in ports)
        samples.append(
            Sample(
                f"generated: {kind.name}",
                values,
                generated=True,
                extreme=kind.extreme or no_picture,
                nudged=nudged if kind.extreme else None,
            )
        )
    return samples


def concrete_shapes(ports: Sequence[Input], *, second: bool = False) -> dict[str, Shape]:
    """Choose a size for each dynamic dimension, and return each input's shape by its key.

    Sizes are multiples of 32, as strided networks need, and equal where they have the same name. `second` chooses
    other, larger sizes.
    """
    named: dict[str, int] = {}
    shapes = {}
    for port in ports:
        if port.shape is None or port.dtype in (None, "object"):
            raise OnnxportError(
                f"No input can be generated for {port.key!r}: {port.dtype or 'no tensor'}, {shape_text(port.shape)}.",
                "Give real inputs with --samples.",
            )
        sizes = []
        for axis, size in enumerate(port.shape):
            if not isinstance(size, int):
                if axis == 0:
                    choice = _STEPS if port.hop else 2 if second else 1
                else:
                    choice = 128 + 32 * (axis % 2) if len(port.shape) == 4 else 32
                    if second:
                        choice += 32
                size = named.setdefault(size, choice) if size and size != "?" else choice
            sizes.append(size)
        if math.prod(sizes) > _MAX_ELEMENTS:
            raise OnnxportError(
                f"Input {port.key!r} is too large to generate: {shape_text(tuple(sizes))}.",
                "Give a smaller --shape, or real inputs with --samples.",
            )
        shapes[port.key] = tuple(sizes)
    return shapes


def generate_picture(port: Input, shape: Shape, across: int, random: Random) -> Array:
    """Generate NHWC pixels with `across` smooth patches on each side, and some noise.

    `shape` is that of the network's tensor.
    """
    height, width, _ = (shape[axis] for axis in image_axes(image_layout(port)))
    patches = random.uniform(-30, 285, (shape[0], across, across, channel_count(port)))
    picture = interpolate(interpolate(patches, 1, height), 2, width)
    return np.clip(picture + random.normal(0, 6, picture.shape), 0, 255).astype(np.uint8)


def _with_lengths(ports: Sequence[Input], shapes: dict[str, Shape], domains: Domains) -> Domains:
    """Return each input's domain.

    A `Length` without a maximum gets that of the shortest axis that it could be about.
    """
    axes = [pair for port in ports for pair in zip((port.shape or [])[1:], shapes[port.key][1:], strict=True)]
    dynamic_sizes = [size for declared, size in axes if not isinstance(declared, int)]
    bound = Length(min(dynamic_sizes or [size for _, size in axes if size > 1], default=2))
    found = {port.name: domains.get(port.name) or domain_from_port(port) for port in ports}
    return {name: bound if domain == Length() else domain for name, domain in found.items() if domain}


def _tensor(kind: _Kind, number: int, port: Input, shape: Shape, domain: Domain | None, random: Random) -> Array:
    dtype = np.dtype(str(port.dtype))
    match domain:
        case Indices() as indices:
            values = indices.draw(shape, number)
        case Choices(choices):
            values = np.full(shape, choices[number % len(choices)])
        case Mask() as mask:
            values = mask.draw(shape, number, random)
        case Length(max_length):
            longest = max_length or 1
            values = np.asarray(random.integers((longest + 1) // 2, longest + 1, shape))
        case Signal() as signal if kind is not _ZEROS:
            values = signal.scaled(kind.values(random, shape))
        case _ if dtype.kind not in "iub" or kind is _ZEROS:
            values = kind.values(random, shape)
        case _ if dtype.kind != "b" and dtype.itemsize == 1:
            values = np.asarray(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape))
        case _:
            values = np.asarray(random.integers(0, 2, shape))
    return np.asarray(values).astype(dtype)


def nudge(tensor: Array, random: Random) -> Array:
    """Move each float of the tensor up or down by about one rounding step."""
    if tensor.dtype.kind != "f":
        return tensor
    return np.asarray(tensor * (1 + random.choice([-2e-7, 2e-7], tensor.shape))).astype(tensor.dtype)


def with_variations(samples: list[Sample], ports: Sequence[Input], domains: Domains) -> list[Sample]:
    """Top a few real samples up with dimmed and shifted copies of them."""
    extra = []
    for index in range(MIN_SAMPLES - len(samples)):
        original = samples[index % len(samples)]
        given = original.values
        values = Tensors()
        for port in ports:
            value = given[port.key]
            if port.kind == "image" and (step := fitting(port)):
                value = step.apply(value)  # A copy of a large photo would stay in memory.
            if isinstance(domain_from_port(port), Mask) or isinstance(domains.get(port.name), Mask | Choices):
                values[port.key] = value  # Dimmed or shifted, it would be none that the model could meet.
                continue
            if port.kind == "image" or value.dtype.kind == "f" or value.dtype == np.uint8:
                value = np.asarray(value * (0.85 - 0.15 * index)).astype(value.dtype)
            if value.ndim:
                axis = 2 if port.kind == "image" else int(np.argmax(value.shape))
                value = np.roll(value, (index + 1) * max(1, value.shape[axis] // 16), axis)
            values[port.key] = value
        extra.append(Sample(f"{original.name}, variation {index + 1}", values, generated=True))
        del given  # Or two large photos would be in memory while the next is read.
    return samples + extra
