"""`onnxport pack`: the files of a bundle that the device loads, with a manifest for them."""

import shutil
from pathlib import Path

from onnxport.bundles import device_files, open_manifest
from onnxport.core.manifest import END_TO_END, Exported, Manifest
from onnxport.core.private import DATA_OPTIONS, PrivateText, data_record, whole_file, without_private
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import changed_files, write_manifest
from onnxport.formats.publish import claim
from onnxport.publishing import advice_without
from onnxport.report.wording import is_generated_sample


def write_pack(bundle: Path, out: Path) -> Exported:
    """Copy the device's files into `out`, which is a new folder, an empty one or an earlier pack."""
    manifest = open_manifest(bundle)
    if out.resolve().is_relative_to(bundle.resolve()) or bundle.resolve().is_relative_to(out.resolve()):
        raise OnnxportError(f"The pack {out} and the bundle {bundle} would share a folder.", "Choose another with -o.")
    pack = _pack_manifest(manifest)
    with claim(out, "pack") as destination:
        for name in pack.files:
            if (bundle / name).is_file():
                shutil.copyfile(bundle / name, destination.staging / name)
        if changed := changed_files(destination.staging, pack):
            raise OnnxportError(
                f"Changed or missing in {bundle} since the export: {', '.join(changed)}.",
                "Restore the bundle, or export again.",
            )
        write_manifest(destination.staging, pack)
        destination.publish()
    return Exported(**dict(pack), path=out)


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
