"""Reading a bundle's stored samples, and what a device returned for them."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np

from onnxport.core.manifest import STORED_ANSWERS, WHOLE_MODEL, Manifest
from onnxport.core.running import Reference, Runner, Sample
from onnxport.data.points import voxelize_step
from onnxport.data.text import tokenize_step
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import INDEX, StoredSet, read_array, read_index
from onnxport.formats.files import head
from onnxport.formats.sparse import COORDS, FEATURES
from onnxport.processing import Array, Layout, Tensors
from onnxport.processing.image import ResampleAndCrop
from onnxport.processing.points import VOXEL_CELLS, VOXEL_MEANS
from onnxport.processing.text import TOKEN_VALUES
from onnxport.program.images import pixels_for
from onnxport.program.ports import Interface, Output, shape_text
from onnxport.verification.ranked.pool import StoredRankings

_DEQUANTISE = "Ask the runtime for floats, or dequantise with the output's scale and zero point."


@dataclass(frozen=True)
class StoredSamples:
    """The stored samples of one part of a bundle, with the source's answers."""

    index: StoredSet
    interface: Interface
    fed: list[Tensors]
    """The inputs as the device takes them."""
    samples: list[Sample]
    """The same inputs before preprocessing, as runners take them."""
    expected: list[Tensors]
    rankings: StoredRankings

    def reference(self, name: str = STORED_ANSWERS) -> Reference:
        """Return the stored answers as a reference, whose runtime is called `name`."""
        runner = self.replay(name, self.expected) if all(self.expected) else None
        index = self.index
        measured = Interface(inputs=[], outputs=[Output(name=key, task=task) for key, task in index.tasks.items()])
        interface = self.interface if self.interface.inputs else measured
        return Reference(
            lambda: self.samples,
            runner,
            index.subject,
            interface,
            frozenset(index.fixed_outputs),
            half_outputs=index.half_outputs,
            mixes_rows=index.mixes_rows,
            rankings=self.rankings,
        )

    def replay(self, name: str, answers: list[Tensors]) -> Runner:
        """Return a runner that gives these answers to the samples."""
        known = {id(sample.values): answer for sample, answer in zip(self.samples, answers, strict=True)}
        return Runner(name, lambda: nullcontext(lambda values: known[id(values)]))

    def answered_by(self, runner: Runner) -> Self:
        """Return a copy that expects the answers of `runner`."""
        with runner.open() as run:
            return replace(self, expected=[run(sample.values) for sample in self.samples])


def read_stored(folder: Path, manifest: Manifest) -> list[StoredSamples]:
    """Read the stored samples of each part of a bundle."""

    def tensors(index: StoredSet, role: str, names: list[str]) -> list[Tensors]:
        files = [[f"{index.stem(n, role, i)}.npy" for i in range(len(names))] for n in range(len(index.samples))]
        if unlisted := [file for row in files for file in row if file not in manifest.files]:
            raise OnnxportError(f"{folder / INDEX} names {unlisted[0]}, which the manifest lacks.", "Export again.")
        return [{name: read_array(folder / file) for name, file in zip(names, row, strict=True)} for row in files]

    sets = []
    for index in read_index(folder):
        interface = manifest.program.interface if index.subject == WHOLE_MODEL else Interface(inputs=[], outputs=[])
        if interface.inputs and index.inputs != [port.name for port in interface.inputs]:
            raise OnnxportError(f"{folder / INDEX} and the manifest name different inputs.", "Export again.")
        fed = tensors(index, "input", index.inputs)
        values = (
            tensors(index, "original", index.originals)
            if index.originals
            else [undo_preprocessing(each, interface) for each in fed]
        )
        samples = [Sample(name, each) for name, each in zip(index.samples, values, strict=True)]
        expected = tensors(index, "expected", index.outputs)
        sets.append(StoredSamples(index, interface, fed, samples, expected, _rankings(folder, manifest, index)))
    return sets


def _rankings(folder: Path, manifest: Manifest, index: StoredSet) -> StoredRankings:
    files = {}
    for number, name in enumerate(index.samples):
        for group, limit in product(range(len(index.rankings)), index.tie_limits):
            file = index.pool_file(number, group, limit)
            if file in manifest.files:
                files[name, group, limit] = folder / file
    return StoredRankings(index.rankings, index.tie_limits, files)


