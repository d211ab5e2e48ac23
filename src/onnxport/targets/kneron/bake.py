"""The NPU takes signed bytes, so its hardware subtracts 128 from each pixel. The baked model starts from that."""

import numpy as np

from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.passes.editor import Editor
from onnxport.passes.inputs import normalized_inputs
from onnxport.processing import Normalize
from onnxport.targets.kneron.passes.arithmetic import channels_of, norm_operands

PIXEL_OFFSET = 128


def bake(model: Model) -> str:
    editor, baked = Editor(model.onnx), []
    for port, step, node in normalized_inputs(model, editor):
        if not (channels := channels_of(node.outputs[0])):
            raise OnnxportError(f"--bake-normalization needs {port.name!r} in float32.", "Export the model in float32.")
        mean, std = np.array(step.mean), np.array(step.std)
        operands = norm_operands(channels, 1 / std, (PIXEL_OFFSET - mean) / std)
        editor.replace_op(node, "BatchNormalization", node.inputs[0], *operands)
        node.name = editor.name(f"{port.name}_scale_shift_bn")
        port.preprocess[port.preprocess.index(step)] = Normalize(mean=[PIXEL_OFFSET] * channels, std=[1] * channels)
        baked.append(port.name)
    return f"{', '.join(baked)} now takes each pixel minus {PIXEL_OFFSET}"
