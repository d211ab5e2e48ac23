"""The options of detection. The picture options override the preparation that the detector's family has."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from onnxport.options import AnyCase
from onnxport.options.dense import BoxOptions, ImageOptions, ShapeOptions
from onnxport.options.general import TASK_SECTION


def _as_text(value: Any) -> str:
    return str(value.tolist() if hasattr(value, "tolist") else value).lower()


class DetectionOptions(BoxOptions, ImageOptions, ShapeOptions):
    decoder: Annotated[
        str | None,
        AnyCase,
        TASK_SECTION.flag(
            "A detector's family, such as yolov8, or the columns of its table, such as x1,y1,x2,y2,score,class. "
            "Default: found.",
            "NAME",
        ),
    ] = None
    anchors: Annotated[
        str | None,
        BeforeValidator(_as_text),
        TASK_SECTION.flag(
            "For a YOLOv5 file that ends at its maps: yolov5, yolov7, or your own, in pixels.", "W,H,..."
        ),
    ] = None
