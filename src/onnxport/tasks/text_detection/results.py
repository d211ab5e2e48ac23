"""A text detector's regions: as `run` prints, draws and writes them, and as a generated program prints them."""

import json
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from onnxport.core.messages import counted
from onnxport.core.running import Run
from onnxport.processing import Array, Tensors
from onnxport.processing.regions import straighten
from onnxport.program.answers import answer_of
from onnxport.program.ports import Interface, Output
from onnxport.tasks.results import Result, ResultFile, Summary, require_one_picture

_MAX_LINES = 20
_OUTLINE = (235, 40, 90)


@dataclass(frozen=True, kw_only=True)
class TextRegions(Result):
    """The lines of text in one picture, in reading order."""

    polygons: Array
    """[K, 4, 2]: x and y of the corners in the pixels of the picture that was given, clockwise from the top left."""
    scores: Array

    @classmethod
    def predict(cls, name: str, run: Run, values: Tensors, interface: Interface, port: Output | None) -> Self:
        pixels = values[interface.inputs[0].key]
        require_one_picture(name, pixels)
        outputs = run(values)
        found = cls.of_answer(name, answer_of(outputs, interface, values), port or interface.outputs[0])
        return replace(found, outputs=outputs)

    @classmethod
    def of_answer(cls, name: str, answer: Array, port: Output) -> Self:
        return cls(name, port=port, polygons=answer[:, :8].reshape(-1, 4, 2), scores=answer[:, 8])

    def summary(self) -> Summary:
        pairs = zip(self.polygons.tolist(), self.scores.tolist(), strict=True)
        entries = [{"polygon": polygon, "score": score} for polygon, score in pairs]
        rows = np.column_stack([self.polygons.reshape(-1, 8), self.scores])
        lines = [counted(len(entries), "text region") if entries else "no text"]
        lines += [f"  {line}" for line in region_lines([rows[:_MAX_LINES]], [], [])]
        if len(entries) > _MAX_LINES:
            lines.append(f"  ... and {len(entries) - _MAX_LINES} more")
        return Summary({"regions": entries}, "\n".join(lines))

    def draw(self, values: Tensors, interface: Interface) -> Array:
        return np.asarray(with_regions(values[interface.inputs[0].key][0], self.polygons))

    def files(self) -> list[ResultFile]:
        assert self.picture is not None
        text = json.dumps({"input": self.name, **self.summary().json}, indent=1) + "\n"
        return [
            ResultFile("regions", ".json", lambda path: path.write_text(text, encoding="utf-8")),
            ResultFile("overlay", ".png", Image.fromarray(self.picture).save),
        ]

    def crops(self, values: Tensors, interface: Interface) -> list[ResultFile]:
        pixels = np.asarray(_image_of(values[interface.inputs[0].key][0]))[None]
        lines = [Image.fromarray(straighten(pixels, each.ravel(), turns_tall=True)[0]) for each in self.polygons]
        return [ResultFile(f"{number}.text", ".png", line.save, "crops") for number, line in enumerate(lines)]


def region_lines(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    form = "text {:.2f}:" + " ({:.0f}, {:.0f})" * 4
    return [form.format(row[8], *row[:8]) for row in results[0]]


def with_regions(pixels: Array, polygons: Array, longest_side: int | None = None) -> Image.Image:
    """Outline the regions on a picture, and number them. With `longest_side`, it is first resized to that."""
    image = _image_of(pixels)
    factor = longest_side / max(image.size) if longest_side else 1
    image = image.resize((max(1, round(image.width * factor)), max(1, round(image.height * factor))))
    pen = ImageDraw.Draw(image)
    line = max(1, round(max(image.size) / 600))
    font = ImageFont.load_default(6 * line + 5)
    for number, corners in enumerate((polygons * factor).tolist()):
        pen.line([*map(tuple, corners), tuple(corners[0])], _OUTLINE, line)
        left = max(corners[0][0] - font.getlength(str(number)) - 2 * line, 0)
        pen.text((left, corners[0][1]), str(number), _OUTLINE, font, stroke_width=1, stroke_fill="white")
    return image


def _image_of(pixels: Array) -> Image.Image:
    return Image.fromarray(np.broadcast_to(np.nan_to_num(pixels).clip(0, 255).astype(np.uint8), (*pixels.shape[:2], 3)))
