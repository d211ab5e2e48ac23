"""The model on its way through the pipeline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self, TypeVar

import onnx_ir as ir

from onnxport.core.manifest import STEP, WHOLE_MODEL
from onnxport.core.traversal import all_nodes
from onnxport.processing import DecodingStep
from onnxport.program import ForEach, Input, Interface, Output, Program
from onnxport.program.ports import Dimension, Port

MAIN = "model"
"""The name of a model's only network, or of the first one in a chain."""
AnyPort = TypeVar("AnyPort", bound=Port)
AnyDetails = TypeVar("AnyDetails")


class ModelKind(StrEnum):
    """What a source gives, and what a target accepts."""

    DENSE = "dense graph"
    DENSE_PROGRAM = "several dense graphs"
    SPARSE = "sparse network"
    PILLARS = "pillar network"
    SPEECH = "speech model"


@dataclass
class Model:
    """A program, with a graph for each of its networks.

    Most models have one network. `onnx`, `inputs` and `outputs` are those of the first one.
    """

    graphs: dict[str, ir.Model]
    program: Program
    """Its ports name values of the graphs. `measured` gives them the shapes and types that those have now."""
    kind: ModelKind = ModelKind.DENSE
    details: object = None
    """What a target must know of this kind of model beside the graphs, such as a speech model's vocabulary."""
    kept_in_float: frozenset[str] = frozenset()
    """The nodes that no int8 build may quantise, by name."""
    unfit_for_int8: tuple[str, str] | None = None
    """Why no quantised build of it can be right, and what to do instead."""
    stream: ForEach | None = None
    """For a model with state, the loop that runs it. The graph and the program are one step of that."""

    @classmethod
    def of(
        cls,
        onnx: ir.Model,
        inputs: Sequence[Input] | None = None,
        outputs: Sequence[Output] | None = None,
        kind: ModelKind = ModelKind.DENSE,
    ) -> Self:
        """A model of one graph. Without `inputs` or `outputs`, it has the graph's own, with no processing steps."""
        if inputs is None:
            inputs = [Input(name=str(value.name)) for value in onnx.graph.inputs]
        if outputs is None:
            outputs = [Output(name=str(value.name)) for value in onnx.graph.outputs]
        return cls({MAIN: onnx}, Program.chain({MAIN: Interface(inputs=list(inputs), outputs=list(outputs))}), kind)

    @classmethod
    def chain(cls, parts: Mapping[str, "Model"]) -> Self:
        """Models of one graph each, which run one after the other. The first gives the kind."""
        graphs = {name: part.onnx for name, part in parts.items()}
        program = Program.chain({name: part._first for name, part in parts.items()})
        return cls(graphs, program, next(iter(parts.values())).kind)

    def part(self, name: str) -> "Model":
        """One network as a model of its own. It shares the graph with this model, and has a copy of the ports."""
        program = Program.chain({MAIN: self.program.networks[name].model_copy(deep=True)})
        kind = self.kind if name == self.program.order[0] else ModelKind.DENSE
        return Model({MAIN: self.graphs[name]}, program, kind)

    @property
    def is_one_graph(self) -> bool:
        return self.graphs.keys() == {MAIN} and not self.program.has_loops

    @property
    def graph_part(self) -> str:
        """The part of the comparison whose samples are inputs of the graph itself."""
        return STEP if self.stream else WHOLE_MODEL

    @property
    def onnx(self) -> ir.Model:
        return self.graphs[self.program.order[0]]

    @property
    def _first(self) -> Interface:
        return self.program.networks[self.program.order[0]]

    @property
    def inputs(self) -> list[Input]:
        return self._first.inputs

    @inputs.setter
    def inputs(self, ports: list[Input]) -> None:
        self._first.inputs = ports

    @property
    def outputs(self) -> list[Output]:
        return self._first.outputs

    @outputs.setter
    def outputs(self, ports: list[Output]) -> None:
        self._first.outputs = ports

    @property
    def postprocess(self) -> list[DecodingStep]:
        return self._first.postprocess

    @postprocess.setter
    def postprocess(self, steps: list[DecodingStep]) -> None:
        self._first.postprocess = steps

    def details_as(self, kind: type[AnyDetails]) -> AnyDetails:
        """`details`, for code that is given no other kind of model."""
        assert isinstance(self.details, kind)
        return self.details

    def measured(self) -> Program:
        """A copy of the program, whose ports have the shapes and types that the graphs have now."""
        networks = {}
        for name, interface in self.program.networks.items():
            graph = self.graphs[name].graph
            networks[name] = Interface(
                inputs=[_measured(port, graph.inputs) for port in interface.inputs],
                outputs=[_measured(port, graph.outputs) for port in interface.outputs],
                postprocess=list(interface.postprocess),
            )
        return self.program.with_networks(networks)

    def interface(self) -> Interface:
        """A copy of the caller's ports, with the shapes and types that the graphs have now."""
        return self.measured().interface

    def operators(self) -> dict[str, int]:
        """How many nodes there are of each operator, from the most frequent."""
        nodes = (node for graph in self.graphs.values() for node in all_nodes(graph.graph))
        return dict(Counter(node.op_type for node in nodes).most_common())

    def clone(self) -> Self:
        """A copy that shares the weights."""
        graphs = {name: graph.clone() for name, graph in self.graphs.items()}
        return replace(self, graphs=graphs, program=self.measured())


def _measured(port: AnyPort, values: Sequence[ir.Value]) -> AnyPort:
    for value in values:
        if value.name == port.name:
            return port.model_copy(deep=True, update={"shape": shape_of(value), "dtype": dtype_of(value)})
    return port.model_copy(deep=True)


def shape_of(value: ir.Value) -> list[Dimension] | None:
    """Return a value's shape. A dynamic dimension is its name, or None if it has none."""
    if value.shape is None:
        return None
    # Some exporters write a dynamic dimension as -1.
    return [(size if size >= 0 else None) if isinstance(size, int) else size.value for size in value.shape]


def dtype_of(value: ir.Value) -> str | None:
    """Return NumPy's name for a tensor's type, or None for any other value."""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
        return None
    return str(value.type.dtype.numpy().name)
