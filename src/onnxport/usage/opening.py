"""Opening a bundle that was written earlier."""

from collections.abc import Callable, Sequence
from pathlib import Path

from onnxport.core.errors import OnnxportError
from onnxport.core.interface import Output
from onnxport.core.manifest import Manifest
from onnxport.core.route import Job
from onnxport.core.running import WHOLE_MODEL, Candidate
from onnxport.core.speech import TRANSCRIPTS
from onnxport.core.steps import HostStep
from onnxport.formats.bundle import MANIFEST, is_bundle, read_manifest
from onnxport.routes import find_target


def open_manifest(folder: Path) -> Manifest:
    if not is_bundle(folder):
        if not folder.exists():
            raise OnnxportError(f"{folder} does not exist.", "Name the folder that `onnxport export` wrote.")
        hint = f"Name its folder: {folder.parent}" if is_bundle(folder.parent) else "Make one with `onnxport export`."
        raise OnnxportError(f"{folder} is not a bundle, which is a folder with {MANIFEST} in it.", hint)
    manifest = read_manifest(folder)
    if manifest.verdict == "failed":
        raise OnnxportError(f"{folder} holds the report of a failed export, and no model.", "Name a bundle.")
    return manifest


def with_postprocess(manifest: Manifest, steps: Callable[[Output], Sequence[HostStep]]) -> Manifest:
    """A copy whose runners take only these steps after the model, in whichever file they run."""
    copy = manifest.model_copy(deep=True)
    for outputs in (copy.outputs, *(interface.outputs for interface in copy.companions.values())):
        for port in outputs:
            port.postprocess = list(steps(port))
    return copy


def end_to_end(folder: Path, manifest: Manifest, job: Job) -> Candidate:
    """The way to run the bundle from a user's input to its result."""
    target = find_target(manifest.target.name)
    for candidate in target.reopen(folder, manifest, job):
        if candidate.subject in (WHOLE_MODEL, TRANSCRIPTS):
            return candidate
    for missing in target.missing():
        raise OnnxportError(f"{folder} runs in {missing.what}, which is not installed.", f"Run: {missing.command}")
    raise OnnxportError(f"The manifest in {folder} names nothing that runs here.", "Restore it, or export again.")
