"""From what `--samples` names to the files of each sample."""

import os
import shlex
from collections import deque
from collections.abc import Collection, Sequence
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.messages import some_of
from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text
from onnxport.formats.speech_manifest import JSON_LINES_SUFFIXES, read_speech_manifest

_LIST_SUFFIXES = (".txt", ".lst", ".list")
_LABEL_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".names", ".cache", ".md")
"""Labels and notes, which often lie beside the samples of a data set."""


def sample_files(paths: Sequence[Path], suffixes: Sequence[str], job: Job) -> list[tuple[Path, ...]]:
    """Return the files of each sample: one, or several where a line of a list file names one per input."""
    found: list[tuple[Path, ...]] = []
    for path in paths:
        if not path.exists():
            flags = dict.fromkeys(job.data.samples, "--samples ")
            flags |= dict.fromkeys(job.data.calibration, "--calibration ")
            raise OnnxportError(f"{flags.get(path, '')}{path} does not exist.", "Check the path.")
        files: list[tuple[Path, ...]]
        if path.is_dir():
            files = [(file,) for file in files_in_folder(path, suffixes, job)]
        elif path.suffix.lower() in _LIST_SUFFIXES:
            files = _in_list(path)
        elif path.suffix.lower() in JSON_LINES_SUFFIXES:
            files = [(_listed_file(clip.file, path, clip.line),) for clip in read_speech_manifest(path)]
        else:
            files = [(path,)]
        if not files:
            shown = suffixes if len(suffixes) <= 10 else [*suffixes[:6], "...", *suffixes[-2:]]
            raise OnnxportError(f"{path} holds no samples.", f"This model takes {', '.join(shown)} files.")
        found += files
    return found


def visible_files(folder: Path) -> list[Path]:
    """Every file in the folder and below it, apart from hidden ones.

    Linked folders are followed. Each real folder is read once, and a link to a folder above itself not at all.
    """
    files: list[Path] = []
    seen: set[Path] = set()
    # Links wait until the real folders are read, so that a folder with two names keeps its own.
    waiting = deque([folder])
    while waiting:
        for name, folders, names in os.walk(waiting.popleft()):
            place = Path(name)
            if (real := place.resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            files += [place / each for each in names if not each.startswith(".")]
            folders[:] = sorted(each for each in folders if not each.startswith("."))
            for each in folders:
                link = place / each
                if not link.is_symlink():
                    continue
                if not any(below.is_relative_to(link.resolve()) for below in (real, folder.resolve())):
                    waiting.append(link)
    return sorted(files)


def files_in_folder(folder: Path, suffixes: Collection[str], job: Job) -> list[Path]:
    """Return the files in and below a folder that have one of the suffixes, and warn of others that are no labels."""
    visible = visible_files(folder)
    others = [path for path in visible if path.suffix.lower() not in suffixes]
    if names := [path.name for path in others if not _holds_labels(path, job.data.labels)]:
        job.warn(f"These files were skipped, because this model does not take their file type: {some_of(names)}.")
    return [path for path in visible if path.suffix.lower() in suffixes]


def _holds_labels(path: Path, labels: Path | None) -> bool:
    return path.suffix.lower() in _LABEL_SUFFIXES or (labels is not None and path.resolve() == labels.resolve())


def _listed_file(name: str, listing: Path, line: int) -> Path:
    if file := locate(name, listing):
        return file
    raise OnnxportError(
        f"{listing}, line {line}: there is no file {name[:200]!r}.", "Name the folder that holds the files instead."
    )


def _in_list(listing: Path) -> list[tuple[Path, ...]]:
    """Read a list file, in which each line names the files of one sample."""
    samples = []
    for number, line in enumerate(map(str.strip, read_text(listing).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        for names in ([line], _words(line)):
            files = tuple(file for name in names if (file := locate(name, listing)))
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


def locate(name: str, listing: Path) -> Path | None:
    """Find the file that a line of the list file `listing` names. Return None if there is none."""
    # Lists made with `ls` or `find` are relative to where that ran, not to the list.
    for path in (listing.parent / name, listing.parent / name.replace("\\", "/"), Path(name)):
        try:
            if path.is_file():
                return path
        except OSError:
            continue
    return None
