"""The model on its way through the pipeline."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeVar

import onnx_ir as ir

from onnxport.core.interface import Dimension, Input, Interface, Output, Port
from onnxport.core.traversal import all_nodes
from onnxport.processing import HostAnswerStep

MAIN = "model"
ModelKind = Literal["dense graph", "sparse network", "speech model"]
"""What a source gives, and what a target accepts."""
AnyPort = TypeVar("AnyPort", bound=Port)


@dataclass
class Model:
    """One or more named graphs, and the host steps around them. Ports name values of the graphs."""

    graphs: dict[str, ir.Model]
    inputs: list[Input]
    outputs: list[Output]
    kind: ModelKind = "dense graph"
    postprocess: list[HostAnswerStep] = field(default_factory=list)

    @classmethod
    def of(cls, onnx: ir.Model) -> Self:
        """A single graph with no host steps."""
        inputs = [Input(name=str(value.name)) for value in onnx.graph.inputs]
        outputs = [Output(name=str(value.name)) for value in onnx.graph.outputs]
        return cls({MAIN: onnx}, inputs, outputs)

    @property
    def onnx(self) -> ir.Model:
        return self.graphs[MAIN]

    def interface(self) -> Interface:
        """A copy of the ports, with the shapes and types that the graphs have now."""
        return Interface(
            inputs=[self._measured(port) for port in self.inputs],
            outputs=[self._measured(port) for port in self.outputs],
            postprocess=list(self.postprocess),
        )

    def operators(self) -> dict[str, int]:
        nodes = (node for graph in self.graphs.values() for node in all_nodes(graph.graph))
        return dict(Counter(node.op_type for node in nodes).most_common())

    def clone(self) -> Self:
        """A copy that shares the weights."""
        graphs = {name: graph.clone() for name, graph in self.graphs.items()}
        ports = self.interface()
        return replace(self, graphs=graphs, inputs=ports.inputs, outputs=ports.outputs)

    def _measured(self, port: AnyPort) -> AnyPort:
        graph = self.graphs[port.graph or MAIN].graph
        for value in graph.inputs if isinstance(port, Input) else graph.outputs:
            if value.name == port.name:
                return port.model_copy(deep=True, update={"shape": shape_of(value), "dtype": dtype_of(value)})
        return port.model_copy(deep=True)


def shape_of(value: ir.Value) -> list[Dimension] | None:
    if value.shape is None:
        return None
    # Some exporters write an open size as -1.
    return [(size if size >= 0 else None) if isinstance(size, int) else size.value for size in value.shape]


def dtype_of(value: ir.Value) -> str | None:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
        return None
    return str(value.type.dtype.numpy().name)
