"""`onnxport code`: a bundle's program, written into a folder with the arrays of its self-test."""

import io
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from onnxport.bundles import fallback_runner, open_manifest, runs_here, warn_if_unverified
from onnxport.codegen.c.symbols import DEFAULT_PREFIX
from onnxport.codegen.deployment import Deployment
from onnxport.codegen.languages import generate_application_code, generate_code
from onnxport.codegen.printing import SELFTEST
from onnxport.core.job import Job, temporary_job
from onnxport.core.manifest import Manifest
from onnxport.core.running import Run, Runner, program_runner
from onnxport.core.target import Language
from onnxport.data.audio import bursts_of_noise
from onnxport.data.kinds import reader_for
from onnxport.data.points import generate_scene, grid_step
from onnxport.data.text import tokenize_step
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.publish import write_together
from onnxport.processing import Array, Tensors
from onnxport.processing.image import resize
from onnxport.processing.regions import PICTURE
from onnxport.processing.text import TOKENIZER
from onnxport.program.answers import with_labels
from onnxport.program.application import FINDER, REGIONS, STAGES
from onnxport.program.images import detector_hint, fitting
from onnxport.program.ports import Input, Output
from onnxport.routes import find_target
from onnxport.tasks.regions.stages import Stage, application_runner
from onnxport.tasks.results import first_few

