"""Rewrites of sparse networks."""

from collections.abc import Callable
from functools import partial

from onnxport.core.job import Job, Pass
from onnxport.core.model import MAIN, Model, ModelKind
from onnxport.formats.sparse import Network, from_graph, to_graph
from onnxport.options.lidar import Order
from onnxport.passes.sparse.lowering import lower
from onnxport.passes.sparse.rewrites import fuse, reverse_axes


def network_pass(name: str, rewrite: Callable[[Network], tuple[Network, str | None]]) -> Pass:
    """Make a pass of a function that returns a rewritten network, and a description of the change or None."""

    def run(model: Model, job: Job) -> str | None:
        network, change = rewrite(from_graph(model.onnx))
        model.graphs[MAIN] = to_graph(network, model.onnx.metadata_props)
        return change

    return Pass(name, run)


def reorder_coordinates(order: Order | None) -> Pass:
    """The pass after which the network takes its coordinates in this order. None keeps the source's."""
    return Pass("coordinate_order", partial(_reorder, order))


def _reorder(order: Order | None, model: Model, job: Job) -> str | None:
    network = from_graph(model.onnx)
    if order in (None, network.order):
        return None
    model.graphs[MAIN] = to_graph(reverse_axes(network), model.onnx.metadata_props)
    for port in model.inputs:
        port.preprocess = [step.model_copy(update={"order": order}) for step in port.preprocess]
    return f"reversed the kernels and the grid, from {network.order} to {order}"


def _lower(model: Model, job: Job) -> str | None:
    if model.kind != ModelKind.SPARSE:
        return None
    network = from_graph(model.onnx)
    model.graphs[MAIN] = lower(network, model.onnx.metadata_props)
    model.kind = ModelKind.DENSE
    return f"wrote {len(network.convolutions())} sparse convolutions in standard operators"


FUSE = network_pass("fuse", fuse)
LOWER = Pass("standard_operators", _lower)
