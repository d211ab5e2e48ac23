"""The names of the values that a program passes between its networks and its processing steps."""

from dataclasses import dataclass
from enum import Enum


class Role(Enum):
    """What a derived value is to the port that it comes from. The value is its title in a manifest or a message."""

    LABELS = "{} as labels"
    """The class of each pixel, from an output's logits."""
    SCORES = "the scores of {}"
    """A network's own output, where a processing step turns that into words."""
    ANSWER = "the {}"
    """What the decoding steps make of all the outputs together, such as boxes."""
    PICTURE = "{} as a picture"
    """The pixels that an input tensor was made from."""
    FEED = "{} input"
    """An input after its preprocessing, where another input starts from the same value."""
    STEPS = "{} steps"
    """An input of a stream, with a row for each step."""
    WAITING = "{} waiting"
    """The audio of a stream that the next chunk starts with."""
    ROWS = "{} rows"
    """The results of a for-each, while they are collected."""


@dataclass(frozen=True)
class Derived:
    """The key of a value that has no port of its own. It never equals the name of a user's tensor."""

    role: Role
    source: str

    def __str__(self) -> str:
        return self.role.value.format(self.source)


Key = str | Derived


def key_from_title(title: str) -> Key:
    """The key that a manifest stores as this text."""
    for role in (Role.SCORES, Role.ANSWER, Role.LABELS):
        prefix, suffix = role.value.split("{}")
        if title.startswith(prefix) and title.endswith(suffix):
            return Derived(role, title.removeprefix(prefix).removesuffix(suffix))
    return title
