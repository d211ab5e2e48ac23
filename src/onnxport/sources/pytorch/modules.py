"""Getting a module ready, and running it as the reference: a copy of our own, in eval mode on the CPU."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onnxport.core.running import Runner
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.checkpoint import StoredTensor
from onnxport.processing import Array, Key, Tensors
from onnxport.program.ports import shape_text
from onnxport.sources.pytorch.failures import error_text
from onnxport.sources.pytorch.files import no_weights

_COUNTER = "num_batches_tracked"
VERSIONS = {"torch": str(torch.__version__)}


def private_copy(module: Any) -> Any:
    """Copy the module to the CPU, in eval mode, where SyncBatchNorm is plain BatchNorm. The caller's is not touched."""
    wrappers = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    while isinstance(module, wrappers) or hasattr(module, "_orig_mod"):
        module = module.module if isinstance(module, wrappers) else module._orig_mod
    try:
        copied = copy.deepcopy(module, _beyond_deepcopy(module)).cpu()
    except Exception as error:
        raise OnnxportError(
            f"The module cannot be copied to the CPU. {error_text(error)}",
            "Give a module that has its weights, and that copy.deepcopy takes.",
        ) from None
    with suppress(NotImplementedError):  # What torch.export made has its mode fixed.
        copied.eval()
    return copied


def _beyond_deepcopy(module: Any) -> dict[int, Any]:
    """A memo for what deepcopy refuses: computed tensors, such as weight_norm's, and locks or open files."""
    memo: dict[int, Any] = {}
    parts = {id(part): part for part in module.modules()}
    for part in parts.values():
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                if not value.is_leaf:
                    memo[id(value)] = value.detach().clone()
            elif name not in ("_parameters", "_buffers", "_modules") and not isinstance(part, torch.jit.ScriptModule):
                try:
                    copy.deepcopy(value, dict(parts))
                except Exception:
                    memo[id(value)] = value
    return memo


def as_tensor(array: Array) -> Any:
    """Copy an array into a tensor, since a module may write to its input."""
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    return torch.from_numpy(np.array(array, order="C"))


def load_weights(module: Any, weights: Mapping[str, StoredTensor], path: Path, hint: str) -> None:
    """Load the weights of the file `path` into the module. If they do not fit exactly, raise with `hint`.

    A layer that kept its random start would pass every comparison.
    """
    if not weights:
        raise no_weights(path)
    own = module.state_dict()
    if own and not own.keys() & weights.keys():
        weights = _under_prefix(weights, own.keys())
    state = {name: as_tensor(weight.numpy()) for name, weight in weights.items()}
    misfits = [
        f"{name} is {shape_text(tuple(tensor.shape))}, not {shape_text(tuple(own[name].shape))}"
        for name, tensor in state.items()
        if name in own and not torch.nn.parameter.is_lazy(own[name]) and tensor.shape != own[name].shape
    ]
    problems = {"of another shape": misfits}
    if not misfits:
        # The module is asked, as its hooks may rename the keys of older versions.
        missing, unexpected = module.load_state_dict(state, strict=False)
        problems = {"missing": [name for name in missing if not name.endswith(_COUNTER)], "unexpected": unexpected}
    if found := [f"{len(names)} {kind} ({_some(names)})" for kind, names in problems.items() if names]:
        raise OnnxportError(f"The weights in {path} do not fit the model: {'; '.join(found)}.", hint)


def _under_prefix(weights: Mapping[str, StoredTensor], wanted: Iterable[str]) -> Mapping[str, StoredTensor]:
    """Add or remove the prefix by which the checkpoint's keys differ from the `wanted` ones.

    A trainer such as Lightning saves the network as one attribute of its own, and we strip `module.`.
    """
    first = next(iter(wanted))
    if first.startswith("module."):
        return {f"module.{name}": weight for name, weight in weights.items()}
    prefix = next((name.removesuffix(first) for name in weights if name.endswith(f".{first}")), "")
    if all(name.startswith(prefix) for name in weights):
        return {name.removeprefix(prefix): weight for name, weight in weights.items()}
    return weights


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def torch_runner(function: Callable[..., Sequence[Any]], inputs: Sequence[str], outputs: Sequence[Key]) -> Runner:
    """Wrap a function of tensors as a runner. `inputs` and `outputs` name its arguments and results, in order."""

    def run(values: Tensors) -> Tensors:
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                results = function(*(as_tensor(values[name]) for name in inputs))
                # Copied, as a module may return the same buffer every time.
                return {name: each.numpy(force=True).copy() for name, each in zip(outputs, results, strict=True)}
        except Exception as error:
            raise RunError(f"PyTorch cannot run it. {error_text(error)}") from None

    return Runner(f"PyTorch {torch.__version__}", lambda: nullcontext(run))
