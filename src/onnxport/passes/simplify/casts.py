"""Two Casts into one, where the first loses nothing."""

import onnx_ir as ir
from onnx_ir import DataType as Type

from onnxport.passes.constants import attribute, operand
from onnxport.passes.editor import Editor, Rule, attributes_of
from onnxport.passes.graph import is_op

_FLOATS = (Type.FLOAT16, Type.FLOAT, Type.DOUBLE)
_INTEGERS = (Type.INT8, Type.INT16, Type.INT32, Type.INT64)
PLAIN_TYPES = (Type.BOOL, Type.UINT8, *_INTEGERS, *_FLOATS)
# Within one family only: an integer that went through a float no longer wraps round when it is narrowed.
_HOLDS_EVERY_VALUE = {
    Type.BOOL: PLAIN_TYPES,
    Type.UINT8: _INTEGERS[1:],
    **{narrow: family[index:] for family in (_FLOATS, _INTEGERS) for index, narrow in enumerate(family)},
}


def _merge_casts(node: ir.Node, editor: Editor) -> bool:
    """Merge two Casts into one, where the first loses nothing."""
    earlier = operand(node).producer()
    if earlier is None or not is_op(earlier, "Cast") or attribute(node, "to") not in PLAIN_TYPES:
        return False
    source = operand(earlier)
    if source.dtype is None or attribute(earlier, "to") not in _HOLDS_EVERY_VALUE.get(source.dtype, ()):
        return False
    return editor.replace_op(node, "Cast", source, **attributes_of(node))


MERGE_CASTS = Rule("merge-casts", ("Cast",), _merge_casts, "merged {}")
