"""Export trained models to edge runtimes, and check that they compute the same thing."""

from onnxport.api import check, evaluate, export, inspect, load, verify
from onnxport.errors import OnnxportError

__all__ = ["OnnxportError", "check", "evaluate", "export", "inspect", "load", "verify"]
