"""The options of pose."""

from onnxport.tasks.detection.options import DetectionOptions


class PoseOptions(DetectionOptions):
    """The same as those of detection."""
