"""The time that we estimate from the compiler's cycles, beside the frame rates that Rockchip measured on boards."""

import os
from pathlib import Path

import onnxport
from benchmarks.harness import table
from onnxport.sources.torchvision_ops import prepare_torchvision

_CHIPS = ("rk3566", "rk3588")
_PUBLISHED_FPS = {
    "MobileNetV2": (180.7, 450.7),
    "ResNet-50 v2": (37.9, 110.1),
    "YOLOv5n": (39.7, 82.5),
    "YOLOv8n": (34.0, 73.5),
}
_TIMM_NAMES = {"MobileNetV2": "mobilenetv2_100", "ResNet-50 v2": "resnetv2_50"}


def estimate(name: str, chip: str, data: Path, out: Path) -> float:
    prepare_torchvision()
    import timm

    options = {"samples": sorted(data.glob("coco/images/*.jpg"))[:2], "precision": "int8", "verify": False}
    if name in _TIMM_NAMES:
        model = timm.create_model(_TIMM_NAMES[name]).eval()
        options |= {"shape": [1, 3, 224, 224], "mean": 127.5, "std": 128}
    else:
        model, options["task"] = data / f"models/{name.lower()}.onnx", "detection"
    return onnxport.export(model, to="rknn", chip=chip, out=out, **options).cost.estimated_ms


def run(folder: Path) -> str:
    data, rows = Path(os.environ["ONNXPORT_TEST_DATA"]), []
    for name, rates in _PUBLISHED_FPS.items():
        for chip, rate in zip(_CHIPS, rates, strict=True):
            ours, theirs = estimate(name, chip, data, folder / "out"), 1000 / rate
            rows.append([name, chip, f"{ours:.1f} ms", f"{theirs:.1f} ms", f"{theirs / ours:.2f}"])
    return f"""## Estimated time on Rockchip's NPUs

The compiler's cycles at 1 GHz, beside the int8 times that airockchip/rknn_model_zoo publishes for one NPU core.
Our files are similar, but not Rockchip's: timm's classifiers at 224x224, and stock detectors at 640x640.

{table(["Network", "Chip", "Our estimate", "Rockchip's board", "Board / estimate"], rows)}"""
