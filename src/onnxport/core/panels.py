"""What a task draws of its answers, in forms that the report and the terminal can show without knowing the task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Span:
    """A piece of text in one style."""

    text: str
    style: Literal["plain", "strong", "soft", "marked"] = "plain"


@dataclass(frozen=True)
class Cell:
    spans: Sequence[Span]
    shade: float | None = None
    """From 0 to 1, for a cell of a heat map."""

    @classmethod
    def of(cls, text: str, shade: float | None = None) -> Self:
        return cls([Span(text)], shade)


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Gallery:
    rows: Sequence[tuple[str, Sequence[tuple[str, str]]]]
    """For each sample its name, and its pictures as pairs of a caption and a data URL."""
    legend: Sequence[tuple[str, Colour]] = ()
    more: int = 0
    """How many classes the legend leaves out."""


@dataclass(frozen=True)
class Texts:
    rows: Sequence[tuple[str, Sequence[tuple[str, Sequence[Span]]]]]
    """For each sample its name, and its texts as pairs of the side that gave it and the text."""


@dataclass(frozen=True)
class Scatter:
    sample: str
    points: Sequence[tuple[float, float]]
    """The source's value and the export's."""


@dataclass(frozen=True)
class Panel:
    """One titled table, gallery, list of texts or plot."""

    title: str
    body: Table | Gallery | Texts | Scatter
    note: str = ""
