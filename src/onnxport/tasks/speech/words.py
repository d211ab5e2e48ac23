"""The words of a transcript, with their times."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from onnxport.formats.speech import Word
from onnxport.processing import Array

UNSPACED = (
    "\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f\u1780-\u17ff"  # Burmese, Khmer
    "\u3005-\u3007\u3040-\u312f\u31f0-\u31ff\uff66-\uff9f"  # Kana, Bopomofo
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese characters
)
"""The scripts that have no spaces between their words, as the inside of a character class."""
_FARTHEST_MOVE, _SHORTEST_WORD = 0.5, 0.02
"""Seconds."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")


def written_words(text: str) -> list[str]:
    """Split a text at its spaces, and before each letter of a script that has none. Punctuation stays on its word."""
    words = []
    for chunk in text.split():
        letters = [at for at, letter in enumerate(chunk) if unicodedata.category(letter).startswith("L")]
        cuts = [at for at in letters[1:] if _UNSPACED_LETTER.match(chunk, at)]
        words += [chunk[start:end] for start, end in pairwise([0, *cuts, len(chunk)])]
    return words


def words_from_tokens(text: str, tokens: Sequence[Word]) -> list[Word]:
    """Time each word by its tokens. Returns none unless the tokens spell the text."""
    words, spellings = written_words(text), [_spelling(token.text) for token in tokens]
    if b"".join(spellings) != "".join(words).encode():
        return []
    token_of_byte = [token for token, spelling in zip(tokens, spellings, strict=True) for _ in spelling]
    timed = []
    for word, end in zip(words, accumulate(len(word.encode()) for word in words), strict=True):
        # A model may write a full stop only when the next sentence begins.
        spoken = re.sub(r"(?<=\w)\W+$", "", word)
        first = end - len(word.encode())
        last = first + len(spoken.encode()) - 1
        timed.append(Word(word, token_of_byte[first].start, token_of_byte[last].end))
    return timed


def _spelling(token: str) -> bytes:
    """A token that is a part of a character has the number of its byte as its name."""
    if found := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(found[1]).strip()
    return "".join(token.split()).encode()


def fitted_to_sound(words: Sequence[Word], audio: Array, rate: int) -> list[Word]:
    """Move the words out of the pauses, into which a model's times reach by up to 0.4 s, and off each other."""
    sounding, seconds = _sounding_times(audio, rate), len(audio) / rate
    fitted, earliest = [], 0.0
    for word, limit in zip(words, [*(word.start for word in words[1:]), seconds], strict=False):
        start, end = word.start, min(word.end, limit)
        first, after = np.searchsorted(sounding, [start, end])
        since = start - sounding[first - 1] if first else np.inf
        until = sounding[first] - end if first < len(sounding) else np.inf
        if first < after:
            start, end = min(sounding[first], start + _FARTHEST_MOVE), max(sounding[after - 1], end - _FARTHEST_MOVE)
        elif until < min(since, _FARTHEST_MOVE):
            start = end = sounding[first]
        elif since < _FARTHEST_MOVE:
            start, end = sounding[first - 1] - _SHORTEST_WORD, sounding[first - 1]
        start = min(max(start, earliest), seconds)
        earliest = min(max(end, start + _SHORTEST_WORD), seconds)
        fitted.append(Word(word.text, float(start), float(earliest)))
    return fitted


def _sounding_times(audio: Array, rate: int) -> Array:
    """Return the times, 10 ms apart, at which the audio on both sides is 6 dB above its quietest 0.1 s."""
    hop = rate // 100
    if len(audio) < 10 * hop:
        return np.zeros(0)
    power = audio[: len(audio) // hop * hop].reshape(-1, hop).var(axis=1)
    is_loud = power > 4 * np.convolve(power, np.full(10, 0.1), "valid").min()
    return np.asarray((np.flatnonzero(is_loud[:-1] & is_loud[1:]) + 1) * hop / rate)


def estimated_words(text: str, sounding: Array) -> list[Word]:
    """Spread the words by their lengths over the times in `sounding`, which leave out the pauses."""
    words = written_words(text)
    edges = np.cumsum([0, *(len(word) + 1 for word in words)])
    places = edges * len(sounding) // max(edges[-1], 1)
    return [
        Word(word, float(sounding[first]), float(sounding[max(first, after - 1)]))
        for word, (first, after) in zip(words, pairwise(places), strict=True)
    ]
