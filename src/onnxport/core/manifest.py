"""The manifest, onnxport.json. It is public: keys may be added, but none may change its meaning."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from onnxport.core.records import Accuracy, Cost, Coverage, Interval, Quantization
from onnxport.errors import OnnxportError
from onnxport.precision import Precision
from onnxport.processing import DecodingStep
from onnxport.processing.base import optional
from onnxport.processing.keys import Derived, Key, Role, key_from_title
from onnxport.program import ForEach, Program
from onnxport.program.application import STAGES
from onnxport.program.ports import Input, Interface, Output

FORMAT = 1
WHOLE_MODEL, TRANSCRIPTS = "model", "transcripts"
END_TO_END = (WHOLE_MODEL, TRANSCRIPTS)
STEP = "step"
"""The part of a model with state that is compared one step at a time, with the source's state on both sides."""
"""The parts that go from a user's input to the answer. The second is a speech model inside its recogniser."""
APPLICATION = "application"
"""The `source.kind` and the `target.name` of an application, whose stages have their own."""
STORED_ANSWERS = "the stored answers"
"""The `Check.reference` where the outputs that --save-samples stored took the place of the source."""
NO_MEASURE = "none"
"""The value of `Budget.measure` where the limits of fp16 decided, or where nothing was compared."""
AnyDetails = TypeVar("AnyDetails", bound=BaseModel)
Verdict = Literal["passed", "unchecked", "inconclusive", "failed"]
Contents = Literal["bundle", "pack", "private"]
_BEST_TO_WORST: tuple[Verdict, ...] = ("passed", "unchecked", "inconclusive", "failed")
EXIT_CODES: dict[Verdict, int] = {"passed": 0, "unchecked": 0, "failed": 1, "inconclusive": 3}


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst of the verdicts, or `unchecked` if there are none."""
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
    """The digest of the names and contents of the samples, the calibration samples, the labels and the classes."""


class SourceRecord(BaseModel):
    """What the model was read from, and the user's data. A source adds keys of its own."""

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
    """Only set for an export with samples or labels. The four lists above are then empty outside the private folder."""


class TargetRecord(BaseModel):
    """What was built. A target adds keys of its own."""

    model_config = ConfigDict(extra="allow")

    name: str
    precision: Precision
    file: str | None = None
    """The file that `inputs` and `outputs` describe."""
    device_files: list[str] = optional([])
    """The files that the target wrote for the device."""
    size: int | None = optional()
    """The bytes of those files."""

    def details(self, kind: type[AnyDetails]) -> AnyDetails:
        """Parse the target's own keys as `kind`. Raise if they do not fit it."""
        try:
            return kind.model_validate(self.model_extra)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise OnnxportError(f"The manifest has no valid target.{key}.", "Restore it, or export again.") from None


class Change(BaseModel):
    """What one pass or step changed, in words."""

    name: str
    change: str


class Limits(BaseModel):
    """The largest relative errors that an output may have: as a whole, in one value, and in one channel."""

    relative_l2: float
    worst_element: float
    worst_channel: float


class Transcript(BaseModel):
    sample: str
    reference: str | None
    candidate: str


class OutputMetrics(BaseModel):
    """The worst metrics of one output over all samples. A metric that does not apply is None."""

    output: str
    verdict: Verdict
    reason: str | None = optional()
    sample: str | None = optional()
    """The first sample on which it failed."""
    relative_l2: float | None = None
    worst_element: float | None = None
    worst_channel: float | None = None
    measure: str | None = optional()
    assumed: bool = optional(False)
    """Whether the measure was chosen from the output's shape alone."""
    agreement: float | None = optional()
    """The mean over the samples."""
    agreement_interval: Interval | None = optional()
    """Only set for a build that has a threshold."""
    too_few_samples: bool = optional(False)
    """Whether the output is `inconclusive` because that interval holds the threshold."""
    samples_needed: int | None = optional()
    """About how many test samples would settle that."""
    lowest_agreement: float | None = optional()
    standard_error: float | None = optional()
    min_agreement: float | None = optional()
    reachable_budget: float | None = optional()
    """A lower threshold under which the output passes. Only set where it is still that of a usable build."""
    obstacle: str | None = optional()
    """For an output that is below its threshold: what would fail it under a lower one too."""
    other_measures: dict[str, float] = optional({})
    """Further metrics of agreement, such as that of the worst class."""
    other_readings: dict[str, float] = optional({})
    """For an assumed measure: the agreement under each other task that the output could belong to."""
    answers_decide: bool = optional(False)
    """Whether the task's answers alone decided, and not the three errors above."""
    transcripts: list[Transcript] = optional([])

    @property
    def key(self) -> Key:
        return key_from_title(self.output)


