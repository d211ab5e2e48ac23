"""Trained detectors in a small number format: what they cost in mAP, and how box agreement follows that."""

import os
from pathlib import Path

import onnxport
from benchmarks.harness import table

_SEARCHED = {"YOLOv8n": "yolov8n", "YOLOv5n": "yolov5n", "YOLOX-nano": "yolox_nano"}
_TARGETS = {"onnx": {}, "rknn": {"chip": "rk3588"}}


def trials(data: Path, name: str, target: str, folder: Path) -> list[list[str]]:
    model = data / f"models/{_SEARCHED[name]}.onnx"
    options = {"samples": data / "coco/images", "labels": data / "coco/labels", "task": "detection", **_TARGETS[target]}
    result = onnxport.export(model, to=target, out=folder / "out", precision="auto", max_drop=0.01, **options)
    source = result.accuracy.source
    return [
        [
            name,
            target,
            f"**{trial.recipe}**" if trial.kept else trial.recipe,
            f"{model.stat().st_size / 1e6:.1f} to {trial.size / 1e6:.1f} MB",
            f"{source:.3f} to {trial.accuracy:.3f}",
            f"{source - trial.accuracy:z.3f}",
            f"{trial.agreement:.3f}",
        ]
        for trial in result.budget.trials
        if trial.accuracy is not None
    ]


def section(rows: list[list[str]]) -> str:
    return f"""## Detectors in int8

`--task detection --precision auto --max-drop 0.01` on 128 photos of COCO val2017, which people labelled for the COCO
Consortium. 64 calibrate and the other 64 judge, so a loss of under 0.01 is within the noise of the set. Each row is one
trial, and the one that was kept is in bold. rknn is the rk3588 in Rockchip's simulator. For int8 with toolkit 1.4,
Rockchip publishes losses of 0.017 for YOLOv5s (0.370 to 0.353) and 0.018 for YOLOX-s (0.391 to 0.373).

{table(["Model", "Target", "Scheme", "Size", "mAP", "Loss", "Box agreement"], rows)}"""


def run(folder: Path) -> str:
    data = Path(os.environ["ONNXPORT_TEST_DATA"])
    return section([row for name in _SEARCHED for target in _TARGETS for row in trials(data, name, target, folder)])
