"""Finding a trailing L2 normalisation by what it computes, and cutting it off."""

from onnxport.passes.l2_norm.cut import Norm, cut_l2_norm, find_norm

__all__ = ["Norm", "cut_l2_norm", "find_norm"]