class Check(BaseModel):
    """The comparison of one file, in one runtime, with its reference."""

    subject: str
    """The part of the model that was compared."""
    file: str
    runtime: str
    reference: str | None
    against_baseline: bool = optional(False)
    """Whether the reference is onnxport's own fp32 build, and not the source."""
    against_bundle: bool = optional(False)
    """Whether the reference is the bundle on a PC, and not the source."""
    precision: Precision
    verdict: Verdict
    reason: str | None = optional()
    decisive: bool = True
    note: str = optional("")
    samples: list[str]
    limits: Limits
    outputs: list[OutputMetrics] = Field(default_factory=list)

    @model_validator(mode="after")
    def _migrate_baseline(self) -> Self:
        """Set `against_baseline` for a released manifest, which says it only in the name of the reference."""
        if self.reference and self.reference.startswith("the fp32 build"):
            self.against_baseline = True
        return self


def answer_metrics(checks: Sequence[Check]) -> list[OutputMetrics]:
    """Return the metrics of the whole model's answers, without the tensors on the way to its labels or words."""
    end_to_end_checks = [check for check in checks if check.subject in END_TO_END]
    whole = [output for check in end_to_end_checks for output in check.outputs if output.measure]
    keys = {output.key for output in whole}

    def is_answer(key: Key) -> bool:
        if isinstance(key, Derived):
            return key.role is not Role.SCORES or key.source not in keys
        return Derived(Role.LABELS, key) not in keys

    return [output for output in whole if is_answer(output.key)]


class LayerError(BaseModel):
    tensor: str
    relative_l2: float | None
    """None where the two cannot be subtracted: other shapes, or values that are not finite."""


class Divergence(BaseModel):
    """The first tensor in which two graphs differ."""

    tensor: str
    node: str | None
    operator: str
    sample: str
    reason: str
    relative_l2: float | None
    layers: list[LayerError] = Field(default_factory=list)
    """Every tensor that both graphs have, in order."""


class Trial(BaseModel):
    """One quantisation scheme that the search tried. `recipe` is its name."""

    recipe: str
    precision: Precision
    size: int | None
    """Bytes of the model files. None if it could not be built."""
    agreement: float | None
    """On the samples that chose, or on those of the test if there was no choice."""
    accuracy: float | None = optional()
    """On the samples of the test, which only the last choice sees."""
    seconds: float
    kept: bool = False
    reason: str | None = optional()
    """Why it was not kept."""


class Budget(BaseModel):
    """The threshold that a search held its builds to, and the schemes that it tried."""

    min_agreement: float
    """The threshold. Where `max_drop` alone decided, it is the one for a later check without labels."""
    max_drop: float | None = optional()
    measure: str
    calibration_samples: list[str]
    choice_samples: list[str] = optional([])
    """Those that chose among several schemes."""
    trials: list[Trial]
    quantization: Quantization | None = optional()
    """For the scheme that was kept, if onnxport's quantiser made it."""


class Operators(BaseModel):
    """How many nodes of each operator the graphs had when they were loaded, and have after the passes."""

    before: dict[str, int] = Field(default_factory=dict)
    after: dict[str, int] = Field(default_factory=dict)


class StageRecord(BaseModel):
    """One stage of an application. Its `folder` is a bundle, whose own manifest says the rest."""

    folder: str = Field(pattern=r"^stage[0-9]+$")
    source: str
    task: str
    target: str
    chip: str | None = optional()
    precision: Precision
    file: str | None = optional()
    size: int | None = optional()
    options: dict[str, Any]
    """As the recipe gives them."""
    verdict: Verdict
    """That of its own comparison with its source."""
    runs_for_each: Literal["frame", "region"]
    cost: Cost | None = optional()
    """For one frame, or for one region."""
    agreement_alone: float | None = optional()
    """That of the final answer, with this stage built and the other as its source. Only set after a loss."""


