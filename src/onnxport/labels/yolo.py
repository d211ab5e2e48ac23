"""YOLO's and DOTA's labels: finding each picture's text file, and reading all their lines in one form."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from onnxport.core.messages import Warn, some_of
from onnxport.core.running import Sample
from onnxport.data.datasets import DataYaml, class_files_for, is_class_file, is_data_yaml, label_file_of, split_called
from onnxport.data.image import picture_size
from onnxport.data.listing import visible_files
from onnxport.errors import OnnxportError
from onnxport.labels.boxes import (
    ModelClasses,
    TrueBoxes,
    TrueKeypoints,
    Wanted,
    are_probably_corners,
    overruns,
    require_pixels,
)
from onnxport.labels.classes import read_classes, spelling
from onnxport.labels.matching import LabelEntry, SampleIndex
from onnxport.labels.yolo_lines import (
    DOTA_FORM,
    LINE_FORM,
    OUTLINE_FORMS,
    Line,
    box_around,
    box_of,
    keypoints_of,
    outline_of,
    read_lines,
    require_keypoints,
)
from onnxport.processing import Array
from onnxport.processing.decoders import corners

_STATE_THE_FORM = (
    "Give --labels a data.yaml. With a line such as `kpt_shape: [17, 2]` they are keypoints, and without it outlines."
)


@dataclass(frozen=True)
class _Legend:
    """What the data set says of the label files in one folder."""

    names: list[str] | None
    names_file: Path | None
    data_set: DataYaml | None


def read_yolo(
    path: Path, samples: Sequence[Sample], classes: ModelClasses, wanted: Wanted, warn: Warn
) -> dict[str, TrueBoxes]:
    """Read the boxes of the samples, by their names. `path` is a folder of text files, or their data set's YAML."""
    files = _in_folder(path, samples) if path.is_dir() else _beside_pictures(path, samples)
    lacking = [sample.name for sample in samples if sample.file and sample.name not in files]
    if lacking:
        warn(f"These pictures have no label file, which in YOLO's format means no objects: {some_of(lacking)}.")
    lines = {name: list(read_lines(file)) for name, file in files.items()}
    every_line = [line for each in lines.values() for line in each]
    in_pixels = _are_dota(every_line)
    long_lines = [line for line in every_line if len(line.values) > 5]
    _refuse_score_first([line for line in every_line if len(line.values) == 5], path)
    pictures = [sample.file for sample in samples if sample.file]
    legend_of = cache(lambda folder: _legend(folder, path, pictures))
    has_keypoints = cache(lambda is_described: _are_keypoints(long_lines, is_described=is_described))
    keypoint_width = cache(lambda: _keypoint_width(long_lines, wanted.keypoints, path))

    labels = {}
    for name in (*lacking, *files):
        legend = legend_of(files[name].parent) if name in files else _Legend(None, None, None)
        data_set, own = legend.data_set, lines.get(name, [])
        shape = data_set.keypoint_shape if data_set and not in_pixels else None
        keypoints = None
        if wanted.part == "keypoints":
            shape = shape or (wanted.keypoints, keypoint_width() if own else 3)
            keypoints = _true_keypoints(own, shape, wanted.keypoints, data_set)
        rows, outlines = [], []
        for line in own:
            if shape:
                require_keypoints(line, *shape)
            is_plain = shape or len(line.values) <= 5
            is_outline = not is_plain and (in_pixels or wanted.part == "corners" or not has_keypoints(bool(data_set)))
            if wanted.part in OUTLINE_FORMS:
                outlines.append(outline_of(line, wanted.part, is_outline=is_outline))
                box = box_around(outlines[-1].polygons[0])
            else:
                box = box_around(line.values) if in_pixels else box_of(line, is_outline=is_outline)
            rows.append([*box, line.is_difficult, _class_of(line, legend, classes)])
        labels[name] = TrueBoxes(np.array(rows).reshape(-1, 6), in_pixels, keypoints, outlines)
    _refuse_corners([line for line in every_line if len(line.values) <= 5], path)
    if in_pixels:
        _require_dota_sizes(labels, samples, path)
    return labels


def _beside_pictures(path: Path, samples: Sequence[Sample]) -> dict[str, Path]:
    """Return each sample's text file in the folder labels/ beside its images/."""
    files = {sample.name: text for sample in samples if sample.file and (text := label_file_of(sample.file))}
    if not files:
        raise OnnxportError(
            f"{path} describes a data set, and no sample has a label file in a folder labels/ beside its images/.",
            "Give --labels the folder with the text files.",
        )
    return files


