"""What the inputs reached, in words."""

from onnxport.core.coverage import Coverage
from onnxport.core.text import counted, some_of


def coverage_lines(coverage: Coverage | None) -> list[str]:
    if coverage is None:
        return []
    shares = (
        (coverage.branches, "The inputs ran {} branches."),
        (coverage.table_rows, "The inputs read {} table rows."),
        (coverage.activations, "The inputs reached both sides of {} thresholds in Relu, Clip and similar nodes."),
    )
    lines = [text.format(f"{share.reached:,} of {share.total:,}") for share, text in shares if share]
    if lines and coverage.steered_samples:
        lines.append(f"That includes {counted(coverage.steered_samples, 'input')} that onnxport made to reach more.")
    if coverage.unchanged:
        lines.append(
            f"The inputs did not fully reach parts that are the same in both graphs: {some_of(coverage.unchanged)}."
        )
    if coverage.unproven:
        lines.append(
            f"The inputs did not reach these parts, which differ between the graphs: {some_of(coverage.unproven)}."
        )
    return lines
