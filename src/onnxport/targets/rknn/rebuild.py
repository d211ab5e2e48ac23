"""Running a stored bundle. The simulator cannot load a saved .rknn, and only starts after a whole build.

A QDQ file holds all that a build needs, and onnxruntime can run it too. Where the toolkit calibrated, only the same
samples give the same build again, so they are stored.
"""

import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from onnxport.core.arrays import distance, finite, rms
from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.messages import log
from onnxport.core.running import Candidate, Runner
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.bundle import changed_files, private_folder, read_private
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.runners.environment import version_in
from onnxport.targets.onnx_file import onnx_candidate
from onnxport.targets.rknn.chips import INT8_ONLY_CHIPS
from onnxport.targets.rknn.details import Details, Quantizer, calibration_file, onnx_file, qdq_file, stored_quantizer
from onnxport.targets.rknn.environment import PACKAGE, PYTHON_VARIABLE, VERSIONS, toolkit_python
from onnxport.targets.rknn.toolkit import Toolkit, in_simulator, simulator_name

_AGAIN = "Export it again with this onnxport."
_SAME = 1e-3
"""A relative error between two builds that no quantisation step explains."""


def write_calibration(path: Path, feeds: Iterable[Tensors]) -> None:
    """Write an .npz of the inputs as the device takes them.

    Its entries have no date, so equal samples give an equal file.
    """
    with zipfile.ZipFile(path, "w") as archive:
        for number, feed in enumerate(feeds):
            for position, array in enumerate(feed.values()):
                _add(archive, f"sample{number}.input{position}", array)


def add_fingerprint(path: Path, outputs: Sequence[Array]) -> None:
    """Add the build's outputs for the first sample, by which a later build shows that it is the same one."""
    with zipfile.ZipFile(path, "a") as archive:
        for position, array in enumerate(outputs):
            _add(archive, f"sample0.output{position}", array)


def _add(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    entry = zipfile.ZipInfo(f"{name}.npy")
    entry.compress_type = zipfile.ZIP_DEFLATED
    with archive.open(entry, "w", force_zip64=True) as file:
        np.save(file, np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else None), allow_pickle=False)


def calibration_inputs(path: Path, count: int) -> Iterator[list[Array]]:
    """Yield the `count` inputs of each sample in turn."""
    with _opened(path) as stored:
        for number in range(sum(name.endswith(".input0") for name in stored)):
            yield [stored[f"sample{number}.input{position}"] for position in range(count)]


def fingerprint(path: Path, count: int) -> list[Array]:
    """Return the `count` outputs that `add_fingerprint` stored."""
    with _opened(path) as stored:
        return [stored[f"sample0.output{position}"] for position in range(count)]


@contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, Array]]:
    try:
        with np.load(path, allow_pickle=False) as stored:
            yield stored
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise OnnxportError(f"{path} is damaged.", "Export the model again.") from None


def rebuild_in_simulator(folder: Path, manifest: Manifest, job: Job) -> Candidate:
    """Return the bundle in the simulator. Raise if something that a build needs is missing.

    The toolkit starts and builds when the runner is first opened, so that a caller can read its input before.
    """
    file, is_int8 = str(manifest.target.file), manifest.target.precision is Precision.INT8
    quantizer, calibration = None, {}
    if _toolkit_calibrated(manifest):
        kept = [trial.recipe for trial in manifest.budget.trials if trial.kept] if manifest.budget else []
        quantizer = stored_quantizer(kept[0]) if kept else None
        details = manifest.target.details(Details)
        needed = calibration_file(manifest.program.order[0]) if details.qdq else details.calibration
        if quantizer is None or needed is None:
            raise OnnxportError(f"{folder} does not hold the calibration samples that {file} was built from.", _AGAIN)
        calibration = _calibration_files(folder, manifest, needed)
    _require_unchanged(_network_files(manifest), folder, manifest, file)
    version = _require_same_toolkit(manifest, job)

    @cache
    def simulator_of(network: str) -> Runner:
        try:
            toolkit = _build_again(folder, network, manifest, quantizer, calibration.get(network), job)
        except RunError as error:  # It built once, so this says nothing about the model, and must give no verdict.
            raise OnnxportError(f"{network} cannot be built again. {error.message}", error.hint or _AGAIN) from None
        return toolkit.simulator(manifest.program.networks[network])

    def on_first_use(network: str) -> Runner:
        return Runner(simulator_name(version), lambda: simulator_of(network).open())

    runners = {network: on_first_use(network) for network in manifest.program.order}
    return in_simulator(manifest.program, runners, file, is_int8)


def qdq_in_onnxruntime(folder: Path, manifest: Manifest) -> Candidate | None:
    """Return the QDQ file of an int8 build in onnxruntime, or None if no unchanged file has all the build's scales."""
    if manifest.target.precision is not Precision.INT8 or _toolkit_calibrated(manifest):
        return None
    if _network_files(manifest).intersection(changed_files(folder, manifest)):
        return None
    source_of = partial(_source_of, manifest=manifest)
    if not all(source_of(network) in manifest.program.networks for network in manifest.program.order):
        return None
    # The optimiser stays off: onnxruntime's integer kernels round in their own way, and can overflow on x86.
    candidate = onnx_candidate(folder, manifest.program.in_other_form(source_of), source_of(str(manifest.target.file)))
    return replace(candidate, precision=Precision.INT8)


