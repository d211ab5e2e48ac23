"""Finding the smallest number format that keeps the accuracy that was asked for."""

from onnxport.quantization.options import check_budget_options, needs_search
from onnxport.quantization.search import search

__all__ = ["check_budget_options", "needs_search", "search"]
