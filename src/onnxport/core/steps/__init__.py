"""Host steps: what the caller does before and after the model, as data that can also be run."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from onnxport.core.steps.base import Array
from onnxport.core.steps.image import ChannelOrder, Normalize, Resize
from onnxport.core.steps.points import PointStep
from onnxport.core.steps.segmentation import SegmentationStep
from onnxport.core.steps.tensor import Cast, L2Normalize, Layout, Reshape

__all__ = [
    "Array",
    "Cast",
    "ChannelOrder",
    "HostStep",
    "L2Normalize",
    "Layout",
    "Normalize",
    "Reshape",
    "Resize",
    "apply_steps",
]

HostStep = Annotated[
    Resize | ChannelOrder | Normalize | Layout | Cast | Reshape | L2Normalize | PointStep | SegmentationStep,
    Field(discriminator="op"),
]


def apply_steps(steps: Iterable[HostStep], value: Array) -> Array:
    for step in steps:
        value = step.apply(value)
    return value
