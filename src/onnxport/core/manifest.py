"""The manifest, onnxport.json. It is public: keys may be added, but none may change its meaning."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from onnxport.core.interface import Input, Interface, Output, optional
from onnxport.core.options import Precision

FORMAT = 1
Verdict = Literal["passed", "unchecked", "inconclusive", "failed"]
_BEST_TO_WORST: tuple[Verdict, ...] = ("passed", "unchecked", "inconclusive", "failed")
EXIT_CODES: dict[Verdict, int] = {"passed": 0, "unchecked": 0, "failed": 1, "inconclusive": 3}


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """No evidence at all is `unchecked`."""
    return max(verdicts, key=_BEST_TO_WORST.index, default="unchecked")


class FileRecord(BaseModel):
    size: int
    sha256: str


class SourceRecord(BaseModel):
    model_config = ConfigDict(extra="allow")

    kind: str
    name: str
    files: dict[str, FileRecord] = Field(default_factory=dict)
    samples: dict[str, FileRecord] = Field(default_factory=dict)


class TargetRecord(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    precision: Precision
    file: str | None = None
    """The file that `inputs` and `outputs` describe."""


class StepRecord(BaseModel):
    name: str
    change: str


class Limits(BaseModel):
    relative_l2: float
    worst_element: float
    worst_channel: float


class Transcript(BaseModel):
    sample: str
    reference: str | None
    candidate: str


class OutputFigures(BaseModel):
    """The worst figures of one output over all samples. None where a figure does not apply."""

    output: str
    verdict: Verdict
    reason: str | None = optional()
    sample: str | None = optional()
    """The first on which it failed."""
    relative_l2: float | None = None
    worst_element: float | None = None
    worst_channel: float | None = None
    measure: str | None = optional()
    assumed: bool = optional(False)
    """Whether the measure was chosen from the output's shape alone."""
    agreement: float | None = optional()
    """The mean over the samples."""
    lowest_agreement: float | None = optional()
    standard_error: float | None = optional()
    min_agreement: float | None = optional()
    transcripts: list[Transcript] = optional([])


class Check(BaseModel):
    subject: str
    file: str
    runtime: str
    reference: str | None
    precision: Precision
    verdict: Verdict
    reason: str | None = optional()
    decisive: bool = True
    note: str = optional("")
    samples: list[str]
    limits: Limits
    outputs: list[OutputFigures] = Field(default_factory=list)


class LayerError(BaseModel):
    tensor: str
    relative_l2: float | None
    """None where the two cannot be subtracted: other shapes, or values that are not finite."""


class Divergence(BaseModel):
    tensor: str
    node: str | None
    operator: str
    sample: str
    reason: str
    relative_l2: float | None
    layers: list[LayerError] = Field(default_factory=list)
    """Every tensor that both graphs have, in order."""


class Trial(BaseModel):
    """One recipe that the search for a number format tried."""

    recipe: str
    precision: Precision
    size: int | None
    """Bytes of the model files. None if it could not be built."""
    agreement: float | None
    seconds: float
    kept: bool = False
    reason: str | None = optional()
    """Why it was not kept."""


class Budget(BaseModel):
    min_agreement: float
    measure: str
    calibration_samples: list[str]
    trials: list[Trial]


class Operators(BaseModel):
    """How many nodes of each operator the graphs had when they were loaded, and have after the passes."""

    before: dict[str, int] = Field(default_factory=dict)
    after: dict[str, int] = Field(default_factory=dict)


class Evidence(BaseModel):
    """The result of `verify`, and the part of a manifest that says what was shown."""

    verdict: Verdict
    reason: str | None = None
    """Why the verdict is not `passed`."""
    broken_by: str | None = optional()
    first_divergence: Divergence | None = optional()
    budget: Budget | None = optional()
    checks: list[Check] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)


class Manifest(Evidence):
    format: int = FORMAT
    source: SourceRecord
    target: TargetRecord
    options: dict[str, Any]
    versions: dict[str, str]
    files: dict[str, FileRecord] = Field(default_factory=dict)
    inputs: list[Input]
    outputs: list[Output]
    companions: dict[str, Interface] = Field(default_factory=dict)
    advice: list[str] = Field(default_factory=list)
    steps: list[StepRecord]
    operators: Operators = Field(default_factory=Operators)

    def interface_of(self, file: str) -> Interface:
        return self.companions.get(file) or Interface(inputs=self.inputs, outputs=self.outputs)


class Exported(Manifest):
    """The result of `export`: the manifest, and the folder that holds it."""

    path: Path
