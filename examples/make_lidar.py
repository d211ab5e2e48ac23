"""Writes a LiDAR checkpoint with random weights, without torch: python examples/make_lidar.py FILE.pth"""

import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np

from onnxport.sources.lidar.architectures import ARCHITECTURES


def random_backbone(name="VoxelBackBone8x", channels=4, widths=(16, 32, 64, 64, 128), seed=0):
    """A state dict in the layout of spconv 2.2, scaled so that values stay near 1. Each stride starts a width."""
    random, state, stage = np.random.default_rng(seed), {}, 0
    for unit in next(each for each in ARCHITECTURES if each.name == name).units:
        stage += unit.window is not None
        width, active_taps = widths[stage], np.prod(unit.kernel) / 3
        spread = (1 if state else 0.05) / np.sqrt(channels * active_taps)  # The first layer is given metres.
        state[f"{unit.conv}.weight"] = random.normal(0, spread, (width, *unit.kernel, channels))
        for part, centre in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            state[f"{unit.norm}.{part}"] = random.normal(centre, 0.1, width)
        channels = width
    return {key: value.astype(np.float32) for key, value in state.items()}


def save_checkpoint(path, state):
    """torch.save's zip format. The pickle is put together by hand, since it names torch's functions."""

    def plain(*values):
        return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)

    entries = b""
    with zipfile.ZipFile(path, "w") as archive:
        for index, (key, array) in enumerate(state.items()):
            array = np.ascontiguousarray(array, "<f4")
            archive.writestr(f"archive/data/{index}", array.tobytes())
            storage = b"(" + plain("storage") + b"ctorch\nFloatStorage\n" + plain(str(index), "cpu", array.size) + b"tQ"
            layout = plain(0, array.shape, tuple(stride // 4 for stride in array.strides), False, {})
            entries += plain(key) + b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"tR"
        archive.writestr("archive/data.pkl", b"\x80\x02}" + plain("model_state") + b"}(" + entries + b"us.")
        archive.writestr("archive/version", "3\n")
    return path


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.parent.mkdir(parents=True, exist_ok=True)
    save_checkpoint(target, {f"backbone_3d.{key}": value for key, value in random_backbone().items()})
