"""Matching labels with samples, by the file that each label names."""

import hashlib
import json
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from onnxport.core.manifest import FileRecord
from onnxport.core.messages import Warn, some_of
from onnxport.core.running import Sample
from onnxport.data.datasets import data_yaml_among, files_that_affect_labels, split_called, splits_in
from onnxport.data.listing import visible_files
from onnxport.errors import OnnxportError
from onnxport.formats.files import record_files
from onnxport.options.general import SampleOptions

_STORED = re.compile(r".*/local-files/\?d=(.+)|\w+://([^?]+).*")
"""Label Studio's names for a local file, and for one in a bucket."""
_UPLOADED = re.compile(r"(?:.*/upload/\d+/|(.*[/\\]))?(?!20\d\d[01]\d[0-3]\d)[0-9a-f]{8}-([^/\\]+)")
"""It puts eight hexadecimal digits before the name of an uploaded file. A date there is the user's own."""


@dataclass(frozen=True)
class LabelEntry:
    """One label as it was read, before it is matched with a sample."""

    file: str
    """The sample's file, as the labels spell it: relative to them, or a path of another machine."""
    value: str
    where: str
    """The file that holds the label, and its line."""


def require_labels(path: Path) -> None:
    if not path.exists():
        raise OnnxportError(f"--labels {path} does not exist.", "Check the path.")


def labels_of(options: SampleOptions) -> Path | None:
    """Return the path of --labels, or else the data set that --samples names."""
    return options.labels or data_yaml_among(options.samples)


def record_labels(options: SampleOptions, sample_files: Sequence[Path]) -> dict[str, FileRecord]:
    """Return what a manifest records of the labels. For several files, one hash covers their contents and places."""
    path = labels_of(options)
    if path is None or not path.exists():
        return {}
    files = [*(visible_files(path) if path.is_dir() else [path]), *files_that_affect_labels(path, sample_files)]
    if files == [path]:
        return record_files(files)
    files = list(dict.fromkeys(Path(os.path.abspath(file)) for file in files))
    records = record_files(files).values()
    listing = [
        (Path(os.path.relpath(file, path)).as_posix(), record.sha256)
        for file, record in zip(files, records, strict=True)
    ]
    digest = hashlib.sha256(json.dumps(listing).encode()).hexdigest()
    return {Path(os.path.abspath(path)).name: FileRecord(size=sum(each.size for each in records), sha256=digest)}


def record_classes(classes: Path | None, options: SampleOptions) -> dict[str, FileRecord]:
    """Return what a manifest records of the file that can name the model's classes."""
    file = classes or data_yaml_among(options.samples)
    return record_files([file] if file else [])


def labels_from_folders(folder: Path, samples: Sequence[Sample]) -> list[LabelEntry]:
    """Label each file in `folder` with the name of the first folder on the way to it that is not a split."""
    suffixes = {sample.file.suffix.lower() for sample in samples if sample.file}
    files = [file.relative_to(folder) for file in visible_files(folder) if file.suffix.lower() in suffixes]
    tops = sorted({file.parts[0] for file in files if file.parent.parts})
    splits = [name for name in tops if split_called(name)]
    # Beside car/ and bus/, train/ is a class.
    if len(splits) < len(tops):
        if len(splits) > 1:
            raise OnnxportError(
                f"{folder} holds {some_of(tops)}, so {' and '.join(splits)} could be splits or labels.",
                f"Give --labels one split, such as {folder / splits[-1]}, or a table of file and label.",
            )
        return [LabelEntry(file.as_posix(), file.parts[0], str(folder / file)) for file in files if file.parent.parts]
    sample_files = {Path(os.path.abspath(sample.file)) for sample in samples if sample.file}
    used = {file.parts[0] for file in files if Path(os.path.abspath(folder / file)) in sample_files} or set(splits)
    return [
        LabelEntry(file.as_posix(), file.parts[1], str(folder / file))
        for file in files
        if len(file.parts) > 2 and file.parts[0] in used
    ]


def without_frames(samples: Sequence[Sample], warn: Warn) -> list[Sample]:
    """Leave out the frames of videos, for labels that describe one picture, as boxes and masks do."""
    videos = list(dict.fromkeys(each.file.name for each in samples if each.file and each.seconds is not None))
    others = [sample for sample in samples if sample.seconds is None]
    if videos and not any(sample.file for sample in others):
        raise OnnxportError(
            f"Boxes and masks are labels of pictures, and the samples are videos: {some_of(videos)}.",
            "Export the labelled frames from your labelling tool as pictures, and give those to --samples.",
        )
    if videos:
        warn(f"The frames of these videos have no labels, and do not count for accuracy: {some_of(videos)}.")
    return others


