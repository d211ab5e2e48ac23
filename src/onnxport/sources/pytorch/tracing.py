"""torch's older exporter. It records one run, so it is only used where one run stands for all."""

import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from onnxport.formats.onnx import read_onnx
from onnxport.sources.pytorch.call import FlatCall
from onnxport.sources.pytorch.failures import frames_of, source_line
from onnxport.sources.pytorch.pooling import PoolByMatrices

_INTO_PYTHON = frozenset(
    {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__", "__dlpack__"}
    | {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
)


class _Leaks(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Follows the inputs through a run, and notes where a value that depends on them leaves PyTorch."""

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self._varying = torch.utils.weak.WeakTensorKeyDictionary(dict.fromkeys(inputs))
        self.lines: list[str] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        if any(tensor in self._varying for tensor in _tensors((arguments, keywords))):
            name = getattr(function, "__name__", "")
            if name in _INTO_PYTHON:
                self.lines.append(source_line(frames_of(traceback.extract_stack())) or f"a call of {name}")
            for tensor in _tensors(arguments[0] if name == "__setitem__" else result):
                self._varying[tensor] = None
        return result


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def value_read_in_python(call: FlatCall) -> str | None:
    """The first line at which a trace would freeze what the example happened to hold."""
    examples = call.examples()
    with torch.no_grad(), _Leaks(examples) as leaks:
        call(*examples)
    return next(iter(leaks.lines), None)


def trace(call: FlatCall, axes: Mapping[str, Mapping[int, str]], opset: int, folder: Path) -> ir.Model:
    path, examples = folder / "traced.onnx", call.examples()
    # The exporter only finds a scripted part inside a module that has been traced already.
    scripted = any(isinstance(part, torch.jit.ScriptModule) for part in call.modules())
    # On failing, it prints the whole graph from C++.
    with torch.no_grad(), PoolByMatrices(), patch.object(torch._C, "_jit_onnx_log", lambda *parts: None):
        torch.onnx.export(
            torch.jit.trace(call, examples, check_trace=False) if scripted else call,
            examples,
            str(path),
            dynamo=False,
            opset_version=opset,
            do_constant_folding=False,
            input_names=call.input_names,
            output_names=call.output_names,
            dynamic_axes=dict(axes),
        )
    model = read_onnx(path).model
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for name, example in zip(call.input_names, examples, strict=True):  # It drops the inputs that nothing reads.
        shape = [axes.get(name, {}).get(axis, size) for axis, size in enumerate(example.shape)]
        model.graph.inputs.append(kept.get(name) or ir.val(name, ir.tensor(example.numpy()).dtype, shape))
    return model
