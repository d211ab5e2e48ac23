"""Finding the smallest number format that keeps the accuracy that was asked for."""

from onnxport.budget.search import check_budget_options, needs_search, search

__all__ = ["check_budget_options", "needs_search", "search"]
