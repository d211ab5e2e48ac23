"""Options for speech models."""

from onnxport.core.options.declare import OptionGroup


class SpeechOptions(OptionGroup):
    """NeMo speech models"""
