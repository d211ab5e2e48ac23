"""The options of instance segmentation."""

from onnxport.tasks.detection.options import DetectionOptions


class InstanceOptions(DetectionOptions):
    """The same as those of detection."""
