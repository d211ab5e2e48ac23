"""ncnn's int8 layers, written from a QDQ graph.

pnnx reads no QDQ, and no package has ncnn2int8. So pnnx converts the graph in float, with the rounded weights. Each
layer of its files is then recognised by those weights, and written again in int8.
"""

import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport.core.messages import some_of
from onnxport.core.model import Model
from onnxport.core.names import source_names
from onnxport.errors import RunError
from onnxport.passes.constants import attribute, input_of, operand, tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op, remove_dead
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.quantization.layers import LAYERS, Layer, layers_of, set_input
from onnxport.quantization.rules import QuantizationRules, Rounding

RULES = QuantizationRules(
    Rounding.INSIDE_LAYERS, symmetric=True, scale_for_each_group=True, channel_multiple=8, wide_format=Precision.FP32
)
_INT8_TAG = (0x000D4B38).to_bytes(4, "little")
_TAG_SIZE = 4
_MAX_FP16 = 65504
_WINOGRAD_GAIN = 576
"""ncnn's Winograd kernel for 3x3 computes this multiple of each sum, in 32 bits."""
_NO_FP16_ARITHMETIC, _NO_WINOGRAD = 1, 64
"""Bits of a layer's setting 31, which switch off an option of the net for that layer."""
_LINEAR_GEMM = {2: "0", 3: "1", 4: "0", 5: "1", 6: "1"}
"""The settings of a Gemm that multiplies its input by constant, transposed weights."""


@dataclass(frozen=True)
class Int8Layer:
    name: str
    """That of the ONNX node."""
    levels: Array
    """int8, with a row for each output channel."""
    scales: Array
    input_scale: float
    """As in ONNX, these are the size of one step. ncnn stores the reciprocals."""


@dataclass
class _Line:
    """A layer in the .param."""

    kind: str
    words: list[str]
    """Its name, the number of its inputs and of its outputs, and their names."""
    settings: dict[int, str]

    @classmethod
    def parse(cls, text: str) -> "_Line":
        kind, *words = text.split()
        end = 3 + int(words[1]) + int(words[2])
        pairs = (word.partition("=") for word in words[end:])
        return cls(kind, words[:end], {int(key): value for key, _, value in pairs})

    def number(self, key: int, default: int = 0) -> int:
        return int(self.settings.get(key, default))

    def __str__(self) -> str:
        settings = (f"{key}={value}" for key, value in self.settings.items())
        return " ".join([f"{self.kind:<24}", f"{self.words[0]:<24}", *self.words[1:], *settings])


def with_float_layers_marked(model: Model) -> Model:
    """Return a copy whose `kept_in_float` also names the layers for which ncnn has no int8 kernel."""
    model = model.clone()
    Editor(model.onnx).name_nodes()
    for layer in layers_of(model.onnx.graph):
        if is_op(layer.node, "ConvTranspose") or (is_op(layer.node, "Conv") and len(layer.shape) != 4):
            model.kept_in_float |= {layer.name}
    return model


def require_mostly_int8(onnx: ir.Model, in_float: Collection[str]) -> None:
    """Raise if the layers named in `in_float` hold half of the layers' weights or more."""
    sizes = {layer.name: math.prod(layer.shape) for layer in layers_of(onnx.graph)}
    if not sizes:
        raise RunError("The model has no convolution or matrix product with weights.", "Use --precision fp16.")
    largest = sorted(sizes.keys() & set(in_float), key=lambda name: (-sizes[name], name))
    share = sum(sizes[name] for name in largest) / sum(sizes.values())
    if share >= 0.5:
        raise RunError(
            f"The build would not be int8: {share:.0%} of the weights stay in float, in "
            f"{some_of(source_names(largest, onnx.graph))}. "
            "ncnn gets int8 only for 2-D convolutions and linear layers.",
            "Use --precision fp16.",
        )


def split_qdq(qdq: ir.Model) -> tuple[ir.Model, dict[bytes, Int8Layer]]:
    """Return the graph in float with the rounded weights, and its int8 layers by the hash of those weights."""
    onnx = qdq.clone()
    editor = Editor(onnx)
    # Layers that share weights have different input scales, so each needs a hash of its own.
    taken = {_hash(_by_rows(layer, layer.weight)) for layer in layers_of(onnx.graph)}
    found = {}
    for node in list(editor.nodes(*LAYERS)):
        if (weight := _dequantizer(node, 1)) is None:
            continue
        levels, scales, floats = _array(weight, 0), _array(weight, 1), _dequantized(weight)
        if bias := _dequantizer(node, 2):
            set_input(node, 2, editor.constant(node, _dequantized(bias)))
        layer = Layer(node)
        while (key := _hash(_by_rows(layer, floats))) in taken:
            floats.flat[0] = np.nextafter(floats.flat[0], np.float32(np.inf))
        taken.add(key)
        layer.set_weights(editor, floats)
        if rounding := _dequantizer(node, 0):
            found[key] = Int8Layer(layer.name, _by_rows(layer, levels), scales, float(_array(rounding, 1)))
    for node in list(editor.nodes("QuantizeLinear")):
        for rounding in node.outputs[0].consumers():
            rounding.outputs[0].replace_all_uses_with(operand(node))
    remove_dead(onnx.graph)
    return onnx, found


