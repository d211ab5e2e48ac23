"""Steps on point clouds."""

from typing import Literal

from onnxport.core.steps.base import Step


class Voxelize(Step):
    op: Literal["voxelize"] = "voxelize"


PointStep = Voxelize
