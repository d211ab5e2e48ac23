"""Data sets that come divided: Ultralytics' data.yaml, and folders called train, val or test."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.data.image import image_suffixes
from onnxport.data.listing import locate, visible_files
from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text, record_file
from onnxport.formats.yaml_files import read_yaml
from onnxport.processing import Array

_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_SPLITS = _SPLIT_KEYS | {"training": "train", "testing": "test"}
_YAML_SUFFIXES = (".yaml", ".yml")
_CLASS_FILES = ("classes.txt", "_darknet.labels", "data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
_LABEL_FOLDERS = ("labels", "images", "obj_train_data", "obj_valid_data", "obj_validation_data", "obj_test_data")
_YAML_LEVELS = 4
"""From project/datasets/pets/labels/val up to project."""
_FORM = "A data set's YAML file has lines such as `train: images/train` and `val: images/val`."


def split_called(name: str) -> str | None:
    """The split that a folder of this name is: train, val or test."""
    return _SPLITS.get(name.lower())


def splits_in(name: str) -> set[str]:
    """The splits that the words of a name mention, as in train_labels or val2017."""
    return {split for word in re.findall("[A-Za-z]+", name) if (split := split_called(word))}


def is_data_yaml(path: Path) -> bool:
    return path.suffix.lower() in _YAML_SUFFIXES and path.is_file()


def data_yaml_among(samples: Sequence[Path]) -> Path | None:
    """Return the data.yaml among the paths of --samples, if there is one. It must be the only path."""
    found = next(filter(is_data_yaml, samples), None)
    if found and len(samples) > 1:
        raise OnnxportError(
            f"{found} is a data set with labels of its own, so it cannot be mixed with other --samples.",
            "Give it alone. Its `val` may be a list of folders, and --calibration takes other samples.",
        )
    return found


@dataclass(frozen=True)
class DataYaml:
    """An Ultralytics data.yaml.

    Only its paths and the form of its labels are read. A `download` script is never run.
    """

    file: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> "DataYaml":
        content = read_yaml(file, as_text=True, hint=_FORM)
        if not isinstance(content, dict):
            raise OnnxportError(f"{file} does not describe a data set.", _FORM)
        keys = {str(key).lower(): value for key, value in content.items()}
        return cls(file, {key: value for key, value in keys.items() if value not in ("", "null", "~", [])})

    @property
    def has_names(self) -> bool:
        return "names" in self.content

    @property
    def keypoint_shape(self) -> tuple[int, int] | None:
        """How many keypoints follow each box, and how many numbers each has."""
        match self.content.get("kpt_shape"):
            case None:
                return None
            case [str(count), "2" | "3" as width] if count.isdecimal() and len(count) < 9:
                return int(count), int(width)
        raise OnnxportError(f"{self.file}: kpt_shape is not a count and 2 or 3.", "Write it as kpt_shape: [17, 3]")

    def keypoint_sigmas(self, count: int) -> Array | None:
        """Return how far each of the `count` keypoints may stray in COCO's measure, if the file says."""
        if (given := self.content.get("kpt_oks_sigmas")) is None:
            return None
        with suppress(ValueError, TypeError):
            sigmas = np.array(given, float).ravel()
            if len(sigmas) == count and (sigmas > 0).all():
                return sigmas
        raise OnnxportError(
            f"{self.file}: kpt_oks_sigmas is not {count} numbers above 0.", "Give one for each keypoint."
        )

    def train_pictures(self) -> list[Path]:
        """Return the pictures of `train`, or an empty list if the file has no `train`."""
        return self._pictures("train") if self._entries("train") else []

    def test_pictures(self) -> tuple[list[Path], list[Path]]:
        """Return the pictures of `val` that are not in `train`, and those that are, themselves or as a copy."""
        if not self._entries("val"):
            raise OnnxportError(f"{self.file} has no `val`, which names the pictures for the test.", _FORM)
        pictures = self._pictures("val")
        seen = self.in_train(pictures)
        if len(seen) == len(pictures):
            raise OnnxportError(
                f"{self.file}: every picture of `val` is also in `train`, so none is left for a fair test.",
                f"Give `val` other pictures. To score these anyway, give their folder to --samples, "
                f"with --labels {self.file}",
            )
        return [each for each in pictures if each not in seen], [each for each in pictures if each in seen]

    def in_train(self, files: Sequence[Path]) -> set[Path]:
        """Return the files that have the same content as a picture of `train`."""
        return _copies(files, self._pictures("train", required=False))

    def leads_to(self, pictures: Sequence[Path]) -> bool:
        """Whether one of its splits holds one of the pictures."""
        held: set[Path] = set()
        for split in ("train", "val", "test"):
            for entry in self._entries(split):
                place = self._place_of(entry, split)
                if place is None:
                    continue
                if place.suffix.lower() == ".txt":
                    held.update(_listed(place, required=False))
                else:
                    held.add(place)
        held = {place.resolve() for place in held}
        places = (picture.parent.resolve() / picture.name for picture in pictures)
        return any(not held.isdisjoint((place, *place.parents)) for place in places)

    def _entries(self, split: str) -> list[str]:
        entries = []
        for key, value in self.content.items():
            if _SPLIT_KEYS.get(key) == split:
                entries += value if isinstance(value, list) else [value]
        if not all(isinstance(entry, str) and entry for entry in entries):
            raise OnnxportError(f"{self.file}: `{split}` is not a path or a list of paths.", _FORM)
        return entries

    def _pictures(self, split: str, *, required: bool = True) -> list[Path]:
        """List the pictures of a split. Without `required`, those that are missing are left out, and are no error."""
        files: list[Path] = []
        for entry in self._entries(split):
            place = self._place_of(entry, split)
            if place is None:
                if required:
                    raise self._missing(entry, split)
            elif place.is_dir():
                files += visible_files(place)
            elif place.suffix.lower() == ".txt":
                files += _listed(place, required=required)
            else:
                files.append(place)
        # Label files may lie among the pictures, and so may the .npy copies that Ultralytics caches.
        suffixes = set(image_suffixes())
        pictures = [file for file in dict.fromkeys(files) if file.suffix.lower() in suffixes]
        if required and not pictures:
            raise OnnxportError(
                f"{self.file}: `{split}` holds no pictures.",
                "Let it name a folder of pictures, or a .txt list of them.",
            )
        return pictures

    def _place_of(self, entry: str, split: str) -> Path | None:
        """Find the file or folder that an entry of a split names. Return None if it does not exist."""
        entry = entry.replace("\\", "/")
        # The folder of the file comes last, for a data set that has moved since `path` was written.
        for roots in (self._stated_roots(), [self.file.parent]):
            # Roboflow writes ../train/images for a folder that lies beside the file.
            places = [root / name for root in roots for name in (entry, entry.removeprefix("../"))]
            found = {os.path.realpath(place): place for place in places if os.path.exists(place)}
            if len(found) > 1:
                raise OnnxportError(
                    f"{self.file}: `{split}` could be {' or '.join(found)}.", "Write its absolute path there."
                )
            if found:
                return Path(os.path.normpath(next(iter(found.values()))))
        return None

    def _stated_roots(self) -> list[Path]:
        """Return the folders that `path` may mean.

        Ultralytics starts a relative `path` from the working folder or its datasets/, and people from the file.
        """
        stated = self.content.get("path")
        own = self.file.parent
        if stated is None:
            return []
        if not isinstance(stated, str):
            raise OnnxportError(f"{self.file}: `path` is not the path of a folder.", "Correct or remove it.")
        path = os.path.expanduser(stated.replace("\\", "/"))
        return [base / path for base in (own, Path(), own / "datasets", Path("datasets"), Path("../datasets"))]

    def _missing(self, entry: str, split: str) -> OnnxportError:
        step = "Set `path` in it to the data set's folder, and write the splits relative to that."
        if "download" in self.content:
            step += " Its `download` is not run, so fetch the pictures yourself."
        if split == "train":
            step += " Or give other pictures to --calibration."
        return OnnxportError(f"{self.file}: `{split}` names {entry[:200]!r}, which was not found.", step)


