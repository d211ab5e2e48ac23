"""The one way to read YAML: plain data only, and within limits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text

MAX_DEPTH, MAX_VALUES = 40, 2_000_000
_CHARACTERS_A_VALUE = 64
"""A long text counts as several values, since aliases can repeat it too."""


def read_yaml(path: Path, *, as_text: bool = False, hint: str = "Correct it.") -> Any:
    """The content of a YAML file. `hint` is the next step if it cannot be read. For `as_text`, see `parse_yaml`."""
    try:
        return parse_yaml(read_text(path), as_text=as_text)
    except ValueError as error:
        raise OnnxportError(f"{path} is not valid YAML: {error}.", hint) from None


def parse_yaml(text: str | bytes, *, as_text: bool = False) -> Any:
    """Parse YAML, or raise a ValueError that names the cause.

    With `as_text` every scalar stays text, such as a class called "no".
    """
    import yaml

    name = "BaseLoader" if as_text else "SafeLoader"
    loader = getattr(yaml, f"C{name}", None) or getattr(yaml, name)
    try:
        _require_within_limits(text, loader)
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}{error.problem or error.context}"[:200]) from None
    except (yaml.YAMLError, LookupError, AttributeError) as error:  # The last two come from a tag such as !!bool.
        raise ValueError(" ".join(str(error).split())[:200]) from None


@dataclass
class _Node:
    """The size of a node, with its aliases written out."""

    anchor: str | None
    values: int = 1
    depth: int = 0


def _require_within_limits(text: str | bytes, loader: Any) -> None:
    """Raise ValueError if the text is too deeply nested or too large.

    The C loader overflows its stack on deep nesting, and aliases can multiply a small file without end.
    """
    import yaml

    opened = [_Node(None)]
    total = 0
    anchored: dict[str | None, _Node] = {}
    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append(_Node(event.anchor))
            anchored[event.anchor] = _Node(None, MAX_VALUES)  # An alias inside its own anchor has no end.
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent | yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.AliasEvent):
                node = anchored.get(event.anchor, _Node(None))
                total += node.values
            elif isinstance(event, yaml.ScalarEvent):
                node = anchored[event.anchor] = _Node(event.anchor, 1 + len(event.value) // _CHARACTERS_A_VALUE)
                total += node.values
            else:
                node = opened.pop()
                anchored[node.anchor] = node
            opened[-1].values += node.values
            opened[-1].depth = max(opened[-1].depth, node.depth + 1)
        if total > MAX_VALUES:
            raise ValueError(f"it is too large, with over {MAX_VALUES:,} values once its aliases are written out")
        if len(opened) - 1 + opened[-1].depth > MAX_DEPTH:
            raise ValueError(f"it is too deeply nested, over {MAX_DEPTH} levels")
