"""Activations that a chip lacks, from a BatchNormalization and a Clip that starts at zero."""

import numpy as np
import onnx_ir as ir

from onnxport.passes.constants import array_of, attribute, input_of, operand
from onnxport.passes.editor import Editor, Rule
from onnxport.passes.opset.decompose import DECOMPOSITIONS
from onnxport.targets.kneron.chips import Chip
from onnxport.targets.kneron.passes.arithmetic import channels_of, norm_operands

_LARGEST_SHIFT = 16
"""Moving the values by more would cost small ones their digits."""


def _hard_sigmoid(node: ir.Node, editor: Editor) -> bool:
    if not (channels := channels_of(operand(node))):
        return False
    line = norm_operands(channels, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5))
    scaled = editor.add(node, "BatchNormalization", node.inputs[0], *line)
    return editor.replace_op(node, "Clip", scaled, np.array(0, np.float32), np.array(1, np.float32))


def _clip_from_zero(node: ir.Node, editor: Editor) -> bool:
    low, high = array_of(input_of(node, 1)), array_of(input_of(node, 2))
    channels = channels_of(operand(node))
    if not channels or low is None or high is None or not 0 < abs(low) <= _LARGEST_SHIFT or high <= low:
        return False
    moved = editor.add(node, "BatchNormalization", node.inputs[0], *norm_operands(channels, 1, -low))
    clipped = editor.add(node, "Clip", moved, np.array(0, np.float32), np.asarray(high - low))
    return editor.replace_op(node, "BatchNormalization", clipped, *norm_operands(channels, 1, low))


def rules(chip: Chip) -> list[Rule]:
    found = [Rule("write-out-hard-swish", ("HardSwish",), DECOMPOSITIONS["HardSwish"], "wrote out {}")]
    if "HardSigmoid" not in chip.operators:
        found.append(Rule("hard-sigmoid-to-clip", ("HardSigmoid",), _hard_sigmoid, "made {} into Clip"))
    return [*found, Rule("clip-from-zero", ("Clip",), _clip_from_zero, "moved {} to start at zero")]
