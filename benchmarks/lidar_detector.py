"""A full-size CenterPoint from points to boxes, stage by stage."""

import json
import os
import resource
import statistics
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from benchmarks.harness import RUNS, measure, python, table

_FRAME = "lidar/nuscenes_10sweep_ff9eff43.fp16.bin"
_CHILD = (
    "import sys; sys.path.insert(0, sys.argv[1]); from benchmarks.lidar_detector import time_one; "
    "time_one(*sys.argv[2:])"
)
_STAGES = {
    "voxels": "Voxelising (host)",
    "backbone": "Sparse backbone, in standard operators",
    "head": "Neck and head",
    "decode": "Decoding (host)",
    "nms": "Rotated NMS (host)",
    "whole": "All of it, as the bundle's one graph",
}
_HOST = ("voxels", "decode", "nms")


def config():
    """The sizes of the usual CenterPoint for nuScenes at 0.075 m. With no score threshold, NMS gets all it can."""
    groups = [[f"class {head}.{index}" for index in range(count)] for head, count in enumerate((1, 2, 2, 1, 2, 2))]
    columns = ["x", "y", "z", "intensity", "timestamp"]
    branches = {"center": 2, "center_z": 1, "dim": 3, "rot": 2, "vel": 2}
    voxels = {"VOXEL_SIZE": [0.075, 0.075, 0.2], "MAX_POINTS_PER_VOXEL": 10, "MAX_NUMBER_OF_VOXELS": {"test": 160_000}}
    levels = {"LAYER_NUMS": [5, 5], "LAYER_STRIDES": [1, 2], "NUM_FILTERS": [128, 256], "UPSAMPLE_STRIDES": [1, 2]}
    head = {
        "NAME": "CenterHead",
        "CLASS_NAMES_EACH_HEAD": groups,
        "SHARED_CONV_CHANNEL": 64,
        "NUM_HM_CONV": 2,
        "SEPARATE_HEAD_CFG": {
            "HEAD_ORDER": list(branches),
            "HEAD_DICT": {name: {"out_channels": width, "num_conv": 2} for name, width in branches.items()},
        },
        "TARGET_ASSIGNER_CONFIG": {"FEATURE_MAP_STRIDE": 8},
        "POST_PROCESSING": {
            "POST_CENTER_LIMIT_RANGE": [-61.2, -61.2, -100, 61.2, 61.2, 100],
            "MAX_OBJ_PER_SAMPLE": 500,
            "NMS_CONFIG": {"NMS_TYPE": "nms_gpu", "NMS_THRESH": 0.2, "NMS_PRE_MAXSIZE": 1000, "NMS_POST_MAXSIZE": 83},
        },
    }
    return {
        "CLASS_NAMES": [name for group in groups for name in group],
        "DATA_CONFIG": {
            "POINT_CLOUD_RANGE": [-54, -54, -5, 54, 54, 3],
            "POINT_FEATURE_ENCODING": {
                "encoding_type": "absolute_coordinates_encoding",
                **dict.fromkeys(("src_feature_list", "used_feature_list"), columns),
            },
            "DATA_PROCESSOR": [{"NAME": "transform_points_to_voxels", **voxels}],
        },
        "MODEL": {
            "NAME": "CenterPoint",
            "VFE": {"NAME": "MeanVFE"},
            "BACKBONE_3D": {"NAME": "VoxelResBackBone8x"},
            "MAP_TO_BEV": {"NAME": "HeightCompression", "NUM_BEV_FEATURES": 256},
            "BACKBONE_2D": {"NAME": "BaseBEVBackbone", **levels, "NUM_UPSAMPLE_FILTERS": [256, 256]},
            "DENSE_HEAD": head,
        },
    }


def run(folder: Path) -> str:
    import onnxport
    from examples.make_lidar import random_detector, save_checkpoint
    from onnxport.data.clouds import read_bin
    from onnxport.data.points import generate_scene

    (path := folder / "config.yaml").write_text(yaml.safe_dump(config()))
    export = partial(onnxport.export, save_checkpoint(folder / "model.pth", random_detector(path)), config=path)
    export(to="onnx", out=folder / "backbone", verify=False)
    export(to="libspconv", out=folder / "chain", task="detection", verify=False)
    step = export(to="onnx", out=folder / "whole", task="detection", verify=False).inputs[0].preprocess[0]
    frame = Path(os.environ.get("ONNXPORT_TEST_DATA", "")) / _FRAME
    cloud = read_bin(frame, 5) if frame.exists() else generate_scene(step, 0, patches=160)
    np.savez(folder / "known.npz", points=cloud.astype(np.float32))

    figures = {}
    for stage in _STAGES:
        figures[stage] = json.loads(measure(python(_CHILD, Path(__file__).parents[1], stage, folder), runs=1).output)
    total = sum(seconds for stage, (seconds, _) in figures.items() if stage != "whole")
    rows = [
        [_STAGES[stage], f"{seconds * 1000:,.0f} ms", f"{seconds / total:.3f}", f"{mebibytes:,.0f} MiB"]
        for stage, (seconds, mebibytes) in figures.items()
    ]
    known = np.load(folder / "known.npz")
    source = "a 10-sweep nuScenes frame" if frame.exists() else "a generated scene"
    return f"""## LiDAR detector, from points to boxes

A full-size CenterPoint with random weights, in fp32 in onnxruntime, on {source} of {len(cloud):,} points.
NMS keeps {len(known["detections"]):,} of {len(known["candidates"]):,} boxes. Times leave out loading.
For a host step, the memory is what NumPy allocates.

{table(["Stage", "Time", "Share", "Memory"], rows)}"""


def time_one(stage: str, folder: str) -> None:
    """Each stage starts from what the earlier ones saved."""
    import onnxruntime

    from onnxport.formats.bundle import read_manifest
    from onnxport.processing import run_calls
    from onnxport.program.statements import feed_for

    ends, known = read_manifest(Path(folder, "whole")).program.interface, dict(np.load(Path(folder, "known.npz")))
    files = {"backbone": "backbone/model.onnx", "head": "chain/model.head.onnx", "whole": "whole/model.onnx"}
    session = onnxruntime.InferenceSession(Path(folder, files[stage])) if stage in files else None

    def network(values):
        results = session.run(None, {port.name: values[port.name] for port in session.get_inputs()})
        return dict(zip((port.name for port in session.get_outputs()), results, strict=True))

    compute = {
        "voxels": lambda: feed_for(ends.inputs, known),
        "decode": lambda: run_calls(ends.answer_calls[:1], known),
        "nms": lambda: run_calls(ends.answer_calls[1:], known),
        "whole": lambda: run_calls(ends.answer_calls, network(feed_for(ends.inputs, known))),
    }.get(stage, partial(network, known))
    times = []
    for _ in range(RUNS):
        start, results = time.perf_counter(), compute()
        times.append(time.perf_counter() - start)
    mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if stage in _HOST:
        tracemalloc.start()
        compute()
        mebibytes = tracemalloc.get_traced_memory()[1] / 2**20
    np.savez(Path(folder, "known.npz"), **known | results)
    json.dump([statistics.median(times), mebibytes], sys.stdout)
