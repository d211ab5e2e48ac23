"""Writes a LiDAR checkpoint with random weights, without torch: python examples/make_lidar.py FILE.pth [CONFIG [BIN]]

It holds a sparse backbone, or the whole detector that the training config describes. BIN gets a made-up frame.
"""

import pickle
import re
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np

from onnxport.core.job import temporary_job
from onnxport.data.points import generate_scene
from onnxport.processing.points import Voxelize
from onnxport.sources.lidar.backbones import ARCHITECTURES
from onnxport.sources.lidar.configs import find_config, stated_grid
from onnxport.sources.lidar.layers import DenseNetwork
from onnxport.sources.lidar.options import LidarOptions
from onnxport.sources.lidar.parts import ENCODED_PILLARS, MAP
from onnxport.sources.sparse import network_grid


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


class RandomWeights(dict):
    """Stands in for a checkpoint, and makes up each tensor that is asked for from its name."""

    def take(self, key, shape, why=""):
        random, (layer, _, name) = np.random.default_rng(zlib.crc32(key.encode())), key.rpartition(".")
        if len(shape) == 1:
            centre = 1 if name in ("weight", "running_var") else -3 * self._gives_scores(layer)
            values = random.normal(centre, 0.05, shape)
        else:
            inputs = shape[0] if "deblocks" in key else np.prod(shape[1:])
            follows_a_backbone = re.search(r"\.blocks\.0\.[01]$", layer) and shape[1] > 128
            takes_large_values = follows_a_backbone or layer.endswith(".0.linear")
            gain = 0.4 if takes_large_values else 5 if self._gives_scores(layer) else 1.2
            values = random.normal(0, gain / np.sqrt(inputs), shape)
        self[key] = values.astype(np.float32)
        return self[key]

    @staticmethod
    def _gives_scores(layer):
        """Their bias is low, so that empty cells have no boxes."""
        return bool(re.search(r"(conv_cls|\.(hm|heatmap)\.\d)$", layer))

    def leave_out(self, prefix):
        pass


def random_detector(path, backbone=None, widths=(16, 32, 64, 128, 128)):
    """The state dict for a config of OpenPCDet or mmdet3d. The second does not name its `backbone`."""
    state = RandomWeights()
    options = LidarOptions(config=path)
    with temporary_job() as job:
        config = find_config(path, options)
        grid, detectors = stated_grid(config, options, job, None), config.framework.detectors
    if detectors.uses_pillars(config.settings):
        _, encoder = detectors.pillar_encoder(config.settings, grid, state)
        shape = (encoder.shapes[ENCODED_PILLARS][0], *grid.grid[1:])
    else:
        setup = config.framework.sparse_setup(config.settings)
        name, cells = backbone or setup.architecture, network_grid(Voxelize(**dict(grid)))
        for key, value in random_backbone(name, grid.channels, widths).items():
            state[f"{setup.key}.{key}"] = value
            if setup.block_biases and key.endswith((".conv1.weight", ".conv2.weight")):
                state.take(f"{setup.key}.{key.removesuffix('weight')}bias", value.shape[:1])
        architecture = next(each for each in ARCHITECTURES if each.name == name)
        for unit in (architecture.with_paddings(setup.paddings) if setup.paddings else architecture).units:
            cells = unit.window.output_grid(cells) if unit.window else cells
        shape = (widths[-1] * cells[0], *cells[1:])
    detectors.neck_and_head(config.settings, grid, DenseNetwork(state, MAP, shape))
    return dict(state)


def made_up_frame(path):
    options = LidarOptions(config=path)
    with temporary_job() as job:
        return generate_scene(stated_grid(find_config(path, options), options, job, None), seed=0)


def save_checkpoint(path, state, meta=None):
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
        facts = plain("meta", meta) + b"s" if meta else b""
        archive.writestr("archive/data.pkl", b"\x80\x02}" + facts + plain("model_state") + b"}(" + entries + b"us.")
        archive.writestr("archive/version", "3\n")
    return path


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.parent.mkdir(parents=True, exist_ok=True)
    alone = {f"backbone_3d.{key}": value for key, value in random_backbone().items()}
    save_checkpoint(target, random_detector(Path(sys.argv[2])) if sys.argv[2:] else alone)
    if sys.argv[3:]:
        made_up_frame(Path(sys.argv[2])).tofile(sys.argv[3])
