"""The text of one line: as `run` prints, draws and writes it, and as a generated program prints it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from onnxport.core.running import Run
from onnxport.processing import Array, Tensors
from onnxport.processing.text_lines import FRAMES, DecodeLine, ReadInWindows, resize_line
from onnxport.program.ports import Interface, Output
from onnxport.tasks.parts import Wrapping
from onnxport.tasks.results import Result, ResultFile, Summary, json_number, require_one_picture

_SHOWN_HEIGHT = 48
_CAPTION_HEIGHT = 32


@dataclass(frozen=True, kw_only=True)
class TextLine(Result):
    text: str
    score: float
    """The mean probability of its characters, or 0 if it has none."""

    @classmethod
    def predict(cls, name: str, run: Run, values: Tensors, interface: Interface, port: Output | None) -> Self:
        source = interface.inputs[0]
        pixels = values[source.key]
        require_one_picture(name, pixels)
        wrapping = in_windows(interface)
        return cls.of_answer(name, wrapping.answer(run, values, source), wrapping.output)

    @classmethod
    def of_answer(cls, name: str, answer: Array, port: Output) -> Self:
        score = float(answer[:, 1].mean(dtype=np.float64)) if len(answer) else 0.0
        return cls(name, port=port, text=line_text(answer, port.classes or []), score=score)

    def summary(self) -> Summary:
        return Summary({"text": self.text, "score": json_number(self.score)}, f'"{self.text}" {self.score:.2f}')

    def draw(self, values: Tensors, interface: Interface) -> Array:
        """Return the line with its text below it."""
        pixels = np.nan_to_num(values[interface.inputs[0].key][:1]).clip(0, 255).astype(np.uint8)
        line = resize_line(pixels, _SHOWN_HEIGHT)[0]
        font = ImageFont.load_default(3 * _CAPTION_HEIGHT // 4)
        text = " ".join(self.text.split())
        width = max(line.shape[1], int(font.getlength(text)) + 4)
        image = Image.new("RGB", (width, _SHOWN_HEIGHT + _CAPTION_HEIGHT))
        image.paste(Image.fromarray(np.broadcast_to(line, (*line.shape[:2], 3))))
        ImageDraw.Draw(image).text((2, _SHOWN_HEIGHT), text, "white", font)
        return np.asarray(image)

    def files(self) -> list[ResultFile]:
        assert self.picture is not None
        return [
            ResultFile("text", ".txt", lambda path: path.write_text(f"{self.text}\n", encoding="utf-8")),
            ResultFile("overlay", ".png", Image.fromarray(self.picture).save),
        ]


def decoding_of(interface: Interface) -> tuple[DecodeLine, Output]:
    """Return a recogniser's decoding step, and the output that it takes."""
    step = next(step for step in interface.postprocess if isinstance(step, DecodeLine))
    return step, next(port for port in interface.outputs if port.key == step.output)


def in_windows(interface: Interface) -> Wrapping:
    """Return the calls from a line of any length to its characters."""
    source = interface.inputs[0]
    assert source.window
    assert source.stride
    decode, port = decoding_of(interface)
    height, width = source.window
    windows = ReadInWindows(height=height, width=width, overlap=width - source.stride[1])
    calls = [*windows.calls(source.key, FRAMES), *decode.character_calls()]
    return Wrapping(port, decode.frame_calls(port.key), calls, [windows])


def line_text(characters: Array, classes: list[str]) -> str:
    """Join the characters, which are rows of a class and a score. Without `classes`, each is written as "#3"."""
    return "".join(classes[label] if classes else f"#{label}" for label in characters[:, 0].astype(int))


def text_lines(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    return [line_text(results[0], classes)]
