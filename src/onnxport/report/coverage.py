"""What the inputs reached, in words."""

from onnxport.core.coverage import Coverage
from onnxport.core.text import counted, some_of


def coverage_lines(coverage: Coverage | None) -> list[str]:
    if coverage is None:
        return []
    shares = (
        (coverage.branches, "ran", "branches"),
        (coverage.table_rows, "read", "table rows"),
        (coverage.activations, "met", "bounds of clips and activations on both sides"),
    )
    figures = [f"{verb} {share.reached:,} of {share.total:,} {noun}" for share, verb, noun in shares if share]
    steered = f", with {counted(coverage.steered_samples, 'steered input')}" if coverage.steered_samples else ""
    lines = [f"The inputs {', and '.join(figures)}{steered}."] if figures else []
    if coverage.unchanged:
        lines.append(f"Not reached in full, but the same in both graphs: {some_of(coverage.unchanged)}.")
    if coverage.unproven:
        lines.append(f"Not reached, and not the same in both graphs: {some_of(coverage.unproven)}.")
    return lines
