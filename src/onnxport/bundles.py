"""Opening a bundle that was written earlier."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from onnxport.core.job import Job
from onnxport.core.manifest import END_TO_END, WHOLE_MODEL, Application, Manifest
from onnxport.core.running import Candidate
from onnxport.core.streams import streamed
from onnxport.core.target import SimulatedTarget
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import MANIFEST, changed_files, is_bundle, read_manifest
from onnxport.precision import Precision
from onnxport.processing.text import TOKENIZER
from onnxport.program.application import STAGES
from onnxport.routes import find_target
from onnxport.tasks.regions.application import task_for
from onnxport.tasks.regions.stages import Stage, application_runner

Choose = Callable[[Path, Manifest, Job], Candidate]
"""Returns one way to run a bundle from a user's input to the answer."""
_AND = " + "


def open_manifest(folder: Path) -> Manifest:
    """Read the manifest of a bundle that can be run. Raise for any other folder, and for a failed export."""
    if not is_bundle(folder):
        if not folder.exists():
            raise OnnxportError(f"{folder} does not exist.", "Name the folder that `onnxport export` wrote.")
        hint = f"Name its folder: {folder.parent}" if is_bundle(folder.parent) else "Make one with `onnxport export`."
        raise OnnxportError(f"{folder} is not a bundle, which is a folder with {MANIFEST} in it.", hint)
    manifest = read_manifest(folder)
    if manifest.contents == "private":
        raise OnnxportError(
            f"{folder} holds the private files of an export, and no model.", "Name the bundle beside it."
        )
    if manifest.verdict == "failed":
        raise OnnxportError(f"{folder} holds the report of a failed export, and no model.", "Name a bundle.")
    if not manifest.application and manifest.target.precision not in find_target(manifest.target.name).precisions:
        raise OnnxportError("The manifest has no valid target.precision.", "Restore it, or export again.")
    return manifest


def device_files(manifest: Manifest) -> list[str]:
    """Return the bundle's files that the device or its host program loads."""
    external_data = [f"{file}.data" for file in manifest.program.running]
    needed = {
        *manifest.target.device_files,
        *manifest.program.running,
        *external_data,
        *find_target(manifest.target.name).side_files(manifest),
        TOKENIZER,
    }
    return [name for name in manifest.files if name in needed]


def runs_here(manifest: Manifest) -> bool:
    """Whether the bundle can run on a PC. A pack for a simulated target lacks the file that would run there."""
    return manifest.contents != "pack" or not isinstance(find_target(manifest.target.name), SimulatedTarget)


def reopen(folder: Path, manifest: Manifest, job: Job, *, simulate: bool = True) -> list[Candidate]:
    """Return every way to run the bundle here.

    Where its main file cannot load on a PC, `simulate` makes an int8 build again in the target's simulator.
    """
    if not runs_here(manifest):
        raise OnnxportError(
            f"{folder} is a pack, and its {manifest.target.file} runs only on the device.",
            "Name the bundle that it was packed from.",
        )
    target = find_target(manifest.target.name)
    candidates = [streamed(each, manifest.program.stream) for each in target.load(folder, manifest.of_one_step(), job)]
    why_not = ""
    if manifest.contents == "pack":
        candidates = [each for each in candidates if each.file in manifest.files or each.part != WHOLE_MODEL]
    if not isinstance(target, SimulatedTarget):
        return candidates
    if simulate and manifest.target.precision.is_quantized:
        try:
            return [*candidates, _rebuilt(target, folder, manifest, job)]
        except OnnxportError as error:
            why_not = f" These are not the answers of the int8 build. {error.message} {error.hint}".rstrip()
    file = Path(str(manifest.target.file))
    others = ", ".join(each.file for each in candidates)
    job.warn(f"A saved {file.suffix} cannot run on a PC, so {others} ran in place of {file}.{why_not}")
    return candidates


def open_stage(folder: Path, choose: Choose, job: Job) -> tuple[Stage, Candidate]:
    """Open the bundle in `folder` as a stage of an application, in the runtime that `choose` picks."""
    manifest = open_manifest(folder)
    if manifest.application:
        raise OnnxportError(f"{folder} holds an application, and must hold one model.", "Build it again.")
    own = replace(job, scratch=Path(mkdtemp(dir=job.scratch)))
    candidate = choose(folder, manifest, own)
    return Stage(task_for(manifest, candidate.interface), candidate.interface, candidate.runner), candidate


def _for_each_stage(choose: Choose) -> Choose:
    """Let `choose` take an application too, by choosing for each of its stages."""

    @wraps(choose)
    def chosen(folder: Path, manifest: Manifest, job: Job) -> Candidate:
        return (
            _application_candidate(folder, manifest, choose, job)
            if manifest.application
            else choose(folder, manifest, job)
        )

    return chosen


def _application_candidate(folder: Path, manifest: Manifest, choose: Choose, job: Job) -> Candidate:
    opened = {name: open_stage(folder / name, choose, job) for name in STAGES}
    files = _AND.join(f"{name}/{candidate.file}" for name, (_, candidate) in opened.items())
    runner = application_runner(manifest.program, [stage for stage, _ in opened.values()])
    precision = Precision.coarsest(candidate.precision for _, candidate in opened.values())
    return Candidate(files, runner, precision, interface=manifest.program.interface)