def _dequantizer(node: ir.Node, index: int) -> ir.Node | None:
    value = input_of(node, index)
    producer = value.producer() if value else None
    return producer if producer and is_op(producer, "DequantizeLinear") else None


def _array(node: ir.Node, index: int) -> Array:
    tensor = tensor_of(node.inputs[index])
    assert tensor is not None
    return tensor.numpy()


def _dequantized(node: ir.Node) -> Array:
    """Return the output of a DequantizeLinear of constants, whose zero point is 0."""
    levels, shape = _array(node, 0), [1] * _array(node, 0).ndim
    shape[attribute(node, "axis", 0)] = -1
    floats: Array = levels.astype(np.float32) * _array(node, 1).reshape(shape)
    return floats


def _by_rows(layer: Layer, weight: Array) -> Array:
    """Return the weights in ncnn's order, with a row for each output channel."""
    by_output = weight if layer.output_axis == 0 else weight.T
    return np.ascontiguousarray(by_output).reshape(len(by_output), -1)


def _hash(weights: Array | bytes) -> bytes:
    return hashlib.sha256(weights.data if isinstance(weights, np.ndarray) else weights).digest()


def write_int8(param: Path, sizes: Sequence[int], layers: Mapping[bytes, Int8Layer]) -> list[str]:
    """Rewrite the .param and the .bin of an fp32 build in place. Return the names of the layers that are now int8.

    `sizes` has the number of bytes in the .bin for each layer of the .param.
    """
    magic, counts, *lines = param.read_text().splitlines()
    weights, rewritten = param.with_suffix(".bin"), param.with_suffix(".int8")
    written = []
    with weights.open("rb") as source, rewritten.open("wb") as out:
        for index, size in enumerate(sizes):
            content = source.read(size)
            line = _with_int8_form(lines[index])
            if line and (layer := layers.get(_hash(content[_TAG_SIZE : _TAG_SIZE + 4 * _weight_count(line)]))):
                content = _stored(layer, line, content)
                line.settings[8] = "1" if line.kind == "ConvolutionDepthWise" else "2"
                if mask := _unsafe_options(layer, line):
                    line.settings[31] = str(mask)
                lines[index] = str(line)
                written.append(layer.name)
            out.write(content)
    rewritten.replace(weights)
    param.write_text("\n".join([magic, counts, *lines, ""]))
    return written


def _with_int8_form(text: str) -> _Line | None:
    """Parse a line of the .param, if its layer can be int8.

    pnnx writes a linear layer on several rows as a Gemm, whose int8 has one scale for all weights. An InnerProduct
    computes the same, with a scale for each output.
    """
    if text.split()[0] not in ("Convolution", "ConvolutionDepthWise", "InnerProduct", "Gemm"):
        return None
    line = _Line.parse(text)
    if line.kind != "Gemm":
        return line
    others = {key: value for key, value in line.settings.items() if key not in (7, 8, 9, 10)}
    outputs, inputs, bias_form = line.number(8), line.number(9), line.number(10)
    if others != _LINEAR_GEMM or bias_form not in (-1, 4):  # No bias, or one for each column.
        return None
    return _Line("InnerProduct", line.words, {0: str(outputs), 1: str(int(bias_form == 4)), 2: str(outputs * inputs)})


def _weight_count(line: _Line) -> int:
    return line.number(2 if line.kind == "InnerProduct" else 6)


def _stored(layer: Int8Layer, line: _Line, in_float: bytes) -> bytes:
    """Return what the .bin holds for an int8 layer. The bias comes from `in_float`, since pnnx may have added to it."""
    outputs = line.number(0)
    has_bias = line.number(1 if line.kind == "InnerProduct" else 5)
    bias = in_float[-4 * outputs :] if has_bias else b""
    scales = layer.scales[:: outputs // line.number(7, 1)] if line.kind == "ConvolutionDepthWise" else layer.scales
    factors = 1 / np.append(scales, layer.input_scale)
    padding = bytes(-layer.levels.size % 4)
    return b"".join([_INT8_TAG, layer.levels.tobytes(), padding, bias, factors.astype("<f4").tobytes()])


def _unsafe_options(layer: Int8Layer, line: _Line) -> int:
    """Return the mask of ncnn's default options under which this layer could overflow."""
    mask = 0
    if 1 / layer.input_scale > _MAX_FP16:  # ARM converts that factor to fp16.
        mask |= _NO_FP16_ARITHMETIC
    # The kernel's width and height, the dilations and the strides.
    window = [line.number(key, 1) for key in (1, 11, 2, 12, 3, 13)] if line.kind != "InnerProduct" else []
    largest_sum = 127 * int(np.abs(layer.levels).sum(1, dtype=np.int64).max())
    if window == [3, 3, 1, 1, 1, 1] and _WINOGRAD_GAIN * largest_sum >= 1 << 31:
        mask |= _NO_WINOGRAD
    return mask
