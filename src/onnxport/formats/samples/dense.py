"""The user's images and arrays, fitted to the inputs of a dense network."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxport.core.errors import OnnxportError
from onnxport.core.images import as_image, channel_count, image_layout, normalization, pixels_for
from onnxport.core.interface import Input, shape_text
from onnxport.core.route import Job
from onnxport.core.running import Sample
from onnxport.core.steps import Array, apply_steps
from onnxport.formats.npy import read_arrays
from onnxport.formats.samples.images import IMAGE_SUFFIXES, read_image
from onnxport.formats.samples.listing import sample_files

SUFFIXES = (*IMAGE_SUFFIXES, ".npy", ".npz")


def read_samples(ports: Sequence[Input], job: Job) -> list[Sample]:
    samples = []
    for files in sample_files(job, SUFFIXES):
        name = " ".join(file.name for file in files)
        columns = _columns(files, ports, job)
        count = max(map(len, columns))
        if any(len(column) not in (1, count) for column in columns):
            raise OnnxportError(
                f"The arrays of {name} hold different numbers of samples.", "Give each input the same number."
            )
        for index in range(count):
            values = {port.key: column[index % len(column)] for port, column in zip(ports, columns, strict=True)}
            samples.append(Sample(name if count == 1 else f"{name}[{index}]", values))
    return samples


def _columns(files: tuple[Path, ...], ports: Sequence[Input], job: Job) -> list[list[Array]]:
    """For each port, its value in each of the samples that the files hold."""
    names = ", ".join(port.key for port in ports)
    if len(files) == 1 and files[0].suffix.lower() == ".npz":
        arrays = read_arrays(files[0])
        if len(ports) == len(arrays) == 1 or list(arrays) == [f"arr_{i}" for i in range(len(ports))]:
            arrays = {port.key: array for port, array in zip(ports, arrays.values(), strict=True)}
        if any(port.key not in arrays for port in ports):
            raise OnnxportError(
                f"{files[0]} holds {', '.join(arrays) or 'nothing'}, and the model's inputs are {names}.",
                "Save one array per input under its name: numpy.savez(path, **inputs).",
            )
        return [_fit_array(arrays[port.key], port, files[0]) for port in ports]
    if len(files) != len(ports):
        raise OnnxportError(
            f"The sample {files[0]} has {len(files)} file(s), and the model takes {len(ports)}: {names}.",
            "Use .npz files with one array per input, or a list file with one path per input on each line.",
        )
    return [
        _fit_array(next(iter(read_arrays(file).values())), port, file)
        if file.suffix.lower() == ".npy"
        else [_fit_pixels(read_image(file)[None], port, file, job)]
        for file, port in zip(files, ports, strict=True)
    ]


def _fit_pixels(pixels: Array, port: Input, file: Path, job: Job) -> Array:
    if image_layout(port) is None:
        raise OnnxportError(
            f"{file} is an image, and input {port.key!r} is {port.dtype} {shape_text(port.shape)}.",
            "Give this model its samples as .npy or .npz files.",
        )
    batch = port.shape[0] if port.shape and isinstance(port.shape[0], int) else 1
    pixels = np.repeat(pixels, batch, axis=0)
    if port.kind == "image":
        first = port.preprocess[:1]  # Resizing now keeps a folder of large photos out of memory.
        return apply_steps(first, pixels) if first and first[0].op == "resize" else pixels
    if port.dtype != "uint8":
        job.warn("Without --mean and --std, the images were fed as RGB values from 0 to 255.")
    return apply_steps(as_image(port).preprocess, pixels)


def _fit_array(array: Array, port: Input, file: Path) -> list[Array]:
    batches = _batches(array, port)
    if not batches and image_layout(port):  # Perhaps it is in the other layout, or grey without an axis.
        channels_first = image_layout(port) == "NCHW"
        if array.ndim >= 3:
            batches = _batches(np.moveaxis(array, *((-1, -3) if channels_first else (-3, -1))), port)
        if not batches and array.ndim >= 2 and channel_count(port) == 1:
            batches = _batches(np.expand_dims(array, -3 if channels_first else -1), port)
    if not batches:
        raise OnnxportError(
            f"{file} has shape {shape_text(array.shape)}, and input {port.key!r} takes {shape_text(port.shape)}.",
            "Save the array in the input's shape, or as a stack of such arrays.",
        )
    if port.kind == "image" and array.dtype.kind in "fiu":
        return [pixels_for(batch, port, normalized=not _holds_pixels(array, port)) for batch in batches]
    return [_converted(batch, port, file) for batch in batches]


def _batches(array: Array, port: Input) -> list[Array]:
    """The array as values for the port: itself, with a batch axis added, or split along its first axis."""
    shape = port.shape
    if shape is None:
        return [array]
    if not shape and array.size == 1:
        return [array.reshape(())]
    readings = [[array], [array[None]]]
    if array.ndim:
        rows = shape[0] if shape and isinstance(shape[0], int) and shape[0] else 1
        readings += [
            [np.asarray(row) for row in array],
            [array[i : i + rows] for i in range(0, len(array), rows)],
        ]
    for parts in readings:
        if parts and all(
            part.ndim == len(shape)
            and all(not isinstance(size, int) or size == got for size, got in zip(shape, part.shape, strict=True))
            for part in parts
        ):
            return parts
    return []


def _holds_pixels(array: Array, port: Input) -> bool:
    """Integers are pixels. So are floats from 0 to 255 that no picture could be normalised to."""
    step = normalization(port)
    if array.dtype.kind != "f" or step is None:
        return True
    brightest = max((255 - mean) / std for mean, std in zip(step.mean, step.std, strict=True))
    return bool(array.min() >= 0 and 2 * abs(brightest) < array.max() <= 255)


def _converted(array: Array, port: Input, file: Path) -> Array:
    if port.dtype is None:
        return array
    try:
        with np.errstate(all="ignore"):
            converted = array.astype(port.dtype)
        if converted.dtype.kind not in "iub" or np.array_equal(converted, array):
            return converted
    except (ValueError, TypeError):
        pass
    raise OnnxportError(
        f"{file} holds {array.dtype} values that do not fit input {port.key!r}, which is {port.dtype}.",
        f"Save the array as {port.dtype}.",
    )
