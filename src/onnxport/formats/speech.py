"""A NeMo speech model, as its source gives it and a target accepts it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.model import Model, ModelKind
from onnxport.processing.base import Tensors, optional
from onnxport.program import Program
from onnxport.program.ports import Input, Interface, Output

AUDIO, TEXT = "audio", "text"
CACHES = ("cache_last_channel", "cache_last_time", "cache_last_channel_len")
"""A streaming encoder's state. Each comes back as an output with `_next` after its name."""


class Streaming(BaseModel):
    """The sizes of one step of a streaming encoder."""

    window: int
    """Feature frames that one step takes."""
    past: int
    """How many of them the subsampling needs from the step before."""
    shift: int
    look_ahead_ms: int
    attention_cache: tuple[int, int, int]
    """Layers, frames, width."""
    convolution_cache: tuple[int, int, int]
    """Layers, width, frames."""


class Buffering(BaseModel):
    """How an encoder without caches streams: each step encodes a whole window again, and keeps its chunk.

    The sizes count the encoder's frames.
    """

    left: int
    chunk: int
    right: int

    @property
    def frames(self) -> int:
        return self.left + self.chunk + self.right


class Speech(BaseModel):
    """The settings of a NeMo model. They are also the manifest's `target.speech`."""

    head: Literal["rnnt", "tdt", "ctc"]
    hybrid: bool
    vocab_size: int
    """Without the blank, which comes last."""
    subsampling_factor: int
    sample_rate: int
    features: int
    normalize: str
    """Empty for none."""
    front_end: dict[str, Any]
    """The other settings of the mel spectrogram, under NeMo's names."""
    durations: list[int] = optional([])
    state: tuple[int, int] | None = optional()
    """Layers and width of the prediction network."""
    streaming: Streaming | None = optional()
    """Set for a cache-aware model that streams."""
    buffering: Buffering | None = optional()
    """Set for a unified model that streams."""

    @property
    def is_online(self) -> bool:
        return bool(self.streaming or self.buffering)

    @property
    def graphs(self) -> tuple[str, ...]:
        return ("ctc",) if self.head == "ctc" else ("encoder", "decoder", "joiner")

    @property
    def recognizer(self) -> Interface:
        return recognizer_ports(self.sample_rate)


def recognizer_ports(sample_rate: int) -> Interface:
    """Return the ports of a whole recogniser, whose runtime computes the features and decodes."""
    audio = Input(name=AUDIO, dtype="float32", kind="audio", sample_rate=sample_rate)
    return Interface(inputs=[audio], outputs=[Output(name=TEXT, task="transcript")])


@dataclass(frozen=True)
class Word:
    """A word, with its times in seconds. Before words are made of them, tokens have this form too."""

    text: str
    start: float
    end: float


class TimedOutputs(Tensors):
    """A recogniser's outputs, with the times of its tokens beside them. Only the outputs are ever compared."""

    def __init__(self, text: str, tokens: Sequence[Word] = ()) -> None:
        super().__init__({TEXT: np.array(text)})
        self.tokens = tokens
        """Empty where the runtime has no times."""


@dataclass(frozen=True)
class Vocabulary:
    pieces: list[str]
    scores: list[float] | None = None
    """Only SentencePiece has them."""


@dataclass(frozen=True)
class NemoDetails:
    """The `details` of a NeMo model."""

    speech: Speech
    vocabulary: Vocabulary


def speech_model(graphs: dict[str, ir.Model], features: str, details: object) -> Model:
    """A model whose networks the runtime drives itself. `features` names the first one's input for the audio."""
    networks = {}
    for name, onnx in graphs.items():
        inputs = [
            Input(name=str(value.name), graph=name, kind="audio" if value.name == features else "tensor")
            for value in onnx.graph.inputs
        ]
        outputs = [Output(name=str(value.name), graph=name) for value in onnx.graph.outputs]
        networks[name] = Interface(inputs=inputs, outputs=outputs)
    return Model(graphs, Program(networks=networks, body=[next(iter(graphs))]), ModelKind.SPEECH, details)
