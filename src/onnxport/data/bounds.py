"""Testing a sample against the bounds of dynamic dimensions. A runtime takes any size, but answers wrongly."""

from collections.abc import Sequence

from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.program.ports import Input
from onnxport.program.statements import feed_for


def out_of_bounds(sample: Sample, ports: Sequence[Input]) -> str | None:
    """Describe the first dynamic dimension of the sample that is outside its bounds, or return None."""
    bounded = [port for port in ports if port.bounds]
    fed = feed_for(bounded, sample.values) if bounded else {}
    for port in bounded:
        for name, size in zip(port.shape or [], fed[port.name].shape, strict=False):
            if (bound := port.bounds.get(str(name))) and not bound.admits(size):
                return f"{name} is {size}, and the model is right only when that is {bound}"
    return None


def require_within_bounds(sample: Sample, ports: Sequence[Input]) -> None:
    """Raise an error if a size of the sample is out of bounds. A runtime takes any size, but answers wrongly."""
    if problem := out_of_bounds(sample, ports):
        raise OnnxportError(
            f"In {sample.name}, {problem}.",
            "Resize the input, or export the model again with an example of this size.",
        )
