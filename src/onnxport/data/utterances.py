"""The parts of a recording that may hold speech. Recognisers invent words for noise, so they get only these.

Speech rises and falls with its syllables, and steady noise does not. The level plays no part, so quiet speech stays.
Generated programs hold the source of these functions, and `steps/speech.c` does the same.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from onnxport.data.audio import cut_at_pauses
from onnxport.processing import Array

_HOP_MS = 16
"""A frame is two hops long, so a bin of its spectrum is 31.25 Hz wide."""
_FIRST_BIN, _BINS_IN_A_BAND, _MOST_BANDS = 4, 8, 13
"""Bands of 250 Hz, from 125 Hz to the top of a telephone's range."""
_SYLLABLE_FRAMES, _REACH_FRAMES = 8, 40
_RISE = 3.2
"""5 dB, which Gaussian noise rarely reaches by chance."""
_FLOOR = 1e-10
"""The power of the rounding in 16-bit audio."""
_FRAMES_AT_ONCE = 128
_LONGEST_PAUSE_SECONDS = 3
_MARGIN_FRAMES = 50


def utterances(blocks: Iterable[Array], rate: int) -> Iterator[tuple[int, Array]]:
    """Yield each part that a recogniser should get, after its position in the recording."""
    position = 0
    for piece in cut_at_pauses(blocks, rate):
        for start, end in _spans_with_speech(piece, rate):
            yield position + start, piece[start:end]
        position += len(piece)


def _spans_with_speech(audio: Array, rate: int) -> list[tuple[int, int]]:
    """Return the start and the end of what lies between the long pauses. Less than a second is too short to judge."""
    if len(audio) < rate:
        return [(0, len(audio))]
    places = syllable_places(audio, rate)
    if not len(places):
        return []
    longest, margin = _LONGEST_PAUSE_SECONDS * rate, _MARGIN_FRAMES * (rate * _HOP_MS // 1000)
    spans: list[tuple[int, int]] = []
    for group in np.split(places, np.flatnonzero(np.diff(places) > longest) + 1):
        first, last = int(group[0]), int(group[-1])
        # A short sound may be a word or a knock. Alone, a recogniser would take either for a word.
        if spans and min(last - first, spans[-1][1] - spans[-1][0]) < rate:
            first = spans.pop()[0]
        spans.append((first, last))
    return [
        (first - margin if first > longest else 0, last + margin if len(audio) - last > longest else len(audio))
        for first, last in spans
    ]


def syllable_places(audio: Array, rate: int) -> Array:
    """Return the positions, a hop apart, at which some band is louder than both shortly before and shortly after.

    So noise that only starts, stops or fades has none. Nor has a click, whose power lies in one or two frames.
    """
    windows = np.lib.stride_tricks.sliding_window_view
    hop = rate * _HOP_MS // 1000
    if len(audio) < (_SYLLABLE_FRAMES + 1) * hop:
        return np.zeros(0, np.int64)
    recent = np.sort(windows(_band_powers(audio, hop), _SYLLABLE_FRAMES, 0))
    power = recent.sum(2)  # [frames, bands]
    is_click = 2 * recent[:, :, -2:].sum(2) > power
    padded = np.pad(power, [(_REACH_FRAMES, _REACH_FRAMES), (0, 0)], "edge")
    lowest = windows(padded, _REACH_FRAMES + 1, 0).min(2)
    is_peak = power > _RISE * np.maximum(lowest[:-_REACH_FRAMES], lowest[_REACH_FRAMES:])
    return (np.flatnonzero((is_peak & ~is_click).any(1)) + _SYLLABLE_FRAMES // 2) * hop


def _band_powers(audio: Array, hop: int) -> Array:
    """Return [frames, bands]. Bins count by their frequency, or the lowest alone would decide for a rumble."""
    bands = min(_MOST_BANDS, (hop - _FIRST_BIN) // _BINS_IN_A_BAND)
    bins, window = _FIRST_BIN + np.arange(bands * _BINS_IN_A_BAND), np.hanning(2 * hop)
    frames = np.lib.stride_tricks.sliding_window_view(audio, 2 * hop)[::hop]
    powers = []
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        spectra = np.abs(np.fft.rfft(frames[start : start + _FRAMES_AT_ONCE] * window)[:, bins]) ** 2
        powers.append(((spectra + _FLOOR * hop) * bins).reshape(-1, bands, _BINS_IN_A_BAND).sum(2))
    return np.concatenate(powers)
