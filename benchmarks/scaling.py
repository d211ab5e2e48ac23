"""What verification costs on each route, and how the cost grows."""

import os
import sys
from pathlib import Path

import numpy as np

from benchmarks.harness import measure, onnxport, table
from benchmarks.models import chain, photo_crops, resnet18

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(folder: Path) -> str:
    def export(*arguments: object, runs: int = 1):
        return measure(onnxport("export", *arguments, "-o", folder / "out"), runs)

    resnet, lidar = resnet18(folder / "resnet18.onnx"), folder / "lidar.pth"
    measure([sys.executable, EXAMPLES / "make_lidar.py", lidar], 1)
    backbone = [lidar, "--preset", "kitti", "--to"]
    routes = {
        "ResNet-18 to onnx": [resnet, "--to", "onnx"],
        "ResNet-18 to rknn": [resnet, "--to", "rknn", "--chip", "rk3588"],
        "The example LiDAR backbone to libspconv": [*backbone, "libspconv"],
        "The example LiDAR backbone to onnx": [*backbone, "onnx"],
    }
    if data := os.environ.get("ONNXPORT_TEST_DATA"):
        routes["A small PSPNet to kneron"] = [f"{data}/mmseg/pspnet_v0.pth", "--to", "kneron", "--chip", "kl730"]
    costs = [[name, export(*route, "--no-verify"), export(*route)] for name, route in routes.items()]

    small = [EXAMPLES / "embedding.onnx", "--to", "onnx", "--mean", "127.5", "--std", "128", "--samples"]
    sizes = {
        "nodes": (2_000, lambda n: [chain(folder / f"{n}.onnx", n), "--to", "onnx", "--no-verify"]),
        "samples": (200, lambda n: [*small, photo_crops(folder / f"crops{n}", n)]),
        "photos, in ResNet-18": (100, lambda n: [resnet, *small[1:], photo_crops(folder / f"photos{n}", n)]),
        "points": (10_000, lambda n: [*backbone, "libspconv", "--samples", _clouds(folder, 1, n)]),
        "clouds": (4, lambda n: [*backbone, "libspconv", "--samples", _clouds(folder, n, 10_000)]),
    }
    growth = []
    for unit, (count, arguments) in sizes.items():
        few, many = (export(*arguments(n)) for n in (count, 10 * count))
        growth.append(
            [
                f"{count:,} {unit}",
                few,
                many,
                f"{many.seconds / few.seconds:.1f}",
                f"{many.mebibytes / few.mebibytes:.2f}",
            ]
        )
    return f"""## The cost of verification, and growth

One run each, on generated inputs.

{table(["Export", "`--no-verify`", "Verified"], costs)}

With ten times the work:

{table(["Size", "Cost", "At ten times", "Time ratio", "Memory ratio"], growth)}"""


def _clouds(parent: Path, count: int, size: int) -> Path:
    """A folder of clouds, each of `size` points on a wavy ground."""
    folder = parent / f"clouds-{count}-{size}"
    folder.mkdir()
    for seed in range(count):
        x, y, brightness = np.random.default_rng(seed).random((3, size))
        points = np.stack([70 * x, 80 * y - 40, 0.3 * np.sin(20 * x) - 1.5, brightness], 1)
        points.astype(np.float32).tofile(folder / f"{seed}.bin")
    return folder
