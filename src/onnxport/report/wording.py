"""The sentences that the terminal and the HTML report share."""

from onnxport.core.interface import Input, Output, shape_text
from onnxport.core.manifest import Check, Evidence, Verdict

_MEANINGS: dict[Verdict, str] = {
    "passed": "The files agree with the source.",
    "unchecked": "The files were not compared with the source.",
    "inconclusive": "The comparison proved nothing.",
    "failed": "The files disagree with the source.",
}
_STARTS = {
    "tensor": "",
    "image": "start from RGB pixels (0-255, height x width x 3)",
    "points": "start from the point cloud",
    "audio": "start from the audio",
}


def verdict_text(evidence: Evidence) -> str:
    return evidence.reason or _MEANINGS[evidence.verdict]


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.2f} GB"


def port_text(port: Input | Output) -> str:
    layout = f" {port.layout}" if isinstance(port, Input) and port.layout else ""
    return f"{port.dtype or 'not a tensor'} {shape_text(port.shape)}{layout}"


def instructions(port: Input | Output) -> list[str]:
    if isinstance(port, Output):
        return [step.describe() for step in port.postprocess]
    steps = [step.describe() for step in port.preprocess]
    return [_STARTS[port.kind], *steps] if steps and _STARTS[port.kind] else steps


def figures_text(check: Check) -> str:
    """The worst figures of a check, over all its outputs."""
    parts = []
    if errors := [output.relative_l2 for output in check.outputs if output.relative_l2 is not None]:
        parts.append(f"relative L2 {max(errors):.2g} (limit {check.limits.relative_l2:g})")
    for measure in dict.fromkeys(output.measure for output in check.outputs if output.measure):
        lowest = min(output.agreement or 0.0 for output in check.outputs if output.measure == measure)
        parts.append(f"{measure} {lowest:.6g}")
    return ", ".join([*parts, f"{len(check.samples)} samples"])
