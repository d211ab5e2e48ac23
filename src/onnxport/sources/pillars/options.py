"""The options for a pillar detector."""

from onnxport.options.lidar import CloudOptions, DetectorOptions


class PillarOptions(CloudOptions, DetectorOptions):
    pass
