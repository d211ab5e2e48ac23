"""Coverage: what the compared inputs reached, more inputs for what they did not, and what the rest means for a pass."""

from onnxport.verification.coverage.survey import GraphPair, add_coverage

__all__ = ["GraphPair", "add_coverage"]
