"""The model on its way through the pipeline."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeVar

import onnx_ir as ir

from onnxport.core.stages import joined
from onnxport.core.traversal import all_nodes
from onnxport.processing import DecodingStep
from onnxport.program.ports import Dimension, Input, Interface, Output, Port

MAIN = "model"
ModelKind = Literal["dense graph", "sparse network", "pillar network", "speech model"]
"""What a source gives, and what a target accepts."""
AnyPort = TypeVar("AnyPort", bound=Port)


@dataclass
class Model:
    """One or more named graphs, and the host steps around them. Ports name values of the graphs."""

    graphs: dict[str, ir.Model]
    inputs: list[Input]
    outputs: list[Output]
    kind: ModelKind = "dense graph"
    postprocess: list[DecodingStep] = field(default_factory=list)
    is_chain: bool = False
    """Whether the graphs are stages that run one after the other."""
    kept_in_float: frozenset[str] = frozenset()
    """The nodes that no int8 build may quantise, by name."""
    unfit_for_int8: tuple[str, str] | None = None
    """Why no quantised build of it can be right, and what to do instead."""

    @classmethod
    def of(cls, onnx: ir.Model) -> Self:
        """A single graph with no host steps."""
        inputs = [Input(name=str(value.name)) for value in onnx.graph.inputs]
        outputs = [Output(name=str(value.name)) for value in onnx.graph.outputs]
        return cls({MAIN: onnx}, inputs, outputs)

    @property
    def onnx(self) -> ir.Model:
        return self.graphs[MAIN]

    @classmethod
    def chain(cls, stages: Mapping[str, "Model"]) -> Self:
        """Models of one graph each. The first is called `MAIN`, and gives the kind."""
        inputs = [p.model_copy(update={"graph": name}) for name, stage in stages.items() for p in stage.inputs]
        outputs = [p.model_copy(update={"graph": name}) for name, stage in stages.items() for p in stage.outputs]
        graphs, last = {name: stage.onnx for name, stage in stages.items()}, [*stages.values()][-1]
        return cls(graphs, inputs, outputs, stages[MAIN].kind, last.postprocess, is_chain=True)

    def stages(self) -> list["Model"]:
        """A chain as models of one graph each, which share that graph with it. Any other model is its only stage."""
        if not self.is_chain:
            return [self]

        def own(ports: list[AnyPort], name: str) -> list[AnyPort]:
            return [port.model_copy(deep=True, update={"graph": None}) for port in ports if port.graph == name]

        stages = [Model({MAIN: g}, own(self.inputs, name), own(self.outputs, name)) for name, g in self.graphs.items()]
        stages[0].kind, stages[-1].postprocess = self.kind, self.postprocess
        return stages

    def interface(self) -> Interface:
        """A copy of the caller's ports, with the shapes and types that the graphs have now."""
        return joined([stage.interface() for stage in self.stages()]) if self.is_chain else self._all_ports()

    def _all_ports(self) -> Interface:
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
        ports = self._all_ports()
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
