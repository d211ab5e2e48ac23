"""Opening a bundle that was written earlier."""

from dataclasses import replace
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.manifest import END_TO_END, WHOLE_MODEL, Manifest
from onnxport.core.running import Candidate
from onnxport.core.target import SimulatedTarget
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import MANIFEST, changed_files, is_bundle, read_manifest
from onnxport.processing.text import TOKENIZER
from onnxport.routes import find_target


def open_manifest(folder: Path) -> Manifest:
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
    if manifest.target.precision not in find_target(manifest.target.name).precisions:
        raise OnnxportError("The manifest has no valid target.precision.", "Restore it, or export again.")
    return manifest


def device_files(manifest: Manifest) -> list[str]:
    """The bundle's files that the device or its host program loads."""
    external_data = [f"{file}.data" for file in manifest.program.running]
    needed = {
        *manifest.program.running,
        *external_data,
        *find_target(manifest.target.name).side_files(manifest),
        TOKENIZER,
    }
    return [name for name in manifest.files if name in needed]


def runs_here(manifest: Manifest) -> bool:
    """False for a pack whose main file no PC can load, as it lacks the file that would run in its place."""
    return manifest.contents != "pack" or not isinstance(find_target(manifest.target.name), SimulatedTarget)


def reopen(folder: Path, manifest: Manifest, job: Job, *, simulate: bool = True) -> list[Candidate]:
    """Every way to run the bundle here. Where its main file cannot load, an int8 build is made again in a simulator."""
    if not runs_here(manifest):
        raise OnnxportError(
            f"{folder} is a pack, and its {manifest.target.file} runs only on the device.",
            "Name the bundle that it was packed from.",
        )
    target = find_target(manifest.target.name)
    candidates, why_not = target.load(folder, manifest, job), ""
    if manifest.contents == "pack":
        candidates = [each for each in candidates if each.file in manifest.files or each.part != WHOLE_MODEL]
    if not isinstance(target, SimulatedTarget):
        return candidates
    if simulate and manifest.target.precision.is_quantized:
        try:
            return [*candidates, target.rebuild(folder, manifest, job)]
        except OnnxportError as error:
            why_not = f" These are not the answers of the int8 build. {error.message} {error.hint}".rstrip()
    file, others = Path(str(manifest.target.file)), ", ".join(each.file for each in candidates)
    job.warn(f"A saved {file.suffix} cannot run on a PC, so {others} ran in place of {file}.{why_not}")
    return candidates


def end_to_end(folder: Path, manifest: Manifest, job: Job) -> Candidate:
    """The way from a user's input to the answer, with a warning where another file stands in for the build."""
    return _whole(reopen(folder, manifest, job), folder, manifest)


def fallback_runner(folder: Path, manifest: Manifest, job: Job) -> Candidate:
    """The quickest such way, for a caller that does not pass its answers off as the build's."""
    return _whole(reopen(folder, manifest, replace(job, warnings=[]), simulate=False), folder, manifest)


def the_build(folder: Path, manifest: Manifest, job: Job) -> Candidate:
    """The way that gives the answers of the build itself, or an error."""
    target = find_target(manifest.target.name)
    if isinstance(target, SimulatedTarget) and runs_here(manifest):
        return target.rebuild(folder, manifest, job)
    return end_to_end(folder, manifest, job)


def _whole(candidates: list[Candidate], folder: Path, manifest: Manifest) -> Candidate:
    if whole := [each for each in candidates if each.part in END_TO_END]:
        return min(whole, key=lambda each: each.file != manifest.target.file)
    for missing in find_target(manifest.target.name).missing():
        raise OnnxportError(f"{folder} runs in {missing.what}, which is not installed.", f"Run: {missing.command}")
    raise OnnxportError(f"The manifest in {folder} names nothing that runs here.", "Restore it, or export again.")


def warn_of_state(folder: Path, manifest: Manifest, job: Job) -> None:
    if changed := changed_files(folder, manifest):
        job.warn(f"Changed since the export, so not verified: {', '.join(changed)}.")
    if manifest.verdict != "passed":
        job.warn(f"The export's verdict was {manifest.verdict}. {manifest.reason or ''}".strip())
