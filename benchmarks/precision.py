"""What each recipe does to a trained classifier."""

from pathlib import Path

import onnxport
from benchmarks.harness import table
from benchmarks.models import photo_crops, resnet18

_RECIPES = {
    "onnx": ("int8", "int8-keep-1", "int8-keep-4", "fp16"),
    "rknn": ("int8", "hybrid-proposal", "auto-hybrid-0.999", "int16", "fp16"),
}
_CROPS = 120


def run(folder: Path) -> str:
    model, crops = resnet18(folder / "resnet18.onnx"), photo_crops(folder / "crops", _CROPS)
    options = {"mean": "123.675,116.28,103.53", "std": "58.395,57.12,57.375", "samples": crops, "min_agreement": 0.5}
    rows = []
    for target, recipes in _RECIPES.items():
        for recipe in recipes:
            chip = "rk3588" if target == "rknn" else None
            result = onnxport.export(model, to=target, out=folder / "out", chip=chip, recipe=recipe, **options)
            (trial,) = result.budget.trials
            rows.append(
                [target, recipe, f"{trial.size / 1e6:.1f} MB", f"{trial.agreement:.3f}", f"{trial.seconds:.0f} s"]
            )
    return f"""## Schemes on ResNet-18

timm/resnet18.a1_in1k ({model.stat().st_size / 1e6:.1f} MB in fp32),
with {_CROPS // 2} crops of four scikit-image photos to
calibrate and {_CROPS // 2} others to judge, so one changed answer is {2 / _CROPS:.3f}.
This is agreement with the fp32 model, not accuracy. rknn is the rk3588 in Rockchip's simulator. Each trial ran once,
and its time includes the check.

{table(["Target", "Scheme", "Size", "Top-1 agreement", "Trial"], rows)}"""
