"""The options for a PyTorch module."""

from typing import Any

from onnxport.options.dense import DenseOptions
from onnxport.options.pytorch import CheckpointFile, TracingOptions


class PytorchOptions(DenseOptions, TracingOptions):
    checkpoint: CheckpointFile = None
    example_inputs: Any = None
    """A tensor, a tuple of arguments or a dict of keyword arguments for `forward`."""
