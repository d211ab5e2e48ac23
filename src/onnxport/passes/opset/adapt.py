"""What an adapter is."""

from collections.abc import Callable

import onnx_ir as ir

from onnxport.passes.editor import Editor

Adapter = Callable[[ir.Node, Editor, int], object]
"""Rewrites a node of the given opset so that it means the same in `editor.opset`."""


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
