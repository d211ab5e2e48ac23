"""The usual ways to prepare a picture, and running a model on one of them in place of its own."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnxport.core.running import Run, Sample
from onnxport.options.dense import ResizeMode
from onnxport.processing import Array, ChannelOrder, Normalize, Tensors
from onnxport.processing.image import order_channels
from onnxport.program.images import as_image, before_steps, channel_count, fit_step, fitting, normalization
from onnxport.program.ports import Interface
from onnxport.program.statements import feed_for

_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_SCALES: list[tuple[tuple[float, ...], tuple[float, ...]]] = [
    ((0,), (1,)),
    ((0,), (255,)),
    ((127.5,), (127.5,)),
    (_IMAGENET_MEAN, _IMAGENET_STD),
    (_IMAGENET_MEAN, (1,)),
]
"""Means and stds, in RGB order."""
Order = Literal["rgb", "bgr"]


@dataclass(frozen=True)
class Preparation:
    """How it differs from the model's own. None is no change."""

    scale: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The mean and the std, in RGB order."""
    order: Order | None = None
    resize: ResizeMode | None = None

    def normalization(self, own_order: Order) -> Normalize | None:
        """In the order in which the network takes its channels."""
        if self.scale is None:
            return None
        step = -1 if (self.order or own_order) == "bgr" else 1
        return Normalize(mean=self.scale[0][::step], std=self.scale[1][::step])

    def options(self, own_order: Order) -> str:
        scale = self.normalization(own_order)
        numbers = scale.model_dump(include={"mean", "std"}) if scale else {}
        flags = {name: ",".join(f"{value:g}" for value in values) for name, values in numbers.items()}
        flags |= {"channel-order": self.order or "", "resize": self.resize or ""}
        return " ".join(f"--{name} {value}" for name, value in flags.items() if value)


OWN = Preparation()


class Preparer:
    """`run` has the model's own steps inside, so it is given the pixels that those turn into the wanted tensor."""

    def __init__(self, run: Run, interface: Interface) -> None:
        self._run, self._interface = run, interface
        source = before_steps(interface.inputs[0])
        self._takes_pixels = source.kind == "image"
        self.port = source if self._takes_pixels else as_image(source)
        self._scale = self.port.baked or normalization(self.port) or Normalize(mean=[0], std=[1])
        self.order: Order = "bgr" if ChannelOrder(order="bgr") in self.port.preprocess else "rgb"

    @property
    def other_orders(self) -> list[Order]:
        return [] if channel_count(self.port) == 1 else ["rgb" if self.order == "bgr" else "bgr"]

    def other_scales(self, *, with_orders: bool) -> list[Preparation]:
        found = []
        for scale in _SCALES if self.port.dtype != "uint8" else ():
            step = Preparation(scale).normalization(self.order)
            assert step is not None
            is_own = np.allclose(step.mean, self._scale.mean, 0.01) and np.allclose(step.std, self._scale.std, 0.01)
            if not is_own and len(scale[0]) <= channel_count(self.port):
                found += [Preparation(scale, order) for order in [None, *(self.other_orders if with_orders else [])]]
        return found

    def values(self, sample: Sample) -> Tensors:
        return {self.port.key: sample.values[self.port.key if self._takes_pixels else self.port.picture_key]}

    def prepared(self, preparation: Preparation) -> tuple[Run, Interface]:
        """The model with this preparation. Both take the `values` of a sample."""
        port, own_fit = self.port, fitting(self.port)
        fit = fit_step(preparation.resize, own_fit.height, own_fit.width) if preparation.resize and own_fit else own_fit
        port = port.model_copy(update={"preprocess": [fit if step is own_fit else step for step in port.preprocess]})

        def run(values: Tensors) -> Tensors:
            pixels = self._disguised(fit.apply(values[port.key]) if fit else values[port.key], preparation)
            return self._run(
                {port.key: pixels if self._takes_pixels else feed_for([port], {port.key: pixels})[port.name]}
            )

        return run, self._interface.model_copy(update={"inputs": [port]})

    def _disguised(self, pixels: Array, preparation: Preparation) -> Array:
        ordered = order_channels(pixels, preparation.order or self.order)
        if scale := preparation.normalization(self.order):
            ordered = (scale.apply(ordered) * self._scale.std + self._scale.mean).astype(np.float32)
        return order_channels(ordered, self.order)
