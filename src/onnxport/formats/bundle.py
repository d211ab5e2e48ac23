"""Reading a bundle, the private folder beside it, and the samples that `--save-samples` stores.

A stored sample is what the device is fed, and what the source made of it.
"""

import json
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from onnxport.core.manifest import FORMAT, WHOLE_MODEL, Manifest
from onnxport.core.running import HalfFormat
from onnxport.errors import OnnxportError
from onnxport.formats.files import record_named
from onnxport.processing import Array
from onnxport.processing.base import optional
from onnxport.program.application import STAGES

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
        cause = _first_problem(error) if isinstance(error, ValidationError) else repr(error)
        raise OnnxportError(
            f"{path} is not a valid manifest: {cause}.", "Restore it, or export into a new folder."
        ) from None
    for name in [*manifest.files, *manifest.companions, *manifest.stages, manifest.target.file or MANIFEST]:
        stage, slash, inside = name.partition("/")
        file = inside if manifest.application and slash and stage in STAGES else name
        if Path(file).name != file or file in ("", ".."):
            raise OnnxportError(f"{path} lists {name!r}, which is outside the bundle.", "Export into a new folder.")
    return manifest


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    return f"it has no valid {key}. {problem['msg']}" if key else problem["msg"]


def private_folder(bundle: Path) -> Path:
    """Return the folder beside a bundle that takes everything that comes from its samples and labels.

    That of an application's stage lies in the application's private folder.
    """
    folder = bundle.resolve()
    if application_around(folder):
        return private_folder(folder.parent) / folder.name
    return folder.with_name(f"{folder.name}.private")


def application_around(folder: Path) -> Path | None:
    """Return the application of which `folder` is a stage, if it is one."""
    folder = folder.resolve()
    with suppress(OnnxportError, OSError):
        if folder.name in STAGES and is_bundle(folder.parent) and read_manifest(folder.parent).application:
            return folder.parent
    return None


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
    found = record_named(folder, (name for name in manifest.files if (folder / name).is_file()))
    return [name for name, record in manifest.files.items() if found.get(name) != record]


INDEX = "samples.json"


class StoredSet(BaseModel):
    """The saved samples of one part of the model. Files are numbered by position, as devices bind tensors."""

    subject: str = Field(pattern=r"^\w+$")
    samples: list[str] = Field(min_length=1)
    inputs: list[str]
    outputs: list[str]
    tasks: dict[str, str]
    fixed_outputs: list[str]
    originals: list[str] = optional([])
    """The samples' own values, where the inputs do not give them back."""
    half_outputs: dict[str, HalfFormat] = optional({})
    """The outputs that the source computes in 16 bits."""
    rankings: list[list[str]] = optional([])
    """The outputs that share each TopK or NMS."""
    mixes_rows: bool = optional(False)
    tie_limits: list[float] = optional([])
    """How far the scores were moved, for each stored pool of the rows that rounding can give."""

    def stem(self, sample: int, role: str, position: int) -> str:
        """Return the name of a tensor's file, without its suffix.

        `role` is "input", "original", "expected", or "output" for what the device returned.
        """
        prefix = "" if self.subject == WHOLE_MODEL else f"{self.subject}."
        return f"{prefix}sample{sample}.{role}{position}"

    def pool_file(self, sample: int, ranking: int, limit: float) -> str:
        """Return the name of the file with the rows that a ranking can give when its scores move by `limit`."""
        return f"{self.stem(sample, 'ties', ranking)}.{self.tie_limits.index(limit)}.npz"


class StoredIndex(BaseModel):
    sets: list[StoredSet]


def read_index(folder: Path) -> list[StoredSet]:
    """Read the list of the samples that `--save-samples` put into `folder`."""
    try:
        return StoredIndex.model_validate_json((folder / INDEX).read_bytes()).sets
    except ValidationError as error:
        raise OnnxportError(f"{folder / INDEX} is damaged: {error.errors()[0]['msg']}.", "Export again.") from None


def read_array(path: Path) -> Array:
    """Read one .npy file of plain values."""
    try:
        with path.open("rb") as file:
            return np.asarray(np.lib.format.read_array(file, allow_pickle=False))
    except (ValueError, TypeError, EOFError, MemoryError, OverflowError, SyntaxError, TokenError):
        raise OnnxportError(
            f"{path} is not a complete .npy file of plain values.", "Save it with numpy.save, or name raw bytes .bin."
        ) from None
