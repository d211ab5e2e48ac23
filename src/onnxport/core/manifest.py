"""The manifest, onnxport.json. It is public: keys may be added, but none may change its meaning."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from onnxport.core.accuracy import Accuracy
from onnxport.core.cost import Cost
from onnxport.core.coverage import Coverage
from onnxport.core.options import Precision
from onnxport.core.stages import joined
from onnxport.errors import OnnxportError
from onnxport.processing import DecodingStep
from onnxport.program.ports import Input, Interface, Output, optional

FORMAT = 1
NO_MEASURE = "none"
"""A budget's measure where the limits of fp16 decided, or where nothing was compared."""
AnyDetails = TypeVar("AnyDetails", bound=BaseModel)
Verdict = Literal["passed", "unchecked", "inconclusive", "failed"]
Contents = Literal["bundle", "pack", "private"]
_BEST_TO_WORST: tuple[Verdict, ...] = ("passed", "unchecked", "inconclusive", "failed")
EXIT_CODES: dict[Verdict, int] = {"passed": 0, "unchecked": 0, "failed": 1, "inconclusive": 3}


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """No evidence at all is `unchecked`."""
    return max(verdicts, key=_BEST_TO_WORST.index, default="unchecked")


class FileRecord(BaseModel):
    size: int
    sha256: str


class DataRecord(BaseModel):
    """All that a bundle says of the user's files. The private folder lists them."""

    samples: int
    calibration: int
    has_labels: bool
    sha256: str
    """Of the names and contents of the samples, the calibration samples, the labels and the classes."""


class SourceRecord(BaseModel):
    model_config = ConfigDict(extra="allow")

    kind: str
    name: str
    files: dict[str, FileRecord] = Field(default_factory=dict)
    samples: dict[str, FileRecord] = Field(default_factory=dict)
    calibration: dict[str, FileRecord] = optional({})
    """The files of --calibration, or of a data set's `train`, that calibrated."""
    labels: dict[str, FileRecord] = optional({})
    classes: dict[str, FileRecord] = optional({})
    data: DataRecord | None = optional()
    """For an export with samples or labels. The four lists above are then empty outside the private folder."""


class TargetRecord(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    precision: Precision
    file: str | None = None
    """The file that `inputs` and `outputs` describe."""
    size: int | None = optional()
    """Bytes of the files that go to the device."""

    def details(self, kind: type[AnyDetails]) -> AnyDetails:
        """The keys that are the target's own."""
        try:
            return kind.model_validate(self.model_extra)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise OnnxportError(f"The manifest has no valid target.{key}.", "Restore it, or export again.") from None


class Change(BaseModel):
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


class OutputMetrics(BaseModel):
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
    reachable_budget: float | None = optional()
    """Where only the budget fails it: a lower one under which it passes."""
    other_measures: dict[str, float] = optional({})
    """Further figures of agreement, such as that of the worst class."""
    other_readings: dict[str, float] = optional({})
    """For an assumed measure: the agreement under each other task that the output could belong to."""
    answers_decide: bool = optional(False)
    """Whether the task's answers alone were judged, and not the three errors above."""
    transcripts: list[Transcript] = optional([])


class Check(BaseModel):
    subject: str
    """The part of the model that was compared."""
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
    outputs: list[OutputMetrics] = Field(default_factory=list)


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
    """One scheme that the search for a number format tried."""

    recipe: str
    precision: Precision
    size: int | None
    """Bytes of the model files. None if it could not be built."""
    agreement: float | None
    accuracy: float | None = optional()
    seconds: float
    kept: bool = False
    reason: str | None = optional()
    """Why it was not kept."""


class Budget(BaseModel):
    min_agreement: float
    """Where `max_drop` alone decided: what a later check without labels holds the bundle to."""
    max_drop: float | None = optional()
    measure: str
    calibration_samples: list[str]
    trials: list[Trial]


class Operators(BaseModel):
    """How many nodes of each operator the graphs had when they were loaded, and have after the passes."""

    before: dict[str, int] = Field(default_factory=dict)
    after: dict[str, int] = Field(default_factory=dict)


class VerificationResult(BaseModel):
    """The result of `verify`, and the part of a manifest that says what was shown."""

    verdict: Verdict
    reason: str | None = None
    """Why the verdict is not `passed`."""
    doubts: list[str] = optional([])
    """The reasons for `inconclusive` that no comparison on this machine can remove."""
    broken_by: str | None = optional()
    first_divergence: Divergence | None = optional()
    accuracy: Accuracy | None = optional()
    budget: Budget | None = optional()
    coverage: Coverage | None = optional()
    checks: list[Check] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)

    def include(self, other: "VerificationResult") -> None:
        self.checks += other.checks
        self.rest_on(other)

    def doubt(self, reasons: Sequence[str]) -> None:
        """With any reason for doubt, the verdict is `inconclusive` at best."""
        if reasons and self.verdict != "failed":
            self.doubts = list(dict.fromkeys(reasons))
            earlier = [self.reason] if self.verdict == "inconclusive" and self.reason else []
            self.verdict, self.reason = "inconclusive", "\n  ".join([*self.doubts, *earlier])

    def rest_on(self, grounds: "VerificationResult") -> None:
        """Take the verdict of other checks where it is worse, as these show no more than those do."""
        if (verdict := worst([self.verdict, grounds.verdict])) != self.verdict:
            self.verdict, self.reason = verdict, grounds.reason


class Manifest(VerificationResult):
    format: int = FORMAT
    contents: Contents = optional("bundle")
    """What kind of folder this manifest describes."""
    task: str | None = optional()
    """None in a manifest of the first release."""
    task_assumed: bool = optional(False)
    source: SourceRecord
    target: TargetRecord
    options: dict[str, Any]
    versions: dict[str, str]
    files: dict[str, FileRecord] = Field(default_factory=dict)
    bundle_files: dict[str, FileRecord] = optional({})
    """In a private folder: the files of the bundle that it belongs to."""
    inputs: list[Input]
    outputs: list[Output]
    postprocess: list[DecodingStep] = optional([])
    companions: dict[str, Interface] = Field(default_factory=dict)
    stages: list[str] = optional([])
    """For a chain: its files in the order in which they run."""
    cost: Cost | None = optional()
    advice: list[str] = Field(default_factory=list)
    steps: list[Change]
    operators: Operators = Field(default_factory=Operators)

    def interface_of(self, file: str) -> Interface:
        return self.companions.get(file) or Interface(
            inputs=self.inputs, outputs=self.outputs, postprocess=self.postprocess
        )

    @property
    def chain(self) -> dict[str, Interface]:
        """The files that run, in order."""
        return {file: self.interface_of(file) for file in self.stages or [str(self.target.file)]}

    @property
    def ends(self) -> Interface:
        """What the caller feeds and reads."""
        return joined(list(self.chain.values()))


class Exported(Manifest):
    """The result of `export`: the manifest, and the folder that holds it."""

    path: Path
    private_path: Path | None = optional()
    """The folder with the illustrated report, and all else that comes from the samples and labels."""
