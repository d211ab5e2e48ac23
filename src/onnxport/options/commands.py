"""The options of the commands other than `export`."""

from typing import Annotated, Literal

from pydantic import Field

from onnxport.options.declare import AnyCase, File
from onnxport.options.dense import NormalizationOptions, ShapeOptions
from onnxport.options.general import (
    ComparisonOptions,
    Labels,
    MinAgreement,
    PointColumns,
    PrecisionChoice,
    Samples,
    TaskName,
)

BOARD_TIMEOUT = 120
"""The seconds that a board may take for one answer."""


class VerifyBundleOptions(ComparisonOptions):
    """`verify` of a bundle alone."""

    precision: PrecisionChoice = None
    min_agreement: MinAgreement = None


class BoardOptions(VerifyBundleOptions):
    """`verify` of a bundle on a board."""

    samples: Samples = Field([])
    labels: Labels = None
    point_columns: PointColumns = None
    language: Annotated[Literal["c", "python"] | None, AnyCase] = None
    timeout: Annotated[float, Field(ge=1, le=86400)] = BOARD_TIMEOUT


class VerifyOptions(VerifyBundleOptions):
    """`verify` of two models. It also takes the options with which a source is read."""

    task: TaskName = None
    samples: Samples = Field([])


class CheckOptions(ShapeOptions):
    """`check`. It also takes the target's options that say what to build for."""

    precision: PrecisionChoice = None


class RunOptions(NormalizationOptions):
    point_columns: PointColumns = None
    gallery: File | None = None
    match_threshold: Annotated[float | None, Field(gt=0, le=1)] = None


class EvaluateOptions(NormalizationOptions):
    samples: Samples = Field([])
    labels: Labels = None
