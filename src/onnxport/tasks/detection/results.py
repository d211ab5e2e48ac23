"""A detector's boxes: as `run` prints, draws and writes them, and as a generated program prints them."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from onnxport.core.panels import Colour
from onnxport.core.running import Run
from onnxport.labels.classes import class_name
from onnxport.processing import Array, Tensors
from onnxport.processing.regions import step_for_boxes
from onnxport.program.answers import answer_of
from onnxport.program.ports import Interface, Output
from onnxport.tasks.drawing import colour_of
from onnxport.tasks.parts import class_title
from onnxport.tasks.results import Json, Result, ResultFile, Summary, class_entry, first_few, require_one_picture

_MAX_LINES = 20


@dataclass(frozen=True)
class Canvas:
    """A picture to draw on. Its methods take places in the pixels of the picture that was given."""

    image: Image.Image
    pen: ImageDraw.ImageDraw
    factor: float
    """How much larger it is than that picture."""
    line: int
    """The width of a line."""

    def dots(self, points: Array, colour: Colour) -> None:
        for x, y in (points * self.factor).tolist():
            self.pen.ellipse((x - self.line, y - self.line, x + self.line, y + self.line), fill=colour)

    def path(self, points: Array, colour: Colour) -> None:
        self.pen.line((points * self.factor).ravel().tolist(), colour, self.line, "curve")

    def caption(self, point: Array, text: str, colour: Colour) -> None:
        """Write the text above and to the right of the point."""
        left, top = (point * self.factor).tolist()
        corner = (left + 1, max(top - 6 * self.line - 3, 0))
        self.pen.rectangle(self.pen.textbbox(corner, f" {text} ", self._font), fill=colour)
        self.pen.text(corner, f" {text} ", "black", self._font)

    @cached_property
    def _font(self) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
        return ImageFont.load_default(5 * self.line + 2)


@dataclass(frozen=True, kw_only=True)
class Boxes(Result):
    """What the results for a picture and for a point cloud share. The best box comes first."""

    port: Output
    boxes: Array
    scores: Array
    labels: Array

    def describe_box(self, index: int) -> tuple[Json, str]:
        """Return where one box is: as keys for --json, and in words."""
        raise NotImplementedError

    def summary(self) -> Summary:
        entries = []
        lines = [counted_classes(self.labels, self.port)]
        for index, (score, label) in enumerate(zip(self.scores.tolist(), self.labels.tolist(), strict=True)):
            keys, place = self.describe_box(index)
            entries.append(class_entry(label, self.port) | {"score": score} | keys)
            lines.append(f"  {class_name(label, self.port)} {score:.2f}: {place}")
        if len(entries) > _MAX_LINES:
            lines[1 + _MAX_LINES :] = [f"  ... and {len(entries) - _MAX_LINES} more"]
        return Summary({"boxes": entries}, "\n".join(lines))

    def files(self) -> list[ResultFile]:
        assert self.picture is not None
        text = json.dumps({"input": self.name, **self.summary().json}, indent=1) + "\n"
        return [
            ResultFile("boxes", ".json", lambda path: path.write_text(text, encoding="utf-8")),
            ResultFile("overlay", ".png", Image.fromarray(self.picture).save),
        ]


@dataclass(frozen=True, kw_only=True)
class Detections(Boxes):
    """The boxes in one picture. `boxes` is [K, 4], as x1, y1, x2, y2 in the pixels of the picture that was given."""

    rows: Array = field(repr=False)
    """The answer as the decoding steps give it."""
    landmarks: Array | None = None
    """[K, points, 2], where the detector has them."""
    picture_size: tuple[int, int] = (0, 0)

    @classmethod
    def predict(cls, name: str, run: Run, values: Tensors, interface: Interface, port: Output | None) -> Self:
        pixels = values[interface.inputs[0].key]
        require_one_picture(name, pixels)
        outputs = run(values)
        found = cls.of_answer(name, answer_of(outputs, interface, values), interface.outputs[0])
        return replace(found, outputs=outputs, picture_size=(pixels.shape[1], pixels.shape[2]))

    @classmethod
    def of_answer(cls, name: str, answer: Array, port: Output) -> Self:
        points = (answer.shape[1] - 6) // 2
        landmarks = answer[:, 6:].reshape(len(answer), points, 2) if points else None
        return cls(name, port=port, landmarks=landmarks, **box_fields(answer))

    def describe_box(self, index: int) -> tuple[Json, str]:
        box = self.boxes[index].tolist()
        keys = {"box": box}
        if self.landmarks is not None:
            keys["landmarks"] = self.landmarks[index].tolist()
        return keys, "({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(*box)

    def draw(self, values: Tensors, interface: Interface) -> Array:
        return np.asarray(self.drawn_on(values[interface.inputs[0].key][0]))

    def drawn_on(self, pixels: Array, longest_side: int | None = None) -> Image.Image:
        """Draw the detections on a picture. With `longest_side`, the picture is first resized to that."""
        image = Image.fromarray(
            np.broadcast_to(np.nan_to_num(pixels).clip(0, 255).astype(np.uint8), (*pixels.shape[:2], 3))
        )
        factor = longest_side / max(image.size) if longest_side else 1
        image = image.resize((max(1, round(image.width * factor)), max(1, round(image.height * factor))))
        canvas = Canvas(image, ImageDraw.Draw(image), factor, line=max(2, round(max(image.size) / 400)))
        for index in reversed(range(len(self.boxes))):
            self.draw_shape(canvas, index, colour_of(int(self.labels[index]), self.port.palette))
        self.draw_captions(canvas)
        return image

    def draw_shape(self, canvas: Canvas, index: int, colour: Colour) -> None:
        left, top, right, bottom = (self.boxes[index] * canvas.factor).tolist()
        canvas.pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=canvas.line)
        if self.landmarks is not None:
            canvas.dots(self.landmarks[index], colour)

    def draw_captions(self, canvas: Canvas) -> None:
        for box, score, label in reversed([*zip(self.boxes, self.scores, self.labels.tolist(), strict=True)]):
            canvas.caption(box[:2], f"{self.short_name(label)} {score:.2f}", colour_of(label, self.port.palette))

    def short_name(self, label: int) -> str:
        return " ".join(class_name(label, self.port).split())[:30]

    def crop(self, pixels: Array, row: Array) -> Array:
        return step_for_boxes(len(row)).cut(pixels, row)

    def crops(self, values: Tensors, interface: Interface) -> list[ResultFile]:
        pixels = values[interface.inputs[0].key]
        pixels = np.broadcast_to(pixels, (*pixels.shape[:3], 3))
        files = []
        for number, (row, label) in enumerate(zip(self.rows, self.labels.tolist(), strict=True)):
            image = Image.fromarray(self.crop(pixels, row)[0])
            files.append(ResultFile(f"{number}.{class_name(label, self.port)}", ".png", image.save, "crops"))
        return files


def box_fields(rows: Array) -> dict[str, Any]:
    """Return the fields of `Detections` for rows that start with x1, y1, x2, y2, score and class."""
    return {"rows": rows, "boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].astype(np.int64)}


def counted_classes(labels: Array, port: Output) -> str:
    """Return how many boxes each class has, in words."""
    counts = Counter(labels.astype(int).tolist()).most_common()
    return first_few([f"{count} {class_name(label, port)}" for label, count in counts]) or "no boxes"


def box_lines(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    form = "{} {:.2f}: ({:.0f}, {:.0f}) to ({:.0f}, {:.0f})"
    return [form.format(class_title(row[5], classes), row[4], *row) for row in results[0]]
