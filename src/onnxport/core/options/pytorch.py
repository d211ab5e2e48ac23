"""Options for PyTorch modules and MMSegmentation checkpoints."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from onnxport.core.options.declare import AnyCase, File, Flag, OptionGroup, as_list, as_pairs
from onnxport.core.options.graph import UNNAMED

AXIS_WORDS = {"batch": 0, "height": 2, "width": 3}
SegmentationOutput = Literal["logits", "full-logits", "labels"]


def _words(value: Any) -> list[str]:
    entries = [value] if isinstance(value, int) else as_list(value)
    return [word.strip() for entry in entries for word in str(entry).split(",")]


def _distinct(names: list[str]) -> list[str]:
    if not all(names) or len(set(names)) < len(names):
        raise ValueError("a name is empty or appears twice")
    return names


def _as_axes(value: Any) -> dict[str, list[int]]:
    entries = [value] if isinstance(value, int) else as_list(value)
    pairs = value.items() if isinstance(value, Mapping) else (str(entry).rpartition("=")[::2] for entry in entries)
    axes: dict[str, list[int]] = {}
    for name, words in pairs:
        for word in _words(words):
            if word not in AXIS_WORDS and not word.isdecimal():
                raise ValueError(f"{word!r} is neither an axis number nor one of {', '.join(AXIS_WORDS)}")
            axes.setdefault(name or UNNAMED, []).append(AXIS_WORDS[word] if word in AXIS_WORDS else int(word))
    return axes


def _as_settings(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    return as_pairs([pair for entry in as_list(value) for pair in re.split(r"\s+(?=[\w.]+=)", str(entry).strip())])


NameList = Annotated[list[str], BeforeValidator(_words), AfterValidator(_distinct)]


class PytorchOptions(OptionGroup):
    """PyTorch"""

    checkpoint: Annotated[File | None, Flag("The weights for file.py:factory or for a config.", "FILE")] = None
    example_inputs: Any = None
    """A tensor, a tuple of arguments or a dict of keyword arguments for `forward`."""
    dynamic: Annotated[
        dict[str, list[int]],
        BeforeValidator(_as_axes),
        Flag("Leave axes open: numbers, or batch, height and width. Repeatable.", "[NAME=]AXIS[,AXIS]"),
    ] = Field({})
    input_names: Annotated[NameList, Flag("Names for the inputs, in order.", "NAME[,NAME]")] = Field([])
    output_names: Annotated[NameList, Flag("Names for the outputs, in order.", "NAME[,NAME]")] = Field([])


class SegmentationOptions(OptionGroup):
    """MMSegmentation"""

    config: Annotated[File | None, Flag("The config that describes a checkpoint, also a LiDAR detector's.", "FILE")] = (
        None
    )
    cfg_options: Annotated[
        dict[str, Any],
        BeforeValidator(_as_settings),
        Flag("Override a setting of the config, such as model.test_cfg.mode=whole. Repeatable.", "KEY=VALUE"),
    ] = Field({})
    output: Annotated[
        SegmentationOutput | None,
        AnyCase,
        Flag("logits (the default, at the head's resolution), full-logits or labels.", "KIND"),
    ] = None
    random_weights: Annotated[bool, Flag("Export a config that has no checkpoint, to try the architecture.")] = False
