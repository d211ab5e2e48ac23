"""The families of detectors with their preprocessing and thresholds, and the decoders that --decoder names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from onnxport.errors import OnnxportError, did_you_mean
from onnxport.options.dense import ResizeMode
from onnxport.processing import DecodingStep
from onnxport.processing.decoders import Size
from onnxport.tasks.detection.extras import COLUMN_NAME, Extras
from onnxport.tasks.detection.tables import BOX_NAMES

_COLUMNS = (*dict.fromkeys(name for names in BOX_NAMES.values() for name in names), "score", "class", "scores")
_ALL_COLUMNS = (*_COLUMNS, "objectness", "skip")


@dataclass(frozen=True)
class Family:
    """A family of detectors: the preprocessing that it expects, and its usual thresholds."""

    name: str
    gives: str
    """Its outputs, in words for messages."""
    score_threshold: float = 0.25
    iou_threshold: float | None = 0.45
    order: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = (255,)
    resize: ResizeMode = "letterbox"
    pad_value: int = 114
    size: Size = (640, 640)
    """The height and width for a file in which they are dynamic."""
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


@dataclass(frozen=True)
class Decoder:
    """One way to decode a model's outputs."""

    family: Family
    steps: list[DecodingStep]
    """The steps from the outputs to candidate boxes."""
    columns: str = ""
    """For a table: the names of its columns, as --decoder takes them."""
    is_filtered: bool = False
    """Whether the graph has chosen its boxes, so that they need no NMS."""
    knows_its_family: bool = True
    is_certain: bool = True
    """False where the user must confirm it, even if nothing else fits."""
    extras: Extras = field(default_factory=Extras)


@dataclass(frozen=True)
class NamedDecoder:
    """What --decoder asks for."""

    families: Sequence[str] = ()
    columns: str = ""

    @classmethod
    def parse(cls, text: str | None) -> "NamedDecoder":
        """Parse the value of --decoder: a family, the names of columns, or both."""
        words = re.findall(r"[^\s,;:]+", text or "")
        families = ALIASES.get(words[0], [words[0]]) if words and words[0] not in _ALL_COLUMNS else []
        columns = words[1:] if families else words
        if families and families[0] not in FAMILIES:
            hint = did_you_mean(words[0], FAMILIES, f"There are: {', '.join(FAMILIES)}")
            raise OnnxportError(f"There is no decoder {words[0]!r}.", hint)
        if unknown := [word for word in columns if word not in _ALL_COLUMNS and not COLUMN_NAME.fullmatch(word)]:
            raise OnnxportError(
                f"--decoder {text}: there is no column called {unknown[0]!r}.",
                f"There are: {', '.join(_ALL_COLUMNS)}, and at the end angle, weights or the like of keypoints17x3",
            )
        return cls(families, ",".join(columns))
