"""Finding the smallest number format that keeps the accuracy that was asked for."""

from onnxport.quantization.calibration import Calibration, calibration_entries, read_calibration
from onnxport.quantization.options import check_budget_options, needs_search
from onnxport.quantization.search import search

__all__ = ["Calibration", "calibration_entries", "check_budget_options", "needs_search", "read_calibration", "search"]
