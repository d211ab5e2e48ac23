"""Finding a trailing L2 normalisation by what it computes, and cutting it off."""

from onnxport.passes.l2_norm.cut import CUT_L2_NORM
from onnxport.passes.l2_norm.find import Norm, find_norm

__all__ = ["CUT_L2_NORM", "Norm", "find_norm"]
