"""The options for a Hugging Face model. Its own files say how it takes its input."""

from pydantic import Field

from onnxport.options.dense import BoxOptions, Classes, CutL2Norm, Outputs, SourceOptions
from onnxport.options.general import Measure
from onnxport.options.pytorch import TracingOptions


class HubOptions(SourceOptions, TracingOptions, BoxOptions):
    classes: Classes = None
    measure: Measure = None
    outputs: Outputs = Field([])
    cut_l2_norm: CutL2Norm = False
