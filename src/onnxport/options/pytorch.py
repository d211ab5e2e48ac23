"""The options that the sources share which go through PyTorch."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from onnxport.options.declare import EXPORT_ONLY, File, Section, as_list
from onnxport.options.dense import UNNAMED, ShapeOptions
from onnxport.options.general import Tolerance

PYTORCH = Section("PyTorch", 8)
MMSEGMENTATION = Section("MMSegmentation", 9)
AXIS_WORDS = {"batch": 0, "height": 2, "width": 3}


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


NameList = Annotated[list[str], BeforeValidator(_words), AfterValidator(_distinct)]
CheckpointFile = Annotated[File | None, PYTORCH.flag("The weights for file.py:factory or for a config.", "FILE")]
TrainingConfigFile = Annotated[
    File | None, MMSEGMENTATION.flag("The config that describes a checkpoint, also a LiDAR detector's.", "FILE")
]


class TracingOptions(ShapeOptions):
    """How a module becomes a graph."""

    dynamic: Annotated[
        dict[str, list[int]],
        BeforeValidator(_as_axes),
        PYTORCH.flag("Leave axes dynamic: numbers, or batch, height and width. Repeatable.", "[NAME=]AXIS[,AXIS]"),
        EXPORT_ONLY,
    ] = Field({})
    input_names: Annotated[NameList, PYTORCH.flag("Names for the inputs, in order.", "NAME[,NAME]")] = Field([])
    output_names: Annotated[NameList, PYTORCH.flag("Names for the outputs, in order.", "NAME[,NAME]")] = Field([])
    tolerance: Tolerance = None
