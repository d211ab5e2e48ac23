"""For each ONNX operator, the built-in operators of LiteRT that compute it."""

from onnxport.targets.litert.operators import activations, arithmetic, indexing, layers, movement, pooling, reductions
from onnxport.targets.litert.site import Converter

CONVERTERS: dict[str, Converter] = {
    name: converter
    for module in (activations, arithmetic, indexing, layers, movement, pooling, reductions)
    for name, converter in module.CONVERTERS.items()
}