def undo_preprocessing(fed: Tensors, interface: Interface) -> Tensors:
    """Return the values that preprocessing turns into `fed`. Any file of the bundle can run on those."""
    if step := voxelize_step(interface.inputs):
        cells = fed[COORDS][:, 1:] if step.order == "zyx" else fed[COORDS][:, :0:-1]
        return {VOXEL_MEANS: fed[FEATURES], VOXEL_CELLS: cells}
    if tokenize_step(interface.inputs):
        parts = {own.part: fed[port.name] for port in interface.inputs if (own := tokenize_step([port]))}
        return {name: parts.get(part, np.zeros_like(parts["ids"])) for part, name in TOKEN_VALUES.items()}
    values = {} if interface.inputs else dict(fed)
    for port in interface.inputs:
        value = fed[port.name]
        if port.kind == "image":
            value = pixels_for(value, port)
            if value.dtype == np.uint8 and any(isinstance(step, ResampleAndCrop) for step in port.preprocess):
                value = value.astype(np.float32)  # As uint8, it would be enlarged and cropped once more.
        if port.kind == "audio":  # Standardising it again changes nothing.
            value = value.ravel()
        if port.kind == "tensor":
            for layout in reversed(port.preprocess):
                if isinstance(layout, Layout):
                    value = np.moveaxis(value, 1, 3) if layout.layout == "NCHW" else np.moveaxis(value, 3, 1)
        values[port.key] = value
    return values


def read_returned(folder: Path, stored: StoredSamples) -> list[Tensors]:
    """Read what a device returned for each stored sample, from the files in `folder`."""
    if not folder.is_dir():
        raise OnnxportError(f"--device-outputs {folder} is not a folder.", "Name the folder with the device's results.")
    return [
        {
            name: _read_output(folder / stored.index.stem(number, "output", position), str(name), value)
            for position, (name, value) in enumerate(expected.items())
        }
        for number, expected in enumerate(stored.expected)
    ]


def _read_output(stem: Path, name: str, expected: Array) -> Array:
    """Read the output `name` from the file at `stem` with one of the known suffixes. `expected` is its stored value."""
    is_text = expected.dtype.kind == "U"
    names = [stem.name + suffix for suffix in (".npy", ".txt" if is_text else ".bin")]
    found = [path for path in map(stem.with_name, names) if path.is_file()]
    if not found:
        raise OnnxportError(
            f"{stem.parent} has no {' or '.join(names)}, for the output {name!r}.",
            'Run every stored sample, and name each result like its input, with "output" for "input".',
        )
    if len(found) > 1:
        raise OnnxportError(f"{stem.parent} has both {' and '.join(names)}.", "Remove the one that is out of date.")
    (path,) = found
    if path.suffix == ".npy" or head(path).startswith(b"\x93NUMPY"):
        array = read_array(path)
    elif is_text:
        array = np.array(path.read_text(encoding="utf-8-sig", errors="replace").strip())
    else:
        array = _read_raw(path, name, expected)
    if array.dtype.kind not in ("U" if is_text else "fiub") or (is_text and array.size != expected.size):
        raise OnnxportError(f"{path} is {array.dtype} {shape_text(array.shape)}.", f"Save {name!r} as it came.")
    if expected.dtype.kind == "f" and array.dtype.kind != "f":
        raise OnnxportError(f"{path} holds {array.dtype}, and {name!r} is {expected.dtype}.", _DEQUANTISE)
    # Runtimes flatten their outputs, or pad their shapes with ones.
    same_order = array.ndim <= 1 or array.squeeze().shape == expected.squeeze().shape
    return array.reshape(expected.shape) if same_order and array.size == expected.size else array


def _read_raw(path: Path, name: str, expected: Array) -> Array:
    """Read a file without a header. Its size tells the width of its numbers."""
    data = path.read_bytes()
    widths = ("f4", "f2", "f8", "i1") if expected.dtype.kind == "f" else ("i8", "i4", "i2", "u1")
    for dtype in (expected.dtype, *(np.dtype(f"<{width}") for width in widths)):
        if len(data) == expected.size * dtype.itemsize:
            return np.frombuffer(data, dtype)
    raise OnnxportError(
        f"{path} has {len(data):,} bytes, and {name!r} is {shape_text(expected.shape)}: {expected.nbytes:,} bytes as "
        f"{expected.dtype}.",
        "Write the whole output, without a header or padding.",
    )
