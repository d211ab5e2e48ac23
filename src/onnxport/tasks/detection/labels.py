"""True boxes as people have them: YOLO's text files, with or without their data set's YAML, and COCO's JSON."""

from collections.abc import Sequence
from pathlib import Path

from onnxport.core.running import Sample
from onnxport.data.datasets import is_class_file, is_data_yaml
from onnxport.data.listing import visible_files
from onnxport.errors import OnnxportError
from onnxport.program.ports import Output
from onnxport.tasks.detection.coco_labels import read_coco
from onnxport.tasks.detection.true_boxes import FORM, ModelClasses, TrueBoxes
from onnxport.tasks.detection.yolo_labels import read_yolo
from onnxport.tasks.labels import require_labels
from onnxport.tasks.parts import Warn


def read_true_boxes(
    path: Path, samples: Sequence[Sample], port: Output, count: int | None, warn: Warn
) -> dict[str, TrueBoxes]:
    """By the name of the sample. `count` is how many classes the model has, where that is known."""
    require_labels(path)
    files = visible_files(path) if path.is_dir() else [path]
    suffixes = {file.suffix.lower() for file in files if not is_class_file(file)}
    if ".xml" in suffixes and ".txt" not in suffixes:
        raise OnnxportError(
            f"{path} has labels in XML, as Pascal VOC and CVAT write them, and that format is not read.",
            f"Export them from your labelling tool as YOLO or COCO. {FORM}",
        )
    classes = ModelClasses(port, count, warn)
    if path.is_dir() or is_data_yaml(path):
        labels = read_yolo(path, samples, classes, warn)
    elif path.suffix.lower() == ".json":
        labels = read_coco(path, samples, classes, warn)
    else:
        raise OnnxportError(f"--labels {path} is not in a known format for box labels.", FORM)
    if not any(len(boxes.rows) for boxes in labels.values()):
        raise OnnxportError(f"{path} holds no box for any of the samples.", FORM)
    return labels
