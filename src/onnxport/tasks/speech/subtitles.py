"""Subtitles: words grouped into cues that can be read, and those as SRT and WebVTT."""

import html
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from onnxport.formats.speech import Word

_LINE_WIDTH = 42
_LONGEST_SECONDS, _SHORTEST_SECONDS = 7, 1
_PAUSE_SECONDS = 1
_SENTENCE_END = re.compile(r"[.?!\u2026\u3002\uff01\uff1f]\W*$")
_CLAUSE_END = re.compile(r"[.?!,;:\u2026\u3001\u3002\uff01\uff0c\uff1f]\W*$")
_WORD_JOINER = "\u2060"


def cues_of(text: str, words: Sequence[Word]) -> list[Word]:
    """Group the words of `text` into cues of two lines at most. A cue ends with a sentence, a pause or a clause."""
    sentences: list[list[Word]] = []
    for word in _with_spaces(text, words):
        if not sentences or word.start - sentences[-1][-1].end > _PAUSE_SECONDS or _is_complete(sentences[-1]):
            sentences.append([])
        sentences[-1].append(word)
    return [cue for sentence in sentences for cue in _divided(sentence)]


def _with_spaces(text: str, words: Sequence[Word]) -> Iterator[Word]:
    """Give each word the space that it has before it in `text`, as not every script has one."""
    position = 0
    for word in words:
        start = text.index(word.text, position)
        yield replace(word, text=f" {word.text}") if start > position else word
        position = start + len(word.text)


def _is_complete(words: Sequence[Word]) -> bool:
    """Whether the words end a sentence. A very short one, such as "Dr.", goes on."""
    return bool(_SENTENCE_END.search(words[-1].text)) and words[-1].end - words[0].start >= _SHORTEST_SECONDS


def _divided(words: Sequence[Word]) -> list[Word]:
    """Halve the words until each part fits a cue, at the end of a clause if one is near the middle."""
    lines, start, end = _lines(words), words[0].start, words[-1].end
    if len(words) == 1 or (end - start <= _LONGEST_SECONDS and max(map(_width, lines)) <= _LINE_WIDTH):
        return [Word("\n".join(lines), start, end)]
    near = range(len(words) // 4 + 1, len(words) - len(words) // 4)
    clauses = [count for count in near if _CLAUSE_END.search(words[count - 1].text)]
    count = min(clauses or near, key=lambda count: abs(2 * count - len(words)))
    return [*_divided(words[:count]), *_divided(words[count:])]


def _lines(words: Sequence[Word]) -> list[str]:
    """Return one line if that is wide enough, or else the two most even ones."""

    def line(part: Sequence[Word]) -> str:
        return "".join(word.text for word in part).strip()

    if len(words) == 1 or _width(line(words)) <= _LINE_WIDTH:
        return [line(words)]
    widths = list(accumulate(_width(word.text) for word in words))
    count = min(range(1, len(words)), key=lambda count: abs(2 * widths[count - 1] - widths[-1]))
    return [line(words[:count]), line(words[count:])]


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
