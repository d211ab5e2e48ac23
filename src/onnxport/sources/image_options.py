"""The options that say how a dense network takes a picture."""

from collections.abc import Iterable

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.options.dense import DenseOptions, ImageOptions, NormalizationOptions
from onnxport.program.images import NO_NORMALIZATION, as_image, channel_count, image_axes, image_layout
from onnxport.program.ports import Input, shape_text
from onnxport.tasks import find_task

_SMALLEST_STD = 0.05
"""On the 0-1 scale. Below it lie the multipliers of ncnn and others, such as 1/58 and 1/255."""


def apply_image_options(model: Model, options: DenseOptions, job: Job) -> None:
    """Turn --mean, --std, --channel-order and --resize into the processing steps of every image input."""
    mean, std, order = options.mean, options.std, options.channel_order
    if not options.select(ImageOptions).given():
        return
    ports = model.interface().inputs
    if not any(map(image_layout, ports)):
        found = "; ".join(f"{port.name} is {port.dtype} {shape_text(port.shape)}" for port in ports)
        raise OnnxportError(
            f"--mean, --std, --channel-order and --resize describe an image input, and this model has none: {found}.",
            "An image input has four axes, with 1 or 3 channels first or last. If they are open, give --shape.",
        )
    is_unstated = mean is None and std is None and not _task_prepares_pictures(options)
    for index, port in enumerate(ports):
        if image_layout(port):
            check_image_options(port, options, job)
            scale = (None, None) if port.dtype == "uint8" else (mean, std)
            model.inputs[index] = as_image(port, *scale, order or "rgb", options.resize, options.pad_value)
            model.inputs[index].needs_normalization = is_unstated and port.dtype != "uint8"
    if any(port.needs_normalization for port in model.inputs):
        job.warn(NO_NORMALIZATION)
    elif order is None and not _task_prepares_pictures(options) and any(map(_is_in_colour, ports)):
        job.warn("The channel order is assumed to be RGB. If the model expects BGR, give --channel-order bgr.")


def _is_in_colour(port: Input) -> bool:
    return image_layout(port) is not None and channel_count(port) == 3


def is_raw(options: NormalizationOptions) -> bool:
    """Whether --mean and --std leave the pixels as they are."""
    return not any(options.mean or [0]) and all(value == 1 for value in options.std or [1])


def _task_prepares_pictures(options: DenseOptions) -> bool:
    name = options.task_name
    return name is not None and find_task(name).head.prepares_pictures


def check_image_options(port: Input, options: DenseOptions, job: Job) -> None:
    channels = channel_count(port)
    for flag, values in (("--mean", options.mean), ("--std", options.std)):
        if values is not None and len(values) not in (1, channels):
            raise OnnxportError(
                f"{flag} has {len(values)} values, and input {port.name!r} has {channels} channel(s).",
                "Give one value, or one per channel with commas between.",
            )
        if values is not None and port.dtype == "uint8" and not is_raw(options):
            raise OnnxportError(f"Input {port.name!r} takes uint8 pixels as they are.", f"Leave out {flag}.")
    if channels == 1 and options.channel_order == "bgr":
        raise OnnxportError(f"Input {port.name!r} is grey.", "Leave out --channel-order.")
    has_letterbox = (options.resize or "").startswith("letterbox") or _task_prepares_pictures(options)
    if options.pad_value is not None and not has_letterbox:
        raise OnnxportError(
            "--pad-value has no effect without a letterbox.", "Add --resize letterbox, or leave it out."
        )
    sizes = [(port.shape or [])[axis] for axis in image_axes(image_layout(port))[:2]]
    if options.resize and not all(isinstance(size, int) for size in sizes):
        raise OnnxportError(
            f"--resize needs a fixed height and width, and input {port.name!r} has {shape_text(port.shape)}.",
            f"Fix them, for example with --shape {port.name}=224x224",
        )
    if problem := _wrong_scale(options.mean or [0], options.std or [1]):
        job.doubt(problem)


def _wrong_scale(mean: list[float], std: list[float]) -> str | None:
    """Both sides of a comparison get the same mean and std, so no check can show that they are wrong."""
    largest_mean, largest_std = max(map(abs, mean)), max(map(abs, std))
    if largest_std < _SMALLEST_STD:
        inverse = _listed(1 / value for value in std)
        return f"Pixels are divided by --std, and {_listed(std)} looks like a multiplier. If so, give --std {inverse}"
    if largest_std < 1 and largest_mean < 1:
        return "--mean and --std are on the 0-255 scale, and these look like 0-1 values: multiply them by 255."
    if largest_std < 1 or 0 < largest_mean < 1:
        flag, values = ("--std", std) if largest_std < 1 else ("--mean", mean)
        return (
            f"--mean and --std are both on the 0-255 scale, and {flag} {_listed(values)} looks like the 0-1 scale. "
            f"If so, give {flag} {_listed(255 * value for value in values)}"
        )
    return None


def _listed(values: Iterable[float]) -> str:
    return ",".join(f"{value:.6g}" for value in values)
