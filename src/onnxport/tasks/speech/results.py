"""The words of a recording. A long one goes through the model piece by piece."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxport.core.running import Run, Sample
from onnxport.data.audio import cut_at_pauses, join_texts, pieces_of
from onnxport.processing import Array, Call, Tensors
from onnxport.processing.segmentation import INFER
from onnxport.program import Interface, Output
from onnxport.tasks.parts import Wrapping
from onnxport.tasks.results import Result, ResultFile, Summary


@dataclass(frozen=True, kw_only=True)
class Transcription(Result):
    text: str

    @classmethod
    def predict(cls, name: str, run: Run, values: Tensors, interface: Interface, port: Output | None) -> Self:
        return cls(name, text=str(run(values)[interface.outputs[0].key].item()))

    @classmethod
    def of_sample(cls, sample: Sample, predict: Callable[[Sample], Self], interface: Interface) -> Self:
        if not _takes_a_recording(interface):
            return predict(sample)
        texts = [predict(piece).text for piece in pieces_of(sample, interface.inputs[0])]
        return cls(sample.name, text=texts[0] if len(texts) == 1 else join_texts(texts))

    def summary(self) -> Summary:
        return Summary({"text": self.text}, f'"{self.text}"')

    def files(self) -> list[ResultFile]:
        return [ResultFile("transcript", ".txt", lambda path: path.write_text(f"{self.text}\n", encoding="utf-8"))]


def _takes_a_recording(interface: Interface) -> bool:
    return [port.kind for port in interface.inputs] == ["audio"]


def in_pieces(interface: Interface) -> Wrapping | None:
    """Return the calls that cut a long recording into pieces in a generated program, as `of_sample` does here."""
    if not _takes_a_recording(interface):
        return None
    source, port = interface.inputs[0], interface.outputs[0]
    call = Call(transcribe_in_pieces, (source.key, INFER), (port.key,), {"rate": source.sample_rate})
    return Wrapping(port, [], [call])


def transcribe_in_pieces(audio: Array, infer: Callable[[Array], Array], rate: int) -> Array:
    return np.array(join_texts(str(infer(piece).item()) for piece in cut_at_pauses([audio], rate)))


def transcript_lines(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    return [str(results[0].item())]
