"""Which options ask for a search, and which of them contradict each other."""

from typing import Any

from onnxport.core.target import Target
from onnxport.data.datasets import data_yaml_among
from onnxport.errors import OnnxportError
from onnxport.options.general import ExportOptions, PrecisionOptions
from onnxport.precision import Precision


def needs_search(target: Target[Any], options: PrecisionOptions) -> bool:
    """Whether the build goes through the target's quantisation schemes."""
    other_format = options.precision not in (None, target.precisions[0])
    return other_format or bool(options.recipe) or options.asks_for_threshold


def may_quantize(options: PrecisionOptions) -> bool:
    """Whether the user asked for an integer format, or for a search that tries one."""
    if options.recipe:
        return options.recipe not in (Precision.FP32, Precision.FP16)
    return options.is_auto or bool(options.named_precision and options.named_precision.is_quantized)


def has_reduced_precision(target: Target[Any], options: PrecisionOptions) -> bool:
    """Whether the files that the target writes compute in less than fp32."""
    return bool(options.recipe) or (options.precision or target.precisions[0]) != Precision.FP32


def is_calibrated(target: Target[Any], options: PrecisionOptions) -> bool:
    """Whether a build may be fitted to samples."""
    return target.calibrates and may_quantize(options)


def check_search_options(target: Target[Any], options: ExportOptions) -> None:
    """Raise for an option that the others leave without effect."""
    for name, conflict in _conflicts(target, options):
        if name in options.given():
            raise OnnxportError(f"{options.flag(name)} has no effect {conflict}.", "Change one of them.")
    if options.calibration and options.verify and not options.samples:
        raise OnnxportError(
            "The samples of --calibration cannot test the build that they calibrate, and there are no others.",
            "Add --samples for the test, or give these to --samples, which divides them in two.",
        )
    if options.is_auto and not options.verify:
        raise OnnxportError("--precision auto chooses by verifying.", "Leave out --no-verify, or name a --recipe.")


def _conflicts(target: Target[Any], options: ExportOptions) -> list[tuple[str, str]]:
    """Return the options that would have no effect, each with words that complete "It has no effect ..."."""
    conflicts = []
    if not target.calibrates:
        conflicts.append(("calibration", f"for {target.name}, whose builds are not calibrated"))
    if not may_quantize(options):
        conflicts.append(("calibration", "without --precision auto or int8"))
    if not options.samples:
        conflicts.append(("labels", "without --samples"))
    if not options.labels and not data_yaml_among(options.samples):
        conflicts += [(name, "without --labels") for name in ("max_drop", "min_accuracy")]
    if not has_reduced_precision(target, options):
        conflicts += [(name, "without --precision") for name in ("min_agreement", "max_drop")]
    if not options.verify:
        names = ("labels", "min_agreement", "max_drop", "min_accuracy", "measure")
        conflicts += [(name, "with --no-verify") for name in names]
    if options.recipe or not may_quantize(options):
        conflicts.append(("time_limit", "without --precision auto or int8"))
    if len(target.precisions) == 1:
        conflicts.append(("recipe", f"for {target.name}"))
    if options.precision:
        conflicts.append(("recipe", "with --precision"))
    return conflicts
