"""From an ONNX graph with fixed shapes to a LiteRT graph. Between a QDQ graph's pairs, operators compute in int8."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxport.core.names import node_name
from onnxport.errors import RunError
from onnxport.passes.constants import static_shape, tensor_of
from onnxport.passes.graph import is_op, is_used, node_text
from onnxport.passes.observe import evaluate
from onnxport.targets.litert.graph import Operator, Tensor, Unsupported, constant, operators_behind
from onnxport.targets.litert.operators import CONVERTERS
from onnxport.targets.litert.site import Site
from onnxport.targets.litert.views import View, channels_last

TYPES = ("float32", "int8", "uint8", "int16", "int32", "int64", "bool")
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


@dataclass(frozen=True)
class Converted:
    inputs: dict[str, View]
    outputs: dict[str, View]
    """Those of a QDQ graph are still in int8."""


def convert_graph(onnx: ir.Model, nhwc_inputs: Collection[str] = (), *, half_weights: bool = False) -> Converted:
    """Convert the graph. The inputs named in `nhwc_inputs` are NCHW in ONNX, and get their channels last."""
    graph = onnx.graph
    views = {value: _input(value, value.name in nhwc_inputs) for value in graph.inputs}
    for value in graph.initializers.values():
        if (tensor := tensor_of(value)) is not None and is_used(value):
            views[value] = View.plain(constant(tensor.numpy()))
    for node in graph:
        if not any(map(is_used, node.outputs)):
            continue
        try:
            results = _convert(Site(node, views, half_weights), onnx.opset_imports.get("", 0))
        except Unsupported as cause:
            raise RunError(f"LiteRT cannot run {node_text(node)}, because {cause}.") from None
        views.update(zip(node.outputs, results, strict=False))
        _name_operators([view.tensor for view in results], node_name(node))
    return Converted(*({str(value.name): views[value] for value in ends} for ends in (graph.inputs, graph.outputs)))


def _input(value: ir.Value, is_nhwc: bool) -> View:
    shape = static_shape(value)
    if shape is None:
        raise RunError(f"The input {value.name!r} has a dynamic dimension.", "Fix it with --shape.")
    if not isinstance(value.type, ir.TensorType) or (dtype := value.type.dtype.numpy()).name not in TYPES:
        raise RunError(f"The input {value.name!r} has a type that LiteRT lacks.", f"Use one of: {', '.join(TYPES)}")
    order = channels_last(4) if is_nhwc else tuple(range(len(shape)))
    return View(Tensor(tuple(shape[axis] for axis in order), dtype), order)


def _convert(site: Site, opset: int) -> list[View]:
    node = site.node
    if (folded := _folded(site, opset)) is not None:
        return [View.plain(folded)]
    if not is_op(node, *CONVERTERS):
        raise Unsupported("onnxport knows no built-in operator for it")
    found = CONVERTERS[node.op_type](site)
    results = [found] if isinstance(found, View) else list(found)
    if odd := {view.tensor.dtype.name for view in results}.difference(TYPES):
        raise Unsupported(f"it computes in {odd.pop()}")
    return results


def _folded(site: Site, opset: int) -> Tensor | None:
    """Compute a node whose result does not depend on the values of the graph's inputs."""
    node = site.node
    if is_op(node, "Shape"):
        return constant(site.view().shape[site.attribute("start", 0) : site.attribute("end")], np.int64)
    if is_op(node, "Size"):
        return constant(math.prod(site.view().shape), np.int64)
    given = {index: value for index, value in enumerate(node.inputs) if value}
    if len(node.outputs) > 1 or is_op(node, *_RANDOM, "If", "Loop") or not all(map(site.is_constant, given)):
        return None
    array = evaluate([node], {value: site.array(index, "input") for index, value in given.items()}, opset)
    return None if array is None else constant(array)


def _name_operators(results: list[Tensor], name: str) -> None:
    """Give the node's name to the operators that were added for it."""
    waiting = list(results)
    while waiting:
        operator = waiting.pop().producer
        if operator and operator.node is None:
            operator.node = name
            waiting += operator.inputs


def float_operators(outputs: list[Tensor]) -> list[Operator]:
    """Return the operators that compute in float, apart from the conversions to and from it."""
    return [
        operator
        for operator in operators_behind(outputs)
        if operator.code not in ("QUANTIZE", "DEQUANTIZE")
        and any(tensor.dtype == np.float32 for tensor in (*operator.inputs, *operator.outputs))
    ]
