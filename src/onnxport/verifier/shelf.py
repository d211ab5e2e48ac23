"""Keeping the reference's answers, which are all needed before the first is judged and may be large maps."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import overload
from uuid import uuid4

import numpy as np

from onnxport.core.running import Tensors
from onnxport.core.steps import Array
from onnxport.formats.npy import write_npy

Answer = Mapping[str, Array]
_ROOM, _SMALLEST_FILE = 1 << 26, 1 << 16


class Shelf:
    """Holds the first answers in memory, and the large arrays of the later ones in files."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._room = folder, _ROOM

    def keep(self, answer: Tensors) -> Answer:
        return _Shelved({name: self._place(array) for name, array in answer.items()})

    def _place(self, array: Array) -> Array | Path:
        if array.nbytes <= max(self._room, _SMALLEST_FILE) or array.dtype.kind not in "fiub":
            self._room -= array.nbytes
            return array
        path = self._folder / f"answer-{uuid4().hex}.npy"
        write_npy(path, array)
        return path


class _Shelved(Answer):
    def __init__(self, places: dict[str, Array | Path]) -> None:
        self._places = places

    def __getitem__(self, name: str) -> Array:
        place = self._places[name]
        return np.load(place) if isinstance(place, Path) else place

    def __contains__(self, name: object) -> bool:
        return name in self._places  # Mapping's own would read the file.

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class OneOutput(Sequence[Array]):
    """One output of every answer, each fetched only when it is asked for."""

    def __init__(self, answers: Sequence[Answer], name: str) -> None:
        self._answers, self._name = answers, name

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> "OneOutput": ...
    def __getitem__(self, index: int | slice) -> "Array | OneOutput":
        if isinstance(index, slice):
            return OneOutput(self._answers[index], self._name)
        return self._answers[index][self._name]

    def __len__(self) -> int:
        return len(self._answers)
