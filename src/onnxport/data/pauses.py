"""Cutting a long recording at its pauses. Attention needs memory for the square of what it is given."""

from collections.abc import Iterable, Iterator

import numpy as np

from onnxport.processing import Array

LONGEST_SECONDS = 29
"""sherpa-onnx drops what comes after 29.5 s of Whisper's input."""
_EARLIEST_CUT, _LATEST_CUT = 14, 24
"""Seconds. After a later cut, the last piece is often nothing but the silence at the end."""
_FRAMES_A_SECOND, _PAUSE_FRAMES = 100, 41
_SILENCE = 1e-4
"""Three steps of 16-bit audio. Recognisers invent words for a piece that holds no more."""


def cut_at_pauses(blocks: Iterable[Array], rate: int) -> Iterator[Array]:
    """Yield pieces of `LONGEST_SECONDS` at most, from blocks of any size. A short recording stays whole."""
    waiting = np.zeros(0, np.float32)
    is_cut = False
    for block in blocks:
        waiting = np.concatenate([waiting, block]) if len(waiting) else block
        while len(waiting) > LONGEST_SECONDS * rate:
            cut = quietest_place(waiting, rate, _EARLIEST_CUT * rate, _LATEST_CUT * rate)
            is_cut = True
            piece, waiting = waiting[:cut], waiting[cut:]
            if not _is_silent(piece):
                yield piece
    if not (is_cut and _is_silent(waiting)):
        yield waiting


def join_texts(texts: Iterable[str]) -> str:
    """Join the transcripts of a recording's pieces, leaving out the empty ones."""
    return " ".join(filter(None, texts))


def quietest_place(audio: Array, rate: int, start: int, end: int) -> int:
    """Return the position of the quietest pause between `start` and `end`, all counted in audio samples.

    The window is wide enough to tell a pause from the closure of a p or a t, and is heaviest where the cut falls.
    """
    hop = rate // _FRAMES_A_SECOND
    count = (end - start) // hop
    loudness = audio[start : start + count * hop].reshape(count, hop).std(axis=1)
    frame = int(np.convolve(loudness, np.hanning(_PAUSE_FRAMES), "valid").argmin()) + _PAUSE_FRAMES // 2
    return start + frame * hop


def _is_silent(audio: Array) -> bool:
    return bool(np.abs(audio).max() < _SILENCE)
