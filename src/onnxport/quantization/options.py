"""Which options ask for a search, and which of them contradict each other."""

from onnxport.core.options import Options, is_quantized
from onnxport.core.target import Target
from onnxport.data.datasets import data_yaml_among
from onnxport.errors import OnnxportError


def needs_search(target: Target, options: Options) -> bool:
    asked = options.precision not in (None, target.precisions[0])
    return asked or bool(options.recipe or options.min_agreement) or options.max_drop is not None


def is_calibrated(target: Target, options: Options) -> bool:
    """Whether a build may be fitted to samples."""
    if not target.calibrates or not needs_search(target, options):
        return False
    if options.recipe:
        return options.recipe != "fp16"
    return options.precision == "auto" or is_quantized(options.precision or target.precisions[0])


def check_budget_options(target: Target, options: Options) -> None:
    given, auto = options.given(), options.precision == "auto"
    small = options.recipe or (options.precision or target.precisions[0]) != "fp32"
    no_budget = (not small and "without --precision") or (not options.verify and "with --no-verify")
    has_labels = bool(data_yaml_among(options.samples) or options.labels)
    conflicts = {
        "calibration": (not target.calibrates and f"for {target.name}, whose builds are not calibrated")
        or (not is_calibrated(target, options) and "without --precision auto or int8"),
        "labels": (not options.samples and "without --samples") or (not options.verify and "with --no-verify"),
        "min_agreement": no_budget,
        "max_drop": (not has_labels and "without --labels") or no_budget,
        "measure": not options.verify and "with --no-verify",
        "time_limit": not (auto or is_quantized(options.precision)) and "without --precision auto or int8",
        "recipe": (target.quantization is None and f"for {target.name}") or (options.precision and "with --precision"),
    }
    for name, conflict in conflicts.items():
        if name in given and conflict:
            raise OnnxportError(f"{options.flag(name)} has no effect {conflict}.", "Change one of them.")
    if options.calibration and options.verify and not options.samples:
        raise OnnxportError(
            "The samples of --calibration cannot judge the build that they calibrate, and there are no others.",
            "Add --samples for the test, or give these to --samples, which divides them in two.",
        )
    if auto and not options.verify:
        raise OnnxportError("--precision auto chooses by verifying.", "Leave out --no-verify, or name a --recipe.")
