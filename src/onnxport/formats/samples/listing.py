"""From what `--samples` names to the files of each sample."""

import codecs
import os
import shlex
from collections.abc import Collection
from pathlib import Path

from onnxport.core.errors import OnnxportError
from onnxport.core.route import Job

_LIST_SUFFIXES = (".txt", ".lst", ".list")


def sample_files(job: Job, suffixes: Collection[str]) -> list[tuple[Path, ...]]:
    """The files of each sample: one, or several where a line of a list file names one per input."""
    found: list[tuple[Path, ...]] = []
    for path in job.options.samples:
        if not path.exists():
            raise OnnxportError(f"--samples {path} does not exist.", "Check the path.")
        files: list[tuple[Path, ...]]
        if path.is_dir():
            files = [(file,) for file in _in_folder(path, suffixes, job)]
        else:
            files = _in_list(path) if path.suffix.lower() in _LIST_SUFFIXES else [(path,)]
        if not files:
            raise OnnxportError(f"{path} holds no samples.", f"This model takes {', '.join(suffixes)} files.")
        found += files
    job.sample_files += [file for files in found for file in files]
    return found


def _in_folder(folder: Path, suffixes: Collection[str], job: Job) -> list[Path]:
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if not path.is_dir() and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if others := [path.name for path in visible if path.suffix.lower() not in suffixes]:
        shown = ", ".join(others[:3]) + (f" and {len(others) - 3} more" if len(others) > 3 else "")
        job.warn(f"Not used as samples: {shown}.")
    return [path for path in visible if path.suffix.lower() in suffixes]


def _in_list(listing: Path) -> list[tuple[Path, ...]]:
    raw = listing.read_bytes()
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise OnnxportError(f"The list file {listing} is not UTF-8 text.", "Save it as UTF-8.") from None
    samples = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        for names in ([line], _words(line)):
            files = tuple(file for name in names if (file := _locate(name, listing)))
            if files and len(files) == len(names):
                samples.append(files)
                break
        else:
            os.fsencode(line)  # raises where the locale is to blame: to pathlib such a file is only missing
            raise OnnxportError(
                f"{listing}, line {number}: there is no file {line[:200]!r}.",
                "A line holds one path, relative to the list, or one path per input with spaces between.",
            )
    return samples


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line.replace("\\", "/"))
    except ValueError:
        return line.split()


def _locate(name: str, listing: Path) -> Path | None:
    # Lists made with `ls` or `find` are relative to where that ran, not to the list.
    for path in (listing.parent / name, listing.parent / name.replace("\\", "/"), Path(name)):
        try:
            if path.is_file():
                return path
        except OSError:
            continue
    return None
