"""Options for speech models."""

from typing import Annotated, Literal

from pydantic import Field

from onnxport.core.options.declare import AnyCase, Flag, OptionGroup


class SpeechOptions(OptionGroup):
    """Speech models"""

    head: Annotated[
        Literal["transducer", "ctc"] | None,
        AnyCase,
        Flag("Which head of a hybrid model to export: transducer (the default) or ctc.", "HEAD"),
    ] = None
    streaming: Annotated[bool, Flag("Export a cache-aware model for sherpa-onnx's OnlineRecognizer.")] = False
    look_ahead: Annotated[
        int | None,
        Field(ge=0),
        Flag("With --streaming: one of the look-aheads that the model was trained with, in milliseconds.", "MS"),
    ] = None
    verify_with: Annotated[
        Literal["numpy", "nemo"] | None,
        AnyCase,
        Flag("What runs a .nemo file as the reference: numpy, or nemo itself. Default: numpy, where it can.", "NAME"),
    ] = None
