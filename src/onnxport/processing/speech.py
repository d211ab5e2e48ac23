"""Steps around a network that takes a waveform and scores a token for each frame."""

from typing import Literal

import numpy as np

from onnxport.processing.base import Array, Step


def standardize(audio: Array, epsilon: float) -> Array:
    return np.asarray((audio - audio.mean()) / np.sqrt(audio.var() + epsilon), np.float32)


def decode_ctc(logits: Array, tokens: list[str]) -> Array:
    """Decode the first recording of a batch greedily.

    Repeats merge before the blank, whose text is empty, drops out.
    """
    best = logits[0].argmax(-1)
    text = "".join(tokens[index] for index in best[np.diff(best, prepend=-1) != 0])
    return np.array(" ".join(text.split()))


class Standardize(Step):
    function = standardize
    op: Literal["standardize"] = "standardize"
    epsilon: float

    def describe(self) -> str:
        return f"subtract its mean and divide by sqrt(variance + {self.epsilon:g})"


class DecodeCtc(Step):
    function, decides = decode_ctc, True
    op: Literal["decode_ctc"] = "decode_ctc"
    tokens: list[str]
    """The text of each token: empty for the blank, and a space for the end of a word."""

    def describe(self) -> str:
        return "take the best token of each frame, merge repeats, and join their texts, which onnxport.json lists"
