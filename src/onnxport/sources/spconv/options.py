"""The options for a module that uses spconv."""

from onnxport.options.lidar import SparseOptions
from onnxport.options.pytorch import CheckpointFile


class SpconvOptions(SparseOptions):
    checkpoint: CheckpointFile = None