def _listed(listing: Path, *, required: bool) -> list[Path]:
    """Return the files that a .txt list names. With `required`, a missing one is an error."""
    files = []
    for number, line in enumerate(map(str.strip, read_text(listing).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if file := locate(line, listing):
            files.append(file)
        elif required:
            raise OnnxportError(
                f"{listing}, line {number}: there is no file {line[:200]!r}.",
                "Write the paths relative to the list, or let the YAML file name the folder of the pictures.",
            )
    return files


def _copies(files: Sequence[Path], others: Sequence[Path]) -> set[Path]:
    """Return the `files` that have the content of one of `others`. Only files of equal size are read."""
    sizes = {file: file.stat().st_size for file in files if file.is_file()}
    other_sizes = {file: file.stat().st_size for file in others if file.is_file()}
    shared = set(sizes.values()) & set(other_sizes.values())
    known = {record_file(file).sha256 for file, size in other_sizes.items() if size in shared}
    return {file for file, size in sizes.items() if size in shared and record_file(file).sha256 in known}


@dataclass(frozen=True)
class SplitFolders:
    train: list[Path]
    test: list[Path]
    """Those called val, valid or validation, or else the one called test."""


def split_folders(folder: Path) -> SplitFolders | None:
    """Return the splits of a folder if it, or its images/, holds train/ and a folder for the test."""
    for parent in filter(os.path.isdir, (folder, folder / "images")):
        found: dict[str, list[Path]] = {"train": [], "val": [], "test": []}
        for child in sorted(parent.iterdir()):
            if (split := split_called(child.name)) and child.is_dir():
                found[split].append(child)
        test = found["val"] or found["test"]
        if found["train"] and test:
            return SplitFolders(found["train"], test)
    return None


def without_training_folders(paths: Sequence[Path]) -> list[Path]:
    """The paths, with each folder of splits replaced by its part for the test."""
    kept = []
    for path in paths:
        splits = split_folders(path)
        kept += splits.test if splits else [path]
    return kept


def training_part(path: Path) -> list[Path]:
    """The pictures or folders that a data set trains on. Empty for any other path."""
    if is_data_yaml(path):
        return DataYaml.read(path).train_pictures()
    splits = split_folders(path)
    return splits.train if splits else []


def label_file_of(picture: Path) -> Path | None:
    """Find a picture's YOLO text file: with `labels` for the last `images` in its path, or else beside it."""
    for path in (Path(os.path.abspath(picture)), picture.parent.resolve() / picture.name):
        before, found, after = path.as_posix().rpartition("/images/")
        places = [Path(f"{before}/labels/{after}"), path] if found else [path]
        for place in places:
            if (text := place.with_suffix(".txt")).is_file():
                return text
    return None


def is_class_file(file: Path) -> bool:
    return file.name.lower() in _CLASS_FILES or file.suffix.lower() == ".names"


def class_files_for(folder: Path, pictures: Sequence[Path], root: Path | None = None) -> list[Path]:
    """The files that name the classes of the YOLO labels in `folder`, which are those of `pictures`.

    The search goes up as far as `root`. Beyond that, it only leaves a part of the data set: a folder such as labels/
    or val/, or one beside the pictures. A YAML file of any name counts if it leads to the pictures.
    """
    found: list[Path] = []
    folder, top = Path(os.path.abspath(folder)), Path(os.path.abspath(root or folder))
    picture_folders = {Path(os.path.abspath(picture)).parent for picture in pictures}
    for place in (folder, *folder.parents):
        found += sorted(file for file in place.iterdir() if is_class_file(file) and file.is_file())
        is_part = split_called(place.name) or place.name.lower() in _LABEL_FOLDERS
        is_in_labels = place.parent.name.lower() in _LABEL_FOLDERS
        is_beside_pictures = any(each != place and place.parent in (each, each.parent) for each in picture_folders)
        if not (top in place.parents or is_part or is_in_labels or is_beside_pictures):
            break
    for place in (folder, *folder.parents[:_YAML_LEVELS]):
        for file in sorted(filter(is_data_yaml, place.glob("*.[yY]*"))):
            with suppress(OnnxportError, OSError):  # Most YAML files are not data sets.
                if file not in found and DataYaml.read(file).leads_to(pictures):
                    found.append(file)
    return found


def files_that_affect_labels(labels: Path, pictures: Sequence[Path]) -> list[Path]:
    """The files outside --labels that can decide what it says of these pictures."""
    if labels.is_dir():
        return [file for file in class_files_for(labels, pictures) if file.parent != Path(os.path.abspath(labels))]
    if not is_data_yaml(labels):
        return []
    texts = list(filter(None, map(label_file_of, pictures)))
    folders = sorted({text.parent for text in texts})
    return texts + [file for folder in folders for file in class_files_for(folder, pictures)]
