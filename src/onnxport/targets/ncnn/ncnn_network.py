"""The .param and .bin of the bundle in ncnn."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import ncnn
import numpy as np

NO_BATCH = 233


class Network:
    def __init__(
        self,
        path: Path,
        inputs: list[str],
        outputs: list[str],
        shapes: dict[str, list[int]],
        batch_axes: dict[str, int | None],
        half: bool,
    ) -> None:
        """Without `half`, ncnn is kept from computing in fp16, which it does by default on ARM."""
        self.net, self.outputs, self.shapes = ncnn.Net(), outputs, shapes
        self.axes = {name: NO_BATCH if axis is None else axis for name, axis in batch_axes.items()}
        self.net.opt.use_fp16_packed = self.net.opt.use_fp16_storage = self.net.opt.use_fp16_arithmetic = half
        for load, file in ((self.net.load_param, path), (self.net.load_model, path.with_suffix(".bin"))):
            if load(str(file)):
                raise RuntimeError(f"ncnn refused {file.name}. The lines above hold the cause that it gives.")

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        return [self.as_declared(name, array) for name, array in self.extract(feeds).items()]

    def extract(self, feeds: dict[str, Any]) -> dict[str, Any]:
        results = {}
        with self.net.create_extractor() as extractor:
            for name, value in feeds.items():
                # ncnn checks no sizes, and a Mat does not own the memory of its array.
                array = np.ascontiguousarray(self.as_declared(name, value))
                if extractor.input(name, ncnn.Mat(array, batch_index=self.axes[name]).clone()):
                    raise RuntimeError(f"The model has no input {name}.")
            for name in self.outputs:
                status, mat = extractor.extract(name)
                if status or mat.empty():
                    raise RuntimeError(f"ncnn did not compute {name} (code {status}).")
                results[name] = mat.numpy(batch_index=self.axes[name]).copy()
        return results

    def as_declared(self, name: str, array: Any) -> Any:
        """Give the array the shape of its port. A Mat may lack axes of size 1, as after a global pool."""
        declared = self.shapes.get(name, array.shape)
        if [size for size in declared if size != 1] != [size for size in array.shape if size != 1]:
            raise ValueError(f"{name} has the shape {list(array.shape)} instead of {declared}.")
        return array.reshape(declared)

    def close(self) -> None:
        self.net.clear()
