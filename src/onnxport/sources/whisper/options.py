"""The options for Whisper."""

from typing import Annotated

from onnxport.options import EXPORT_ONLY, AnyCase
from onnxport.options.dense import SourceOptions
from onnxport.options.general import SPEECH


class WhisperOptions(SourceOptions):
    language: Annotated[
        str | None,
        AnyCase,
        SPEECH.flag(
            "Whisper: the spoken language, such as de. Default: the model's own, or else auto, which finds it.", "CODE"
        ),
        EXPORT_ONLY,
    ] = None
