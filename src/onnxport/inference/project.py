"""`onnxport code`: a bundle's program, written into a folder with the arrays of its self-test."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxport.bundles import open_manifest, warn_of_state
from onnxport.codegen.languages import generate_code
from onnxport.codegen.printing import SELFTEST
from onnxport.core.job import temporary_job
from onnxport.core.target import Language
from onnxport.data.text import tokenize_step
from onnxport.errors import OnnxportError
from onnxport.formats.publish import write_together
from onnxport.inference.selftest import selftest_arrays
from onnxport.processing import Array
from onnxport.processing.text import TOKENIZER
from onnxport.routes import find_target
from onnxport.tasks.results import first_few


@dataclass(frozen=True)
class Project:
    path: str
    program: str
    files: list[str]
    notes: list[str]
    warnings: list[str]


def write_project(folder: Path, language: Language, out: Path, *, force: bool = False) -> Project:
    manifest = open_manifest(folder)
    if out.exists() and not out.is_dir():
        raise OnnxportError(f"{out} is a file.", "-o takes a folder.")
    if out.resolve().is_relative_to(folder.resolve()):
        raise OnnxportError(f"{out} is inside the bundle, which the next export replaces.", "Choose another folder.")
    if any(port.needs_normalization for port in manifest.program.interface.inputs):
        raise OnnxportError(
            f"The program would run pictures, and nothing in {folder} says how the model takes them.",
            "Export again with the --mean and --std from training. For raw pixels, give --mean 0 --std 1.",
        )
    program = generate_code(manifest, find_target(manifest.target.name), language)
    with temporary_job() as job:
        warn_of_state(folder, manifest, job)
        arrays = selftest_arrays(folder, manifest, program.deployment, job)
    contents = {name: text.encode() for name, text in program.files.items()}
    contents |= {f"{SELFTEST}/{name}.npy": _as_npy(array, language) for name, array in arrays.items()}
    if tokenize_step(program.deployment.inputs):
        contents[f"{SELFTEST}/{TOKENIZER}"] = (folder / TOKENIZER).read_bytes()

    # The self-test would take the arrays of an earlier bundle for its own.
    patterns = ("input[0-9]*.npy", "stage[0-9]*.npy", "result[0-9]*.npy")
    earlier = [f"{SELFTEST}/{path.name}" for pattern in patterns for path in (out / SELFTEST).glob(pattern)]
    changed = [name for name in dict.fromkeys([*contents, *earlier]) if _differs(out / name, contents.get(name))]
    if changed and not force:
        raise OnnxportError(
            f"{out} already has {first_few(changed)} with other content.",
            "Choose another folder, or add --force to replace those files.",
        )
    new = {name: content for name, content in contents.items() if name in changed or not (out / name).exists()}
    write_together(out, new)
    for name in set(changed) - contents.keys():
        (out / name).unlink()
    return Project(str(out), program.title, sorted(contents), program.notes, job.warnings)


def _differs(path: Path, content: bytes | None) -> bool:
    return path.read_bytes() != content if path.exists() else path.is_symlink()


def _as_npy(array: Array, language: Language) -> bytes:
    if language == "c" and array.dtype.kind == "U":
        array = np.frombuffer(str(array.item()).encode(), np.uint8)
    file = io.BytesIO()
    np.save(file, np.asarray(array, str if array.dtype == object else None, order="C"), allow_pickle=False)
    return file.getvalue()
