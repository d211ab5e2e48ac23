"""What text detection and text recognition share: PaddleOCR's preparation, and a trial run on a plain picture."""

import numpy as np

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.errors import OnnxportError, RunError
from onnxport.options.dense import ImageOptions, ResizeMode
from onnxport.passes.observe import scratch_runner, without_output_shapes
from onnxport.processing import Array
from onnxport.program.images import as_image, image_axes, image_layout
from onnxport.program.ports import Dimension, Input, Interface, Output

_MIDDLE_GREY = 127.5
_ROUNDING = 0.05


def input_sides(port: Input) -> tuple[Dimension, Dimension]:
    """Return the height and the width of an input that takes a picture."""
    height, width, _ = image_axes(image_layout(port))
    assert port.shape is not None
    return port.shape[height], port.shape[width]


def prepared_input(port: Input, options: ImageOptions, resize: ResizeMode) -> Input:
    """Return the input with the steps to BGR from -1 to 1, where no option says otherwise."""
    mean, std = options.mean or [_MIDDLE_GREY], options.std or [_MIDDLE_GREY]
    if options.std and not options.mean:  # As everywhere else, --std 255 alone means from 0 to 1.
        mean = [0]
    if port.dtype == "uint8":
        mean, std = [], []
    return as_image(port, mean, std, options.channel_order or "bgr", resize, options.pad_value)


def output_for_plain_picture(model: Model, source: Input, port: Output, size: tuple[int, int], job: Job) -> Array:
    """Return what `port` gives for a white picture of this height and width. `source` is the prepared input."""
    pixels = np.full((1, *size, 3), 255, np.uint8)
    runner = scratch_runner(without_output_shapes(model.onnx), job).through(Interface(inputs=[source], outputs=[port]))
    try:
        with runner.open() as run:
            return run({source.key: pixels})[port.key].astype(np.float32)
    except RunError as error:
        raise OnnxportError(
            "The model does not run on a picture of {}x{} (height x width). {}".format(*size, error.message),
            "Give --shape a size at which it runs. A text detector's sides are usually multiples of 32.",
        ) from None


def are_probabilities(values: Array, axis: int | None = None) -> bool:
    """Whether the values are from 0 to 1, and sum to 1 along any `axis`. Otherwise they are logits."""
    in_range = values.min() >= -_ROUNDING and values.max() <= 1 + _ROUNDING
    # In a quantised model, many small probabilities round to zero.
    return bool(in_range and (axis is None or abs(np.median(values.sum(axis)) - 1) < 0.5))
