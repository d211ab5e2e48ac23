"""Seeded faults and harmless rewrites for any ONNX model, in its subgraphs too."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_OTHER_OPERATOR = {
    "Relu": ["Identity", "LeakyRelu", "Abs"],
    "LeakyRelu": ["Relu", "Identity"],
    "Clip": ["Relu", "Identity"],
    "Sigmoid": ["HardSigmoid", "Tanh"],
    "Add": ["Sub"],
    "Sub": ["Add"],
    "Mul": ["Add"],
    "Sqrt": ["Identity"],
    "Exp": ["Softplus"],
}


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def _nodes(model, *operators):
    return [(graph, node) for graph in graphs(model.graph) for node in graph.node if node.op_type in operators]


def _weights(model):
    tensors = [tensor for graph in graphs(model.graph) for tensor in graph.initializer]
    tensors += [node.attribute[0].t for _, node in _nodes(model, "Constant")]
    kinds = (onnx.TensorProto.FLOAT, onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    return [tensor for tensor in tensors if tensor.data_type in kinds and np.prod(tensor.dims) > 4]


def _pick(items, random):
    return items[random.integers(len(items))] if items else None


def _changing_a_weight(change):
    def plant(model, random):
        tensor = _pick(_weights(model), random)
        old = numpy_helper.to_array(tensor)
        new = old.astype(np.float32)
        axis = next(axis for axis, size in enumerate(new.shape) if size > 1)
        change(np.moveaxis(new, axis, 0), random)
        tensor.CopyFrom(numpy_helper.from_array(new.astype(old.dtype), tensor.name))
        return tensor.name

    plant.__name__ = change.__name__
    return plant


@_changing_a_weight
def scaled_weight(rows, random):
    rows *= random.choice([0.9, 0.99, 0.999])


@_changing_a_weight
def lost_channel(rows, random):
    rows[random.integers(len(rows))] = 0


@_changing_a_weight
def swapped_channels(rows, random):
    pair = random.choice(len(rows), 2, replace=False)
    rows[pair] = rows[pair[::-1]]


@_changing_a_weight
def wrong_element(rows, random):
    rows[tuple(random.integers(rows.shape))] = random.choice([-1, 1]) * np.abs(rows).max() * (rows.min() < 0)


@_changing_a_weight
def rounded_weight(rows, random):
    step = np.abs(rows).max() / 127 or 1
    rows[:] = np.rint(rows / step) * step


def other_operator(model, random):
    _, node = _pick(_nodes(model, *_OTHER_OPERATOR), random)
    is_binary = node.op_type in ("Add", "Sub", "Mul")
    node.op_type = _pick(_OTHER_OPERATOR[node.op_type], random)
    del node.input[1 + is_binary :], node.attribute[:]
    return f"{node.output[0]} from {node.op_type}"


def added_ceiling(model, random):
    """A Relu becomes a ReLU6, or another activation is cut off there."""
    graph, node = _pick(_nodes(model, "Relu", "LeakyRelu", "Clip", "Conv"), random) or (None, None)
    if node is None:
        return None
    ceiling = helper.make_node("Constant", [], ["ceiling"], value=numpy_helper.from_array(np.float32(6)))
    return _follow_with(graph, node, ceiling, helper.make_node("Min", ["before", "ceiling"], [node.output[0]]))


def shifted_padding(model, random):
    padded = [each for _, node in _nodes(model, "Conv", "ConvInteger", "MaxPool") for each in node.attribute]
    if pads := _pick([each.ints for each in padded if each.name == "pads" and each.ints[0]], random):
        pads[0] -= 1
        pads[len(pads) // 2] += 1
        return str(list(pads))
    return None


def lost_bias(model, random):
    if node := _pick([node for _, node in _nodes(model, "Conv") if len(node.input) == 3], random):
        del node.input[2]
        return node.output[0]
    return None


def _follow_with(graph, node, *new):
    place, name = list(graph.node).index(node), node.output[0]
    node.output[0] = "before"
    for offset, each in enumerate(new, 1):
        graph.node.insert(place + offset, each)
    return name


FAULTS = (
    *(scaled_weight, lost_channel, swapped_channels, wrong_element, rounded_weight),
    *(other_operator, added_ceiling, shifted_padding, lost_bias),
)


def renamed(model, random):
    kept = {value.name for value in (*model.graph.input, *model.graph.output)} | {""}
    names = {}

    def rename(name):
        return name if name in kept else names.setdefault(name, f"t{len(names)}")

    for graph in graphs(model.graph):
        for item in (*graph.initializer, *graph.value_info, *graph.input, *graph.output):
            item.name = rename(item.name)
        for node in graph.node:
            node.name, node.input[:], node.output[:] = "", [*map(rename, node.input)], [*map(rename, node.output)]
    return "all"


def added_identity(model, random):
    graph, node = _pick(_nodes(model, "Conv", "ConvInteger"), random)
    return _follow_with(graph, node, helper.make_node("Identity", ["before"], [node.output[0]]))


def swapped_operands(model, random):
    for _, node in _nodes(model, "Add", "Mul"):
        node.input.reverse()
    return "all"


def activation_written_out(model, random):
    """Relu as Max, Clip as Max and Min, and Sigmoid twice negated."""
    graph, node = _pick(_nodes(model, "Relu", "Clip", "Sigmoid"), random)
    operator, result = node.op_type, node.output[0]
    if operator == "Sigmoid":
        new = [helper.make_node("Neg", ["before"], ["negated"]), helper.make_node("Neg", ["negated"], [result])]
    elif operator == "Clip":
        node.op_type, new = "Max", [helper.make_node("Min", ["before", node.input.pop()], [result])]
    else:
        zero = helper.make_node("Constant", [], ["zero"], value=numpy_helper.from_array(np.float32(0)))
        node.op_type, new = "Identity", [zero, helper.make_node("Max", ["before", "zero"], [result])]
    return _follow_with(graph, node, *new)


REWRITES = (renamed, added_identity, swapped_operands, activation_written_out)
