"""An application's result: as `run` prints, draws and writes it, and as a generated program prints it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from onnxport.core.messages import counted
from onnxport.processing import Array, Tensors
from onnxport.processing.loops import rows_of_pass
from onnxport.processing.regions import PICTURE, RegionStep
from onnxport.program.ports import Interface
from onnxport.tasks.results import Json, Result, ResultFile, Summary, json_number, result_attributes

Lines = Callable[[list[Array], list[str], list[str]], list[str]]
_MAX_LINES = 200
_MAX_CAPTION = 60


@dataclass(frozen=True, kw_only=True)
class Regions(Result):
    """It also has the parts of the first stage's result, such as `boxes`, `scores` or `polygons`."""

    found: Result
    """The result of the first stage."""
    answers: list[Result]
    """The result of the second stage for each region."""
    texts: list[str] | None
    """For each region, where the second stage reads text."""
    rows: Array = field(repr=False)
    outlines: Array = field(repr=False)
    """The upright box around each region."""
    places: list[str] = field(repr=False)
    """Where each region is, in words."""
    descriptions: list[str] = field(repr=False)
    """What the second stage says of each region."""
    cut: RegionStep = field(repr=False)
    whole_text: Result | None = field(repr=False)
    """All the texts as one line."""

    @property
    def areas(self) -> Array:
        return box_areas(self.outlines)

    @property
    def captions(self) -> list[str]:
        return self.matches_in_words() or self.descriptions

    def subject(self) -> Result | None:
        """All the text of the picture, or else the answer for its largest region."""
        if self.whole_text:
            return self.whole_text
        return self.answers[int(self.areas.argmax())] if self.answers else None

    def summary(self) -> Summary:
        keys: Json = dict(summary.json) if (summary := self.found.summary()) else {}
        if self.embeddings is not None:
            keys["embeddings"] = self.embeddings.tolist()
        else:
            keys["answers"] = [_answer_keys(answer) for answer in self.answers]
        if self.texts is not None:
            keys["texts"] = self.texts
        lines = [f"  {place}: {caption}" for place, caption in zip(self.places, self.captions, strict=True)]
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = [f"  ... and {len(lines) - _MAX_LINES} more"]
        return Summary(keys | self.match_keys(), "\n".join([counted(len(self.answers), "region"), *lines]))

    def draw(self, values: Tensors, interface: Interface) -> Array | None:
        """Return the first stage's picture, with each answer below its region."""
        pixels = self.found.draw(values, interface)
        if pixels is None or (self.embeddings is not None and self.identities is None):
            return pixels
        image = Image.fromarray(pixels)
        pen, font = ImageDraw.Draw(image), ImageFont.load_default(max(12, max(image.size) // 70))
        for (left, _, _, bottom), caption in zip(self.outlines.tolist(), self.captions, strict=True):
            corner = left, min(bottom, image.height - 1.2 * font.getbbox("Ag")[3])
            text = " ".join(caption.split())[:_MAX_CAPTION]
            pen.text(corner, text, "white", font, stroke_width=2, stroke_fill="black")
        return np.asarray(image)

    def files(self) -> list[ResultFile]:
        assert self.picture is not None
        text = json.dumps({"input": self.name, **self.summary().json}, indent=1) + "\n"
        files = [
            ResultFile("regions", ".json", lambda path: path.write_text(text, encoding="utf-8")),
            ResultFile("overlay", ".png", Image.fromarray(self.picture).save),
        ]
        if self.texts is not None:
            page = "".join(f"{line}\n" for line in self.texts if line)
            files.append(ResultFile("text", ".txt", lambda path: path.write_text(page, encoding="utf-8")))
        return files

    def crops(self, values: Tensors, interface: Interface) -> list[ResultFile]:
        """Return the very pictures that the second stage was given."""
        pictures = [Image.fromarray(self.cut.cut(values[PICTURE], row)[0]) for row in self.rows]
        return [ResultFile(f"{at}.region", ".png", each.save, "crops") for at, each in enumerate(pictures)]

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in result_attributes() and name != "found":
                return getattr(self.found, name)
            return super().__getattr__(name)


def _answer_keys(answer: Result) -> Json:
    """Return one region's answer for --json. Where its task has no form of its own, that is all its values."""
    keys = dict(summary.json) if (summary := answer.summary()) else {}
    for value in answer.outputs.values():
        own = answer.summarize_output(value, answer.port, value) if answer.port else None
        keys |= own.json if own else {"values": [json_number(each) for each in value.ravel()]}
    return keys


def box_areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(1))


def as_one_line(empty: Result, texts: list[str]) -> Result:
    """Return the result of a task that reads text, with these texts joined."""
    changes: Json = {"text": " ".join(filter(None, texts))}
    return replace(empty, **changes)


def region_lines(
    results: list[Array],
    names: list[str],
    classes: list[str],
    place_lines: Lines,
    answer_lines: Lines,
    answer_classes: list[str],
    is_joined: bool,
) -> list[str]:
    lines = []
    for index, row in enumerate(results[0]):
        answer = rows_of_pass(results[1], index) if is_joined else results[1][index]
        lines += place_lines([row[None]], names[:1], classes) + answer_lines([answer], names[1:], answer_classes)
    return lines
