"""The options of text detection. The picture options override PaddleOCR's preparation."""

from typing import Annotated

from pydantic import Field

from onnxport.options.dense import ImageOptions, ShapeOptions
from onnxport.options.general import TASK_SECTION


class TextDetectionOptions(ImageOptions, ShapeOptions):
    pixel_threshold: Annotated[
        float,
        Field(gt=0, lt=1),
        TASK_SECTION.flag("The probability above which a text detector's pixel is text. Default: 0.3.", "X"),
    ] = 0.3
    region_threshold: Annotated[
        float,
        Field(ge=0, lt=1),
        TASK_SECTION.flag("The mean probability that a region of text must reach. Default: 0.5.", "X"),
    ] = 0.5
    unclip_ratio: Annotated[
        float,
        Field(ge=0, le=10),
        TASK_SECTION.flag("A region of text grows by this times its area over its perimeter. Default: 1.6.", "X"),
    ] = 1.6