def _toolkit_calibrated(manifest: Manifest) -> bool:
    """Whether the toolkit chose the scales of any of the bundle's networks."""
    details = manifest.target.details(Details)
    if details.qdq:  # The encoder of a chain is in fp16 where the chip has that.
        return len(manifest.program.order) > 1 and details.chip in INT8_ONLY_CHIPS
    return manifest.target.precision is Precision.INT8 and not details.source_scales


def _network_files(manifest: Manifest) -> set[str]:
    """Return the names of the .rknn files, and of the files that they were built from."""
    sources = {network: _source_of(network, manifest) for network in manifest.program.running}
    return {name for network, source in sources.items() for name in (network, source, f"{source}.data")}


def _source_of(file: str, manifest: Manifest) -> str:
    """Return the name of the ONNX file that the toolkit built `file` from."""
    return qdq_file(file) if file == manifest.target.file and manifest.target.details(Details).qdq else onnx_file(file)


def _calibration_files(bundle: Path, manifest: Manifest, main: str) -> dict[str, Path]:
    """Return the calibration file of each stage that has one. `main` names one that must exist.

    The user's own samples are in the private folder. Generated ones, and those of an earlier release, are in the
    bundle.
    """
    folder, record, file = bundle, manifest, str(manifest.target.file)
    if main not in manifest.files:
        folder, private = private_folder(bundle), read_private(bundle, manifest)
        if private is None:
            raise OnnxportError(
                f"To simulate {file}, its calibration samples are needed: {folder / main}. "
                "That folder is missing, cannot be read, or is from another export.",
                "Put the private folder of this export beside the bundle, or export again.",
            )
        record = private
    names = {
        each: calibration_file(each) for each in manifest.program.running if calibration_file(each) in record.files
    }
    _require_unchanged(set(names.values()), folder, record, file)
    return {each: folder / name for each, name in names.items()}


def _require_unchanged(names: set[str], folder: Path, manifest: Manifest, file: str) -> None:
    if changed := sorted(names.intersection(changed_files(folder, manifest))):
        raise OnnxportError(
            f"{folder / changed[0]} has changed or is missing, so {file} cannot be built again.", _AGAIN
        )


def _require_same_toolkit(manifest: Manifest, job: Job) -> str:
    """Return the version of the toolkit. Raise if it is not installed, or is not that of the export."""
    built_with = manifest.versions.get(PACKAGE)
    # The quick look misses a toolkit that is on PYTHONPATH or in the user's site-packages.
    version = version_in(toolkit_python(built_with), PACKAGE) or Toolkit(job, built_with).version
    if version != built_with:
        setup = f"run `onnxport setup rknn --version {built_with}`, " if built_with in VERSIONS else ""
        raise OnnxportError(
            f"{manifest.target.file} was built with {PACKAGE} {built_with}, and {version} is installed.",
            f"Export it again, {setup}or set {PYTHON_VARIABLE} to an environment with that version.",
        )
    return version


def _build_again(
    folder: Path, file: str, manifest: Manifest, quantizer: Quantizer | None, calibration: Path | None, job: Job
) -> Toolkit:
    """Return a toolkit whose last build is `file`."""
    log.info("Starting %s", PACKAGE)
    toolkit = Toolkit(job, manifest.versions.get(PACKAGE))
    log.info("Building %s again for the simulator", file)
    details, inputs = manifest.target.details(Details), len(manifest.program.networks[file].inputs)
    config = (
        details
        if file == manifest.target.file
        else details.model_copy(update={"qdq_rules_off": [], "qdq_optimization_level": None})
    ).config()
    source = (folder / _source_of(file, manifest)).absolute()
    if quantizer and calibration:
        toolkit.build(source, job.scratch / file, config, calibration_inputs(calibration, inputs), quantizer)
        _compare_with_the_export(toolkit, calibration, inputs, job)
    else:
        toolkit.build(source, job.scratch / file, config)
    return toolkit


def _compare_with_the_export(toolkit: Toolkit, calibration: Path, inputs: int, job: Job) -> None:
    """Note a doubt if the new build's outputs differ from the stored fingerprint."""
    now = toolkit.simulate(next(calibration_inputs(calibration, inputs)))
    pairs = zip(fingerprint(calibration, len(now)), now, strict=True)
    error = max(rms(distance(a, b)) / (rms(finite(a)) or 1) if a.shape == b.shape else math.inf for a, b in pairs)
    if error > _SAME:
        difference = (
            f"The build in the simulator is not quite that of the export: their outputs differ by {error:.2g} "
            "(relative L2). Another processor can round the calibration differently."
        )
        job.warn(difference)  # `run` and `eval` have no verdict.
        job.doubt(difference)
