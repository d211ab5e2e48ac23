"""The inputs and outputs of a .tflite: their layout, their type, and the processing steps that lead to them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.model import Model
from onnxport.passes.constants import rank_of
from onnxport.passes.graph import is_op
from onnxport.processing import Layout
from onnxport.processing.tensor import Transpose
from onnxport.program.images import image_layout
from onnxport.program.ports import Input, Interface, Output
from onnxport.targets.litert.converter import Converted
from onnxport.targets.litert.graph import Grid, Operator, Tensor, copy, in_float, made_by, operators_behind
from onnxport.targets.litert.options import IoType
from onnxport.targets.litert.views import View, channels_last

TO_NCHW = Transpose(axes=[0, 3, 1, 2])
_NHWC = channels_last(4)
_NCHW = Layout(layout="NCHW")
_READS_MAPS = ("AveragePool", "Conv", "ConvTranspose", "MaxPool", "Resize")


class IntegerPort(BaseModel):
    """A stored integer q stands for (q - zero_point) * scale."""

    dtype: IoType
    scale: float
    zero_point: int


@dataclass(frozen=True)
class Ports:
    interface: Interface
    """Its float ports stay float32 here. Rounding them is the runtime's last step, as it is on other NPUs."""
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]

    @classmethod
    def of(cls, model: Model, converted: Converted, io_type: IoType) -> Self:
        interface = model.interface()
        for port in interface.inputs:
            if converted.inputs[port.name].order == _NHWC:
                _feed_channels_last(port)
        outputs: dict[str, Tensor] = {}
        for output in interface.outputs:
            view = converted.outputs[output.name]
            is_nhwc = model.stream is None and _lies_channels_last(view) and output.scores_key is None
            tensor = _typed_output(view.arranged(_NHWC if is_nhwc else None).tensor, io_type)
            outputs[output.name] = tensor
            _describe(output, tensor, is_nhwc=is_nhwc)
        operators = operators_behind(list(outputs.values()))
        inputs = {name: _typed_input(view.tensor, io_type, operators) for name, view in converted.inputs.items()}
        taken = set(inputs.values())
        for name, tensor in outputs.items():
            if tensor in taken or tensor.data is not None:  # Each port needs a tensor of its own, which is written.
                outputs[name] = copy(tensor, tensor.shape)
            taken.add(tensor)
        return cls(interface, inputs, outputs)

    @property
    def in_integers(self) -> dict[str, IntegerPort]:
        return {
            name: IntegerPort(dtype=tensor.dtype.name, scale=tensor.grid.scale, zero_point=tensor.grid.zero_point)
            for name, tensor in (self.inputs | self.outputs).items()
            if tensor.grid
        }


def nhwc_inputs(model: Model) -> set[str]:
    """Return the inputs that get their channels last: pictures, and other maps that a convolution reads.

    A model with state keeps its layouts, because its outputs are fed back.
    """
    values = {value.name: value for value in model.onnx.graph.inputs}
    found = set()
    for port in model.interface().inputs if model.stream is None else ():
        is_plain_tensor = port.kind == "tensor" and not port.preprocess and image_layout(port) != "NHWC"
        if (port.kind == "image" and _NCHW in port.preprocess) or (is_plain_tensor and _is_a_map(values[port.name])):
            found.add(port.name)
    return found


def _is_a_map(start: ir.Value) -> bool:
    values = {start: None} if rank_of(start) == 4 else {}
    waiting = list(values)
    while waiting:
        for node in waiting.pop().consumers():
            if is_op(node, *_READS_MAPS):
                return True
            if not is_op(node, "Transpose", "Reshape", "MatMul"):
                later = [value for value in node.outputs if rank_of(value) == 4 and value not in values]
                values |= dict.fromkeys(later)
                waiting += later
    return False


def _feed_channels_last(port: Input) -> None:
    assert port.shape
    port.shape, port.layout = [port.shape[axis] for axis in _NHWC], "NHWC"
    port.preprocess = (
        [step for step in port.preprocess if step != _NCHW] if port.preprocess else [Layout(layout="NHWC")]
    )


def _lies_channels_last(view: View) -> bool:
    return view.rank == 4 and view.order == _NHWC and view.shape[2:] != (1, 1)


def _describe(port: Output, tensor: Tensor, *, is_nhwc: bool) -> None:
    port.shape, port.dtype = list(tensor.shape), "float32" if tensor.grid else tensor.dtype.name
    if is_nhwc:
        port.postprocess.insert(0, TO_NCHW)


def _unsigned(grid: Grid) -> Grid:
    return Grid(grid.scale, grid.zero_point + 128)


def _typed_output(tensor: Tensor, io_type: IoType) -> Tensor:
    if tensor.grid is None or io_type == "float32" or tensor.data is not None:
        return in_float(tensor)
    if io_type == "int8":
        return tensor
    return Operator("QUANTIZE", [tensor], {}).output(tensor.shape, np.uint8, _unsigned(tensor.grid))


def _typed_input(tensor: Tensor, io_type: IoType, operators: list[Operator]) -> Tensor:
    """Return the tensor that is fed. It holds integers if that is wanted, and the graph's first step is to round it."""
    readers = [operator for operator in operators if tensor in operator.inputs]
    if io_type == "float32" or len(readers) != 1 or not made_by(rounded := readers[0].outputs[0], "QUANTIZE"):
        return tensor
    assert rounded.grid
    if io_type == "int8":
        rounded.producer = None
        return rounded
    tensor.dtype, tensor.grid = np.dtype(np.uint8), _unsigned(rounded.grid)
    return tensor