class Application(BaseModel):
    stages: list[StageRecord]
    calibration_samples: list[str] = optional([])
    """Those that calibrated a stage, or chose among its builds."""
    lost_by: str | None = optional()
    """The folder of the stage that failed, or that loses the most."""
    match_threshold: float | None = optional()
    """The gallery's threshold. Generated C looks for its line, with the comma, so it must not be the last key."""
    build: str | None = Field(default=None, pattern=r"^[0-9a-f]{64}$")
    """A digest of the device's files and of the processing steps. A saved gallery holds that of its build."""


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
        """Add the checks of `other`, and take its verdict if that is worse."""
        self.checks += other.checks
        self.take_worse_verdict(other)

    def doubt(self, reasons: Sequence[str]) -> None:
        """Record reasons for doubt. With any, the verdict is `inconclusive` at best."""
        if reasons and self.verdict != "failed":
            self.doubts = list(dict.fromkeys(reasons))
            earlier = [self.reason] if self.verdict == "inconclusive" and self.reason else []
            self.verdict, self.reason = "inconclusive", "\n  ".join([*self.doubts, *earlier])

    def take_worse_verdict(self, other: "VerificationResult") -> None:
        """Take the verdict and the reason of `other` if that verdict is worse."""
        if (verdict := worst_verdict([self.verdict, other.verdict])) != self.verdict:
            self.verdict = verdict
            self.reason = other.reason


class Manifest(VerificationResult):
    """The content of onnxport.json."""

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
    """For a model of several networks: their files, in the order in which they run."""
    control_flow: list[str | ForEach] = optional([])
    """The body of a program that has a for-each."""
    application: Application | None = optional()
    """Only set for an application. The networks of its program are the folders of its stages."""
    processing_sha256: str = optional("")
    """A digest of all that a generated program has built in. With it, that program refuses a bundle that differs."""
    cost: Cost | None = optional()
    advice: list[str] = Field(default_factory=list)
    steps: list[Change]
    operators: Operators = Field(default_factory=Operators)
    board_doubts: list[str] = optional([])
    """Those of `doubts` that a check on a board removes if it passes."""

    @model_validator(mode="after")
    def _require_a_valid_program(self) -> Self:
        order = self.program.order
        if self.application and self.verdict != "failed":
            folders = [stage.folder for stage in self.application.stages]
            if not folders == order == list(STAGES):
                raise ValueError(f"an application has the stages {' and '.join(STAGES)}")
        return self

    @property
    def program(self) -> Program:
        """The program that `inputs`, `outputs`, `postprocess`, `companions`, `stages` and `control_flow` store."""
        main_file = str(self.target.file)
        main = Interface(inputs=self.inputs, outputs=self.outputs, postprocess=self.postprocess)
        body = self.control_flow or self.stages or [main_file]
        return Program(networks={main_file: main, **self.companions}, body=list(body))

    def of_one_step(self) -> Self:
        """For a model with state, the manifest without its loop, as its target wrote it. Any other stays as it is."""
        return self.model_copy(update={"control_flow": []}) if self.program.stream else self


def processing_digest(program: Program, settings: Any) -> str:
    """Return the digest of the ports, the processing steps, and other `settings` that generated code holds."""
    return hashlib.sha256(f"{program.model_dump_json()}{json.dumps(settings, default=repr)}".encode()).hexdigest()


def stored_form(program: Program, main_file: str) -> dict[str, Any]:
    """Return the keys of a manifest that store this program."""
    main = program.networks[main_file]
    return {
        "inputs": main.inputs,
        "outputs": main.outputs,
        "postprocess": main.postprocess,
        "companions": {file: interface for file, interface in program.networks.items() if file != main_file},
        "stages": program.order if len(program.order) > 1 else [],
        "control_flow": program.body if program.has_loops else [],
    }


class Exported(Manifest):
    """The result of `export`: the manifest, and the folder that holds it."""

    path: Path
    private_path: Path | None = optional()
    """The folder with the illustrated report, and all else that comes from the samples and labels."""
