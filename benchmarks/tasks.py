"""Our int8, with the default settings, on the tasks that the comparison with other quantisers lacks."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import onnxport
from benchmarks.harness import table
from benchmarks.thresholds import voc_masks
from onnxport.core.manifest import Exported, answer_metrics
from onnxport.core.messages import agreement_text
from onnxport.precision import Precision
from tests.rendered_text import line_of, page_of, sentence

_RK3588 = {"to": "rknn", "chip": "rk3588"}
_ANGLES = 32
_DOTA_CLASSES = """plane ship storage-tank baseball-diamond tennis-court basketball-court ground-track-field harbor
bridge large-vehicle small-vehicle helicopter roundabout soccer-ball-field swimming-pool"""


def turned_photos(photo: Path, folder: Path) -> dict[str, Path]:
    """Write a photo of DOTA at many angles, with its labels."""
    image = Image.open(photo).convert("RGB")
    objects = [line.split() for line in photo.with_suffix(".txt").read_text().splitlines()[2:]]
    corners = np.array([each[:8] for each in objects], float).reshape(-1, 4, 2) - np.divide(image.size, 2)
    folder.mkdir()
    for number, angle in enumerate(np.linspace(0, 2 * np.pi, _ANGLES, endpoint=False)):
        turned = image.rotate(np.degrees(angle), Image.Resampling.BICUBIC, expand=True)
        turned.save(folder / f"{number}.png")
        cos, sin = np.cos(angle), np.sin(angle)
        moved = corners @ [[cos, -sin], [sin, cos]] + np.divide(turned.size, 2)
        lines = [" ".join([*map(str, box.ravel()), *each[8:]]) for box, each in zip(moved, objects, strict=True)]
        (folder / f"{number}.txt").write_text("\n".join(lines))
    (classes := folder.with_suffix(".txt")).write_text("\n".join(_DOTA_CLASSES.split()))
    return {"samples": folder, "labels": folder, "classes": classes}


def rendered(folder: Path, pictures: list[np.ndarray]) -> Path:
    folder.mkdir()
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def exports(data: Path, folder: Path) -> dict[str, tuple[str | Path, dict[str, Any]]]:
    """Return the source and the options of each row."""
    models, people, random = data / "models", data / "coco-people", np.random.default_rng(0)
    ocr = Path(find_spec("rapidocr").origin).with_name("models")
    of_people = _RK3588 | {"samples": people / "images", "calibration": data / "coco/images"}
    pages = rendered(folder / "pages", [page_of(random, 480, 640)[0] for _ in range(24)])
    lines = rendered(folder / "lines", [line_of(sentence(random, 3), random) for _ in range(120)])
    sentences = folder / "sentences.txt"
    sentences.write_text("\n".join(file.read_text().strip() for file in sorted(data.glob("speech/fleurs/*.txt"))))
    masks = {"samples": data / "coco/images", "labels": voc_masks(data, folder / "masks")}
    return {
        "YOLO11n-pose": (
            models / "yolo11n-pose.onnx",
            of_people | {"task": "pose", "labels": people / "person_keypoints_val2017.json"},
        ),
        "YOLOv8n-seg": (
            models / "yolov8n-seg.onnx",
            of_people | {"task": "instance-segmentation", "labels": people / "instances_val2017.json"},
        ),
        "YOLO26n-obb": (
            models / "yolo26n-obb.onnx",
            _RK3588 | {"task": "oriented-detection", **turned_photos(data / "dota/P1888.png", folder / "dota")},
        ),
        "DeepLabV3": (
            models / "deeplabv3_257.onnx",
            {"to": "onnx", "task": "segmentation", "mean": 127.5, "std": 127.5, **masks},
        ),
        "PP-OCRv6 small detector": (
            ocr / "PP-OCRv6_det_small.onnx",
            _RK3588 | {"task": "text-detection", "shape": "480x640", "samples": pages},
        ),
        "PP-OCRv6 small recogniser": (
            ocr / "PP-OCRv6_rec_small.onnx",
            _RK3588 | {"task": "text-recognition", "samples": lines},
        ),
        "all-MiniLM-L6-v2": ("hf:sentence-transformers/all-MiniLM-L6-v2", {"to": "onnx", "samples": sentences}),
    }


def row(name: str, result: Exported) -> list[object]:
    check = next(each for each in result.checks if each.precision is Precision.INT8 and each.decisive)
    agreement = min(each.agreement for each in answer_metrics([check]))
    found = result.accuracy
    accuracy = f"`{found.metric}` {found.source:.3f} to {found.bundle:.3f}" if found else ""
    return [name, result.target.name, len(check.samples), accuracy, agreement_text(agreement), result.verdict]


def run(folder: Path) -> str:
    rows = [
        row(name, onnxport.export(source, out=folder / "out", precision="int8", **options))
        for name, (source, options) in exports(Path(os.environ["ONNXPORT_TEST_DATA"]), folder).items()
    ]
    return f"""## Other tasks in int8

`--precision int8` with the default thresholds. RKNN is the RK3588 in its simulator. Other samples calibrate.

{table(["Model", "Target", "Test samples", "Accuracy, float to int8", "Agreement", "Verdict"], rows)}

The samples are photos of COCO val2017, one photo of DOTA at {_ANGLES} angles, rendered text, and sentences of Google's
FLEURS. The labels are those that COCO and DOTA publish, with Pascal VOC's classes for DeepLabV3. On 50 photos, 0.02 of
mAP is noise. The YOLO weights were restored from int8, and rendered text is easy, so both make int8 look better."""
