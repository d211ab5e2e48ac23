"""Object detection: boxes in a picture or in a point cloud, each with a class and a score."""

from dataclasses import replace
from pathlib import Path

from onnxport.tasks.detection.accuracy import MeanAveragePrecision
from onnxport.tasks.detection.cloud import CLOUD_DETECTION
from onnxport.tasks.detection.head import BoxHead, detection_task
from onnxport.tasks.detection.measure import BoxAgreement
from onnxport.tasks.detection.results import box_lines

TASK = replace(
    detection_task(BoxHead(BoxAgreement()), MeanAveragePrecision, box_lines, Path(__file__).with_name("answer.c")),
    variants={"points": CLOUD_DETECTION},
)