@_for_each_stage
def end_to_end_candidate(folder: Path, manifest: Manifest, job: Job) -> Candidate:
    """Return the candidate from a user's input to the answer, with a warning where another file runs for the build."""
    qdq = _qdq_candidate(folder, manifest, job)
    if qdq is None:
        return _pick_end_to_end(reopen(folder, manifest, job), folder, manifest)
    try:
        return exact_candidate(folder, manifest, job)
    except OnnxportError as error:
        _warn_of_qdq(qdq, manifest, job, f"{error.message} {error.hint}")
        return qdq


@_for_each_stage
def quick_candidate(folder: Path, manifest: Manifest, job: Job) -> Candidate:
    """Return the end-to-end candidate. Where that must be compiled again, its QDQ file runs instead, with a warning."""
    qdq = _qdq_candidate(folder, manifest, job)
    if qdq is None:
        return end_to_end_candidate(folder, manifest, job)
    _warn_of_qdq(qdq, manifest, job, "For the simulator's answers, add --simulator.")
    return qdq


def _qdq_candidate(folder: Path, manifest: Manifest, job: Job) -> Candidate | None:
    target = find_target(manifest.target.name)
    if not isinstance(target, SimulatedTarget) or not runs_here(manifest):
        return None
    target.load(folder, manifest.of_one_step(), job)  # It notes the doubts about the build.
    qdq = target.qdq_candidate(folder, manifest.of_one_step())
    return qdq and streamed(qdq, manifest.program.stream)


def _rebuilt(target: SimulatedTarget[Any], folder: Path, manifest: Manifest, job: Job) -> Candidate:
    return streamed(target.rebuild(folder, manifest.of_one_step(), job), manifest.program.stream)


def _warn_of_qdq(qdq: Candidate, manifest: Manifest, job: Job, advice: str) -> None:
    job.warn(
        f"{qdq.file} ran in place of {manifest.target.file}. Its results differ slightly from the simulator's. "
        f"{advice}".rstrip()
    )


def simulator_candidate(folder: Path, manifest: Manifest, job: Job) -> Candidate:
    """Return the build in its target's simulator. Raise if there is none."""
    if manifest.application and _simulated_files(manifest.application):
        return exact_candidate(folder, manifest, job)
    target = None if manifest.application else find_target(manifest.target.name)
    if not isinstance(target, SimulatedTarget):
        raise OnnxportError(f"--simulator does not apply to {folder}, whose own files run here.", "Leave it out.")
    fallback_runner(folder, manifest, job)  # It refuses a pack, and notes the doubts about the build.
    return _rebuilt(target, folder, manifest, job)


def _simulated_files(application: Application) -> set[str]:
    stages = [stage for stage in application.stages if isinstance(find_target(stage.target), SimulatedTarget)]
    return {f"{stage.folder}/{stage.file}" for stage in stages}


def compiles_first(candidate: Candidate, manifest: Manifest) -> bool:
    """Whether opening the candidate's runner builds the bundle again, which can take minutes."""
    if manifest.application:
        return not _simulated_files(manifest.application).isdisjoint(candidate.file.split(_AND))
    return isinstance(find_target(manifest.target.name), SimulatedTarget) and candidate.file == manifest.target.file


@_for_each_stage
def fallback_runner(folder: Path, manifest: Manifest, job: Job) -> Candidate:
    """Return the quickest end-to-end candidate, for a caller that does not pass its answers off as the build's."""
    return _pick_end_to_end(reopen(folder, manifest, replace(job, warnings=[]), simulate=False), folder, manifest)


@_for_each_stage
def exact_candidate(folder: Path, manifest: Manifest, job: Job) -> Candidate:
    """Return the end-to-end candidate that gives the answers of the build itself. Raise if there is none."""
    target = find_target(manifest.target.name)
    if isinstance(target, SimulatedTarget) and runs_here(manifest):
        return _rebuilt(target, folder, manifest, job)
    return end_to_end_candidate(folder, manifest, job)


def _pick_end_to_end(candidates: list[Candidate], folder: Path, manifest: Manifest) -> Candidate:
    if whole := [each for each in candidates if each.part in END_TO_END]:
        return min(whole, key=lambda each: each.file != manifest.target.file)
    if missing := find_target(manifest.target.name).missing():
        first = missing[0]
        raise OnnxportError(f"{folder} runs in {first.what}, which is not installed.", f"Run: {first.command}")
    raise OnnxportError(f"The manifest in {folder} names nothing that runs here.", "Restore it, or export again.")


def warn_if_unverified(folder: Path, manifest: Manifest, job: Job) -> None:
    """Warn if the bundle's files have changed since the export, or if its verdict was not `passed`."""
    if changed := changed_files(folder, manifest):
        job.warn(f"Changed since the export, so not verified: {', '.join(changed)}.")
    if manifest.verdict != "passed":
        job.warn(f"The export's verdict was {manifest.verdict}. {manifest.reason or ''}".strip())