def _in_folder(folder: Path, samples: Sequence[Sample]) -> dict[str, Path]:
    """Return each sample's text file in `folder`, which may also hold those of other pictures under the same names."""
    texts = [file for file in visible_files(folder) if file.suffix.lower() == ".txt" and not is_class_file(file)]
    by_path = {Path(os.path.abspath(file)): file for file in texts}
    files = {}
    for sample in samples:
        if sample.file and (text := label_file_of(sample.file)) in by_path:
            files[sample.name] = by_path[text]
    taken = set(files.values())
    index = SampleIndex(samples, folder)
    candidates: dict[str, list[tuple[float, Path]]] = {}
    for file in texts:
        if file in taken:
            continue
        relative = file.relative_to(folder)
        stem = index.original(relative.with_suffix("").as_posix())
        meant, closeness = index.find(LabelEntry(stem, "", str(file)))
        for sample in meant:
            if sample.file and sample.name not in files and not _in_other_splits(relative, sample.file):
                candidates.setdefault(sample.name, []).append((closeness, file))
    for name, found in candidates.items():
        best = max(closeness for closeness, _ in found)
        first, *others = [file for closeness, file in found if closeness == best]
        if others:
            raise OnnxportError(
                f"The labels of {name} could be {first} or {others[0]}.",
                "Give --labels the folder that holds only the labels of these pictures.",
            )
        files[name] = first
    return files


def _in_other_splits(label: Path, picture: Path) -> bool:
    """Whether the label is in train/ and the picture in val/, or the like."""
    label_splits, picture_splits = (
        {split for part in folder.parts[-2:] if (split := split_called(part))}
        for folder in (label.parent, Path(os.path.abspath(picture)).parent)
    )
    return bool(label_splits and picture_splits) and label_splits.isdisjoint(picture_splits)


def _legend(folder: Path, labels: Path, pictures: Sequence[Path]) -> _Legend:
    """Read the class names for `folder`: from the YAML that --labels names, or else from files that must agree."""
    files = class_files_for(folder, pictures, labels if labels.is_dir() else None)
    given = [labels] if is_data_yaml(labels) else []
    data_sets = {file: DataYaml.read(file) for file in (*given, *files) if is_data_yaml(file)}
    data_set = next(iter(data_sets.values()), None)
    if given and data_sets[labels].has_names:
        return _Legend(read_classes(labels), labels, data_set)
    files = [file for file in files if file not in data_sets or data_sets[file].has_names]
    if not files:
        return _Legend(None, None, data_set)
    names = read_classes(files[0])
    for other in files[1:]:
        if list(map(spelling, read_classes(other))) != list(map(spelling, names)):
            raise OnnxportError(
                f"{files[0]} and {other} name different classes.",
                "Remove the one that the labels were not written for.",
            )
    return _Legend(names, files[0], data_set)


def _are_dota(lines: list[Line]) -> bool:
    if other := next((line for line in lines if line.is_dota != lines[0].is_dota), None):
        raise OnnxportError(
            f"{lines[0].where} and {other.where}: only one of these is in DOTA's format.",
            f"Use one format for all. In DOTA's: {DOTA_FORM}",
        )
    return bool(lines) and lines[0].is_dota


def _require_dota_sizes(labels: dict[str, TrueBoxes], samples: Sequence[Sample], path: Path) -> None:
    """Raise if the corners are not pixels of these pictures, as where only the pictures were cut into tiles."""
    boxes, sizes = [], []
    for sample in samples:
        if sample.file and (size := picture_size(sample.file)):
            boxes += labels[sample.name].rows[:, :4].tolist()
            sizes += [[size.width, size.height] * 2] * len(labels[sample.name].rows)
    if boxes:
        require_pixels(np.array(boxes), np.array(sizes), path, DOTA_FORM)


def _keypoint_width(lines: list[Line], count: int, origin: Path) -> int:
    """Return whether each of the model's `count` keypoints has 2 or 3 numbers in these long lines."""
    if not lines:
        raise OnnxportError(
            f"{origin} has only boxes, and no keypoints.", "Give the labels that the model was trained for."
        )
    length = len(lines[0].values)
    widths = [width for width in (3, 2) if length - 4 - count * width in (0, 1)]
    if not widths:
        raise OnnxportError(
            f"{lines[0].where}: it has {length} numbers after the class, and a box with the model's {count} keypoints "
            f"has {4 + 3 * count}, or {4 + 2 * count} without visibilities.",
            "Give the labels that the model was trained for.",
        )
    if np.mean([_fits_as_keypoints(line.values, widths[0]) for line in lines]) < 0.5:
        raise OnnxportError(
            f"{origin}: most lines are not a box with {count} keypoints inside it.",
            "Keypoints run from 0 to 1, as the box does. "
            f"If these do, give --labels a data.yaml with the line `kpt_shape: [{count}, {widths[0]}]`.",
        )
    return widths[0]


