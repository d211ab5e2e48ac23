"""Accuracy against labels, as `eval` prints it and as the manifest holds it."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from onnxport.precision import Precision
from onnxport.program.ports import optional


class ClassScore(BaseModel):
    name: str
    value: float
    samples: int
    """How many samples have the class."""


class SampleScore(BaseModel):
    sample: str
    value: float
    """By the metric, for this sample alone."""
    expected: str
    predicted: str


class Confusion(BaseModel):
    classes: list[str]
    """Those that occur among the labels or the answers."""
    counts: list[list[int]]
    """A row for each true class, and a column for each predicted one."""


class Metrics(BaseModel):
    """Further figures. A task adds its own numbers, such as `top5`, under their names."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]

    chance: float
    """What answers score that have nothing to do with their inputs."""
    classes: list[ClassScore] = optional([])
    """The worst first."""
    worst_samples: list[SampleScore] = optional([])
    confusion: Confusion | None = optional()

    @classmethod
    def of(cls, **figures: Any) -> Self:
        return cls(**figures)


class Score(BaseModel):
    metric: str
    value: float
    samples: int
    metrics: Metrics


class Evaluation(Score):
    """The result of `evaluate`."""

    task: str
    task_assumed: bool
    file: str
    runtime: str
    precision: Precision
    warnings: list[str]


class Accuracy(BaseModel):
    """The source and the build on the labelled samples that did not calibrate."""

    metric: str
    source: float | None
    """None where the source's framework is not installed."""
    bundle: float
    samples: int
    drop: float | None
    """How much worse the build is. Below zero, it is better."""
    reference: str | None
    """What gave the figure for the source."""
    runtime: str
    metrics: Metrics
    """Of the build."""
