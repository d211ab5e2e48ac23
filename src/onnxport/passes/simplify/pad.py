"""Zero padding of the spatial axes into the Conv that reads it. Pools pad differently, and are left alone."""

import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, integers, operand, rank_of
from onnxport.passes.editor import Editor, Rule, attributes_of
from onnxport.passes.graph import is_op


def pad_amounts(pad: ir.Node, rank: int) -> list[int] | None:
    """Return a Pad's amounts for the starts of all `rank` axes and then for their ends, or None if they are computed."""
    amounts = integers(pad, "pads", 1)
    axes = integers(pad, "axes", 3, list(range(rank)))
    if amounts is None or axes is None or len(amounts) != 2 * len(axes):
        return None
    full = [0] * (2 * rank)
    for index, axis in enumerate(axes):
        full[axis % rank], full[axis % rank + rank] = amounts[index], amounts[index + len(axes)]
    return full


def pads_with_zeros(pad: ir.Node) -> bool:
    if attribute(pad, "mode", "constant") != "constant" or attribute(pad, "value", 0) != 0:
        return False
    filling = array_of(input_of(pad, 2))
    return input_of(pad, 2) is None or (filling is not None and not filling.any())


def _fuse_pad(conv: ir.Node, editor: Editor) -> bool:
    """Fold zero padding of the spatial axes into the Conv that reads it. Pools pad differently, and are left alone."""
    pad = operand(conv).producer()
    rank = rank_of(conv.inputs[1])
    if pad is None or rank is None or not is_op(pad, "Pad") or not pads_with_zeros(pad):
        return False
    amounts = pad_amounts(pad, rank)
    automatic = attribute(conv, "auto_pad", "NOTSET")
    if amounts is None or min(amounts) < 0 or any(amounts[:2] + amounts[rank : rank + 2]):
        return False
    if automatic not in ("NOTSET", "VALID"):
        return False
    spatial = amounts[2:rank] + amounts[rank + 2 :]
    own = attribute(conv, "pads") if automatic == "NOTSET" else None
    total = [a + b for a, b in zip(spatial, own or [0] * len(spatial), strict=True)]
    others = attributes_of(conv, without=["pads", "auto_pad"])
    return editor.replace_op(conv, "Conv", pad.inputs[0], *conv.inputs[1:], pads=total, **others)


FUSE_PAD = Rule("fuse-pad", ("Conv",), _fuse_pad, "folded {} Pad into Conv")
