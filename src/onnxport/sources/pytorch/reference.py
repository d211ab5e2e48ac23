"""The module in PyTorch, as the reference."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from onnxport.core.running import Runner
from onnxport.errors import RunError
from onnxport.processing import Key, Tensors
from onnxport.sources.pytorch.failures import error_text
from onnxport.sources.pytorch.modules import as_tensor

VERSIONS = {"torch": str(torch.__version__)}


def torch_runner(function: Callable[..., Sequence[Any]], inputs: Sequence[str], outputs: Sequence[Key]) -> Runner:
    def run(values: Tensors) -> Tensors:
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                results = function(*(as_tensor(values[name]) for name in inputs))
                # Copied, as a module may return the same buffer every time.
                return {name: each.numpy(force=True).copy() for name, each in zip(outputs, results, strict=True)}
        except Exception as error:
            raise RunError(f"PyTorch cannot run it. {error_text(error)}") from None

    return Runner(f"PyTorch {torch.__version__}", lambda: nullcontext(run))
