"""The options for a NeMo speech model."""

from typing import Annotated, Literal

from pydantic import Field

from onnxport.options import EXPORT_ONLY, AnyCase
from onnxport.options.dense import SourceOptions
from onnxport.options.general import SPEECH


class NemoOptions(SourceOptions):
    head: Annotated[
        Literal["transducer", "ctc"] | None,
        AnyCase,
        SPEECH.flag("Which head of a hybrid model to export: transducer (the default) or ctc.", "HEAD"),
        EXPORT_ONLY,
    ] = None
    streaming: Annotated[
        bool, SPEECH.flag("Export a cache-aware or unified model for sherpa-onnx's OnlineRecognizer."), EXPORT_ONLY
    ] = False
    look_ahead: Annotated[
        int | None,
        Field(ge=0),
        SPEECH.flag("With --streaming: one of the look-aheads that the model was trained with, in milliseconds.", "MS"),
        EXPORT_ONLY,
    ] = None
    verify_with: Annotated[
        Literal["numpy", "nemo"] | None,
        AnyCase,
        SPEECH.flag(
            "What runs a .nemo file as the reference: numpy, or nemo itself. Default: numpy, where it can.", "NAME"
        ),
        EXPORT_ONLY,
    ] = None
