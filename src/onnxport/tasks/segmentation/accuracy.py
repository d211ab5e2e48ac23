"""Mean IoU against a folder of masks, over all pixels, as MMSegmentation and scikit-learn compute it."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxport.core.messages import Warn, with_progress
from onnxport.core.panels import Colour
from onnxport.core.records import ClassScore, Metrics, SampleScore, Score
from onnxport.core.running import Sample
from onnxport.data.image import open_picture
from onnxport.data.listing import visible_files
from onnxport.errors import OnnxportError
from onnxport.labels.classes import class_name
from onnxport.labels.matching import LabelEntry, SampleIndex, match_labels, require_labels, without_frames
from onnxport.processing import Array
from onnxport.tasks.parts import MAX_WORST_SAMPLES, Metric
from onnxport.tasks.segmentation.outputs import class_count
from onnxport.tasks.segmentation.results import Segmented

_FORM = "Give a folder with one PNG for each picture, under the same name, whose values are class numbers."
_TO_NUMBERS = (
    "Save the masks as grey PNGs of class numbers. With Pillow and NumPy, and `colours` as the RGB of each class in "
    'order: hit = (np.array(Image.open(old).convert("RGB"))[:, :, None] == colours).all(3); '
    'Image.fromarray(np.where(hit.any(2), hit.argmax(2), 255).astype("uint8")).save(new)'
)
_IGNORED = 255
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
_MASK_ENDING = re.compile(r"[._-](mask|label|seg|gt)s?$", re.IGNORECASE)


@dataclass(frozen=True)
class MaskFile:
    """A label: the file of a mask, and whether its white stands for class 1."""

    path: Path
    white_is_one: bool


@dataclass(frozen=True)
class Overlap:
    """Pixels of each class: in the labels, in the answer, and in both."""

    true: Counter[int]
    predicted: Counter[int]
    both: Counter[int]

    def ious(self) -> dict[int, float]:
        union = self.true + self.predicted - self.both
        return {label: self.both[label] / pixels for label, pixels in union.items()}

    def mean_iou(self) -> float:
        return float(np.mean(list(self.ious().values()) or 1))


def _counted(labels: Array) -> Counter[int]:
    return Counter({label: count for label, count in enumerate(np.bincount(labels).tolist()) if count})


def _voc_colour(label: int) -> Colour:
    """Return a class's colour in Pascal VOC, which deals the bits of its number out to red, green and blue."""
    red, green, blue = (sum((label >> (3 * bit + part) & 1) << (7 - bit) for bit in range(3)) for part in range(3))
    return red, green, blue


