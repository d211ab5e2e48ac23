"""Options for sparse LiDAR backbones."""

from onnxport.core.options.declare import OptionGroup


class LidarOptions(OptionGroup):
    """LiDAR backbones"""
