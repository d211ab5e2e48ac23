"""A copy of a graph that gives, in place of its outputs, a reading for each of some sites."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.traversal import all_nodes
from onnxport.errors import RunError
from onnxport.passes.constants import operand
from onnxport.passes.graph import is_op, remove_dead, set_interface
from onnxport.passes.observe import scratch_runner
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Interface, Output
from onnxport.verification.coverage.sites import Bound, Branch, Site, Table

Readings = dict[Site, Array]
"""For a branch, a 1 each time that it ran. For a table, the rows read. For a bound, the extremes that came to it."""
Probe = Callable[[Tensors], Readings]
_FLOAT = ir.DataType.FLOAT


@contextmanager
def open_probe(model: Model, sites: Sequence[Site], job: Job) -> Iterator[Probe]:
    """Load a copy of the model that gives a reading for each of the `sites`.

    Raise `RunError` if onnxruntime cannot load the copy. A run that fails gives no readings.
    """
    copy = model.onnx.clone()
    twins = dict(zip(all_nodes(model.onnx.graph), all_nodes(copy.graph), strict=True))
    wiring = _Wiring(twins.values())
    # onnxruntime starts from the last output. Any other order would keep every activation in memory.
    outputs = {site: wiring.reading(site, twins[site.node]) for site in reversed(sites)}
    set_interface(copy.graph, list(copy.graph.inputs), list(outputs.values()))
    remove_dead(copy.graph)
    ports = Interface(inputs=model.interface().inputs, outputs=[Output(name=str(v.name)) for v in outputs.values()])
    with scratch_runner(copy, job).through(ports).open() as run:

        def probe(values: Tensors) -> Readings:
            try:
                results = run(values)
            except RunError:
                return {}
            return {site: results[str(value.name)] for site, value in outputs.items()}

        yield probe


class Reach:
    """What the inputs have reached of each site, over all readings so far."""

    def __init__(self) -> None:
        self._ran: set[Site] = set()
        self._read: dict[Table, Array] = {}
        self._extremes: dict[Bound, tuple[float, float]] = {}

    def add(self, readings: Readings) -> None:
        for site, reading in readings.items():
            if isinstance(site, Table):
                rows = reading[(reading >= -site.rows) & (reading < site.rows)]
                self.rows_read(site)[rows.astype(np.int64)] = True
            elif isinstance(site, Bound):
                known = np.append(reading[np.isfinite(reading)], self._extremes.get(site, ()))
                if known.size:
                    self._extremes[site] = float(known.min()), float(known.max())
            elif (reading > 0).any():
                self._ran.add(site)

    def rows_read(self, table: Table) -> Array:
        """Return for each row of the table whether an input has read it."""
        if table not in self._read:
            self._read[table] = np.zeros(table.rows, bool)
        return self._read[table]

    def extremes(self, bound: Bound) -> tuple[float, float]:
        """Return the lowest and the highest value that came to the bound."""
        return self._extremes.get(bound, (np.inf, -np.inf))

    def shows_no_effect(self, bound: Bound) -> bool:
        """Whether the readings show that a bound is harmless, which only one of two agreeing models has.

        Values that stop exactly at it were clipped there before, and many values pass a zero. The few that pass another
        bound prove little, as they may saturate a later node.
        """
        return bound.at in self.extremes(bound) or (not bound.at and self.covers(bound))

    def covers(self, site: Site) -> bool:
        """Whether the branch ran, every row of the table was read, or values lay on both sides of the bound."""
        if isinstance(site, Table):
            return bool(self.rows_read(site).all())
        if isinstance(site, Bound):
            low, high = self.extremes(site)
            return low < site.at < high
        return site in self._ran


class _Wiring:
    """Adds the nodes that compute readings. A reading is a vector of floats, and empty if its node did not run."""

    def __init__(self, nodes: Iterable[ir.Node]) -> None:
        self._holders = {
            attribute.as_graph(): node
            for node in nodes
            if is_op(node, "If", "Loop")
            for attribute in node.attributes.values()
            if attribute.type == ir.AttributeType.GRAPH
        }
        self._numbers = count()
        self._flat_shapes: dict[ir.Graph, ir.Value] = {}

    def reading(self, site: Site, node: ir.Node) -> ir.Value:
        """Add a site's reading, and return it as a value of the main graph. `node` is the copy of the site's node."""
        graph = node.graph
        assert isinstance(graph, ir.Graph)
        if isinstance(site, Bound):
            value = self._as_float(graph, operand(node, site.node.inputs.index(site.value)))
            ends = [self._flat(graph, self._add(graph, op, value, keepdims=0)) for op in ("ReduceMin", "ReduceMax")]
            reading = self._add(graph, "Concat", *ends, axis=0)
        elif isinstance(site, Table):
            reading = self._rows(graph, node, site)
        elif (body := Branch(node, site.side).body) is not None:
            graph = body
            reading = self._constant(body, np.ones(1, np.float32))
        else:
            taken = operand(node) if site.side else self._add(graph, "Not", operand(node))
            reading = self._flat(graph, self._add(graph, "ReduceMax", self._as_float(graph, taken), keepdims=0))
        return self._lifted(graph, reading)

    def _rows(self, graph: ir.Graph, node: ir.Node, table: Table) -> ir.Value:
        if is_op(node, "Gather"):
            return self._flat(graph, self._as_float(graph, operand(node, 1)))
        shape = self._constant(graph, np.array([-1, table.rows]))
        hot = self._add(graph, "Reshape", self._as_float(graph, operand(node)), shape)
        return self._flat(graph, self._as_float(graph, self._add(graph, "ArgMax", hot, axis=1)))

    def _lifted(self, graph: ir.Graph, reading: ir.Value) -> ir.Value:
        """Pass a reading out through the Ifs and Loops around `graph`, and return it as a value of the main graph."""
        while holder := self._holders.get(graph):
            outer = holder.graph
            assert isinstance(outer, ir.Graph)
            if is_op(holder, "If"):
                for body in (holder.attributes[name].as_graph() for name in ("then_branch", "else_branch")):
                    body.outputs.append(reading if body is graph else self._constant(body, np.zeros(0, np.float32)))
                reading = self._new_output(holder, len(holder.outputs))
            else:  # A Loop carries the readings of its earlier rounds.
                place = len(holder.inputs) - 2
                earlier = self._value(_FLOAT)
                earlier.shape = ir.Shape([None])
                graph.inputs.append(earlier)
                graph.outputs.insert(1 + place, self._add(graph, "Concat", earlier, reading, axis=0))
                holder.resize_inputs(place + 3)
                start = ir.node("Constant", [], {"value": ir.tensor(np.zeros(0, np.float32))}, outputs=[self._value()])
                outer.insert_before(holder, start)
                holder.replace_input_with(place + 2, start.outputs[0])
                reading = self._new_output(holder, place)
            graph = outer
        return reading

    def _new_output(self, node: ir.Node, place: int) -> ir.Value:
        """Insert an output at position `place`, and return it. The later outputs move up by one."""
        node.resize_outputs(len(node.outputs) + 1)
        for index in range(len(node.outputs) - 1, place, -1):
            old, new = node.outputs[index - 1], node.outputs[index]
            new.name = old.name
            new.type = old.type
            new.shape = old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        value = node.outputs[place]
        value.name = self._value().name
        value.type = ir.TensorType(_FLOAT)
        value.shape = None
        return value

    def _value(self, dtype: ir.DataType | None = None) -> ir.Value:
        return ir.Value(name=f"onnxport.probe.{next(self._numbers)}", type=ir.TensorType(dtype) if dtype else None)

    def _add(self, graph: ir.Graph, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        result = self._value(_FLOAT if op in ("Concat", "Reshape") else None)
        graph.append(ir.node(op, inputs, attributes, outputs=[result], name=result.name))
        return result

    def _constant(self, graph: ir.Graph, array: Array) -> ir.Value:
        value = self._add(graph, "Constant", value=ir.tensor(array))
        value.dtype = ir.DataType.from_numpy(array.dtype)
        return value

    def _as_float(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        return value if value.dtype == _FLOAT else self._add(graph, "Cast", value, to=_FLOAT)

    def _flat(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        if graph not in self._flat_shapes:
            self._flat_shapes[graph] = self._constant(graph, np.array([-1]))
        return self._add(graph, "Reshape", value, self._flat_shapes[graph])
