"""Holding a node against its operator's definition in another opset, and refusing one that has no form there."""

from functools import cache

import onnx
import onnx_ir as ir

from onnxport.passes.constants import attribute


class NotConvertible(Exception):
    """The node has no exact form in the wanted opset. The text completes "because ..."."""


def known(value: list[int] | None, what: str) -> list[int]:
    """Return `value`, or raise `NotConvertible` if it is None. `what` names it in the message."""
    if value is None:
        raise NotConvertible(f"its {what} must be constant there")
    return value


def known_rank(value: ir.Value) -> int:
    """Return the value's rank, or raise `NotConvertible` if that is unknown."""
    if value.shape is None:
        raise NotConvertible(f"the rank of {value.name!r} is unknown")
    return len(value.shape)


def crosses(version: int, current: int, wanted: int) -> bool:
    """Whether a change that came with `version` lies between the two opsets."""
    return (current >= version) != (wanted >= version)


# New attributes whose default is what older opsets did, where the definition does not give that default.
_UNSTATED_DEFAULTS = {"dilations": {1}}


@cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """Return the operator's definition in an opset, or None if it is missing or deprecated there."""
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None
    return None if schema.deprecated else schema


def conform(node: ir.Node, current: int, wanted: int) -> None:
    """Drop the attributes that say nothing, and raise if the node is still not valid in the wanted opset."""
    old, new = schema_of(node.op_type, current), schema_of(node.op_type, wanted)
    if new is None:
        raise NotConvertible("that opset has no such operator")
    for name in [name for name in node.attributes if name not in new.attributes]:
        if wanted > current or old is None or not _is_default(node, name, old):
            raise NotConvertible(f"its attribute {name} does not exist there")
        del node.attributes[name]
    inputs = max((index + 1 for index, value in enumerate(node.inputs) if value is not None), default=0)
    if not new.min_input <= inputs <= new.max_input or len(node.outputs) > new.max_output:
        raise NotConvertible("it has another number of inputs or outputs there")
    node.resize_inputs(inputs)
    bound: dict[str, ir.DataType] = {}
    for values, formals in ((node.inputs, new.inputs), (node.outputs, new.outputs)):
        for index, value in enumerate(values):
            formal = formals[min(index, len(formals) - 1)]
            if value is None or (kind := _type_name(value.type)) is None:
                continue
            mixed = False
            if formal.is_homogeneous and value.dtype:
                mixed = bound.setdefault(formal.type_str, value.dtype) != value.dtype
            if kind not in formal.types or mixed:
                raise NotConvertible(f"it does not take {kind} as {formal.name} there")


def _is_default(node: ir.Node, name: str, schema: onnx.defs.OpSchema) -> bool:
    value = attribute(node, name)
    if name in _UNSTATED_DEFAULTS:
        return set(value) == _UNSTATED_DEFAULTS[name]
    if name not in schema.attributes or not (default := schema.attributes[name].default_value).type:
        return False
    stated = onnx.helper.get_attribute_value(default)
    return bool(value == (stated.decode() if isinstance(stated, bytes) else stated))


def _type_name(kind: ir.TypeProtocol | None) -> str | None:
    if isinstance(kind, ir.TensorType):
        return None if kind.dtype == ir.DataType.UNDEFINED else f"tensor({kind.dtype.name.lower()})"
    if isinstance(kind, ir.SequenceType | ir.OptionalType) and (inner := _type_name(kind.elem_type)):
        return f"{'seq' if isinstance(kind, ir.SequenceType) else 'optional'}({inner})"
    return None
