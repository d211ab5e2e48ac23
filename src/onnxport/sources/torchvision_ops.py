"""Importing torchvision beside a build of torch for which it was not compiled, such as a CPU build."""

from functools import cache
from importlib import import_module


@cache
def prepare_torchvision() -> None:
    """Let `import torchvision` succeed in this process. Call it before code that may import torchvision.

    Where its compiled operators do not load, the import fails on the names of two of them. timm, transformers, NeMo
    and MMSegmentation use only its Python code, so it is enough to declare those. A call of one still fails.
    """
    try:
        import_module("torchvision")
    except Exception as error:  # Any other failure is left to the code that needs torchvision, if there is any.
        if "operator torchvision::" in str(error):
            _declare_operators()


def _declare_operators() -> None:
    import torch

    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
