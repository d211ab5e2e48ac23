"""From the probability of speech in each chunk to the times at which someone speaks."""

from typing import Literal

import numpy as np
from pydantic import Field

from onnxport.processing.base import AnswerStep, Array, Call

SEGMENTS = "speech segments"


def find_speech(
    probabilities: Array,
    chunk_seconds: float,
    threshold: float,
    end_threshold: float,
    min_speech: float,
    min_silence: float,
    padding: float,
) -> Array:
    """Return the start and the end of each stretch of speech in seconds, as float64 [N, 2]."""
    found = []
    start = end = -1
    for at, probability in enumerate(probabilities.ravel().tolist()):
        if probability >= threshold:
            start, end = at if start < 0 else start, -1
        elif probability < end_threshold and start >= 0:
            end = at if end < 0 else end
            if (at - end) * chunk_seconds >= min_silence:
                found.append((start, end))
                start = end = -1
    if start >= 0:
        found.append((start, probabilities.size))
    chunks = np.array(found, np.float64).reshape(-1, 2)
    long_enough = (chunks[:, 1] - chunks[:, 0]) * chunk_seconds > min_speech
    return np.clip(chunks[long_enough] * chunk_seconds + [-padding, padding], 0, probabilities.size * chunk_seconds)


class FindSpeech(AnswerStep):
    """The defaults are those of Silero's `get_speech_timestamps`. All times are in seconds."""

    op: Literal["find_speech"] = "find_speech"
    output: str
    chunk_seconds: float = Field(gt=0)
    threshold: float
    end_threshold: float
    min_speech: float = 0.25
    min_silence: float = 0.1
    padding: float = 0.03

    def answer_calls(self) -> list[Call]:
        return [Call(find_speech, (self.output,), (SEGMENTS,), self.model_dump(exclude={"op", "output"}))]

    def describe(self) -> str:
        return (
            f"start speech where {str(self.output)!r} reaches {self.threshold:g}, and end it "
            f"{self.min_silence:g} s after it falls below {self.end_threshold:g}; "
            f"drop speech of {self.min_speech:g} s or less, and add "
            f"{self.padding:g} s on each side"
        )
