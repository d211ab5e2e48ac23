"""A bundle's stored samples, as something that the verifier can ask."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np

from onnxport.core.manifest import WHOLE_MODEL, Manifest
from onnxport.core.running import Reference, Runner, Sample
from onnxport.data.points import voxelize_step
from onnxport.data.text import tokenize_step
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import INDEX, StoredSet, read_array, read_index
from onnxport.formats.sparse import COORDS, FEATURES
from onnxport.processing import Layout, Tensors
from onnxport.processing.image import ResampleAndCrop
from onnxport.processing.points import VOXEL_CELLS, VOXEL_MEANS
from onnxport.processing.text import TOKEN_VALUES
from onnxport.program.images import pixels_for
from onnxport.program.ports import Interface, Output
from onnxport.verification.ranked.stored import StoredRankings


@dataclass(frozen=True)
class Stored:
    index: StoredSet
    interface: Interface
    fed: list[Tensors]
    """As the device takes them."""
    samples: list[Sample]
    """The same before the processing steps, as runners take them."""
    expected: list[Tensors]
    rankings: StoredRankings

    def reference(self, name: str = "the stored answers") -> Reference:
        runner, index = self.replay(name, self.expected) if all(self.expected) else None, self.index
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
        """A runner that gives these answers to the samples."""
        known = {id(sample.values): answer for sample, answer in zip(self.samples, answers, strict=True)}
        return Runner(name, lambda: nullcontext(lambda values: known[id(values)]))

    def answered_by(self, runner: Runner) -> Self:
        with runner.open() as run:
            return replace(self, expected=[run(sample.values) for sample in self.samples])


def read_stored(folder: Path, manifest: Manifest) -> list[Stored]:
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
            else [before_host(each, interface) for each in fed]
        )
        samples = [Sample(name, each) for name, each in zip(index.samples, values, strict=True)]
        expected = tensors(index, "expected", index.outputs)
        sets.append(Stored(index, interface, fed, samples, expected, _rankings(folder, manifest, index)))
    return sets


def _rankings(folder: Path, manifest: Manifest, index: StoredSet) -> StoredRankings:
    files = {
        (name, group, limit): folder / file
        for (number, name), group, limit in product(
            enumerate(index.samples), range(len(index.rankings)), index.tie_limits
        )
        if (file := index.pool_file(number, group, limit)) in manifest.files
    }
    return StoredRankings(index.rankings, index.tie_limits, files)


def before_host(fed: Tensors, interface: Interface) -> Tensors:
    """The values that the processing steps turn into `fed`. Any file of the bundle can run on those."""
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
        for layout in reversed(port.preprocess) if port.kind == "tensor" else ():
            if isinstance(layout, Layout):
                value = np.moveaxis(value, *((1, 3) if layout.layout == "NCHW" else (3, 1)))
        values[port.key] = value
    return values
