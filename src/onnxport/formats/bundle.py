"""Reading a bundle, and the private folder beside it."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from onnxport.core.manifest import FORMAT, Manifest
from onnxport.errors import OnnxportError
from onnxport.formats.files import record_files

MANIFEST = "onnxport.json"
REPORT = "report.html"


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    """Read and validate the manifest in a bundle's folder."""
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if content["format"] > FORMAT:
            raise OnnxportError(
                f"{path} has format {content['format']}, and this onnxport reads up to {FORMAT}.",
                "Upgrade onnxport.",
            )
        manifest = Manifest.model_validate(content, context=folder)  # For processing steps that read a file.
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else repr(error)
        raise OnnxportError(
            f"{path} is not a valid manifest: {cause}.", "Restore it, or export into a new folder."
        ) from None
    for name in [*manifest.files, *manifest.companions, *manifest.stages, manifest.target.file or MANIFEST]:
        if Path(name).name != name or name in ("", ".."):
            raise OnnxportError(f"{path} lists {name!r}, which is outside the bundle.", "Export into a new folder.")
    return manifest


def private_folder(bundle: Path) -> Path:
    """Return the folder beside a bundle that takes everything that comes from its samples and labels."""
    folder = bundle.resolve()
    return folder.with_name(f"{folder.name}.private")


def read_private(bundle: Path, manifest: Manifest) -> Manifest | None:
    """Read the manifest of the private folder. Return None if it is missing, unreadable or from another export."""
    with suppress(OnnxportError, OSError):
        record = read_manifest(private_folder(bundle))
        if record.contents == "private" and record.bundle_files == manifest.files:
            return record
    return None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, with its format first and its long lists of checks and warnings last."""
    content = manifest.model_dump(mode="json")
    ordered_keys = sorted(content, key=lambda key: (key != "format", key in ("checks", "warnings")))
    text = json.dumps({key: content[key] for key in ordered_keys}, indent=2, ensure_ascii=False)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def changed_files(folder: Path, manifest: Manifest) -> list[str]:
    """The listed files that are gone, or are no longer what was verified."""
    found = record_files(folder / name for name in manifest.files if (folder / name).is_file())
    return [name for name, record in manifest.files.items() if found.get(name) != record]
