"""What the sources of speech models share: building graphs from a checkpoint, and the reference for transcripts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxport.core.job import Job
from onnxport.core.manifest import TRANSCRIPTS
from onnxport.core.running import Reference, Runner, Sample
from onnxport.data.audio import bursts_of_noise
from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import StoredTensor
from onnxport.passes.tape import OpTape, start_graph
from onnxport.program.ports import Interface, shape_text

OPSET = 17
END = 2**62
"""The end of a slice that takes the rest of its axis."""
Port = tuple[ir.DataType, list[int | str]]
Size = ir.Value | int
"""A number, or a vector of one element that is known at run time."""
_NOISE_SECONDS = 2


class NotUnderstood(Exception):
    """An option or a weight that onnxport has no graph for. The text names it."""


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def impose(self, graph: ir.Graph) -> None:
        """Name and type the graph's ports, by position."""
        for values, ports in ((graph.inputs, self.inputs), (graph.outputs, self.outputs)):
            for value, (name, (dtype, shape)) in zip(values, ports.items(), strict=True):
                value.name, value.type, value.shape = name, ir.TensorType(dtype), ir.Shape(shape)


class Layers:
    """The layers of one graph that have weights. The graph must use each of `weights` once, and they stay in `file`."""

    def __init__(self, name: str, signature: Signature, weights: Mapping[str, StoredTensor], file: str) -> None:
        self.inputs = [ir.Value(name=port) for port in signature.inputs]
        self.op = start_graph(name, self.inputs, OPSET, scope=name)
        self._signature, self._file = signature, file
        self._unused = dict(weights)

    def take(self, key: str, *shape: int) -> StoredTensor:
        """Claim a weight, which must have the shape that the config implies."""
        tensor = self._unused.pop(key, None)
        if tensor is None or tensor.shape != shape or not tensor.dtype.is_floating_point():
            found = "is missing" if tensor is None else f"is {tensor.dtype.name.lower()} {shape_text(tensor.shape)}"
            raise OnnxportError(
                f"In {self._file}, the config asks for {key} with the shape {shape_text(shape)}, and it {found}.",
                "The config and the weights are not of one model. Download or save it again.",
            )
        return tensor

    def weight(self, key: str, *shape: int, reshaped: tuple[int, ...] | None = None) -> ir.Value:
        """Claim a weight, and return it as a float32 initializer named `key`."""
        return self.op.initializer(self.take(key, *shape).float32(reshaped), key)

    def linear(self, x: ir.Value, key: str, *shape: int, bias: bool = True) -> ir.Value:
        """Apply a linear layer to rows. `shape` is the weight's: outputs, inputs and, for a pointwise convolution, 1.

        Gemm takes the weight as torch stores it, so that it is copied from file to file.
        """
        weight = self.weight(f"{key}.weight", *shape, reshaped=shape[:2])
        if not bias:
            return self.op.Gemm(x, weight, transB=1)
        return self.op.Gemm(x, weight, self.weight(f"{key}.bias", shape[0]), transB=1)

    def layer_norm(self, x: ir.Value, key: str, width: int) -> ir.Value:
        scale, bias = self.weight(f"{key}.weight", width), self.weight(f"{key}.bias", width)
        return self.op.LayerNormalization(x, scale, bias, axis=-1, epsilon=1e-5)

    def finish(self, *outputs: ir.Value) -> ir.Model:
        """Return the model with these outputs. Raises `NotUnderstood` if a weight is left over."""
        if left := [key for key in self._unused if not key.endswith(".num_batches_tracked")]:
            raise NotUnderstood(f"the weight {left[0]}" + (f" and {len(left) - 1} more" if len(left) > 1 else ""))
        graph = self.op.graph
        graph.outputs.extend(outputs)
        self._signature.impose(graph)
        model = ir.Model(graph, ir_version=8, producer_name="onnxport")
        RemoveUnusedNodesPass()(model)
        return model


def dim(op: OpTape, x: ir.Value, axis: int) -> ir.Value:
    """Return the size of one axis, as a vector of one element."""
    return op.Shape(x, start=axis, end=axis + 1)


def shape_vector(op: OpTape, *sizes: Size) -> ir.Value:
    """Join fixed and dynamic sizes into a shape."""
    return op.Concat(*map(_as_vector, sizes), axis=0)


def reshape(op: OpTape, x: ir.Value, *sizes: Size) -> ir.Value:
    """Reshape to sizes of which some are dynamic."""
    return op.Reshape(x, shape_vector(op, *sizes))


def slice_axis(op: OpTape, x: ir.Value, axis: int, start: Size, end: Size = END) -> ir.Value:
    return op.Slice(x, _as_vector(start), _as_vector(end), [axis])


def arange(op: OpTape, end: ir.Value) -> ir.Value:
    """Return 0, 1, ... up to a dynamic size."""
    return op.Range(0, op.Squeeze(end), 1)


def to_float(op: OpTape, x: ir.Value) -> ir.Value:
    return op.Cast(x, to=ir.DataType.FLOAT)


def _as_vector(size: Size) -> ir.Value | list[int]:
    return [size] if isinstance(size, int) else size


def transcript_reference(
    recordings: Callable[[], list[Sample]], source: Runner | None, recognizer: Interface, job: Job
) -> Reference:
    """Return the reference for whole transcripts. Without --samples, it has only noise and no runner."""
    if job.data.samples:
        return Reference(recordings, source, TRANSCRIPTS, recognizer)
    # What a model makes of noise is no evidence, but the runtime must still load the bundle and decode.
    (port,) = recognizer.inputs
    assert port.sample_rate
    noise = bursts_of_noise(_NOISE_SECONDS, port.sample_rate)
    return Reference(lambda: [Sample("noise", {port.key: noise}, generated=True)], None, TRANSCRIPTS)
