"""--constant: an input that is a setting, such as a sample rate, becomes part of the graph."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.running import Run, Runner
from onnxport.errors import OnnxportError, nearest_names
from onnxport.passes.graph import set_interface
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Input

_TRUTH = {"true": "1", "false": "0"}


def fix_inputs(model: Model, source: Runner | None, values: Mapping[str, str], job: Job) -> Runner | None:
    """Make each of these inputs a constant, filled with its value. Return `source` without those inputs too."""
    if not values:
        return source
    ports = {port.name: port for port in model.interface().inputs}
    if unknown := next((name for name in values if name not in ports), None):
        raise OnnxportError(f"--constant {unknown}=...: the model has no such input.", nearest_names(unknown, ports))
    if ports.keys() == values.keys():
        raise OnnxportError("--constant would leave the model no input.", "Give it only for settings.")
    constants: Tensors = {name: _filled(ports[name], text) for name, text in values.items()}

    graph = model.onnx.graph
    fixed = [value for value in graph.inputs if value.name in constants]
    set_interface(graph, [value for value in graph.inputs if value not in fixed], list(graph.outputs))
    for value in fixed:
        array = constants[str(value.name)]
        value.const_value, value.shape = ir.tensor(array, name=value.name), ir.Shape(array.shape)
        graph.register_initializer(value)
    model.onnx.ir_version = max(model.onnx.ir_version, 4)  # Before that, each initializer had to be an input.
    model.inputs = [port for port in model.inputs if port.name not in constants]
    job.record("constant", ", ".join(f"{name} is {text}" for name, text in values.items()))
    if source is None:
        return None

    @contextmanager
    def open_with_constants() -> Iterator[Run]:
        with source.open() as run:
            yield lambda feeds: run(feeds | constants)

    return replace(source, open=open_with_constants)


def _filled(port: Input, text: str) -> Array:
    """Return the input's tensor with one value in every place. A dynamic dimension is 1."""
    shape = [size if isinstance(size, int) else 1 for size in port.shape or []]
    try:
        array = np.full(shape, np.array(_TRUTH.get(text.strip().lower(), text)).astype(_read_as(port)), port.dtype)
    except (ValueError, TypeError, OverflowError):
        raise OnnxportError(
            f"--constant {port.name}={text}: the input is {port.dtype}.", "Give one number of that type."
        ) from None
    return array


def _read_as(port: Input) -> str | None:
    return "int8" if port.dtype == "bool" else port.dtype
