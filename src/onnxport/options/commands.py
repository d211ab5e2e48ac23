"""The options of the commands other than `export`."""

from typing import Annotated

from pydantic import Field

from onnxport.options.declare import File, Section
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

GALLERY = Section("Known people or things", 1)


class VerifyBundleOptions(ComparisonOptions):
    """`verify` of a bundle alone."""

    precision: PrecisionChoice = None
    min_agreement: MinAgreement = None


class VerifyOptions(VerifyBundleOptions):
    """`verify` of two models. It also takes the options with which a source is read."""

    task: TaskName = None
    samples: Samples = Field([])


class CheckOptions(ShapeOptions):
    """`check`. It also takes the target's options that say what to build for."""

    precision: PrecisionChoice = None


class RunOptions(NormalizationOptions):
    point_columns: PointColumns = None
    gallery: Annotated[
        File | None,
        GALLERY.flag(
            "Name each embedding. A folder with a subfolder of pictures for each name, or a saved gallery.", "DIR"
        ),
    ] = None
    match_threshold: Annotated[
        float | None,
        Field(gt=0, le=1),
        GALLERY.flag("The least cosine that gets a name. Default: measured on the labels of the build.", "X"),
    ] = None


class EvaluateOptions(NormalizationOptions):
    samples: Samples = Field([])
    labels: Labels = None