_MAX_VALUES, _STRIDE = 1 << 20, 101
"""For a larger array, only every 101st value is stored. The programs' self-tests have the same rule."""
_ENOUGH_BOXES = 5
_PEAK_HEIGHTS = (0.5, 1, 2, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class Project:
    """What `onnxport code` wrote."""

    path: str
    program: str
    files: list[str]
    notes: list[str]
    warnings: list[str]


def write_project(
    folder: Path, language: Language, out: Path, *, force: bool = False, prefix: str = DEFAULT_PREFIX
) -> Project:
    """Write the program for the bundle in `folder` into `out`. Only `force` replaces files with other content.

    `prefix` starts the names of a C library.
    """
    manifest = open_manifest(folder)
    if out.exists() and not out.is_dir():
        raise OnnxportError(f"{out} is a file.", "-o takes a folder.")
    if out.resolve().is_relative_to(folder.resolve()):
        raise OnnxportError(f"{out} is inside the bundle, which the next export replaces.", "Choose another folder.")
    if any(port.needs_normalization for port in manifest.program.interface.inputs):
        raise OnnxportError(
            f"The program needs the model's mean and std to preprocess pictures, and {folder} does not have them.",
            "Export again with the --mean and --std from training. For raw pixels, give --mean 0 --std 1."
            + detector_hint(manifest.program.interface),
        )
    if manifest.application:
        manifests = {name: open_manifest(folder / name) for name in STAGES}
        stages = {name: (each, find_target(each.target.name)) for name, each in manifests.items()}
        program = generate_application_code(manifest, stages, language, prefix)
    else:
        program = generate_code(manifest, find_target(manifest.target.name), language, prefix)
    with temporary_job() as job:
        warn_if_unverified(folder, manifest, job)
        arrays = selftest_arrays(folder, manifest, program.deployment, job)
    contents = {name: text.encode() for name, text in program.files.items()}
    contents |= {f"{SELFTEST}/{name}.npy": _as_npy(array, language) for name, array in arrays.items()}
    if tokenize_step(program.deployment.inputs):
        contents[f"{SELFTEST}/{TOKENIZER}"] = (folder / TOKENIZER).read_bytes()

    # The self-test would take the arrays of an earlier bundle for its own.
    patterns = ("input[0-9]*.npy", "stage[0-9]*.npy", "result[0-9]*.npy")
    earlier = [f"{SELFTEST}/{path.name}" for pattern in patterns for path in (out / SELFTEST).glob(pattern)]
    changed = [name for name in dict.fromkeys([*contents, *earlier]) if _differs(out / name, contents.get(name))]
    if changed and not force:
        raise OnnxportError(
            f"{out} already has {first_few(changed)} with other content.",
            "Choose another folder, or add --force to replace those files.",
        )
    new = {name: content for name, content in contents.items() if name in changed or not (out / name).exists()}
    write_together(out, new)
    for name in set(changed) - contents.keys():
        (out / name).unlink()
    return Project(str(out), program.title, sorted(contents), program.notes, job.warnings)


def _differs(path: Path, content: bytes | None) -> bool:
    return path.read_bytes() != content if path.exists() else path.is_symlink()


def _as_npy(array: Array, language: Language) -> bytes:
    if language == "c" and array.dtype.kind == "U":
        array = np.frombuffer(str(array.item()).encode(), np.uint8)
    file = io.BytesIO()
    np.save(file, np.asarray(array, str if array.dtype == object else None, order="C"), allow_pickle=False)
    return file.getvalue()


def selftest_arrays(folder: Path, manifest: Manifest, deployment: Deployment, job: Job) -> dict[str, Array]:
    """Return the arrays of a program's self-test, by the names of their files.

    They are an input, each network's raw outputs, and what onnxport's steps make of those.
    """
    if deployment.stages:
        (picture,) = selftest_inputs(open_manifest(folder / FINDER), deployment.stages[FINDER], job).values()
        values: Tensors = {PICTURE: picture}
        replay, results = _application_replay(folder, deployment, values, job)
    else:
        values = selftest_inputs(manifest, deployment, job)
        replay = _Replay.of(folder, manifest, deployment, values, job)
        results = replay.results(values)
    arrays = {f"input{at}": values[port.key] for at, port in enumerate(deployment.inputs)}
    for index, name in enumerate(deployment.networks):
        arrays |= {f"stage{index}.input{at}": _thinned(value) for at, value in enumerate(replay.fed[name].values())}
        arrays |= {f"stage{index}.output{at}": value for at, value in enumerate(replay.raw[name].values())}
    return arrays | {f"result{at}": _thinned(value) for at, value in enumerate(results)}


@dataclass
class _Replay:
    """A deployment whose networks give stored outputs. Later passes, as in a sliding window, get those of the first."""

    deployment: Deployment
    raw: dict[str, Tensors]
    fed: dict[str, Tensors] = field(default_factory=dict)
    """The inputs of each network's first pass."""

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, deployment: Deployment, values: Tensors, job: Job) -> Self:
        """Return the replay of a model's outputs for `values`. Those of a detector are changed to hold boxes."""
        program = deployment.program
        raw = _raw_outputs(folder, manifest, deployment, values, job)
        last = program.order[-1]
        raw[last] = deployment.task.head.example_outputs(raw[last], program.networks[last])
        # Without boxes, the test would pass whatever the decoder does.
        random = np.random.default_rng(0)
        unchanged = raw[last]
        for height in _PEAK_HEIGHTS:
            if not program.interface.postprocess or len(cls(deployment, raw).results(values)[0]) >= _ENOUGH_BOXES:
                break
            raw[last] = {name: _with_peaks(value, height, random) for name, value in unchanged.items()}
        return cls(deployment, raw)

    @property
    def runner(self) -> Runner:
        program = self.deployment.program
        return program_runner(program, {name: _runner(partial(self._outputs, name)) for name in program.order})

    def results(self, values: Tensors) -> list[Array]:
        with self.runner.open() as run:
            return program_results(run, values, self.deployment)

    def _outputs(self, network: str, feeds: Tensors) -> Tensors:
        self.fed.setdefault(network, feeds)
        return self.raw[network]


def _application_replay(folder: Path, deployment: Deployment, values: Tensors, job: Job) -> tuple[_Replay, list[Array]]:
    """Replay both stages on the picture in `values`. Return what their networks took and gave, and the results."""
    replays, stages = [], []
    for name, stage in deployment.stages.items():
        given: Tensors = {stage.inputs[0].key: values[PICTURE]}
        replays.append(_Replay.of(folder / name, open_manifest(folder / name), stage, given, job))
        stages.append(Stage(stage.task, stage.program.interface, replays[-1].runner))
    with application_runner(deployment.program, stages).open() as run:
        results = run(values)
    if not len(results[REGIONS]):
        raise OnnxportError(
            "No self-test could be made, because stage 1 finds no region even in outputs that are made to hold some.",
            "Build it again with a lower score threshold.",
        )
    first, last = replays
    return _Replay(deployment, first.raw | last.raw, first.fed | last.fed), [
        results[key] for key in deployment.answer.gives
    ]


