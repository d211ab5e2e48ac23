"""Writing and reading a .tflite, with the schema that LiteRT's own package has."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from onnxport.errors import RunError
from onnxport.processing import Array
from onnxport.targets.litert.graph import MAX_RANK, Operator, Tensor, operators_behind

_SCHEMA_VERSION = 3
_ALIGNMENT = 16
"""Kernels and NPUs read the weights in place."""
_MAX_BYTES = 2**31 - 2**24
"""A flatbuffer has offsets of 31 bits. The rest is room for the graph."""
_OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "BATCH_MATMUL": "BatchMatMul",
    "MAX_POOL_2D": "Pool2D",
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "Reducer"),
}
"""The tables of options that are not named after their operator."""
_INT8_VERSIONS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TILE"), 3),
    "FULLY_CONNECTED": 4,
    **dict.fromkeys(("QUANTIZE", "RESHAPE", "HARD_SWISH", "LEAKY_RELU", "PRELU", "ELU"), 1),
}
"""For every other operator, int8 came with version 2."""


def write_tflite(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], path: Path) -> None:
    """Write the graph between these tensors. They get these names, also in the signature `serving_default`."""
    operators = operators_behind(list(outputs.values()))
    names = {tensor: name for ends in (inputs, outputs) for name, tensor in ends.items()}
    tables = _Tables(names)
    graph = _table(
        "SubGraph",
        name="main",
        inputs=[tables.tensor(tensor) for tensor in inputs.values()],
        operators=[tables.operator(operator) for operator in operators],
        outputs=[tables.tensor(tensor) for tensor in outputs.values()],
        tensors=tables.tensors,
    )
    size = sum(buffer.array.nbytes for buffer in tables.buffers)
    if size > _MAX_BYTES:
        raise RunError(
            f"The weights have {size / 1e9:.1f} GB, and a .tflite holds 2.1 GB.", "Use a smaller --precision."
        )
    ends = {
        side: [_table("TensorMap", name=name, tensorIndex=tables.tensor(tensor)) for name, tensor in tensors.items()]
        for side, tensors in (("inputs", inputs), ("outputs", outputs))
    }
    model = _table(
        "Model",
        version=_SCHEMA_VERSION,
        description="onnxport",
        operatorCodes=[_operator_code(*key) for key in tables.codes],
        subgraphs=[graph],
        buffers=tables.buffers,
        signatureDefs=[_table("SignatureDef", signatureKey="serving_default", subgraphIndex=0, **ends)],
    )
    builder = flatbuffers.Builder(size + 1024 * (len(operators) + 1))
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(memoryview(builder.Bytes)[builder.Head() :])


@dataclass(frozen=True)
class Contents:
    built_in_operators: list[tuple[str, str]]
    """Each with the name of its node."""
    constant_bytes: int
    npu_constant_bytes: int
    """Those of the NPU's weights."""


def read_contents(path: Path) -> Contents:
    """Read a file that a compiler has made of ours. What its NPU runs is in custom operators."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    names = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
    codes = [names[max(code.builtinCode, code.deprecatedBuiltinCode)] for code in model.operatorCodes]
    graph = model.subgraphs[0]
    operators = [
        (codes[operator.opcodeIndex], graph.tensors[operator.outputs[0]].name.decode().partition(";")[0])
        for operator in graph.operators
    ]
    # An Ethos-U operator reads its commands, its weights, and then the memory that it works in.
    weights = [graph.tensors[each.inputs[1]] for each in graph.operators if codes[each.opcodeIndex] == "CUSTOM"]

    def size_of(tensors: list[Any]) -> int:
        buffers = [model.buffers[number].data for number in {tensor.buffer for tensor in tensors}]
        return sum(len(data) for data in buffers if data is not None)

    return Contents([each for each in operators if each[0] != "CUSTOM"], size_of(graph.tensors), size_of(weights))


def _table(kind: str, /, **fields: Any) -> Any:
    return getattr(schema, f"{kind}T")(**fields)


class _Buffer:
    """Stands for the schema's `BufferT`, which does not align its data."""

    def __init__(self, array: Array) -> None:
        self.array = np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def Pack(self, builder: Any) -> Any:
        data = None
        if self.array.size:
            builder.Prep(_ALIGNMENT, self.array.size)
            data = builder.CreateNumpyVector(self.array)
        schema.BufferStart(builder)
        if data:
            schema.BufferAddData(builder, data)
        return schema.BufferEnd(builder)


