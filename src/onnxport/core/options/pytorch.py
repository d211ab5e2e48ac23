"""Options for PyTorch modules and MMSegmentation checkpoints."""

from typing import Annotated

from onnxport.core.options.declare import File, Flag, OptionGroup


class PytorchOptions(OptionGroup):
    """PyTorch"""

    checkpoint: Annotated[File | None, Flag("The weights for file.py:factory or for a config.", "FILE")] = None


class SegmentationOptions(OptionGroup):
    """MMSegmentation"""
