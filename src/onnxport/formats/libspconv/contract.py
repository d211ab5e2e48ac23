"""What NVIDIA's parser (libspconv 1.3.2) needs of a file. It checks almost none of this, and carries on."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from onnxport.core.records import Finding
from onnxport.formats.sparse import CONVOLUTION
from onnxport.formats.sparse.graph import WINDOW

_Attribute = onnx.AttributeProto
_PRECISIONS = {"precision": _Attribute.STRING, "output_precision": _Attribute.STRING}
_ADD = {"input0_dynamic_range": _Attribute.FLOAT, "input1_dynamic_range": _Attribute.FLOAT, **_PRECISIONS}
ATTRIBUTES: dict[str, dict[str, Any]] = {
    CONVOLUTION: {
        **dict.fromkeys(WINDOW, _Attribute.INTS),
        **dict.fromkeys(("subm", "inverse", "output_bound", "fixed_launch_points"), _Attribute.INT),
        "activation": _Attribute.STRING,
        "rulebook": _Attribute.STRING,
        **_PRECISIONS,
        "input_dynamic_range": _Attribute.FLOAT,
        "weight_dynamic_ranges": _Attribute.FLOATS,
    },
    "Add": _ADD,
    "QuantAdd": _ADD,
    "Relu": {},
    "ScatterDense": {
        "input_spatial_shape": _Attribute.INTS,
        "output_shape": _Attribute.INTS,
        "format": _Attribute.STRING,
        "output_layout": _Attribute.STRING,
        "input_dynamic_range": _Attribute.FLOAT,
    },
    "Reshape": {"dims": _Attribute.INTS},
    "Transpose": {"dims": _Attribute.INTS},
}
"""The operators that the parser knows, and the attributes that it reads."""
_REQUIRED = (*WINDOW, "subm", "input_spatial_shape", "output_shape", "format", "dims")
_REMEDIES = {
    "BatchNormalization": "Fold it into the convolution before it.",
    "Concat": "A convolution of a concatenation is a sum of two convolutions.",
}
EXPORT_AGAIN = "Export it again from the checkpoint or the module."
Problems = Iterator[tuple[str, str]]


def activation_count(op: str) -> int:
    """Return how many of an operator's inputs are activations. The rest are weights."""
    return 2 if op in ("Add", "QuantAdd") else 1


def attributes_read(node: onnx.NodeProto) -> dict[str, Any]:
    """What the parser sees: the first attribute of each name that it knows, if that has the right type."""
    types = ATTRIBUTES.get(node.op_type, {})
    first = {each.name: each for each in reversed(node.attribute)}
    return {
        name: each.s.decode(errors="replace")
        if each.type == _Attribute.STRING
        else onnx.helper.get_attribute_value(each)
        for name, each in first.items()
        if types.get(name) == each.type and not each.ref_attr_name
    }


def finding(node: onnx.NodeProto, problem: str, remedy: str) -> Finding:
    name = node.name or next(iter(node.output), "")
    return Finding(node=str(name), operator=str(node.op_type), problem=problem, remedy=remedy)


def contract_violations(graph: onnx.GraphProto) -> list[Finding]:
    """Find whatever makes the parser refuse the file, or build something other than what the file says."""
    weights = {tensor.name: tensor for tensor in reversed(graph.initializer)}
    defined = {value.name for value in graph.input if value.name not in weights}
    whole = []
    if listed := [value.name for value in graph.input if value.name in weights]:
        problem = f"The weight {listed[0]!r} is listed as a graph input, and each of those becomes a sparse input."
        whole.append((problem, "List the features alone."))
    if len(defined) != 1:
        whole.append((f"The graph has {len(defined)} inputs.", "List the features alone: coordinates are no input."))
    found = []
    for node in graph.node:
        if node.op_type in ATTRIBUTES:
            problems = [*_wiring_problems(node, defined), *_attribute_problems(node)]
            if node.op_type == CONVOLUTION:
                problems += _convolution_problems(node, weights)
        else:
            remedy = _REMEDIES.get(node.op_type, "Use --to onnx, which takes more operators.")
            problems = [("The parser does not know this operator, and returns no engine.", remedy)]
        found += [finding(node, *each) for each in problems]
        defined.update(node.output)
    made = {name for node in graph.node for name in node.output[:1]}
    whole += [(f"No node makes the output {v.name!r}.", EXPORT_AGAIN) for v in graph.output if v.name not in made]
    return [Finding(problem=problem, remedy=remedy) for problem, remedy in whole] + found


