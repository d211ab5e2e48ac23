"""Keeping tensors that are needed again, such as a reference's outputs, without holding them all in memory."""

import math
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from onnxport.processing import Array, Key, Tensors

_MAX_BYTES_IN_MEMORY = 1 << 22
_MIN_BYTES_ON_DISK = 1 << 10
"""An array up to this size always stays in memory."""
_MAX_MEMOIZED_BYTES = 1 << 30


@dataclass(frozen=True)
class _Stored:
    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def read(self) -> Array:
        return np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset).reshape(self.shape)


class CachedTensors(Mapping[Key, Array]):
    """Named tensors in a `TensorCache`. One that is on disk is read each time that it is asked for."""

    def __init__(self, places: dict[Key, Array | _Stored]) -> None:
        self._places = places

    def __getitem__(self, name: Key) -> Array:
        place = self._places[name]
        return place.read() if isinstance(place, _Stored) else place

    def __contains__(self, name: object) -> bool:
        return name in self._places  # Mapping's own would read the file.

    def __iter__(self) -> Iterator[Key]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def load(self) -> Tensors:
        return dict(self)


class TensorCache:
    """Holds the first few megabytes in memory, and the rest in a file."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"cache-{uuid4().hex}"
        self._room = _MAX_BYTES_IN_MEMORY
        self._room_on_disk = min(_MAX_MEMOIZED_BYTES, shutil.disk_usage(folder).free // 4)
        self._lock = threading.Lock()

    def keep(self, tensors: Tensors) -> CachedTensors:
        """Store the tensors, and return a mapping that reads them back."""
        with self._lock:
            return CachedTensors({name: self._place(array) for name, array in tensors.items()})

    def memoize(self, make: Callable[[], Tensors]) -> Callable[[], Tensors]:
        """Wrap `make`, such as a picture's decoding, so that it keeps its result while the disk has room to spare."""
        kept: list[CachedTensors] = []

        def memoized() -> Tensors:
            if kept:
                return kept[0].load()
            tensors = make()
            if (size := sum(array.nbytes for array in tensors.values())) <= self._room_on_disk:
                self._room_on_disk -= size
                kept.append(self.keep(tensors))
            return tensors

        return memoized

    def _place(self, array: Array) -> Array | _Stored:
        if array.nbytes <= max(self._room, _MIN_BYTES_ON_DISK) or array.dtype.kind not in "fiub":
            self._room -= array.nbytes
            return array if array.base is None else array.copy()  # A view would keep a whole stack alive.
        with self._path.open("ab") as file:
            offset = file.tell()
            if array.flags.c_contiguous:
                file.write(array.data)
            else:  # In parts, since it may be a large photo that is only turned.
                for part in np.nditer(array, ["external_loop", "buffered"], order="C", buffersize=1 << 20):
                    file.write(np.ascontiguousarray(part).data)
        return _Stored(self._path, offset, array.dtype, array.shape)