def _true_keypoints(lines: list[Line], shape: tuple[int, int], count: int, data_set: DataYaml | None) -> TrueKeypoints:
    """`shape` is that of the lines' keypoints, and `count` is how many the model has."""
    if data_set and shape[0] != count:
        raise OnnxportError(
            f"{data_set.file} has {shape[0]} keypoints, and the model has {count}.",
            "Give the labels that the model was trained for.",
        )
    points = np.array([keypoints_of(line, *shape) for line in lines]).reshape(len(lines), count, 3)
    return TrueKeypoints(points, np.zeros(len(lines)), data_set.keypoint_sigmas(count) if data_set else None)


def _are_keypoints(lines: list[Line], *, is_described: bool) -> bool:
    """Whether these long lines are boxes with keypoints, and not outlines.

    `is_described` says that the data set has a YAML file, and that this has no kpt_shape.
    """
    if all(len(line.values) % 3 == 1 and np.isin(line.values[6::3], (0, 1, 2)).all() for line in lines):
        return True  # Every third number is a visibility.
    length = len(lines[0].values)
    if any(len(line.values) != length for line in lines) or (is_described and length % 2 == 0):
        return False
    # Up to one more number may follow the keypoints: a score.
    widths = [width for width in (2, 3) if (length - 4) % width < 2 and length - 4 >= width]
    if not any(np.mean([_fits_as_keypoints(line.values, width) for line in lines]) >= 0.75 for width in widths):
        return False
    if length % 3 == 1 and length % 2:  # No outline has an odd count.
        return True
    raise OnnxportError(f"{lines[0].where}: this could be an outline, or a box with keypoints.", _STATE_THE_FORM)


def _fits_as_keypoints(values: Array, width: int) -> bool:
    """Whether the first four numbers are a box inside the picture that holds most of the points after them."""
    count = (len(values) - 4) // width
    points = values[4 : 4 + count * width].reshape(count, width)[:, :2]
    points = points[(points > 0).any(1)]  # A keypoint that is not labelled lies at 0 or -1.
    inside = (np.abs(points - values[:2]) <= 0.6 * values[2:4]).all(1)
    return bool(2 * inside.sum() >= len(points)) and not overruns(corners(values[:2], values[2:4])[None])[0]


def _class_of(line: Line, legend: _Legend, classes: ModelClasses) -> int:
    if line.is_dota:
        return _dota_class(line, legend, classes)
    try:
        number = float(line.label)
    except ValueError:
        return classes.called(line.label, line.where)
    if not number.is_integer() or not 0 <= number < 1e9:
        raise OnnxportError(f"{line.where}: {line.label[:100]} is not a class number.", LINE_FORM)
    if legend.names is None or legend.names_file is None:
        return classes.numbered(int(number), line.where)
    if number >= len(legend.names):
        raise OnnxportError(
            f"{line.where}: there is no class {int(number)}.",
            f"The classes in {legend.names_file} count from 0 to {len(legend.names) - 1}.",
        )
    return classes.listed(legend.names, int(number), legend.names_file, line.where)


def _dota_class(line: Line, legend: _Legend, classes: ModelClasses) -> int:
    """DOTA writes small-vehicle, and Ultralytics' models have small vehicle."""
    own = classes.port.classes
    names = own or legend.names or []
    keys = [spelling(name.replace("-", " ")) for name in (*names, line.label)]
    if keys.count(keys[-1]) != 2:
        return classes.called(line.label, line.where)
    position = keys.index(keys[-1])
    return position if own or not legend.names_file else classes.listed(names, position, legend.names_file, line.where)


def _refuse_score_first(lines: list[Line], origin: Path) -> None:
    """Raise if lines with five numbers after the class seem to have the score first, and not last."""
    if not lines:
        return
    values = np.array([line.values for line in lines])
    as_written, shifted = (overruns(corners(values[:, at : at + 2], values[:, at + 2 : at + 4])) for at in (0, 1))
    if as_written.mean() >= 0.1 and not shifted.any():
        raise OnnxportError(
            f"{origin}: {as_written.sum():,} of {len(lines):,} boxes extend outside their pictures, so the number "
            "after the class is probably a score.",
            f"Remove it, or move it to the end. {LINE_FORM}",
        )


def _refuse_corners(lines: list[Line], origin: Path) -> None:
    """Raise if the numbers seem to be corners, and not a centre and a size."""
    written = np.array([line.values[:4] for line in lines]).reshape(-1, 4)
    boxes = corners(written[:, :2], written[:, 2:])
    if are_probably_corners(written, boxes):
        raise OnnxportError(
            f"{origin}: {overruns(boxes).sum():,} of {len(boxes):,} boxes extend outside their pictures, so the "
            "numbers are probably corners: x1, y1, x2, y2.",
            LINE_FORM,
        )
