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
    for name, conflict, next_step in _conflicts(target, options):
        if name in options.given():
            flag = options.flag(name)
            hint = f"{next_step}, or leave out {flag}." if next_step else f"Leave out {flag}."
            raise OnnxportError(f"{flag} has no effect {conflict}.", hint)
    if options.calibration and options.verify and not options.samples:
        raise OnnxportError(
            "There are no test samples. Those of --calibration cannot also test the build.",
            "Add --samples for the test, or give these to --samples, which divides them in two.",
        )
    if options.is_auto and not options.verify:
        raise OnnxportError(
            "--precision auto must verify each build to choose one, so it cannot run with --no-verify.",
            "Leave out --no-verify, or name a --recipe.",
        )


def _conflicts(target: Target[Any], options: ExportOptions) -> list[tuple[str, str, str]]:
    """Return each option that would have no effect, the words after "It has no effect", and how to give it one."""
    conflicts = []
    if not target.calibrates:
        conflicts.append(("calibration", f"for {target.name}, whose builds are not calibrated", ""))
    if not may_quantize(options):
        conflicts.append(("calibration", "without --precision auto or int8", "Add --precision int8"))
    if not options.samples:
        conflicts.append(("labels", "without --samples", "Add --samples with the files that the labels describe"))
    if not options.labels and not data_yaml_among(options.samples):
        conflicts += [
            (name, "without --labels", "Add --labels with the true answers for --samples")
            for name in ("max_drop", "min_accuracy")
        ]
    if not has_reduced_precision(target, options):
        conflicts += [
            (name, "without --precision", "Add a --precision below fp32, such as auto")
            for name in ("min_agreement", "max_drop")
        ]
    if not options.verify:
        names = ("labels", "min_agreement", "max_drop", "min_accuracy", "measure")
        conflicts += [(name, "with --no-verify", "Remove --no-verify") for name in names]
    if options.recipe or not may_quantize(options):
        next_step = "Replace --recipe with --precision auto" if options.recipe else "Add --precision auto"
        conflicts.append(("time_limit", "without --precision auto or int8", next_step))
    if len(target.precisions) == 1:
        conflicts.append(("recipe", f"for {target.name}", ""))
    if options.precision:
        conflicts.append(("recipe", "with --precision", "Remove --precision"))
    return conflicts
