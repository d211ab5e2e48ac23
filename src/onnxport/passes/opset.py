"""Changing the opset of a model."""

import onnx

from onnxport.core.errors import RunError
from onnxport.core.model import MAIN, Model
from onnxport.formats.onnx import Skeleton


def convert_opset(model: Model, wanted: int) -> str | None:
    current = model.onnx.opset_imports.get("", wanted)
    if current == wanted:
        return None
    skeleton = Skeleton(model.onnx)
    try:
        converted = onnx.version_converter.convert_version(skeleton.proto, wanted)
    except RuntimeError as error:
        raise RunError(f"The model cannot go from opset {current} to {wanted}: {error}") from None
    model.graphs[MAIN] = skeleton.restore(converted)
    return f"{current} to {wanted}"
