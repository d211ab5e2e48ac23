"""Whether an export can be skipped. The bundle's own manifest is the only record, so there is no state to go stale."""

from collections.abc import Collection, Mapping
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from pathlib import Path
from typing import Any

from onnxport.core.job import temporary_job
from onnxport.core.manifest import APPLICATION, Manifest, SourceRecord
from onnxport.core.private import DATA_OPTIONS, data_record
from onnxport.core.target import Toolchain
from onnxport.data.kinds import reader_for
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import changed_files, is_bundle, read_manifest, read_private
from onnxport.formats.files import record_files
from onnxport.formats.hub import hub_folder
from onnxport.formats.onnx import read_onnx
from onnxport.labels.matching import record_classes, record_labels
from onnxport.options import Options
from onnxport.options.general import DataOptions, ExportOptions
from onnxport.recipes.photos import record_data, set_apart
from onnxport.recipes.read import ApplicationExport, Export
from onnxport.routes import find_target, name_of
from onnxport.sources.factory import factory_parts


def reason_to_build(export: Export | ApplicationExport) -> str | None:
    """Return why the export must run, or None if its bundle is what it would write now. Any doubt is a reason."""
    out = export.out.resolve()
    if is_bundle(out.with_name(f"{out.name}.failed")):
        return "the last export failed"
    if not is_bundle(out):
        return "there is no bundle yet"
    try:
        return _difference(export, read_manifest(out))
    except (OnnxportError, OSError):
        return "its files could not be compared"


def _difference(export: Export | ApplicationExport, manifest: Manifest) -> str | None:
    verifies = export.options.select(ExportOptions).verify
    if manifest.contents != "bundle":
        return "there is no bundle yet"
    if manifest.verdict != ("passed" if verifies else "unchecked"):
        return f"the last verdict was {manifest.verdict}"
    if manifest.target.name != (APPLICATION if isinstance(export, ApplicationExport) else export.to):
        return "the target changed"
    # Only the private folder, or a bundle that has none, names the user's files.
    listing = read_private(export.out, manifest) if manifest.source.data else manifest
    ignored = () if listing else DATA_OPTIONS
    if changed := _changed_options(export.options, (listing or manifest).options, ignored):
        return changed
    if isinstance(export, ApplicationExport):
        changed = _changed_stages(export, manifest)
    else:
        changed = _changed_model(export, manifest)
    if changed:
        return changed
    if changed := _changed_data(export, manifest, listing.source if listing else None):
        return f"{changed} changed"
    if other := changed_files(export.out, manifest):
        return f"{', '.join(other)} changed in the bundle"
    return None


def _changed_options(options: Options, then: Mapping[str, Any], ignored: Collection[str]) -> str | None:
    now = options.recorded()
    other = [key for key in sorted({*now, *then}.difference(ignored)) if now.get(key) != then.get(key)]
    return f"{', '.join(other)} changed" if other else None


def _changed_model(export: Export, manifest: Manifest) -> str | None:
    """Return what has changed of the source, or of the tools that built it."""
    if factory_parts(export.source) or any(name.lower().endswith(".py") for name in manifest.source.files):
        return "its source is Python, which can read any file"
    toolchain = find_target(export.to).toolchain
    if other := [name for name, used in manifest.versions.items() if _version(name, toolchain) != _public(used)]:
        return f"the version of {', '.join(other)} changed"
    if export.options.select(ExportOptions).verify and export.to not in manifest.versions and _version(export.to):
        return f"{export.to} can now check it"
    if name_of(export.source) != manifest.source.name or not _same_source(export, manifest):
        return "the source changed"
    return None


def _changed_stages(application: ApplicationExport, manifest: Manifest) -> str | None:
    records = manifest.application.stages if manifest.application else []
    for stage, record in zip(application.stages, records, strict=True):
        if stage.to != record.target:
            return f"in {record.folder}, the target changed"
        own = read_manifest(application.out / record.folder)
        if changed := _changed_options(stage.options, record.options, DATA_OPTIONS) or _changed_model(stage, own):
            return f"in {record.folder}, {changed}"
    return None


def _changed_data(export: Export | ApplicationExport, manifest: Manifest, listed: SourceRecord | None) -> str | None:
    """Return which of the user's files differ from `listed`. Without that list, the counts and the digest decide."""
    samples, calibration = _sample_files(export, manifest)
    now = SourceRecord(kind=manifest.source.kind, name=manifest.source.name)
    if isinstance(export, ApplicationExport):
        record_data(now, export, samples, calibration)
    else:
        data = export.options.select(DataOptions)
        now.samples, now.calibration = record_files(samples), record_files(calibration)
        now.labels = record_labels(data, samples)
        now.classes = record_classes(export.options.given().get("classes"), data)
    if listed:
        differences = {
            "the samples": list(now.samples.items()) != list(listed.samples.items()),
            "the calibration samples": list(now.calibration.items()) != list(listed.calibration.items()),
            "the labels": now.labels != listed.labels,
            "the classes": now.classes != listed.classes,
        }
    else:
        current = data_record(now, export.options.recorded())
        stored = manifest.source.data
        assert stored is not None
        any_of_them = "the samples, the labels or the classes" if now.labels or now.classes else "the samples"
        differences = {
            "the samples": current.samples != stored.samples,
            "the calibration samples": current.calibration != stored.calibration,
            "the labels": current.has_labels != stored.has_labels,
        }
        differences[any_of_them] = differences.get(any_of_them, False) or current.sha256 != stored.sha256
    return next((what for what, differs in differences.items() if differs), None)


def _same_source(export: Export, manifest: Manifest) -> bool:
    """Whether the source's files are unchanged, with those that came with them, such as external weights."""
    options = export.options
    recorded = manifest.source.files
    values = [value for key, value in options.given().items() if options.is_file(key) and key not in DATA_OPTIONS]
    if folder := hub_folder(export.source):
        own = list(dict.fromkeys([*folder.files(), *(folder.path / name for name in recorded)]))
    elif export.source.is_dir():
        own = [path for path in export.source.iterdir() if path.name in recorded]
    else:
        own = [export.source]
        if manifest.source.kind == "onnx":
            own += read_onnx(export.source).weight_files
    return bool(own) and record_files([*own, *values]) == recorded


def _sample_files(export: Export | ApplicationExport, manifest: Manifest) -> tuple[list[Path], list[Path]]:
    """Return the files of the test samples and of the calibration samples, as the export would list them now."""
    with temporary_job(export.options.select(DataOptions)) as job:
        reader = reader_for(manifest.program.interface.inputs, job)
        parts = reader.test_entries(), set_apart(export, reader, job)
    samples, calibration = ([file for entry in entries for file in entry.files] for entries in parts)
    return samples, calibration


def _public(number: str) -> str:
    """Return a version without its local part: torch says 2.13.0+cpu, where its package may say 2.13.0."""
    return number.partition("+")[0]


def _version(name: str, toolchain: Toolchain | None = None) -> str | None:
    if toolchain and name in (toolchain.package, *toolchain.other_packages):
        return _public(toolchain.installed_version(name) or "")
    try:
        return _public(version(name))
    except PackageNotFoundError:
        if name != "mmseg":
            return None
        return next((_public(version(package)) for package in packages_distributions().get(name, ())), None)
