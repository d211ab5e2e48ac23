"""A Whisper model, as its source gives it and a target accepts it."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from onnxport.formats.speech import recognizer_ports
from onnxport.program.ports import Interface

SAMPLE_RATE, FRAMES = 16000, 3000
"""Whisper hears 30 s, as frames of 10 ms."""
CROSS = ("n_layer_cross_k", "n_layer_cross_v")
"""What the encoder hands to the decoder: each decoder layer's keys and values of the audio."""
CACHES = ("n_layer_self_k_cache", "n_layer_self_v_cache")
"""The decoder's state. Its inputs have `in_` before these names, and its outputs `out_`."""
TOKENS_PART = "tokens"
"""The part of the model that is no graph: what each token spells, and the tokens that start and end a transcript."""


class SpecialTokens(BaseModel):
    start: int
    end: int
    space: int
    translate: int
    transcribe: int
    no_speech: int
    no_timestamps: int


class Whisper(BaseModel):
    """The settings of a Whisper model. They are also the manifest's `target.whisper`."""

    features: int
    layers: int
    """The number of the decoder's layers. `width` and `context` are the decoder's too."""
    width: int
    context: int
    vocab_size: int
    special: SpecialTokens
    languages: dict[str, int]
    """The token of each language. Empty for a model that knows only English."""
    language: str
    """Empty where the model detects the language of each recording."""
    task: Literal["transcribe", "translate"]

    @property
    def recognizer(self) -> Interface:
        return recognizer_ports(SAMPLE_RATE)

    @property
    def prompt(self) -> list[int]:
        """How a transcript starts, up to `no_timestamps`. A runtime puts in the language that it finds."""
        if not self.languages:
            return [self.special.start]
        language = self.languages.get(self.language) or min(self.languages.values())
        return [self.special.start, language, self.special.transcribe]


@dataclass(frozen=True)
class WhisperDetails:
    """The `details` of a Whisper model."""

    whisper: Whisper
    spellings: dict[int, bytes]
    """The bytes of each token that is text. One may be a part of a character."""
