"""Subtitles: words grouped into cues that can be read, and those as SRT and WebVTT."""

import html
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from onnxport.formats.speech import Word

_LINE_WIDTH = 42
_LONGEST_SECONDS, _SHORTEST_SECONDS = 7, 1
_PAUSE_SECONDS = 1
_SENTENCE_END = re.compile(r"[.?!\u2026\u3002\uff01\uff1f]\W*$")
_CLAUSE_END = re.compile(r"[.?!,;:\u2026\u3001\u3002\uff01\uff0c\uff1f]\W*$")
_WORD_JOINER = "\u2060"


def cues_of(text: str, words: Sequence[Word]) -> list[Word]:
    """Group the words of `text` into cues of two lines at most. A cue ends with a sentence, a pause or a clause."""
    cues, waiting = [], list[Word]()
    for word in _with_spaces(text, words):
        if waiting and (word.start - waiting[-1].end > _PAUSE_SECONDS or _ends_a_sentence(waiting)):
            cues.append(_cue(waiting))
            waiting = []
        while waiting and not _fits([*waiting, word]):
            count = _up_to_a_clause(waiting)
            cues.append(_cue(waiting[:count]))
            waiting = waiting[count:]
        waiting.append(word)
    return [*cues, _cue(waiting)] if waiting else cues


def _with_spaces(text: str, words: Sequence[Word]) -> Iterator[Word]:
    """Give each word the space that it has before it in `text`, as not every script has one."""
    position = 0
    for word in words:
        start = text.index(word.text, position)
        yield replace(word, text=f" {word.text}") if start > position else word
        position = start + len(word.text)


def _ends_a_sentence(words: Sequence[Word]) -> bool:
    """A very short one, such as "Dr.", goes on."""
    return bool(_SENTENCE_END.search(words[-1].text)) and words[-1].end - words[0].start >= _SHORTEST_SECONDS


def _up_to_a_clause(words: Sequence[Word]) -> int:
    """Return how many of the words reach to the last end of a clause in their second half, or else all."""
    ends = [count for count, word in enumerate(words, 1) if 2 * count > len(words) and _CLAUSE_END.search(word.text)]
    return max(ends, default=len(words))


def _fits(words: Sequence[Word]) -> bool:
    return words[-1].end - words[0].start <= _LONGEST_SECONDS and max(map(_width, _lines(words))) <= _LINE_WIDTH


def _cue(words: Sequence[Word]) -> Word:
    return Word("\n".join(_lines(words)), words[0].start, words[-1].end)


def _lines(words: Sequence[Word]) -> list[str]:
    """Return one line if that is wide enough, or else the two most even ones."""

    def line(part: Sequence[Word]) -> str:
        return "".join(word.text for word in part).strip()

    if len(words) == 1 or _width(line(words)) <= _LINE_WIDTH:
        return [line(words)]
    pairs = [[line(words[:count]), line(words[count:])] for count in range(1, len(words))]
    return min(pairs, key=lambda pair: max(map(_width, pair)))


def _width(line: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in ("W", "F") else 1 for letter in line)


def as_srt(cues: Sequence[Word]) -> str:
    """SRT has no escapes. An invisible character keeps a player from reading a tag, a command or a time line."""

    def escape(text: str) -> str:
        return re.sub(r"(?<=[<{\\&])|(?<=--)(?=>)", _WORD_JOINER, text)

    return "".join(f"{number}\n{block}" for number, block in enumerate(_blocks(cues, ",", escape), 1))


def as_vtt(cues: Sequence[Word]) -> str:
    return "WEBVTT\n\n" + "".join(_blocks(cues, ".", lambda text: html.escape(text, quote=False)))


def _blocks(cues: Sequence[Word], decimal_mark: str, escape: Callable[[str], str]) -> Iterator[str]:
    """Yield each cue's times and text. A short cue stays long enough to be read, unless the next one is due."""

    def clock(milliseconds: int) -> str:
        seconds, rest = divmod(milliseconds, 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{rest:03}"

    end = 0
    for index, cue in enumerate(cues):
        until = max(cue.end, cue.start + _SHORTEST_SECONDS)
        if index + 1 < len(cues):
            until = min(until, cues[index + 1].start)
        start = max(round(1000 * cue.start), end)
        end = max(round(1000 * until), start + 1)
        yield f"{clock(start)} --> {clock(end)}\n{escape(cue.text)}\n\n"
