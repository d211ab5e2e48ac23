"""`verify BUNDLE`: a bundle against its own hashes and stored samples, here or from what a device returned."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxport.bundles import fallback_runner, open_manifest, reopen
from onnxport.core.job import Job, temporary_job
from onnxport.core.manifest import WHOLE_MODEL, Manifest, VerificationResult
from onnxport.core.running import Candidate, Reference
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import INDEX, changed_files, is_bundle
from onnxport.options import Options
from onnxport.options.commands import VerifyBundleOptions
from onnxport.options.general import AUTO
from onnxport.precision import Precision
from onnxport.processing import Tensors
from onnxport.program.application import STAGES
from onnxport.routes import name_of
from onnxport.tasks.choice import task_of_bundle
from onnxport.verification.checks import Verifier
from onnxport.verification.criteria import Acceptance, Tolerances, tolerance_of, with_threshold_of
from onnxport.verification.device.mistakes import find_mistakes
from onnxport.verification.device.stored import StoredSamples, read_returned, read_stored

_SAVE = "Export it with --save-samples."
_ON_TRUST = "These outputs were read from files: onnxport cannot tell which device or which build made them."


class DeviceResult(VerificationResult):
    mistakes: list[str]
    """The usual mistakes that explain a failure."""


def verify_bundle(folder: Any, device_outputs: Path | None, given: Options) -> VerificationResult:
    """Check a bundle's hashes, and compare it with its stored samples.

    With `device_outputs`, the files in that folder are compared in place of a run on this machine.
    """
    if not isinstance(folder, Path) or (folder.is_file() and not is_bundle(folder.parent)):
        raise OnnxportError(f"There is nothing to compare {name_of(folder)} with.", "Name two models, or a bundle.")
    options = given.select(VerifyBundleOptions)
    precision = named_precision(options)
    manifest = open_manifest(folder)
    if options.min_agreement and (precision or manifest.target.precision) == "fp32":
        raise OnnxportError("--min-agreement has no effect in fp32.", "Name the device's format with --precision.")
    if changed := changed_files(folder, manifest):
        return VerificationResult(verdict="failed", reason=changes_text(changed))
    if manifest.contents == "pack":
        if device_outputs or options.given():
            raise OnnxportError(f"{folder} is a pack, and holds no samples.", "Name the bundle that it came from.")
        return VerificationResult(verdict="unchecked", reason="The hashes match. A pack holds no samples to rerun.")
    if manifest.application:
        return _verify_stages(folder, manifest, device_outputs, given)
    if INDEX not in manifest.files:
        if device_outputs or options.given():
            raise OnnxportError(f"{folder} holds no stored samples to compare with.", _SAVE)
        return VerificationResult(
            verdict="unchecked", reason=f"The hashes match, but there are no samples to rerun. {_SAVE}"
        )
    task = task_of_bundle(manifest, manifest.program.interface)
    acceptance = acceptance_of(manifest, given)
    stored = read_stored(folder, manifest)
    with temporary_job() as job:
        if device_outputs:
            precision = precision or manifest.target.precision
            return _verify_device_outputs(folder, manifest, stored, device_outputs, precision, acceptance, job)
        candidates = [replace(each, precision=precision or each.precision) for each in reopen(folder, manifest, job)]
        verification = Verifier([each.reference() for each in stored], acceptance, job, task).verify(candidates)
        verification.doubt([*manifest.doubts, *job.doubts])
        return verification


def named_precision(options: VerifyBundleOptions) -> Precision | None:
    if options.precision == AUTO:
        raise OnnxportError("--precision auto does not apply to verify.", "Give fp32, fp16 or int8.")
    return options.precision


def changes_text(changed: list[str]) -> str:
    return f"Changed or missing since the export: {', '.join(changed)}."


def acceptance_of(manifest: Manifest, given: Options) -> Acceptance:
    """Return the rules that a bundle was made under, with the changes that the user asks for now."""
    options = given.select(VerifyBundleOptions)
    # The export's tolerance was chosen for its own number format.
    recorded = None if options.precision not in (None, manifest.target.precision) else tolerance_of(manifest)
    acceptance = Acceptance.of(with_threshold_of(manifest, given), task_of_bundle(manifest, manifest.program.interface))
    return replace(acceptance, tolerance=options.tolerance or recorded, has_samples=True)


def _verify_stages(folder: Path, manifest: Manifest, device_outputs: Path | None, given: Options) -> VerificationResult:
    """Check each stage of an application against its own stored samples."""
    if device_outputs:
        raise OnnxportError(
            f"{folder} is an application, and --device-outputs takes one stage at a time.",
            f"Name {folder / STAGES[0]}, and then {folder / STAGES[1]}. Or check the whole with --on.",
        )
    found = [verify_bundle(folder / name, None, given) for name in STAGES]
    for name, stage in zip(STAGES, found, strict=True):
        if stage.verdict != "unchecked":
            stage.reason = stage.reason and f"In {name}: {stage.reason}"
        for check in stage.checks:
            check.file = f"{name}/{check.file}"
    verification, last = found
    verification.include(last)
    verification.warnings += last.warnings
    if verification.verdict == "passed" and manifest.verdict != "passed":  # Right stages do not make a right chain.
        verification.verdict, verification.reason = manifest.verdict, manifest.reason
    return verification


def _verify_device_outputs(
    folder: Path,
    manifest: Manifest,
    sets: list[StoredSamples],
    outputs: Path,
    precision: Precision,
    acceptance: Acceptance,
    job: Job,
) -> DeviceResult:
    """Compare the device's files in `outputs` with the stored answers, and look for the mistake if they differ."""
    local = fallback_runner(folder, manifest, job)
    stored, reference = stored_for_a_device(folder, sets, local, acceptance, job)
    returned = read_returned(outputs, stored)
    device = Candidate(
        str(manifest.target.file),
        stored.replay(f"the device ({outputs.resolve().name})", returned),
        precision,
        local.part,
        local.interface,
        note=_ON_TRUST,
    )
    verifier = Verifier([reference], acceptance, job, task_of_bundle(manifest, local.interface))
    verification = DeviceResult(**dict(verifier.verify([device])), mistakes=[])
    if verification.verdict == "failed" and local.part == WHOLE_MODEL:
        verification.mistakes, cause = diagnose(
            folder, manifest, stored, returned, acceptance.tolerances(precision), job
        )
        verification.reason = f"{verification.reason}\n  {cause}"
    return verification


