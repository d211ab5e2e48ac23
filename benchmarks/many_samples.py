"""Verification and `eval` on many photos, beside the inference that they need."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.harness import measure, onnxport, table
from benchmarks.models import resnet18
from onnxport import load


def inference_seconds(path: Path, count: int, *, optimize: bool) -> float:
    """One input after the other on all cores, with no pictures to decode and nothing to compare."""
    settings = onnxruntime.SessionOptions()
    if not optimize:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, settings)
    feeds = {port.name: np.random.default_rng(0).random(port.shape, np.float32) for port in session.get_inputs()}
    start = time.perf_counter()
    for _ in range(count):
        session.run(None, feeds)
    return time.perf_counter() - start


def copies(data: Path, folder: Path, count: int) -> tuple[Path, Path]:
    """Photos, and their boxes."""
    photos, images, boxes = sorted(data.glob("coco/images/*.jpg")), folder / "images", folder / "labels"
    for each in (images, boxes):
        each.mkdir(parents=True)
    for number in range(count):
        photo = photos[number % len(photos)]
        shutil.copyfile(photo, images / f"{number}.jpg")
        if (label := data / f"coco/labels/{photo.stem}.txt").exists():
            shutil.copyfile(label, boxes / f"{number}.txt")
    return images, boxes


def own_classes(bundle: Path, images: Path) -> Path:
    """The model's own answers as labels. At a perfect score, `eval` tries no other preparation."""
    with load(bundle) as model:
        rows = [f"{result.name},{result.outputs['logits'].argmax()}\n" for result in model.run_all(images)]
    (path := images.with_name("classes.csv")).write_text("".join(rows))
    return path


def run(folder: Path) -> str:
    data, out, rows = Path(os.environ["ONNXPORT_TEST_DATA"]), folder / "out", []
    detection, classification = ["--task", "detection"], ["--task", "classification", "--mean", "115", "--std", "58"]
    models = {
        "FastestDet": (data / "models/fastestdet.onnx", detection, 1000),
        "ResNet-18": (resnet18(folder / "resnet18.onnx"), classification, 500),
        "YOLOv8n": (data / "models/yolov8n.onnx", detection, 128),
    }
    for name, (model, task, count) in models.items():
        images, boxes = copies(data, folder / name, count)
        export = onnxport("export", model, "--to", "onnx", *task, "-o", out)
        start_up = measure([*export, "--no-verify"], 1).seconds
        verified = measure([*export, "--samples", images], 1)
        labels = boxes if task is detection else own_classes(out, images)
        scored = measure(onnxport("eval", out, "--samples", images, "--labels", labels), 1)
        optimized = inference_seconds(out / "model.onnx", count, optimize=True)
        source, plain = (inference_seconds(path, count, optimize=False) for path in (model, out / "model.onnx"))
        for job, cost, bare in (("export", verified, source + plain + optimized), ("eval", scored, plain)):
            rows.append([f"{name}, {count:,}", job, cost, f"{bare:.1f} s", f"{(cost.seconds - start_up) / bare:.2f}"])
    return f"""## Many photos

COCO photos, one run each. An export runs each photo three times, and `eval` once. Bare inference is those runs alone.
The ratio is `(onnxport - unverified export) / bare inference`. The rest is reading photos, decoding boxes and scoring.
For a detector, `eval` also tries other preprocessing on up to 256 photos.

{table(["Model, photos", "Job", "onnxport", "Bare inference", "Ratio"], rows)}"""
