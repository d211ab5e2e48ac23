"""The layers of a graph: its convolutions and matrix products with float weights."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import attribute, input_of, operand, tensor_of
from onnxport.passes.editor import Editor, release
from onnxport.passes.graph import is_op
from onnxport.processing import Array

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class Layer:
    node: ir.Node

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def input(self) -> ir.Value:
        return operand(self.node)

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weight."""
        return tuple(self._weight.shape.numpy())

    @property
    def weight(self) -> Array:
        return self._weight.numpy()

    @property
    def _weight(self) -> ir.TensorProtocol:
        tensor = tensor_of(self.node.inputs[1])
        assert tensor is not None
        return tensor

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def output_axis(self) -> int | None:
        """The weight's axis of output channels. That of a grouped ConvTranspose holds only one group's, so has none."""
        if is_op(self.node, "Conv") or attribute(self.node, "transB"):
            return 0
        return 1 if self.groups == 1 else None

    @property
    def is_depthwise(self) -> bool:
        return is_op(self.node, "Conv") and self.groups > 1 and self.shape[:2] == (self.groups, 1)

    @property
    def is_dense_conv(self) -> bool:
        return is_op(self.node, "Conv") and self.groups == 1

    @property
    def bias(self) -> Array | None:
        """One value for each output channel, which are zeros for a node without a bias.

        None where the node cannot have such a bias.
        """
        axis = self.output_axis
        if is_op(self.node, "MatMul") or axis is None:
            return None
        if attribute(self.node, "alpha", 1) != 1 or attribute(self.node, "beta", 1) != 1:
            return None
        if (value := input_of(self.node, 2)) is None:
            return np.zeros(self.shape[axis], np.float32)
        tensor = tensor_of(value)
        return tensor.numpy() if tensor is not None and tensor.shape.numpy() == (self.shape[axis],) else None

    def set_weights(self, editor: Editor, weight: Array, bias: Array | None = None) -> None:
        """Give the node a weight of its own, and a bias unless that is None."""
        set_input(self.node, 1, editor.constant(self.node, weight.astype(np.float32)))
        if bias is not None:
            set_input(self.node, 2, editor.constant(self.node, bias.astype(np.float32)))


def set_input(node: ir.Node, index: int, value: ir.Value) -> None:
    """Let the node read `value`, and remove what only its earlier input needed."""
    earlier = input_of(node, index)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
    release([earlier])


def layer_of(node: ir.Node | None) -> Layer | None:
    """Return the node as a layer, or None if it is no convolution or matrix product with float32 weights."""
    if node is None or not is_op(node, *LAYERS) or tensor_of(node.inputs[0]) is not None:
        return None
    weight = tensor_of(input_of(node, 1))
    if weight is None or weight.dtype != ir.DataType.FLOAT or not weight.size:
        return None
    return None if is_op(node, "MatMul") and len(weight.shape) != 2 else Layer(node)


def layers_of(graph: ir.Graph) -> list[Layer]:
    return [layer for node in graph if (layer := layer_of(node))]
