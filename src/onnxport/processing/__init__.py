"""Processing steps: what the caller does before and after the model, as data that can be run and printed as code."""

from typing import Annotated

from pydantic import Field

from onnxport.processing.base import Array, Call, LabelStep, Step, Tensors, Values, apply_steps, calls_of, run_calls
from onnxport.processing.boxes import NonMaxSuppression, RestoreBoxes
from onnxport.processing.decoders import DecodeStep
from onnxport.processing.heads import HeadStep
from onnxport.processing.image import (
    CenterCrop,
    ChannelOrder,
    Letterbox,
    Normalize,
    ResampleAndCrop,
    ResampleWithin,
    Resize,
)
from onnxport.processing.instance_masks import MakeMasks, TakePrototypes
from onnxport.processing.keypoints import RestoreKeypoints
from onnxport.processing.keys import Derived, Key, Role
from onnxport.processing.lidar_boxes import DecodeAnchors, DecodeCentres, RotatedNms
from onnxport.processing.oriented_boxes import OrientedNms, RestoreCorners
from onnxport.processing.points import PadPillars, Pillarize, ScatterPillars, SwapMapAxes, Voxelize
from onnxport.processing.regions import AlignFace, CropBox, Straighten
from onnxport.processing.segmentation import Argmax, ClassesFirst, ResizeLogits, Threshold
from onnxport.processing.speech import DecodeCtc, Standardize
from onnxport.processing.tensor import (
    Cast,
    Greater,
    IndexOfMax,
    Interpolate,
    L2Normalize,
    Layout,
    Reshape,
    Sigmoid,
    Softmax,
    Transpose,
)
from onnxport.processing.text import Tokenize
from onnxport.processing.text_lines import DecodeLine, FitLine
from onnxport.processing.text_regions import FindRegions, ResizeToMultiple, RestoreRegions
from onnxport.processing.voice import FindSpeech

__all__ = [
    "Array",
    "Call",
    "Cast",
    "ChannelOrder",
    "DecodingStep",
    "Derived",
    "Key",
    "L2Normalize",
    "LabelStep",
    "Layout",
    "Normalize",
    "PortStep",
    "Reshape",
    "Resize",
    "Role",
    "Step",
    "Tensors",
    "Values",
    "apply_steps",
    "calls_of",
    "run_calls",
]

PortStep = Annotated[
    Resize
    | Letterbox
    | CenterCrop
    | ResampleAndCrop
    | ResampleWithin
    | CropBox
    | AlignFace
    | Straighten
    | ResizeToMultiple
    | FitLine
    | ChannelOrder
    | Normalize
    | Layout
    | Cast
    | Reshape
    | L2Normalize
    | Softmax
    | Sigmoid
    | IndexOfMax
    | Greater
    | Interpolate
    | Transpose
    | Tokenize
    | Standardize
    | DecodeCtc
    | Voxelize
    | Pillarize
    | PadPillars
    | ScatterPillars
    | SwapMapAxes
    | ClassesFirst
    | ResizeLogits
    | Argmax
    | Threshold,
    Field(discriminator="op"),
]
"""The steps that a manifest can list for one input or output."""
DecodingStep = Annotated[
    FindSpeech
    | HeadStep
    | DecodeStep
    | NonMaxSuppression
    | RestoreBoxes
    | RestoreKeypoints
    | TakePrototypes
    | MakeMasks
    | OrientedNms
    | RestoreCorners
    | DecodeAnchors
    | DecodeCentres
    | RotatedNms
    | FindRegions
    | RestoreRegions
    | DecodeLine,
    Field(discriminator="op"),
]
"""The steps that a manifest can list for all outputs together."""