class _Tables:
    """The file's lists, to which everything refers by position."""

    def __init__(self, names: Mapping[Tensor, str]) -> None:
        self.tensors: list[Any] = []
        self.buffers = [_Buffer(np.zeros(0))]  # The first is for the tensors that have no data.
        self.codes: dict[tuple[str, int], int] = {}
        self._names = names
        self._positions: dict[Tensor, int] = {}
        self._weights: dict[object, Tensor] = {}
        self._contents: dict[bytes, int] = {}

    def operator(self, operator: Operator) -> Any:
        table = _table(
            "Operator",
            opcodeIndex=self.codes.setdefault((operator.code, _version(operator)), len(self.codes)),
            inputs=[self.tensor(tensor) for tensor in operator.inputs],
            outputs=[self.tensor(tensor) for tensor in operator.outputs],
        )
        if operator.options:
            kind = _OPTIONS.get(operator.code, operator.code.title().replace("_", "")) + "Options"
            table.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            table.builtinOptions = _table(kind, **operator.options)
        return table

    def tensor(self, tensor: Tensor) -> int:
        if tensor.data is not None and tensor.channel_scales:  # Its scales are too large to repeat for every step.
            axis, scales = tensor.channel_scales
            tensor = self._weights.setdefault((self._buffer(tensor.data), tensor.shape, axis, scales.tobytes()), tensor)
        if tensor not in self._positions:
            position = self._positions[tensor] = len(self.tensors)
            node = tensor.producer.node if tensor.producer else "constant"
            self.tensors.append(
                _table(
                    "Tensor",
                    name=self._names.get(tensor, f"{node or ''};{position}"),
                    shape=list(tensor.shape),
                    hasRank=True,
                    type=getattr(schema.TensorType, tensor.dtype.name.upper()),
                    buffer=0 if tensor.data is None else self._buffer(tensor.data),
                    quantization=_quantization(tensor),
                )
            )
        return self._positions[tensor]

    def _buffer(self, array: Array) -> int:
        """Equal constants share their bytes, as the weights of an unrolled LSTM do."""
        buffer = _Buffer(array)
        position = self._contents.setdefault(sha256(buffer.array.data).digest(), len(self.buffers))
        if position == len(self.buffers):
            self.buffers.append(buffer)
        return position


def _quantization(tensor: Tensor) -> Any:
    if tensor.channel_scales:
        axis, scales = tensor.channel_scales
        zeros = np.zeros(len(scales), np.int64)
        return _table("QuantizationParameters", scale=scales, zeroPoint=zeros, quantizedDimension=axis)
    if tensor.grid:
        return _table("QuantizationParameters", scale=[tensor.grid.scale], zeroPoint=[tensor.grid.zero_point])
    return None


def _operator_code(code: str, version: int) -> Any:
    number = getattr(schema.BuiltinOperator, code)
    old_number = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return _table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=old_number, version=version)


def _version(operator: Operator) -> int:
    """Return the operator's version, by which a runtime that is too old refuses the file, and does not misread it."""
    code, options, first = operator.code, operator.options, operator.inputs[0]
    is_int8 = any(tensor.dtype == np.int8 for tensor in operator.inputs)
    versions = [_INT8_VERSIONS.get(code, 2) if is_int8 and code not in ("CAST", "SELECT_V2") else 1]
    if code == "CONV_2D" and operator.inputs[1].shape[3] != first.shape[3]:
        versions.append(6)
    if code == "DEPTHWISE_CONV_2D" and max(options["dilationHFactor"], options["dilationWFactor"]) > 1:
        versions.append(2)
    if code == "TRANSPOSE_CONV":
        versions.append(3)
    if code == "DEQUANTIZE" and first.dtype == np.float16:
        versions.append(3)
    if code.startswith("RESIZE") and any(options.values()):
        versions.append(3)
    if code in ("TRANSPOSE", "STRIDED_SLICE", "PAD", "PADV2") and len(first.shape) > MAX_RANK:
        versions.append(4)
    return max(versions)
