"""The user's images, videos and arrays, fitted to the inputs of a dense network."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from onnxport.core.job import Job
from onnxport.core.running import Sample
from onnxport.data.audio import RECORDING_SUFFIXES
from onnxport.data.domains import Domains
from onnxport.data.generated import generate_samples, with_variations
from onnxport.data.image import image_suffixes, read_image
from onnxport.data.listing import sample_files
from onnxport.data.reader import Entry, Reader, VideoEntry
from onnxport.data.video import VIDEO_SUFFIXES, is_video, require_video_library
from onnxport.errors import OnnxportError
from onnxport.formats.npy import read_arrays
from onnxport.processing import Array, Layout, Tensors
from onnxport.program.images import (
    as_image,
    before_steps,
    channel_count,
    detector_hint,
    image_layout,
    lacks_normalization,
    normalization,
    pixels_for,
)
from onnxport.program.ports import Input, Interface, shape_text
from onnxport.program.statements import feed_for

_ARRAY_SUFFIXES = (".npy", ".npz")
_MAX_FRAMES = 200
"""Of all videos together: 100 to calibrate, and as many to test."""


class TensorReader(Reader):
    def __init__(self, ports: Sequence[Input], job: Job, domains: Domains | None = None) -> None:
        """`domains` holds what the graph says of the values of its inputs."""
        super().__init__([source_input(port) for port in ports], job)
        self._domains = domains or {}

    def files(self, paths: Sequence[Path]) -> list[tuple[Path, ...]]:
        videos = VIDEO_SUFFIXES if self._takes_one_picture else ()
        # Asked only now, because Pillow imports all its decoders to answer.
        return sample_files(paths, (*image_suffixes(), *videos, *_ARRAY_SUFFIXES), self.job)

    def entries(self, paths: Sequence[Path]) -> list[Entry]:
        entries = super().entries(paths)
        videos = [file for entry in entries for file in entry.files if is_video(file)]
        if videos and not self._takes_one_picture:
            inputs = ", ".join(f"{port.key} {shape_text(port.shape)}" for port in self.ports)
            raise OnnxportError(
                f"{videos[0]} is a video, which needs a model whose only input is a picture. This one takes {inputs}.",
                "Give this model its samples as .npy or .npz files.",
            )
        require_video_library(videos)
        return [
            VideoEntry(entry.name, entry.files, _MAX_FRAMES, 1 / len(videos))
            if len(entry.files) == 1 and is_video(entry.files[0])
            else entry
            for entry in entries
        ]

    def read(self, entry: Entry) -> Iterator[Sample]:
        if isinstance(entry, VideoEntry):
            frames = self._spread_frames(entry)
            if entry.max_frames * entry.share >= 2:
                yield from frames
            else:  # One frame each of many videos: they are decoded again, as pictures are, and cannot fill the disk.
                yield replace(next(frames), content=lambda: next(self._spread_frames(entry)).values)
            return
        if not any(file.suffix.lower() in _ARRAY_SUFFIXES for file in entry.files):
            yield Sample(entry.name, lambda: self._stack(entry)[0], file=entry.files[0])
            return
        stack = self._stack(entry)
        for index, values in enumerate(stack):
            yield Sample(f"{entry.name}[{index}]" if len(stack) > 1 else entry.name, values, file=entry.files[0])

    def read_all(self, entry: Entry) -> Iterator[Sample]:
        if not isinstance(entry, VideoEntry):
            return self.read(entry)
        from onnxport.data.video.frames import all_frames

        frames = all_frames(entry.files[0], self.job.warn)
        return (self._frame_sample(entry, frame.seconds, frame.pixels) for frame in frames)

    def from_arrays(self, given: Any) -> Tensors:
        keys = [port.key for port in self.ports]
        arrays = given if isinstance(given, Mapping) else {keys[0]: given}
        if set(arrays) != set(keys):
            raise OnnxportError(f"The model takes {', '.join(keys)}.", "Give a dict with one array under each name.")
        return _merged(_from_caller(_as_array(arrays[port.key]), port) for port in self.ports)

    def samples(self) -> list[Sample]:
        if not self.job.data.samples:
            return generate_samples(self.ports, self._domains)
        return with_variations(self.given(reread=True), self.ports, self._domains)

    @property
    def _takes_one_picture(self) -> bool:
        return len(self.ports) == 1 and image_layout(self.ports[0]) is not None

    def _spread_frames(self, entry: VideoEntry) -> Iterator[Sample]:
        from onnxport.data.video.frames import spread_frames

        for frame in spread_frames(entry.files[0], entry.max_frames, self.job.warn, entry.share):
            yield self._frame_sample(entry, frame.seconds, frame.pixels)

    def _frame_sample(self, entry: Entry, seconds: float, pixels: Array) -> Sample:
        values = _picture_values(pixels[None], self.ports[0])
        return Sample(f"{entry.name}[{seconds:.3f} s]", values, file=entry.files[0], seconds=seconds)

    def _stack(self, entry: Entry) -> list[Tensors]:
        """Read the values of each sample of an entry. An array may hold a stack of samples."""
        columns = _columns(entry.files, self.ports, self.job)
        count = max(map(len, columns))
        if any(len(column) not in (1, count) for column in columns):
            raise OnnxportError(
                f"The arrays of {entry.name} hold different numbers of samples.", "Give each input the same number."
            )
        return [_merged(column[index % len(column)] for column in columns) for index in range(count)]


def has_unnormalized_picture(sample: Sample, ports: Sequence[Input]) -> bool:
    """Whether the sample holds a picture for an input whose mean and std nothing has stated."""
    return any(
        port.picture_key in sample.values or (port.kind == "image" and sample.values[port.key].dtype == np.uint8)
        for port in ports
        if lacks_normalization(port)
    )


def require_normalization(sample: Sample, interface: Interface, purpose: str) -> None:
    """Raise an error if the sample holds a picture whose mean and std are unknown. `purpose` follows "to"."""
    if has_unnormalized_picture(sample, interface.inputs):
        raise OnnxportError(
            f"To {purpose} on pictures, onnxport needs the model's mean and std. "
            "A wrong guess would make the results worse, and no comparison would show it.",
            "Give the --mean and --std from training, on the 0-255 scale. Usual ones are --mean 0 --std 255, "
            "--mean 127.5 --std 127.5, and --mean 123.675,116.28,103.53 --std 58.395,57.12,57.375. "
            f"For raw pixels, give --mean 0 --std 1.{detector_hint(interface)}",
        )


def source_input(port: Input) -> Input:
    """Return the port as the source takes it.

    A user's array is the source's own input, whichever of the steps to it a target's file has taken over.
    """
    if not port.absorbed or port.shape is None:
        return before_steps(port)
    whole = port.model_copy(update={"preprocess": [*port.preprocess, *port.absorbed], "absorbed": []})
    if Layout(layout="NCHW") in port.absorbed:
        whole.shape, whole.layout = [port.shape[axis] for axis in (0, 3, 1, 2)], "NCHW"
    return whole


def _merged(parts: Iterable[Tensors]) -> Tensors:
    return {name: value for part in parts for name, value in part.items()}


def _as_array(given: Any) -> Array:
    """A Pillow image is turned upright, as its file would be."""
    return np.asarray(ImageOps.exif_transpose(given) if isinstance(given, Image.Image) else given)


def _from_caller(array: Array, port: Input) -> Tensors:
    is_picture = array.dtype == np.uint8 and array.shape[2:] == (3,) and image_layout(port)
    if port.kind == "image" or is_picture:
        batch = array[None] if array.ndim == 3 else array
        if batch.shape[3:] != (3,) or batch.dtype != np.uint8 or not batch.size:
            raise OnnxportError(
                f"The input is {array.dtype} {shape_text(array.shape)}, and {port.key!r} takes a picture.",
                "Give a path, or RGB pixels as uint8 [height, width, 3]. The processing steps normalise them.",
            )
        return _picture_values(batch, port)
    if port.dtype and not np.can_cast(array.dtype, port.dtype, "same_kind"):
        raise OnnxportError(f"The input is {array.dtype}, and {port.key!r} takes {port.dtype}.", "Convert it.")
    array = array.astype(port.dtype or array.dtype, copy=False)
    fitted = array[None] if port.shape and array.ndim == len(port.shape) - 1 else array
    if port.hop and port.shape and list(fitted.shape[1:]) != port.shape[1:]:
        raise OnnxportError(
            f"The input is {shape_text(array.shape)}, and {port.key!r} takes {shape_text(port.shape)}.",
            "The first axis is for the steps. Keep all the axes of one step after it.",
        )
    return {port.key: fitted}


def _columns(files: tuple[Path, ...], ports: Sequence[Input], job: Job) -> list[list[Tensors]]:
    """For each port, its values in each of the samples that the files hold."""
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
            "Use .npz files with one array per input, or a list file with one path per input on each line. "
            "If an input is state or a setting, export with --state auto or --constant NAME=VALUE.",
        )
    columns = []
    for file, port in zip(files, ports, strict=True):
        if file.suffix.lower() == ".npy":
            array = next(iter(read_arrays(file).values()))
            columns.append(_fit_array(array, port, file))
        elif file.suffix.lower() in RECORDING_SUFFIXES:
            raise OnnxportError(
                f"{file} is a recording, and input {port.key!r} is {port.dtype} {shape_text(port.shape)}.",
                "Give .npy or .npz files. If the model takes raw audio, export it with a recording as --samples.",
            )
        else:
            pixels = read_image(file, job.warn, job.doubt_samples)
            columns.append([_fit_pixels(pixels[None], port, file)])
    return columns


def _fit_pixels(pixels: Array, port: Input, file: Path) -> Tensors:
    if image_layout(port) is None:
        raise OnnxportError(
            f"{file} is an image, and input {port.key!r} is {port.dtype} {shape_text(port.shape)}.",
            "Give this model its samples as .npy or .npz files.",
        )
    return _picture_values(pixels, port)


def _picture_values(pixels: Array, port: Input) -> Tensors:
    if port.kind == "image":
        return {port.key: pixels}
    return {port.key: feed_for([as_image(port)], {port.key: pixels})[port.name], port.picture_key: pixels}


def _fit_array(array: Array, port: Input, file: Path) -> list[Tensors]:
    """Fit an array to an input, and return the values of each sample that it holds."""
    batches = _batches(array, port)
    if not batches and image_layout(port):  # Perhaps it is in the other layout, or grey without an axis.
        channels_first = image_layout(port) == "NCHW"
        if array.ndim >= 3:
            moved = np.moveaxis(array, -1, -3) if channels_first else np.moveaxis(array, -3, -1)
            batches = _batches(moved, port)
        if not batches and array.ndim >= 2 and channel_count(port) == 1:
            batches = _batches(np.expand_dims(array, -3 if channels_first else -1), port)
    if not batches:
        raise OnnxportError(
            f"{file} has shape {shape_text(array.shape)}, and input {port.key!r} takes {shape_text(port.shape)}.",
            "Save the array in the input's shape, or as a stack of such arrays.",
        )
    if port.kind == "image" and array.dtype.kind in "fiu":
        normalized = not _holds_pixels(array, port)
        return [{port.key: pixels_for(batch, port, normalized=normalized)} for batch in batches]
    return [{port.key: _converted(batch, port, file)} for batch in batches]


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
    """Whether the array holds pixels: integers, or floats from 0 to 255 that no picture could be normalised to."""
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
