"""The arrays of a program's self-test: an input, each stage's raw outputs, and what onnxport's steps make of them."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from onnxport.bundles import fallback_runner, runs_here
from onnxport.codegen.flow import Flow
from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.running import Run, Runner, Tensors, chain
from onnxport.core.stages import with_labels
from onnxport.data.kinds import reader_for
from onnxport.data.points import grid_step
from onnxport.data.scene import generate_scene
from onnxport.errors import RunError
from onnxport.processing import Array
from onnxport.processing.image import resize
from onnxport.program.images import fitting
from onnxport.program.ports import Input, Output

_MOST_VALUES, _STRIDE = 1 << 20, 101
"""Of a larger array to compare, only every 101st value is stored. The programs' self-tests have the same rule."""
_ENOUGH_BOXES = 5


def selftest_arrays(folder: Path, manifest: Manifest, flow: Flow, job: Job) -> Tensors:
    """By the names of their files."""
    values = _inputs(manifest, flow, job)
    raw: list[Tensors] = []
    fed: dict[int, Tensors] = {}

    def run_stage(index: int, start: Tensors, feeds: Tensors) -> Tensors:
        """Later passes, such as those of a sliding window, get the outputs of the first."""
        fed.setdefault(index, feeds)
        if index == len(raw):
            raw.append(_raw_outputs(folder, manifest, flow, index, start, job))
        return raw[index]

    def run(start: Tensors) -> Tensors:
        runs = [partial(run_stage, index, start) for index in range(len(flow.stages))]
        with chain([(_runner(runs[at]), stage.interface) for at, stage in enumerate(flow.stages)]).open() as whole:
            return whole(start)

    results = _results(run, values, flow)
    # Without boxes, the test would pass whatever the decoder does.
    random, unchanged = np.random.default_rng(0), raw[-1]
    for height in (0.5, 1, 2, 4, 6, 8, 12, 16) if flow.ends.postprocess else ():
        if len(results[0]) < _ENOUGH_BOXES:
            raw[-1] = {name: _with_peaks(value, height, random) for name, value in unchanged.items()}
            results = _results(run, values, flow)

    arrays = {f"input{at}": values[port.key] for at, port in enumerate(flow.inputs)}
    for index, outputs in enumerate(raw):
        arrays |= {f"stage{index}.input{at}": _thinned(value) for at, value in enumerate(fed[index].values())}
        arrays |= {f"stage{index}.output{at}": value for at, value in enumerate(outputs.values())}
    return arrays | {f"result{at}": _thinned(value) for at, value in enumerate(results)}


def _runner(run: Run) -> Runner:
    return Runner("stored outputs", lambda: nullcontext(run))


def _results(run: Run, values: Tensors, flow: Flow) -> list[Array]:
    if flow.infer:
        result = flow.task.predict("", run, values, flow.ends)
        return [np.array(result.text) if result.mask is None else result.mask]
    results = with_labels(run(values), flow.ends, values)
    return [results[key] for key in ([flow.ends.answer_key] if flow.ends.answer_key else flow.answer.gives)]


def _raw_outputs(folder: Path, manifest: Manifest, flow: Flow, index: int, values: Tensors, job: Job) -> Tensors:
    """From a copy of the bundle that ends with this stage's file.

    The test is of the steps and not of the model, so noise serves where the model cannot run here or on this input.
    """
    copy, ports = manifest.model_copy(deep=True), flow.stages[index].interface.outputs
    if not runs_here(manifest):
        return _noise_for(ports, flow)
    copy.stages = copy.stages[: index + 1]
    for outputs in (copy.outputs, *(interface.outputs for interface in copy.companions.values())):
        for port in outputs:
            port.postprocess = [] if any(port.key == each.key for each in ports) else port.postprocess
    with fallback_runner(folder, copy, job).runner.open() as run:
        try:
            results = run(values)
        except RunError:
            if any(port.shape is None for port in ports):
                raise
            return _noise_for(ports, flow)
    return {port.name: results[port.key].astype(port.dtype or results[port.key].dtype) for port in ports}


def _noise_for(ports: list[Output], flow: Flow) -> Tensors:
    """A detector's is so low that it holds no box until peaks are added."""
    random, mean, outputs = np.random.default_rng(0), -6 if flow.ends.postprocess else 0, {}
    for port in ports:
        shape = [size if isinstance(size, int) else 1 for size in port.shape or ()]
        dtype = np.dtype(port.dtype or "float32")
        values = random.normal(mean, 1, shape) if dtype.kind == "f" else random.integers(0, 2, shape)
        outputs[port.name] = np.asarray(values, dtype)
    return outputs


def _inputs(manifest: Manifest, flow: Flow, job: Job) -> Tensors:
    """Always generated, as a program is handed to others."""
    values = _generated(manifest, flow.inputs[0] if flow.inputs else Input(name=""), job)
    return {p.key: _as_photo(values[p.key], p) if p.kind == "image" else values[p.key] for p in flow.inputs}


def _generated(manifest: Manifest, first: Input, job: Job) -> Tensors:
    if step := grid_step([first]):
        return {first.key: generate_scene(step, 1)}
    if first.kind == "audio":
        return {first.key: np.random.default_rng(0).normal(0, 0.05, first.sample_rate).astype(np.float32)}
    return next(each for each in reader_for(manifest.ends.inputs, job).samples() if not each.extreme).values


def _as_photo(pixels: Array, port: Input) -> Array:
    """One RGB picture, of another size and aspect ratio than the model's, so that the resize has work to do."""
    photo = np.rint(np.broadcast_to(pixels[:1], (1, *pixels.shape[1:3], 3))).clip(0, 255).astype(np.uint8)
    height, width = photo.shape[1:3]
    resizes = fitting(port) or port.window or any(step.op.startswith("resample") for step in port.preprocess)
    return resize(photo, height * 3 // 4 | 1, width * 9 // 8 | 1) if resizes else photo


def _with_peaks(value: Array, height: float, random: np.random.Generator) -> Array:
    if value.dtype.kind != "f":
        return value
    peaks = random.uniform(0, height, value.shape) * (random.random(value.shape) < 0.03)
    return np.asarray(value + peaks, value.dtype)


def _thinned(value: Array) -> Array:
    return value.ravel()[::_STRIDE] if value.size > _MOST_VALUES else value
