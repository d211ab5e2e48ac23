"""One export for each route, made when a test first asks for it."""

from functools import cache

import pytest

import onnxport
from examples.make_lidar import random_backbone, save_checkpoint
from onnxport.passes import simplify
from onnxport.sources.nemo import framework
from support import EXAMPLE, ROOT

FACE = {"cut_l2_norm": True, "mean": "120,125,130", "std": "60,64,68", "channel_order": "bgr"}
VOXELS = {"point_range": "0,-2.4,-3,6.4,2.4,1", "voxel_size": "0.1,0.1,0.1", "max_points": 2, "max_voxels": 3000}


def break_a_relu(editor):
    return sum(editor.replace_op(n, "Abs", n.inputs[0]) for n in editor.nodes("Relu") if n.outputs[0].name == "relu1")


@pytest.fixture(scope="session")
def exported(tmp_path_factory, faces):
    folder = tmp_path_factory.mktemp("bundles")
    lidar = save_checkpoint(folder / "lidar.pth", random_backbone(widths=(16, 16, 16, 16, 16)))
    jobs = {
        "onnx": (EXAMPLE, "onnx", FACE),
        "unchecked": (EXAMPLE, "onnx", {"verify": False}),
        "failed": (EXAMPLE, "onnx", FACE),
        "auto": (EXAMPLE, "onnx", FACE | {"precision": "auto", "samples": faces}),
        "kneron": (EXAMPLE, "kneron", FACE | {"chip": "kl720", "bake_normalization": True}),
        "findings": (EXAMPLE, "kneron", {"chip": "kl520"}),
        "rknn": (EXAMPLE, "rknn", FACE | {"chip": "rk3588"}),
        "libspconv": (lidar, "libspconv", VOXELS),
        "lidar": (lidar, "onnx", VOXELS | {"coordinate_order": "xyz"}),
        "speech": (ROOT / "examples/digits.nemo", "sherpa-onnx", {"samples": ROOT / "examples/digits.flac"}),
    }

    @cache
    def export(name):
        source, target, options = jobs[name]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(framework, "installed_version", lambda: None)  # NeMo takes long to start.
            if name == "failed":
                patch.setitem(simplify._REPEATED, "merge-casts", (break_a_relu, "broke {}"))
            return onnxport.export(source, to=target, out=folder / name, **options)

    return export
