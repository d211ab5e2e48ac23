"""The records of accuracy, cost, coverage and findings, as a manifest holds them and `eval` and `check` print them."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from onnxport.core.messages import layer_text
from onnxport.precision import Precision
from onnxport.processing.base import optional

Interval = tuple[float, float]
"""The lower and the upper end of a 95% interval."""


class ClassScore(BaseModel):
    """The metric for one class."""

    name: str
    value: float
    samples: int
    """How many samples have the class."""


class SampleScore(BaseModel):
    """The metric for one sample, with its label and the model's answer in words."""

    sample: str
    value: float
    expected: str
    predicted: str


class Confusion(BaseModel):
    """A confusion matrix."""

    classes: list[str]
    """The classes that occur among the labels or the answers."""
    counts: list[list[int]]
    """A row for each true class, and a column for each predicted one."""


class AcceptRate(BaseModel):
    """What one threshold on the cosine of two embeddings gives."""

    far: float
    """The false accept rate: at most this share of the pairs of two identities reaches the threshold."""
    tar: float
    """The true accept rate: this share of the pairs of one identity does."""
    threshold: float


class AcceptRates(BaseModel):
    genuine_pairs: int
    impostor_pairs: int
    points: list[AcceptRate]
    """For false accept rates of 1% and 0.1%, where there are enough pairs."""
    curve: list[AcceptRate]


class Metrics(BaseModel):
    """The metrics beside the main one. A task adds its own numbers, such as `top5`, under their names."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]

    chance: float
    """The score of answers that have nothing to do with their inputs."""
    classes: list[ClassScore] = optional([])
    """Sorted with the worst class first."""
    worst_samples: list[SampleScore] = optional([])
    confusion: Confusion | None = optional()
    accept_rates: AcceptRates | None = optional()

    @classmethod
    def of(cls, **metrics: Any) -> Self:
        return cls(**metrics)


class Score(BaseModel):
    """The accuracy of one model. `metric` is the name of the main metric, and `value` its value."""

    metric: str
    value: float
    samples: int
    metrics: Metrics


class Evaluation(Score):
    """The result of `evaluate`."""

    interval: Interval
    task: str
    task_assumed: bool
    file: str
    runtime: str
    precision: Precision
    warnings: list[str]


class Accuracy(BaseModel):
    """The accuracy of the source and of the build, on the labelled samples of the test."""

    metric: str
    source: float | None
    """None where the source's framework is not installed."""
    bundle: float
    bundle_interval: Interval | None = optional()
    samples: int
    drop: float | None
    """How much worse the build is. Below zero, it is better."""
    drop_interval: Interval | None = optional()
    samples_needed: int | None = optional()
    """About how many test samples would settle a limit that lies inside its interval."""
    previous: float | None = optional()
    """That of the bundle which was in the output folder, if it was scored on the same samples."""
    reference: str | None
    """The runtime that ran the source."""
    runtime: str
    metrics: Metrics
    """The further metrics of the build."""


class LayerCost(BaseModel):
    name: str
    operator: str
    cycles: int


class Cost(BaseModel):
    """What a build uses of its chip, as the vendor's compiler reports it. None of it is measured on a board.

    Sizes are in bytes. For a chain of files, each number is the sum. A number that the compiler lacks is left out.
    """

    basis: str
    """Where the numbers come from, and what they leave out."""
    file_size: int
    weight_memory: int | None = optional()
    working_memory: int | None = optional()
    macs: int | None = optional()
    """Multiply-accumulates for one input."""
    cycles: int | None = optional()
    clock_mhz: int | None = optional()
    estimated_ms: float | None = optional()
    """The time that `cycles` take at `clock_mhz`."""
    heaviest_layers: list[LayerCost] | None = optional()
    cpu_operators: dict[str, int] | None = optional()
    """How many layers of each operator do not run on the NPU."""


class Share(BaseModel):
    reached: int
    total: int


class Coverage(BaseModel):
    """How much of the source the compared inputs reached.

    A share is None where the model has no such part, or where it was not measured.
    """

    branches: Share | None = optional()
    table_rows: Share | None = optional()
    activations: Share | None = optional()
    """The bounds of clips and activations that were met on both sides."""
    steered_samples: int = optional(0)
    unchanged: list[str] = optional([])
    """The branches and tables that were not reached in full, and are the same in both models."""
    unproven: list[str] = optional([])
    """What was not reached, and is not the same in both models."""


class Finding(BaseModel):
    """Something that a target will refuse, or run slowly. No finding comes from comparing outputs."""

    node: str | None = None
    """None for a finding about the whole model."""
    operator: str | None = None
    problem: str
    remedy: str
    chip: str | None = optional()
    """Only set where several chips were checked."""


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


def findings_by_kind(findings: list[Finding]) -> list[tuple[Finding, list[str]]]:
    """Return the first finding of each kind, with the names of all the nodes that have that kind."""
    kinds: dict[tuple[str | None, str, str], tuple[Finding, list[str]]] = {}
    for finding in findings:
        _, nodes = kinds.setdefault((finding.operator, finding.problem, finding.remedy), (finding, []))
        if finding.node:
            nodes.append(finding.node)
    return list(kinds.values())


def finding_sentences(findings: list[Finding]) -> list[str]:
    """Return one sentence for each kind of finding, with the nodes that it concerns."""
    lines = []
    for finding, nodes in findings_by_kind(findings):
        more = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        where = f"{layer_text(finding.operator, nodes[0] if nodes else None)}{more}: " if finding.operator else ""
        if nodes and not finding.operator:
            where = f"{nodes[0]!r}{more}: "
        lines.append(f"{where}{finding.problem} {finding.remedy}")
    return lines


class Repair(BaseModel):
    """One repair that the quantiser tried, with the error of the answers on its held-back samples."""

    name: str
    tensors: list[str] = optional([])
    """Where it changed the graph."""
    error_before: float
    error_after: float
    kept: bool


class TensorEffect(BaseModel):
    tensor: str
    error: float
    """The estimated error of the answers if only this tensor is rounded."""


class ChannelRanges(BaseModel):
    """The channels of one tensor, before any repair."""

    tensor: str
    share: float
    """Of the estimated squared error of the answers."""
    channels: int
    ranges: list[tuple[float, float]]
    """The lowest and the highest value of each channel, from the narrowest. Of many channels, an even selection."""


class Quantization(BaseModel):
    """What onnxport's quantiser found and did. Its errors have no unit, and only compare with each other."""

    held_back: int
    """How many calibration samples judged the repairs."""
    error_before: float
    error_after: float
    repairs: list[Repair]
    effects_before: list[TensorEffect]
    effects_after: list[TensorEffect]
    """Both are in the order of the graph."""
    worst_tensors: list[ChannelRanges]
    wide_layers: list[str] = optional([])
    """In a mixed build: the layers that are not integer."""
