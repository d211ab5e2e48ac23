"""Steps from segmentation logits to labels."""

from typing import Literal

from onnxport.core.steps.base import Step


class Argmax(Step):
    op: Literal["argmax"] = "argmax"


SegmentationStep = Argmax
