"""The options of text recognition. The picture options override PaddleOCR's preparation."""

from typing import Annotated

from pydantic import Field

from onnxport.options.dense import Classes, ImageOptions, ShapeOptions
from onnxport.options.general import TASK_SECTION


class TextRecognitionOptions(ImageOptions, ShapeOptions):
    classes: Classes = None
    line_threshold: Annotated[
        float,
        Field(ge=0, lt=1),
        TASK_SECTION.flag("A line with a lower score reads as empty. Default: 0, and 0.5 in an application.", "X"),
    ] = 0.0
