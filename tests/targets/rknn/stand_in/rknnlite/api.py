"""A stand-in for rknn-toolkit-lite2, which replays the same folder as the C library."""

import os
from pathlib import Path

import numpy as np


class RKNNLite:
    folder, run = Path(os.environ["REPLAY"]), 0

    def load_rknn(self, path):
        return 0 if Path(path).read_bytes().startswith(b"RKNN") else -1

    def init_runtime(self):
        return -(os.environ.get("FAIL") == "init_runtime")

    def inference(self, inputs):
        if "BY_INPUT" in os.environ:
            expected = [path for path in self.folder.glob("*.expects") if path.read_bytes() == inputs[0].tobytes()]
            self.run = int(expected[0].stem.removeprefix("run")) if expected else 0
        for at, array in enumerate(inputs):
            assert array.flags.c_contiguous
            array.tofile(self.folder / f"run{self.run}.fed{at}")
        outputs = [np.fromfile(path, np.float32) for path in sorted(self.folder.glob(f"run{self.run}.float*"))]
        self.run += 1
        return outputs

    def release(self):
        pass
