"""The options of oriented detection."""

from onnxport.tasks.detection.options import DetectionOptions


class OrientedOptions(DetectionOptions):
    """The same as those of detection."""
