"""A sparse backbone on a full frame: our executor and the standard graph, against spconv."""

import json
import os
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.harness import RUNS, measure, python, table

_FRAME = "lidar/nuscenes_10sweep_ff9eff43.fp16.bin"
_CHILD = "import sys; sys.path.insert(0, sys.argv[1]); from benchmarks.lidar import time_one; time_one(*sys.argv[2:])"
_WAYS = {
    "spconv": "spconv, one thread",
    "products": "The matrix products alone, one thread",
    "executor": "onnxport's executor",
    "onnxruntime": "Standard graph, onnxruntime's default settings",
}


def run(folder: Path) -> str:
    import onnxport
    from examples.make_lidar import random_backbone, save_checkpoint
    from onnxport.data.clouds import read_bin
    from onnxport.data.points import generate_scene

    state = random_backbone("VoxelResBackBone8x", 5, (16, 32, 64, 128, 128))
    checkpoint = save_checkpoint(folder / "backbone.pth", state)
    ports = onnxport.export(checkpoint, to="onnx", out=folder / "standard", preset="nuscenes", verify=False).inputs
    frame = Path(os.environ.get("ONNXPORT_TEST_DATA", "")) / _FRAME
    cloud = read_bin(frame, 5) if frame.exists() else generate_scene(ports[0].preprocess[0], 0, patches=160)
    feeds = {port.name: port.preprocess[0].apply(cloud) for port in ports}
    np.savez(folder / "frame.npz", **feeds)

    costs = {way: measure(python(_CHILD, Path(__file__).parents[1], way, folder), runs=1) for way in _WAYS}
    times = {way: json.loads(cost.output.splitlines()[-1]) for way, cost in costs.items()}
    expected, rows = np.load(folder / "spconv.npy"), []
    for way, (wall, cpu) in times.items():
        error = ""
        if way not in ("spconv", "products"):
            error = f"{np.linalg.norm(np.load(folder / f'{way}.npy') - expected) / np.linalg.norm(expected):.1e}"
        ratios = (f"{wall / times[peer][0]:.2f}" for peer in ("spconv", "products"))
        memory = "" if way == "products" else f"{costs[way].mebibytes:,.0f} MiB"
        rows.append([_WAYS[way], f"{wall:.2f} s", f"{cpu:.2f} s", *ratios, memory, error])
    source = "a 10-sweep nuScenes frame" if frame.exists() else "a generated scene"
    return f"""## Sparse LiDAR backbone

VoxelResBackBone8x with random weights, in fp32, on {source} of {len(feeds["voxel_coords"]):,} voxels.
Times are for inference only. spconv has one thread, because its sums are wrong on more. onnxport uses all cores.

{table(["", "Time", "CPU time", "To spconv", "To the products", "Peak memory", "Relative L2"], rows)}

The standard graph's slowest operators: {_operator_shares(folder, feeds)}."""


def _operator_shares(folder: Path, feeds: dict) -> str:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.enable_profiling, settings.profile_file_prefix = True, str(folder / "profile")
    session = onnxruntime.InferenceSession(folder / "standard/model.onnx", settings)
    session.run(None, feeds)
    times = Counter[str]()
    for event in json.loads(Path(session.end_profiling()).read_text()):
        operator = event.get("args", {}).get("op_name")
        if operator and operator not in ("Loop", "Scan", "If"):  # Their bodies are counted by themselves.
            times[operator] += event["dur"]
    return ", ".join(f"{operator} {spent / times.total():.0%}" for operator, spent in times.most_common(5))


def time_one(way: str, folder: str) -> None:
    feeds = dict(np.load(Path(folder, "frame.npz")))
    if way == "onnxruntime":
        compute = _onnxruntime(Path(folder, "standard/model.onnx"), feeds)
    else:
        from onnxport.passes.sparse.rewrites import fuse
        from onnxport.sources.lidar.backbones import read_backbone

        network, _ = fuse(read_backbone(Path(folder, "backbone.pth")).network((41, 1440, 1440)))
        compute = {"spconv": _spconv, "products": _products, "executor": _executor}[way](network, feeds)
    times = []
    for _ in range(RUNS):
        result = None
        wall, cpu = time.perf_counter(), time.process_time()
        result = compute()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    np.save(Path(folder, f"{way}.npy"), result)
    json.dump([statistics.median(each) for each in zip(*times, strict=True)], sys.stdout)


def _onnxruntime(path, feeds):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda: session.run(None, feeds)[0]


def _executor(network, feeds):
    from onnxport.runners.sparse import Executor

    return lambda: Executor(network)(feeds)["bev"]


def _spconv(network, feeds, seen=lambda conv, result: None):
    import spconv.pytorch as sp
    import torch

    from onnxport.sources.spconv.calling import on_cpu

    convs, keys = {}, {}
    for layer in network.convolutions():
        weight, bias = (torch.tensor(each, dtype=torch.float32).contiguous() for each in layer.weights)
        make, window = sp.SubMConv3d if layer.kind == "submanifold" else sp.SparseConv3d, layer.window
        key = keys.setdefault(network.rulebook(layer), layer.name)
        conv = make(weight.shape[-1], len(weight), window.kernel, window.stride, window.padding, indice_key=key)
        conv.weight.data, conv.bias.data, convs[layer.name] = weight, bias, conv

    def compute():
        x = before = sp.SparseConvTensor(*map(torch.from_numpy, feeds.values()), list(network.grid), 1)
        with on_cpu():
            for layer in network.layers:
                if layer.name in convs:
                    before, x = (x if layer.attributes["activation"] == "ReLU" else before), convs[layer.name](x)
                    seen(convs[layer.name], x)
                if layer.op == "Add":
                    x = x + before
                if "Relu" in (layer.op, layer.attributes.get("activation", "").capitalize()):
                    x.features.relu_()
            return x.dense().flatten(1, 2).numpy()

    return compute


def _products(network, feeds):
    """As many multiplications as the frame has pairs of sites, on operands that stay in the cache."""
    from threadpoolctl import threadpool_limits

    work = []

    def count_pairs(conv, result):
        pairs = int(result.indice_dict[conv.indice_key].indice_pair_num.sum())
        pairs = 2 * pairs + len(result.features) if conv.subm else pairs  # spconv counts one of two mirrored taps.
        work.append((pairs, conv.in_channels, conv.out_channels))

    _spconv(network, feeds, count_pairs)()
    threadpool_limits(1)

    def compute():
        for pairs, inputs, outputs in work:
            rows, matrix = np.ones((1024, 3 * inputs), np.float32), np.ones((3 * inputs, outputs), np.float32)
            for _ in range(round(pairs / 3 / 1024)):
                rows @ matrix
        return sum(2 * pairs * inputs * outputs for pairs, inputs, outputs in work)

    return compute
