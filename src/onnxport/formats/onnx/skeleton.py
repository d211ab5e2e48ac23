"""A model as a protobuf without its weights, for the parts of onnx that take nothing else."""

import onnx
import onnx_ir as ir

from onnxport.formats.onnx.tensors import SMALL, swap_tensors

MARK = "onnxport-weight:"


class Skeleton:
    """A model as a protobuf without its weights, for the parts of onnx that take nothing else.

    `proto` refers to each large tensor by its index in `weights`.
    """

    def __init__(self, model: ir.Model) -> None:
        self.weights: list[ir.TensorProtocol] = []
        undo = swap_tensors(model, self._take_out)
        try:
            self.proto = ir.serde.serialize_model(model)
        finally:
            undo()

    def weight_of(self, tensor: onnx.TensorProto) -> ir.TensorProtocol | None:
        """Return the weight that a tensor of `proto` stands for, or None if it holds its own data."""
        location = tensor.external_data[0].value if tensor.external_data else ""
        return self.weights[int(location.removeprefix(MARK))] if location.startswith(MARK) else None

    def _take_out(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        if tensor.nbytes < SMALL:
            external = isinstance(tensor, ir.ExternalTensor)
            return ir.tensor(tensor.numpy().copy(), tensor.dtype, tensor.name) if external else tensor
        self.weights.append(tensor)
        location = f"{MARK}{len(self.weights) - 1}"
        shape = ir.Shape(tensor.shape.numpy())
        return ir.ExternalTensor(location, None, None, tensor.dtype, shape=shape, name=tensor.name or "")