class MeanIoU(Metric[MaskFile, Overlap, Segmented]):
    name = "miou"
    title = "mean IoU"

    @property
    def _classes(self) -> int | None:
        return class_count(self.port) or len(self.port.classes or ()) or None

    def read_labels(self, path: Path, samples: Sequence[Sample], warn: Warn) -> dict[str, MaskFile]:
        require_labels(path)
        if not path.is_dir():
            raise OnnxportError(f"--labels {path} is not a folder.", _FORM)
        samples = without_frames(samples, warn)
        index = SampleIndex(samples, path)
        entries = []
        for file in visible_files(path):
            if file.suffix.lower() != ".png":
                continue
            stem = file.relative_to(path).with_suffix("").as_posix()
            entries.append(LabelEntry(stem if index.knows(stem) else _MASK_ENDING.sub("", stem), str(file), str(file)))
        if not entries and any(file.suffix.lower() in (".jpg", ".jpeg") for file in visible_files(path)):
            raise OnnxportError(
                f"{path} holds JPEG files and no PNG. JPEG changes the values of pixels, so it cannot hold a mask.",
                "Export the masks again from your labelling tool, as PNG. Converting these files keeps their errors.",
            )
        files = {name: Path(each.value) for name, each in match_labels(entries, samples, path, _FORM, warn).items()}
        for sample in samples:
            if sample.file and sample.name in files and sample.file.samefile(files[sample.name]):
                raise OnnxportError(f"{sample.file} is both a sample and a mask.", "Keep them in folders of their own.")

        seen: set[int] = set()
        one_bit: set[Path] = set()
        first_uses: dict[Colour, tuple[int, Path]] = {}
        for file in with_progress("Reading the masks", list(files.values())):
            mask, indices = self._read(file)
            for colour, label in indices.items():
                earlier, other = first_uses.setdefault(colour, (label, file))
                if earlier != label:
                    raise OnnxportError(
                        f"The colour {colour} has the palette index {earlier} in {other} and {label} in {file}, "
                        "so the indices are not class numbers.",
                        _TO_NUMBERS,
                    )
            if mask.dtype == bool:  # It has no value for pixels that do not count, and its white is 1 already.
                one_bit.add(file)
                continue
            labels = set(_counted(mask.ravel()))
            if unknown := [label for label in labels - {_IGNORED} if self._classes and label >= self._classes]:
                raise OnnxportError(
                    f"{file} has the value {min(unknown)}, and the model has {self._classes} classes.",
                    f"Save class numbers from 0, with {_IGNORED} for pixels that do not count.",
                )
            seen |= labels
        white_is_one = seen == {0, _IGNORED} and not self._has_class_255
        if white_is_one and (self._classes or 0) > 2:
            raise OnnxportError(
                f"The masks in {path} are black and white, and the model has {self._classes} classes, "
                "so it is unclear which class is white.",
                f"Save white as the number of its class. If {_IGNORED} marks pixels that do not count, "
                "add a picture whose mask has a class other than 0.",
            )
        if white_is_one:
            warn("The masks are black and white, so white is assumed to be class 1.")
        elif seen == {_IGNORED} and not self._has_class_255:
            raise OnnxportError(f"Every pixel of the masks in {path} is {_IGNORED}, which does not count.", _FORM)
        return {name: MaskFile(file, white_is_one and file not in one_bit) for name, file in files.items()}

    @property
    def _has_class_255(self) -> bool:
        return (self._classes or 0) > _IGNORED

    def _read(self, file: Path) -> tuple[Array, dict[Colour, int]]:
        """Return the class of each pixel. Where those are palette indices, also return the index of each colour."""
        try:
            with open_picture(file, ["PNG"]) as image:
                values = np.asarray(image)
                palette = image.getpalette() if image.mode == "P" else None
        except (OSError, ValueError, SyntaxError) as error:
            raise OnnxportError(f"{file} cannot be read as a PNG: {error}.", _FORM) from None
        if palette:
            return self._from_palette(values, list(zip(palette[::3], palette[1::3], palette[2::3], strict=True)), file)
        return self._from_pixels(values, file), {}

    def _from_palette(self, indices: Array, palette: list[Colour], file: Path) -> tuple[Array, dict[Colour, int]]:
        """Return the classes and the index of each colour in a PNG with a palette. Raise if that was reordered."""
        used = {at: palette[at] for at in _counted(indices.ravel()) if at < len(palette)}
        count = self._classes or len(palette)
        is_grey = all(red == green == blue and (red < count or red == _IGNORED) for red, green, blue in used.values())
        if is_grey and any(colour not in (_BLACK, _WHITE) for colour in used.values()):
            return np.array([red for red, _, _ in palette], np.uint8).take(indices, mode="clip"), {}
        known = list(self.port.palette or map(_voc_colour, range(min(count, _IGNORED))))
        # Unused places of a palette are black, so black alone shows nothing.
        colours = set(used.values()) - {_BLACK}
        is_moved = any(colour in colours and known[at : at + 1] != [colour] for at, colour in used.items())
        if (is_moved and colours <= set(known)) or palette == [_WHITE, _BLACK]:
            raise OnnxportError(
                f"{file}: its palette is in an unusual order, so its indices and its colours mean different classes.",
                _TO_NUMBERS,
            )
        uses = Counter(palette[:count])
        return indices, {colour: at for at, colour in used.items() if at < count and uses[colour] == 1}

    def _from_pixels(self, values: Array, file: Path) -> Array:
        """Return the class of each pixel of a grey PNG, or of one in the colours of the model's palette."""
        if values.ndim == 2:
            return values
        if values.shape[2] == 2:  # Grey, with alpha.
            return values[..., 0]
        found, places = np.unique(values[..., :3] @ (1 << 16, 1 << 8, 1), return_inverse=True)
        used = [(code >> 16, code >> 8 & 255, code & 255) for code in found.tolist()]
        palette = self.port.palette or []
        if all(colour in palette for colour in used) and any(len(set(colour)) > 1 for colour in used):
            return np.array([palette.index(colour) for colour in used])[places.reshape(values.shape[:2])]
        if unknown := [colour for colour in used if len(set(colour)) > 1 and colour not in palette]:
            raise OnnxportError(f"{file} has the colour {unknown[0]}, and no class of the model has it.", _TO_NUMBERS)
        if any(len(set(colour)) > 1 for colour in used):
            raise OnnxportError(f"{file} mixes class colours with grey values that belong to no class.", _TO_NUMBERS)
        return values[..., 0]

    def grade(self, label: MaskFile, result: Segmented) -> Overlap:
        true = self._read(label.path)[0]
        predicted = result.mask
        assert predicted is not None
        if true.shape != predicted.shape:
            raise OnnxportError(
                "{} is {}x{}, and {} is {}x{} (height x width).".format(
                    label.path, *true.shape, result.name, *predicted.shape
                ),
                "Give each mask the size of its picture.",
            )
        if label.white_is_one or true.dtype == bool:
            true = (true != 0).astype(np.uint8)
        counts = (true != _IGNORED) | self._has_class_255
        true, predicted = true[counts], predicted[counts]
        return Overlap(_counted(true), _counted(predicted), _counted(true[true == predicted]))

    def score(self, grades: Mapping[str, Overlap]) -> Score:
        total = Overlap(Counter(), Counter(), Counter())
        pictures = Counter[int]()
        for grade in grades.values():
            total.true.update(grade.true)
            total.predicted.update(grade.predicted)
            total.both.update(grade.both)
            pictures.update(grade.true.keys())
        ious = total.ious()
        pixels = total.true.total() or 1
        by_chance = {label: total.true[label] * total.predicted[label] / pixels for label in ious}
        chances = [both / (total.true[label] + total.predicted[label] - both) for label, both in by_chance.items()]
        classes = [
            ClassScore(name=class_name(at, self.port), value=iou, samples=pictures[at]) for at, iou in ious.items()
        ]
        worst = sorted(grades.items(), key=lambda each: each[1].mean_iou())[:MAX_WORST_SAMPLES]
        metrics = Metrics.of(
            chance=np.mean(chances) if len(total.true) > 1 else 0,
            pixel_accuracy=total.both.total() / pixels,
            classes=sorted(classes, key=lambda each: (each.value, -each.samples)),
            worst_samples=[self._sample_score(name, grade) for name, grade in worst if grade.mean_iou() < 1],
        )
        return Score(metric=self.name, value=total.mean_iou(), samples=len(grades), metrics=metrics)

    def resampling(self, grades: Mapping[str, Overlap]) -> Callable[[Array], Array]:
        unions = [each.true + each.predicted - each.both for each in grades.values()]
        labels = sorted({label for each in unions for label in each})
        either = np.array([[each[label] for label in labels] for each in unions], np.float64)
        both = np.array([[each.both[label] for label in labels] for each in grades.values()], np.float64)

        def mean_iou(counts: Array) -> Array:
            pixels = counts @ either
            return np.asarray((counts @ both / np.maximum(pixels, 1)).sum(1) / np.maximum((pixels > 0).sum(1), 1))

        return mean_iou

    def _sample_score(self, name: str, grade: Overlap) -> SampleScore:
        expected, predicted = (
            ", ".join(f"{class_name(label, self.port)} {n / side.total():.0%}" for label, n in side.most_common(3))
            for side in (grade.true, grade.predicted)
        )
        return SampleScore(sample=name, value=grade.mean_iou(), expected=expected, predicted=predicted)