def _key(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


class SampleIndex:
    """Finds the samples that a label means. `base` is the folder that the labels' paths start from."""

    def __init__(self, samples: Sequence[Sample], base: Path) -> None:
        self._base = base
        self._by_name = {sample.name: sample for sample in samples}
        self._by_file: dict[Path, list[Sample]] = {}
        for sample in samples:
            if sample.file:
                self._by_file.setdefault(Path(os.path.abspath(sample.file)), []).append(sample)
        self._called: dict[str, set[Path]] = {}
        for file in self._by_file:
            for name in (file.name, file.stem):
                self._called.setdefault(_key(name), set()).add(file)
        self._folders = {file.parent for file in self._by_file}
        self._folder_names = {_key(folder.name) for folder in self._folders}

    def knows(self, name: str) -> bool:
        """Whether a sample has this name, or a file with its last part as name or stem."""
        return name in self._by_name or _key(_as_path(name).name) in self._called

    def original(self, name: str) -> str:
        """Return the name that a file had before a labelling tool stored it."""
        if self.knows(name):
            return name
        if found := _UPLOADED.fullmatch(name):
            return unquote((found[1] or "") + found[2])
        if found := _STORED.fullmatch(name):
            return unquote(found[1] or found[2])
        return name

    def dropped_zeros(self, names: Iterable[str]) -> str | None:
        """Return the next step, if one of the names is that of a sample without its leading zeros."""
        padded = {stem.lstrip("0"): stem for stem in self._called if re.fullmatch(r"0+[1-9]\d*", stem)}
        name = next((name for name in names if name in padded), None)
        if name is None:
            return None
        return (
            f"A sample is called {padded[name]}, and the table has {name}: a spreadsheet drops leading zeros. "
            f"Give that column the number format {'0' * len(padded[name])}, and save it again."
        )

    def find(self, entry: LabelEntry) -> tuple[list[Sample], float]:
        """Return the samples that a label means, and how many of their folders it names rightly. Raise if ambiguous."""
        path = _as_path(entry.file)
        own = Path(os.path.abspath(self._base / path))
        files = self._called.get(_key(path.name), set())
        if own in self._by_file:
            return self._by_file[own], math.inf
        if entry.file in self._by_name:
            return [self._by_name[entry.file]], math.inf
        shared = {file: _shared_folders(path, file) for file in files}
        best = max(shared.values(), default=0)
        found = sorted(file for file in files if shared[file] == best)
        if not found or (not best and _key(path.parent.name) in self._folder_names):
            return [], 0
        if len(found) > 1:
            raise OnnxportError(
                f"{entry.where}: {entry.file!r} could be {found[0]} or {found[1]}.",
                "Let the label name the folder and the suffix too.",
            )
        another_file = os.path.isfile(own) and own.stat().st_size != found[0].stat().st_size
        return ([], 0) if another_file else (self._by_file[found[0]], best)

    def exists(self, name: str) -> bool:
        """Whether the label is that of a real file, which is only not among the samples."""
        path = _as_path(name)
        return os.path.isfile(self._base / path) or (not path.parent.name and _key(path.name) in self._beside_samples)

    @cached_property
    def _beside_samples(self) -> set[str]:
        suffixes = {file.suffix.lower() for file in self._by_file}
        files = (file for folder in self._folders for file in folder.iterdir() if file.suffix.lower() in suffixes)
        return {_key(name) for file in files for name in (file.name, file.stem)}


def _as_path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/").replace("\0", ""))


def _shared_folders(named: PurePosixPath, file: Path) -> int:
    pairs = zip(reversed(named.parent.parts), reversed(file.parent.parts), strict=False)
    return sum(1 for _ in takewhile(lambda pair: _key(pair[0]) == _key(pair[1]), pairs))


def _refuse_other_split(table: Path, matches: list[tuple[LabelEntry, Path]]) -> None:
    """Raise if the table's name shows another split: train.csv means train/, even where test/ has the same names."""
    splits = splits_in(table.stem)
    if len(splits) != 1:
        return
    own_folders = [folder for folder in table.parent.iterdir() if splits_in(folder.name) == splits]
    for entry, file in matches:
        named = _as_path(entry.file)
        folders = Path(os.path.abspath(file)).parent.parts[-2:]
        file_splits = splits_in(" ".join(folders))
        if not file_splits or splits <= file_splits or file_splits & splits_in(str(named.parent)):
            continue
        for other in (folder / named.parent / file.name for folder in own_folders):
            if other.is_file() and other.read_bytes() != file.read_bytes():
                raise OnnxportError(
                    f"{entry.where}: by the table's name, this is the label of {other}, and the sample is {file}.",
                    "Give --labels the table of these samples. If this is it, let each row name the folder too.",
                )


def match_labels(
    entries: Sequence[LabelEntry],
    samples: Sequence[Sample],
    origin: Path,
    form: str,
    warn: Warn,
) -> dict[str, LabelEntry]:
    """Return the label of each sample, by its name. Raise for conflicts, and for labels of files that do not exist.

    `origin` is the file or folder that the entries were read from, and `form` says how it should be written.
    """
    if not entries:
        raise OnnxportError(f"{origin} holds no labels.", form)
    index = SampleIndex(samples, origin if origin.is_dir() else origin.parent)
    found = [(entry, *index.find(entry)) for entry in entries]
    if origin.is_file():
        _refuse_other_split(origin, [(entry, each.file) for entry, meant, _ in found for each in meant if each.file])
    best: dict[str, tuple[float, LabelEntry]] = {}
    unmatched = []
    for entry, meant, closeness in sorted(found, key=lambda each: -each[2]):
        for sample in meant:
            earlier_closeness, earlier = best.setdefault(sample.name, (closeness, entry))
            if earlier_closeness == closeness and earlier.value != entry.value:
                raise OnnxportError(
                    f"{entry.where}: {sample.name} already has another label, from {earlier.where}.",
                    "Give each sample one label.",
                )
        if not any(best[sample.name][0] == closeness for sample in meant):
            unmatched.append(entry)
    for entry in unmatched:
        if not best or not index.exists(entry.file):
            real = [sample.name for sample in samples if sample.file]
            raise OnnxportError(
                f"{entry.where}: no sample is called {entry.file[:200]!r}.",
                index.dropped_zeros([entry.file])
                or f"Correct or remove the label, or add its file to --samples. The samples are {some_of(real)}.",
            )
    if unmatched:
        warn(f"These files have labels, and are not among the samples: {some_of([each.file for each in unmatched])}.")
    if lacking := [sample.name for sample in samples if sample.file and sample.name not in best]:
        warn(f"These samples have no label, and do not count for accuracy: {some_of(lacking)}.")
    return {name: entry for name, (_, entry) in best.items()}
