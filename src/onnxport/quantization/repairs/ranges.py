"""Each tensor's range, chosen by what its clipping and rounding do to the answers."""

from onnxport.core.model import Model
from onnxport.core.parallel import parallel_map
from onnxport.quantization.effects import Effects
from onnxport.quantization.placement import Placement
from onnxport.quantization.qdq import Range
from onnxport.quantization.rules import QuantizationRules
from onnxport.quantization.statistics import Statistics


def widest_ranges(placement: Placement, statistics: Statistics) -> dict[str, Range]:
    """Return the range from the lowest to the highest value, for each tensor that has one of its own."""
    return {str(value.name): statistics.tensors[str(value.name)].extremes for value in placement.scaled}


def ranges_by_effect(
    model: Model, placement: Placement, statistics: Statistics, rules: QuantizationRules
) -> dict[str, Range]:
    """Return the range with the least effect, for each tensor that has one of its own.

    What the caller feeds or reads directly is never clipped.
    """
    graph = model.onnx.graph
    whole = {placement.owners.get(value) for value in (*graph.inputs, *([] if model.postprocess else graph.outputs))}
    ranges = widest_ranges(placement, statistics)
    if not rules.takes_scales:
        return ranges
    tensors = {value: statistics.tensors[str(value.name)] for value in placement.scaled if value not in whole}
    chosen = [value for value, tensor in tensors.items() if tensor.sensitivity.any()]
    best = parallel_map(lambda value: Effects(value, tensors[value], rules).best_range(), chosen)
    return ranges | {str(value.name): limits for value, limits in zip(chosen, best, strict=True)}
