"""One file of the bundle on a Rockchip NPU, in rknn-toolkit-lite2."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from rknnlite.api import RKNNLite


class Network:
    def __init__(self, path: Path, inputs: list[str], outputs: list[str], shapes: list[list[int] | None]) -> None:
        self.rknn, self.shapes = RKNNLite(), shapes
        if code := self.rknn.load_rknn(str(path)):
            raise RuntimeError(f"RKNN cannot read {path} (code {code}). Name the folder of the bundle.")
        if code := self.rknn.init_runtime():
            raise RuntimeError(
                f"The NPU cannot load {path} (code {code}). Check the chip, its driver and the version of librknnrt.so."
            )

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        """Inputs with four axes are NHWC. The NPU applies the mean and std, and the outputs come as floats."""
        outputs = self.rknn.inference([np.ascontiguousarray(value) for value in feeds.values()])
        if outputs is None:
            raise RuntimeError("The NPU did not run the model. The lines above hold the cause that RKNN gives.")
        # The runtime pads some shapes with ones.
        return [each if self.shapes[at] is None else each.reshape(self.shapes[at]) for at, each in enumerate(outputs)]

    def close(self) -> None:
        self.rknn.release()
