"""From a module or an exported program to a raw ONNX graph. Simplifying it is left to the target's passes."""

import io
import logging
import re
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.errors import OnnxportError
from onnxport.formats.onnx import read_onnx
from onnxport.options.dense import UNNAMED
from onnxport.options.pytorch import AXIS_WORDS, TracingOptions
from onnxport.passes.graph import remove_dead, unused_name, values_by_name
from onnxport.sources.pytorch.call import FlatCall, index_of_input
from onnxport.sources.pytorch.failures import causes, export_failure, frames_of, source_line
from onnxport.sources.pytorch.guards import Axes, DynamicDimensions, read_guards
from onnxport.sources.pytorch.pooling import PoolByMatrices, translations

OPSET = 18
"""The one that torch's translations are written in."""
_REWRITE = "Write that line with other operators, or leave it to the application."
_INTO_PYTHON = frozenset(
    {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__", "__dlpack__"}
    | {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
)


class FixedAxis(OnnxportError):
    """The exporter took a dynamic axis for a constant. Either the module fixes it, or one of torch's own layers."""


def export_module(call: FlatCall, options: TracingOptions, job: Job) -> ir.Model:
    return export_with_guards(call, options, job)[0]


def export_with_guards(
    call: FlatCall, options: TracingOptions, job: Job, axes: dict[str, dict[int, str]] | None = None
) -> tuple[ir.Model, DynamicDimensions | None]:
    """Export the module. Returns its graph, and what torch assumed about the dynamic dimensions.

    `axes` takes the place of --dynamic. There are guards only where axes are dynamic and the current exporter made the
    graph.
    """
    axes = dynamic_axes(call, options) if axes is None else axes
    log.info("Exporting with torch %s", torch.__version__)
    try:
        dynamic = (tuple(axes.get(name) for name in call.input_names),) if axes else None
        model, program = _convert(
            call, call.input_names, call.output_names, args=call.examples(), dynamic_shapes=dynamic
        )
    except Exception as error:
        model, program = _fall_back(call, axes, error, job), None
    _require_dynamic(model, axes)
    return model, read_guards(program, call.input_names, axes) if axes and program is not None else None


def trace_module(call: FlatCall, axes: Axes, job: Job) -> ir.Model | None:
    """Export the module with torch's older exporter. Returns None if that cannot take it."""
    try:
        with quiet():
            return trace(call, axes, OPSET, Path(mkdtemp(dir=job.scratch)))
    except Exception:
        return None


def export_program(program: Any, input_names: list[str], output_names: list[str]) -> ir.Model:
    log.info("Exporting with torch %s", torch.__version__)
    try:
        return _convert(program, input_names, output_names)[0]
    except Exception as error:
        raise OnnxportError(f"PyTorch cannot export the program. {export_failure(error)}", _REWRITE) from None


def _convert(network: Any, input_names: list[str], output_names: list[str], **settings: Any) -> tuple[ir.Model, Any]:
    """Run torch's current exporter. Returns the graph, and the exported program that it was translated from."""
    with quiet():
        program = torch.onnx.export(
            network,
            dynamo=True,
            optimize=False,  # It takes `x + 1e-8` for `x + 0`.
            opset_version=OPSET,
            custom_translation_table=translations(),
            verbose=False,
            **settings,
        )
    model: ir.Model = program.model
    remove_dead(model.graph)
    _name_ports(model.graph, input_names, output_names)
    # The exporter's notes hold stack traces, with the paths of this machine.
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        for part in (graph, *graph, *values):
            part.metadata_props.clear()
    return model, program.exported_program


def _name_ports(graph: ir.Graph, input_names: list[str], output_names: list[str]) -> None:
    """Give the inputs and outputs these names.

    The exporter's own naming loses an output that is an input or another output as well.
    """
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:index]:
            copy = ir.node("Identity", [value])
            graph.append(copy)
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[index] = copy.outputs[0]
    for value, name in zip((*graph.inputs, *graph.outputs), (*input_names, *output_names), strict=True):
        for each in (graph, *graph.subgraphs()):
            if holder := values_by_name(each).get(name) or each.initializers.get(name):
                holder.name = unused_name(graph, name)
        value.name = name


def _fall_back(call: FlatCall, axes: dict[str, dict[int, str]], error: Exception, job: Job) -> ir.Model:
    """Trace the module after the current exporter raised `error`. Raises where a trace would be wrong, or fails too."""
    # A trace would call such an axis dynamic all the same.
    for cause in causes(error):
        if fixed := re.search(r"static shape of (\d+) for dimension \S+\[(\d+)\]\.shape\[(\d+)\]", str(cause)):
            raise _fixed_axis_error(call.input_names[int(fixed[2])], int(fixed[3]), fixed[1])
    failure = export_failure(error)
    if line := value_read_in_python(call):
        raise OnnxportError(
            f"The module reads a tensor's value in Python, which a graph cannot do. At {line}",
            "Use torch.where or torch.cond for a branch, or script that part with torch.jit.script.",
        )
    model = trace_module(call, axes, job)
    if model is None:
        hint = f"If a size cannot stay dynamic, leave out --dynamic. {_REWRITE}" if axes else _REWRITE
        raise OnnxportError(f"PyTorch cannot export the module. {failure}", hint) from None
    job.record("export", "traced with torch's older exporter")
    job.warn("torch's current exporter cannot take this module, so the older one traced it.")
    log.debug("The current exporter said: %s", failure)
    return model


def dynamic_axes(call: FlatCall, options: TracingOptions) -> dict[str, dict[int, str]]:
    """Return, for each input, a name for each axis that --dynamic names."""
    shapes = {name: example.shape for name, example in zip(call.input_names, call.examples(), strict=True)}
    ranks = {name: len(shape) for name, shape in shapes.items()}
    words = {axis: word for word, axis in AXIS_WORDS.items()}
    axes: dict[str, dict[int, str]] = {}
    for given, numbers in options.dynamic.items():
        names = list(ranks) if given == UNNAMED else [call.input_names[index_of_input(given, list(ranks), "--dynamic")]]
        for axis in numbers:
            having = [name for name in names if axis < ranks[name]]
            if not having:
                raise OnnxportError(f"--dynamic: {', '.join(names)} has no axis {axis}.", "Axes count from 0.")
            for name in having:
                word = words.get(axis, f"axis{axis}") if ranks[name] == 4 or not axis else f"axis{axis}"
                axes.setdefault(name, {})[axis] = f"{name}_{word}" if given and axis and len(ranks) > 1 else word
    # onnxruntime takes sizes of one name to be equal, and gives their tensors one buffer.
    sizes = {(word, shapes[name][axis]) for name, named in axes.items() for axis, word in named.items()}
    counts = Counter(word for word, _ in sizes)
    return {
        name: {axis: f"{name}_{word}" if counts[word] > 1 else word for axis, word in named.items()}
        for name, named in axes.items()
    }


def _require_dynamic(model: ir.Model, axes: dict[str, dict[int, str]]) -> None:
    for value in model.graph.inputs:
        for axis in axes.get(str(value.name), {}):
            if value.shape is not None and isinstance(value.shape[axis], int):
                raise _fixed_axis_error(str(value.name), axis, value.shape[axis])


def _fixed_axis_error(name: str, axis: int, size: Any) -> FixedAxis:
    return FixedAxis(
        f"Axis {axis} of input {name!r} cannot stay dynamic: the module fixes it at {size}.",
        "Leave it out of --dynamic.",
    )


@contextmanager
def quiet() -> Iterator[None]:
    """Silence torch, which warns, logs and prints whole graphs even when all goes well."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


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
    """Return the first line that reads a tensor's value in Python, if any. A trace would freeze that value."""
    examples = call.examples()
    with torch.no_grad(), _Leaks(examples) as leaks:
        call(*examples)
    return next(iter(leaks.lines), None)


def trace(call: FlatCall, axes: Mapping[str, Mapping[int, str]], opset: int, folder: Path) -> ir.Model:
    """Export with torch's older exporter, through a file in `folder`.

    It records one run, so it is only used where one run stands for all.
    """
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
