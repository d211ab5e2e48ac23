"""The quantiser's exact repairs, for a float graph that Kneron's toolchain quantises later."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.messages import some_of
from onnxport.core.model import MAIN, Model
from onnxport.core.running import Sample, evenly
from onnxport.data.kinds import reader_for
from onnxport.data.tensor import has_unnormalized_picture
from onnxport.errors import RunError
from onnxport.passes.constants import static_shape
from onnxport.passes.graph import varying_values
from onnxport.passes.opset import convert_opset
from onnxport.passes.precision.formats import already_quantized, computes_in_half
from onnxport.quantization.layers import layers_of
from onnxport.quantization.rules import QuantizationRules, Rounding
from onnxport.quantization.stage import Stage
from onnxport.targets.kneron.chips import Chip
from onnxport.targets.kneron.limits import findings_of

REPAIR = "repair-for-int8"

# Kneron's manual describes 8-bit fixed point with ranges from a percentile. The rest is assumed.
RULES = QuantizationRules(
    Rounding.EVERY_TENSOR, symmetric=True, fused=frozenset({"Relu", "Clip", "LeakyRelu", "PRelu"}), takes_scales=False
)

_MIN_SAMPLES, _MAX_SAMPLES = 4, 16
_MAX_VALUES = 300_000_000
"""Calibration holds all the tensors of a sample at once, at four bytes a value."""
_VALUES_IN_ALL = 600_000_000
"""This bounds the time: a larger model gets fewer samples."""


def repair_pass(chip: Chip, later_passes: Callable[[], Iterable[Pass]]) -> Pass:
    """Return the pass that makes the repairs which help on --samples. The graph must have inferred shapes.

    `later_passes` gives the rewrites that follow. What they leave of the repaired graph must suit the chip as well as
    what they leave of the plain one.
    """

    def faults(model: Model, job: Job) -> Counter[str | None]:
        trial, quiet = model.clone(), job.unrecorded()
        for step in later_passes():
            step.run(trial, quiet)
        return Counter(finding.operator for finding in findings_of(trial.onnx, chip))

    def run(model: Model, job: Job) -> str | None:
        if not _is_repairable(model) or not (samples := _samples(model, job)):
            return None
        try:
            repaired, kept = _repaired(model, samples, job)
        except RunError as error:
            job.for_user_data().warn(f"The graph was not repaired for int8. {error.message}")
            return None
        if not kept:
            return None
        if faults(repaired, job) - faults(model, job):
            job.warn(f"The graph was not repaired for int8, since the repairs would break a limit of the {chip}.")
            return None
        model.graphs[MAIN] = repaired.onnx
        return f"kept {'; '.join(kept)}"

    return Pass(REPAIR, run)


def _is_repairable(model: Model) -> bool:
    onnx = model.onnx
    is_float32 = not computes_in_half(onnx) and not already_quantized(onnx)
    is_plain = model.is_one_graph and not model.stream
    return is_plain and is_float32 and not model.unfit_for_int8 and bool(layers_of(onnx.graph))


def _repaired(model: Model, samples: list[Sample], job: Job) -> tuple[Model, list[str]]:
    """Return a repaired copy in the model's own opset, and in words each repair that it has."""
    result = Stage(model, RULES, job).repaired(samples)
    repaired = model.clone()
    repaired.graphs[MAIN] = result.onnx
    kept = [f"{each.name} at {some_of(each.tensors)}" for each in result.record.repairs if each.kept and each.tensors]
    opset = model.onnx.opset_imports[""]
    if kept and result.onnx.opset_imports[""] != opset:
        convert_opset(repaired, opset)
    return repaired, kept


def _samples(model: Model, job: Job) -> list[Sample]:
    """Read a few of --samples. Where they cannot choose repairs, warn and return none."""
    values = _values_of(model.onnx.graph)
    if values > _MAX_VALUES:
        job.warn(f"The graph was not repaired for int8, since its tensors take {4 * values / 1e9:.1f} GB.")
        return []
    count = min(max(_VALUES_IN_ALL // max(values, 1), _MIN_SAMPLES), _MAX_SAMPLES)
    ports = model.interface().inputs
    reader = reader_for(ports, job)
    entries = evenly(reader.test_entries(), count)
    samples = evenly([piece for sample in reader.load(entries, reread=True) for piece in reader.pieces(sample)], count)
    if len(samples) < _MIN_SAMPLES:  # None would be left to judge a repair.
        return []
    if has_unnormalized_picture(samples[0], ports):
        job.warn("The graph was not repaired for int8, since its mean and std are unknown. Give --mean and --std.")
        return []
    if not job.verifies:  # Otherwise the check records them all.
        job.sample_files += [file for entry in entries for file in entry.files]
    return samples


def _values_of(graph: ir.Graph) -> int:
    """Return how many values the graph computes for one sample."""
    return sum(math.prod(static_shape(value) or ()) for value in varying_values(graph))