def _runner(run: Run) -> Runner:
    return Runner("stored outputs", lambda: nullcontext(run))


def program_results(run: Run, values: Tensors, deployment: Deployment) -> list[Array]:
    """Return what the generated program must give, computed as verification does."""
    interface = deployment.program.interface
    if wrapping := deployment.task.wrapping(interface):
        return [wrapping.answer(run, values, interface.inputs[0])]
    results = with_labels(run(values), interface, values)
    keys = [interface.answer_key] if interface.answer_key else deployment.answer.gives
    return [results[key] for key in keys]


def _raw_outputs(
    folder: Path, manifest: Manifest, deployment: Deployment, values: Tensors, job: Job
) -> dict[str, Tensors]:
    """Return each network's outputs before any postprocessing.

    The test is of the steps and not of the model, so noise serves where the model cannot run here or on this input. It
    also serves for a for-each, whose body must run however few regions the model would find.
    """
    program = deployment.program
    raw = {}
    for index, (name, interface) in enumerate(program.running.items()):
        found = None
        if runs_here(manifest) and not program.has_loops:
            found = _outputs_up_to(index, folder, manifest, interface.outputs, values, job)
        raw[name] = found or _noise_for(interface.outputs, has_decoder=bool(program.interface.postprocess))
    return raw


def _outputs_up_to(
    index: int, folder: Path, manifest: Manifest, ports: list[Output], values: Tensors, job: Job
) -> Tensors | None:
    """Run a copy of the bundle that ends with network number `index`. Return None if it fails on these values."""
    copy = manifest.model_copy(deep=True)
    copy.stages = copy.stages[: index + 1]
    keys = {port.key for port in ports}
    for outputs in (copy.outputs, *(interface.outputs for interface in copy.companions.values())):
        for port in outputs:
            if port.key in keys:
                port.postprocess = []
    with fallback_runner(folder, copy, job).runner.open() as run:
        try:
            results = run(values)
        except RunError:
            if any(port.shape is None for port in ports):
                raise
            return None
    return {port.name: results[port.key].astype(port.dtype or results[port.key].dtype) for port in ports}


def _noise_for(ports: list[Output], *, has_decoder: bool) -> Tensors:
    """Return random outputs. A detector's are so low that they hold no box until peaks are added."""
    random = np.random.default_rng(0)
    outputs = Tensors()
    for port in ports:
        shape = [size if isinstance(size, int) else 1 for size in port.shape or ()]
        dtype = np.dtype(port.dtype or "float32")
        if dtype.kind == "f":
            outputs[port.name] = np.asarray(random.normal(-6 if has_decoder else 0, 1, shape), dtype)
        else:
            outputs[port.name] = np.asarray(random.integers(0, 2, shape), dtype)
    return outputs


def selftest_inputs(manifest: Manifest, deployment: Deployment, job: Job) -> Tensors:
    """Return the self-test's inputs. They are always generated, as a program is handed to others."""
    values = _generated(manifest, deployment.inputs[0] if deployment.inputs else Input(name=""), job)
    return {p.key: as_photo(values[p.key], p) if p.kind == "image" else values[p.key] for p in deployment.inputs}


def _generated(manifest: Manifest, first: Input, job: Job) -> Tensors:
    if step := grid_step([first]):
        return {first.key: generate_scene(step, 1)}
    if first.kind == "audio":
        return {first.key: bursts_of_noise(1, first.sample_rate or 0)}
    return next(
        each for each in reader_for(manifest.program.interface.inputs, job).samples() if not each.extreme
    ).values


def as_photo(pixels: Array, port: Input) -> Array:
    """Return one RGB picture of another size and aspect ratio than the model's, so that the resize has work to do."""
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
    return value.ravel()[::_STRIDE] if value.size > _MAX_VALUES else value
