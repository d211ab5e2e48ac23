"""What a model does as a whole: its networks, the processing steps around them, loops and state."""

from onnxport.program.ports import Input, Interface, Output
from onnxport.program.program import ForEach, Program, State

__all__ = ["ForEach", "Input", "Interface", "Output", "Program", "State"]
