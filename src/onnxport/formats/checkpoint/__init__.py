"""PyTorch checkpoints, read without torch and without running any of their code."""

from onnxport.formats.checkpoint.read import Inert, looks_like_checkpoint, read_checkpoint, state_dict_of
from onnxport.formats.checkpoint.tensor import StoredTensor

__all__ = ["Inert", "StoredTensor", "looks_like_checkpoint", "read_checkpoint", "state_dict_of"]
