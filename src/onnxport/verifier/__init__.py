"""Comparing candidates with the source, and saying what that shows."""

from onnxport.verifier.checks import Verifier

__all__ = ["Verifier"]
