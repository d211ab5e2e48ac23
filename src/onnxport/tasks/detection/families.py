"""The families of detectors: what each expects of a picture, and which of its boxes count."""

from dataclasses import dataclass
from typing import Literal

from onnxport.options.dense import ResizeMode
from onnxport.processing.decoders import Size


@dataclass(frozen=True)
class Family:
    name: str
    gives: str
    score_threshold: float = 0.25
    iou_threshold: float | None = 0.45
    order: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = (255,)
    resize: ResizeMode = "letterbox"
    pad_value: int = 114
    size: Size = (640, 640)
    """For a file that leaves it open."""
    classes: tuple[str, ...] = ()


FAMILIES = {
    family.name: family
    for family in (
        Family("yolov8", "[1, 4 + classes, N], or box bins and scores for each stride"),
        Family("yolov5", "[1, N, 5 + classes], or one map for each stride"),
        Family("yolov6", "[1, N, 5 + classes] with a column of ones"),
        Family("yolox", "[1, N, 5 + classes]", 0.3, order="bgr", std=(), resize="letterbox-corner"),
        Family("yolo-nas", "corners [1, N, 4] and scores [1, N, classes]", iou_threshold=0.7),
        Family("rtdetr", "centres and sizes from 0 to 1, for each query", iou_threshold=None, resize="stretch"),
        Family(
            "nanodet",
            "scores and bins for each stride",
            0.35,
            0.6,
            "bgr",
            (103.53, 116.28, 123.675),
            (57.375, 57.12, 58.395),
            pad_value=0,
            size=(320, 320),
        ),
        Family("fastestdet", "[1, 5 + classes, H, W]", 0.65, order="bgr", resize="stretch", size=(352, 352)),
        Family(
            "yunet",
            "cls, obj, bbox and kps for each stride",
            0.6,
            0.3,
            "bgr",
            std=(),
            resize="letterbox-corner",
            pad_value=0,
            classes=("face",),
        ),
        Family(
            "ssd",
            "scores [1, N, 1 + classes] and corners [1, N, 4]",
            0.7,
            0.3,
            mean=(127,),
            std=(128,),
            resize="stretch",
            size=(240, 320),
        ),
        Family("final", "a box, a score and a class in each row"),
    )
}
ALIASES = {
    "yolov7": ["yolov5"],
    "yolov11": ["yolov8"],
    "yolo11": ["yolov8"],
    "yolo26": ["final", "yolov8"],
    "yolov10": ["final", "yolov8"],
    "yolonas": ["yolo-nas", "final"],
    "yolo-nas": ["yolo-nas", "final"],
    "rt-detr": ["rtdetr"],
    "ultraface": ["ssd"],
}
"""The names of models, with the families of each of their heads."""