def stored_for_a_device(
    folder: Path, sets: list[StoredSamples], local: Candidate, acceptance: Acceptance, job: Job
) -> tuple[StoredSamples, Reference]:
    """Return the stored samples that a device can run, and their reference. `local` is the bundle on this machine."""
    stored = next((each for each in sets if each.index.subject == local.part), None)
    if stored is None:
        raise OnnxportError(f"{folder} holds no stored samples for the whole model.", _SAVE)
    if acceptance.must_agree(local):
        return stored, stored.reference()
    # A runtime that may differ from the source by design must still agree with itself.
    stored, name = stored.answered_by(local.runner), f"{local.runner.runtime} on this machine"
    job.warn(f"The device was compared with {name}, not with the source. {local.note}")
    return stored, replace(stored.reference(name), is_bundle=True)


def diagnose(
    folder: Path, manifest: Manifest, stored: StoredSamples, returned: list[Tensors], tolerances: Tolerances, job: Job
) -> tuple[list[str], str]:
    """Return the names of the usual mistakes that give a device's outputs, and the finding in words."""
    bare = fallback_runner(folder, _without_postprocess(manifest), job)
    return find_mistakes(bare, manifest, stored, returned, tolerances)


def _without_postprocess(manifest: Manifest) -> Manifest:
    """Return a copy whose runners end with the model, in whichever file they run. The steps between stages remain."""
    copy = manifest.model_copy(deep=True)
    last = {port.key for port in copy.program.interface.outputs}
    for outputs in (copy.outputs, *(interface.outputs for interface in copy.companions.values())):
        for port in outputs:
            if port.key in last:
                port.postprocess = []
    return copy
