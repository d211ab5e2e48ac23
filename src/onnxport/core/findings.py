"""What a target will refuse, or run slowly. Nothing here comes from comparing outputs."""

from pydantic import BaseModel, Field

from onnxport.core.cost import Cost
from onnxport.precision import Precision
from onnxport.program.ports import optional


class Finding(BaseModel):
    node: str | None = None
    """None for a finding about the whole model."""
    operator: str | None = None
    problem: str
    remedy: str
    chip: str | None = optional()
    """Where several chips were checked."""


class ChipResult(BaseModel):
    """A row in the comparison of chips."""

    chip: str | None = None
    """None for a target that builds one file for every device."""
    precision: Precision | None = None
    cost: Cost | None = None
    """None where nothing was built."""


class Findings(BaseModel):
    """The result of `check`."""

    target: str
    basis: str
    """What the file was checked against, and what did not run."""
    findings: list[Finding] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    chips: list[ChipResult] = optional([])


def grouped(findings: list[Finding]) -> list[str]:
    """One sentence for each kind of finding, with the nodes that it concerns."""
    kinds: dict[tuple[str | None, str, str], list[str]] = {}
    for finding in findings:
        kinds.setdefault((finding.operator, finding.problem, finding.remedy), []).extend(filter(None, [finding.node]))
    lines = []
    for (operator, problem, remedy), nodes in kinds.items():
        more = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        where = f"{operator} {nodes[0]!r}{more}: " if nodes else ""
        lines.append(f"{where}{problem} {remedy}")
    return lines