def _wiring_problems(node: onnx.NodeProto, defined: set[str]) -> Problems:
    count = activation_count(node.op_type)
    in_place = "An in-place operation was probably traced wrongly. " + EXPORT_AGAIN
    if len(node.input) < count or len(node.output) != 1 or not node.output[0]:
        yield f"It needs {count} input tensor(s) and one output.", EXPORT_AGAIN
    for name in node.input[:count]:
        if name in node.output:
            yield "It reads its own output.", in_place
        elif name not in defined:
            yield f"No earlier node makes its input {name!r}, so the parser passes a null pointer.", in_place
    if defined.intersection(node.output):
        yield "Its output has the name of an earlier tensor.", in_place


def _attribute_problems(node: onnx.NodeProto) -> Problems:
    read = attributes_read(node)
    written = {each.name for each in node.attribute}
    for name, kind in ATTRIBUTES[node.op_type].items():
        if name not in read and (name in written or name in _REQUIRED):
            instead = " It has `perm`, which the parser does not read." if "perm" in written else ""
            state = "has the wrong type" if name in written else "is missing"
            yield (
                f"The attribute `{name}` {state}, so the parser takes it as zero or empty.{instead}",
                f"Write `{name}` as {_Attribute.AttributeType.Name(kind)}.",
            )
    for name in WINDOW:
        if name in read and (len(read[name]) != 3 or max(read[name]) >= 1 << 16):
            yield f"`{name}` is {read[name]}.", "Give three sizes. Write a 2-D convolution as 3-D with depth 1."
    if read.get("format", "zyx") not in ("zyx", "xyz"):
        yield f"`format` is {read['format']!r}.", "Write zyx or xyz."


def _convolution_problems(node: onnx.NodeProto, weights: dict[str, onnx.TensorProto]) -> Problems:
    read = attributes_read(node)
    ignored = {each.name: each.i for each in node.attribute}
    if ignored.get("transposed"):
        yield "It is transposed, and the parser builds an ordinary convolution.", "Use an inverse convolution."
    if ignored.get("groups", 1) > 1:
        yield "It has groups, which the parser ignores.", "Write it with a full weight."
    if read.get("activation", "") not in ("", "None", "ReLU"):
        yield f"libspconv has no known kernel for the activation {read['activation']}.", "Use ReLU, or --to onnx."
    if not 0 < read.get("output_bound", 1) < 1 << 31:
        yield f"Its output_bound is {read['output_bound']}.", "Write 200000 or more."
    if len(node.input) < 3 or not node.input[2]:
        yield "It has no bias, and the parser reads a third input regardless.", "Write a bias of zeros."
    shapes = {}
    for role, name in zip(("weight", "bias"), node.input[1:], strict=False):
        tensor = weights.get(name)
        if tensor is None or tensor.data_type != onnx.TensorProto.FLOAT16 or not _has_all_its_data(tensor):
            if name or role == "weight":
                yield f"Its {role} is no FLOAT16 initializer in raw_data, so the parser leaves it empty.", EXPORT_AGAIN
            continue
        shapes[role] = list(tensor.dims)
        if not np.isfinite(np.frombuffer(tensor.raw_data, np.float16)).all():
            yield (
                f"Its {role} is not finite: it probably overflowed fp16.",
                "Retrain with weight decay, or use --to onnx.",
            )
    if "weight" in shapes and "kernel_size" in read:
        if shapes["weight"][1:-1] != read["kernel_size"] or len(shapes["weight"]) != 5:
            problem = f"Its weight is {shapes['weight']}, and the layout must be (out, *{read['kernel_size']}, in)."
            yield problem, "The checkpoint is probably from another version of spconv. " + EXPORT_AGAIN
        elif shapes.get("bias", shapes["weight"][:1]) != shapes["weight"][:1]:
            yield f"Its bias is {shapes['bias']}, for {shapes['weight'][0]} channels.", EXPORT_AGAIN


def _has_all_its_data(tensor: onnx.TensorProto) -> bool:
    return min(tensor.dims, default=0) > 0 and len(tensor.raw_data) == 2 * math.prod(tensor.dims)
