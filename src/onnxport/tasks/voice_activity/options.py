"""The options of voice activity detection."""

from typing import Annotated

from pydantic import Field

from onnxport.options import Options
from onnxport.options.general import TASK_SECTION


class VoiceActivityOptions(Options):
    speech_threshold: Annotated[
        float, Field(gt=0, lt=1), TASK_SECTION.flag("The probability at which speech starts. Default: 0.5.", "X")
    ] = 0.5
