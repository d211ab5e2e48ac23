"""`onnxport pack`: the files of a bundle that the device loads, with a manifest for them."""

import shutil
from pathlib import Path

from onnxport.bundles import device_files, open_manifest
from onnxport.core.manifest import END_TO_END, Exported, Manifest
from onnxport.core.private import DATA_OPTIONS, PrivateText, data_record, whole_file, without_private
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import MANIFEST, changed_files, write_manifest
from onnxport.formats.files import paths_in, record_named
from onnxport.formats.publish import claim
from onnxport.program.application import STAGES
from onnxport.publishing import advice_without
from onnxport.report.wording import is_generated_sample


def write_pack(bundle: Path, out: Path) -> Exported:
    """Copy the device's files into `out`, which is a new folder, an empty one or an earlier pack."""
    manifest = open_manifest(bundle)
    if out.resolve().is_relative_to(bundle.resolve()) or bundle.resolve().is_relative_to(out.resolve()):
        raise OnnxportError(f"The pack {out} and the bundle {bundle} would share a folder.", "Choose another with -o.")
    with claim(out, "pack") as destination:
        pack = (_pack_stages if manifest.application else _pack_model)(bundle, manifest, destination.staging)
        destination.publish()
    return Exported(**dict(pack), path=out)


def _pack_model(bundle: Path, manifest: Manifest, folder: Path) -> Manifest:
    pack = _pack_manifest(manifest)
    for name in pack.files:
        if (bundle / name).is_file():
            shutil.copyfile(bundle / name, folder / name)
    _refuse_changes(changed_files(folder, pack), bundle)
    write_manifest(folder, pack)
    return pack


def _pack_stages(bundle: Path, manifest: Manifest, folder: Path) -> Manifest:
    """Pack an application, with a pack of each stage in that stage's folder."""
    stage_manifests = {f"{name}/{MANIFEST}" for name in STAGES}
    _refuse_changes([name for name in changed_files(bundle, manifest) if name in stage_manifests], bundle)
    for name in STAGES:
        (folder / name).mkdir()
        _pack_model(bundle / name, open_manifest(bundle / name), folder / name)
    files = record_named(folder, paths_in(folder))
    pack = manifest.model_copy(update={"contents": "pack", "warnings": [], "files": files})
    write_manifest(folder, pack)
    return pack


def _refuse_changes(changed: list[str], bundle: Path) -> None:
    if changed:
        raise OnnxportError(
            f"Changed or missing in {bundle} since the export: {', '.join(changed)}.",
            "Restore the bundle, or export again.",
        )


def _pack_manifest(manifest: Manifest) -> Manifest:
    pack = manifest.model_copy(deep=True)
    if manifest.source.data is None and (manifest.source.samples or DATA_OPTIONS & manifest.options.keys()):
        pack = without_private(manifest, _private_text_of(manifest))
        pack.source.data = data_record(manifest.source, manifest.options)
    pack.contents = "pack"
    pack.warnings = []
    pack.steps = []
    pack.files = {name: manifest.files[name] for name in device_files(manifest)}
    pack.companions = {name: ports for name, ports in pack.companions.items() if name in pack.files}
    pack.advice = advice_without(manifest.files.keys() - pack.files.keys(), pack.advice)
    # `code` reads from the checks whether onnxruntime's optimiser is safe for a file.
    pack.checks = [check for check in pack.checks if check.file in pack.files]
    return pack


def _private_text_of(manifest: Manifest) -> PrivateText:
    """Collect the private text of an earlier release's bundle: the names of its samples, and all its warnings."""
    text = PrivateText(sentences=set(manifest.warnings))
    samples = [name for check in manifest.checks if check.subject in END_TO_END for name in check.samples]
    if manifest.budget:
        samples += manifest.budget.calibration_samples
    for name in [*samples, *manifest.source.samples, *manifest.source.calibration]:
        if not is_generated_sample(name):
            text.add_sample(whole_file(name), [Path(whole_file(name)).name])
    return text
