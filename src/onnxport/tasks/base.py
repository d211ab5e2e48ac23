"""What a task is. A new one overrides the parts in which it differs from plain tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np

from onnxport.core.accuracy import Score
from onnxport.core.job import Job
from onnxport.core.manifest import OutputMetrics
from onnxport.core.model import Model
from onnxport.core.options.general import DEFAULT_BUDGET
from onnxport.core.panels import Panel
from onnxport.core.running import Run, Sample, Tensors
from onnxport.errors import OnnxportError
from onnxport.processing import Array, Call, Step
from onnxport.program.ports import Dimension, Input, Interface, Output
from onnxport.tasks.graphs import after_steps

Json = dict[str, Any]
Warn = Callable[[str], None]
Label = TypeVar("Label")
Grade = TypeVar("Grade")
AnswerForm = Literal["values", "classes", "label_set", "boxes", "cloud_boxes", "mask", "text"]
MOST_WORST_SAMPLES = 10


@dataclass(frozen=True)
class Result:
    """What a bundle made of one input. The parts that its task does not have are None."""

    name: str
    outputs: Tensors = field(default_factory=dict)
    """Under the source's names, after the host steps."""
    text: str | None = None
    mask: Array | None = None
    """A label for each pixel of the picture that was given."""
    picture: Array | None = None
    """RGB pixels: the mask or the boxes over the picture, or the bird's-eye map."""
    boxes: Array | None = None
    """[K, 4] as x1, y1, x2, y2 in the pixels of the picture that was given, best first.

    In a cloud: [K, 7 or more] as x, y, z of the centre, dx, dy, dz, heading, and any velocity.
    """
    scores: Array | None = None
    labels: Array | None = None
    landmarks: Array | None = None
    """[K, points, 2], where the detector has them."""
    picture_size: tuple[int, int] | None = None


@dataclass(frozen=True)
class Summary:
    """What `run` says of an output or a result: as keys for --json, and in words."""

    figures: Json
    text: str


@dataclass(frozen=True)
class ResultFile:
    """One that `run -o` writes, as `INPUT.part.suffix`."""

    part: str
    suffix: str
    write: Callable[[Path], object]
    folder: str = ""


@dataclass(frozen=True)
class Agreement:
    """How far two outputs give the same answer, where 1 is fully."""

    value: float
    beyond_rounding: bool = False
    """Whether they differ by more than rounding within the limit explains."""
    weight: float = 1.0


class Accumulator:
    """What shows only over all the samples of a check."""

    def add(self, expected: Array, actual: Array) -> None:
        """Take in both outputs for one sample."""

    def figures(self) -> dict[str, float]:
        return {}

    def problem(self, budget: float) -> str | None:
        """Why the build fails, however well it agrees on average."""
        return None


@dataclass(frozen=True)
class OutputPair:
    """One output for one sample, from the source and from the export. Tensors hold numbers, in one shape."""

    sample: Sample
    expected: Array
    actual: Array
    failed: bool


@dataclass(frozen=True)
class Comparison:
    """What a report knows of one output in one check."""

    figures: OutputMetrics
    pairs: Sequence[OutputPair]
    interface: Interface
    port: Output

    @property
    def source(self) -> Input:
        return self.interface.inputs[0] if self.interface.inputs else Input(name="")


class Metric(Generic[Label, Grade]):
    """Accuracy against labels. A grade is the little that has to be kept of each result."""

    name: ClassVar[str]
    title: ClassVar[str]
    perfect: ClassVar[float] = 1.0
    counts_samples: ClassVar[bool] = False
    """Whether it is the share of the samples that are right."""
    reads_data_yaml: ClassVar[bool] = False
    """Whether the labels of an Ultralytics data set are its labels."""

    near_chance: ClassVar[float] = 0.2
    """The share of the way from chance to a perfect score, below which a model has hardly used its input."""

    def __init__(self, port: Output, interface: Interface) -> None:
        self.port, self.interface = port, interface

    def for_scoring(self, interface: Interface) -> Interface:
        """The host steps that the metric's own protocol asks for, such as other thresholds."""
        return interface

    def read_labels(self, path: Path, samples: Sequence[Sample], warn: Warn) -> Mapping[str, Label]:
        """By the name of the sample."""
        raise NotImplementedError

    def grade(self, label: Label, result: Result) -> Grade:
        raise NotImplementedError

    def score(self, grades: Mapping[str, Grade]) -> Score:
        raise NotImplementedError

    def group(self, label: Label) -> str | None:
        """Samples of one group are scored against each other, so a selection takes all of them or none."""
        return None


class Task:
    name: ClassVar[str]
    measure: ClassVar[str]
    """The key of its measure of agreement, in `--measure` and in an output's `task`."""
    measure_name: ClassVar[str]
    takes: ClassVar[str] = "any outputs"
    """What `fits` asks for, in words."""
    counts: ClassVar[bool] = False
    """Whether agreement is a share of things that are right or wrong, and not a mean."""
    answers_decide: ClassVar[bool] = False
    """Whether a build that keeps the answers passes a budget, whatever the error of the tensors behind them."""
    fewest_axes: ClassVar[int] = 0
    metric: ClassVar[type[Metric[Any, Any]] | None] = None
    default_budget: ClassVar[float] = DEFAULT_BUDGET
    options: ClassVar[frozenset[str]] = frozenset()
    """Those that only this task takes. Each implies it."""
    prepares_pictures: ClassVar[bool] = False
    """Whether `adopt` knows how its models take a picture, so that the image options only override."""
    answer_form: ClassVar[AnswerForm] = "values"
    """Which of the forms that a generated program can print its answer has."""

    def for_interface(self, interface: Interface) -> "Task":
        """The form of this task that takes that kind of data."""
        return self

    # Deciding the task

    def mark(self, model: Model, job: Job) -> None:
        """Set `task` on the outputs whose measure the graph or its metadata shows."""

    def recognises(self, interface: Interface) -> bool:
        """Whether the marked outputs make the whole model one of this task."""
        return False

    def likelihood(self, shape: Sequence[Dimension], dtype: str) -> int:
        """How strongly the shape of an output alone suggests this task. 0 is not at all."""
        return 0

    def advice(self, model: Model, interface: Interface) -> str | None:
        """For a model that may be of this task, and is not taken for one: what to add."""
        return None

    def fits(self, port: Output, interface: Interface) -> bool:
        """Whether the output can be this task's answer."""
        return True

    def owns(self, port: Output) -> bool:
        return port.task == self.measure

    def settle_shapes(self, model: Model, job: Job) -> None:
        """Fix the input sizes that are still open, where this task has usual ones."""

    def adopt(self, model: Model, port: Output, job: Job) -> None:
        """Make the model's own port the answer, because the user named this task."""
        port.task = port.task or self.measure

    def check_inputs(self, interface: Interface) -> None:
        """Refuse host steps or ports that do not go with this task."""

    def cut_tail(self, model: Model, job: Job) -> bool:
        """Move the end of the graph into host steps, if it would suffer in the job's format or its target lacks it."""
        return False

    def class_count(self, port: Output, interface: Interface) -> int | None:
        """0 for a task without classes, and None where the output does not say."""
        return 0

    def answer(self, interface: Interface) -> Output | None:
        fitting = [port for port in map(after_steps, interface.outputs) if self.fits(port, interface)]
        return next(iter([port for port in fitting if self.owns(port)] or fitting), None)

    # Comparing

    def agreement(self, expected: Array, actual: Array, limit: float) -> Agreement | None:
        """None where the numbers themselves are the answer. `limit` is the relative error that rounding may cause."""
        return None

    def compare_answers(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        """For what an interface's own `postprocess` gives. The weight says how much there was to compare."""
        raise NotImplementedError

    def too_little(self, expected: Sequence[Array], interface: Interface) -> str | None:
        """Why agreeing with these answers proves nothing."""
        return None

    def accumulator(self) -> Accumulator:
        return Accumulator()

    def panel(self, comparison: Comparison) -> Panel | None:
        """Both sides' answers for the report, where this task can draw them."""
        return None

    # Running

    def steps_around(self, interface: Interface) -> list[Step]:
        """Host steps that use the whole model, and that its ports therefore do not list."""
        return []

    def predict(self, name: str, run: Run, values: Tensors, interface: Interface) -> Result:
        return Result(name, run(values))

    def wrapping(self, interface: Interface) -> "Wrapping | None":
        """How `predict` uses the model, where that is more than to run it once."""
        return None

    def draw(self, result: Result, values: Tensors, interface: Interface) -> Array | None:
        return None

    def summarize_output(self, value: Array, port: Output, first: Array) -> Summary | None:
        """`first` is this output for the first input of the command."""
        return None

    def summarize(self, result: Result, interface: Interface) -> Summary | None:
        return None

    def files(self, result: Result, interface: Interface) -> list[ResultFile]:
        return []

    def crops(self, result: Result, values: Tensors, interface: Interface) -> list[ResultFile]:
        raise OnnxportError(f"--crops needs boxes, and the task of this bundle is {self.name}.", "Leave it out.")


@dataclass(frozen=True)
class Wrapping:
    """Calls around the whole model. They find it under the name `INFER`, as a function of its only input."""

    output: Output
    inside: list[Call]
    """From that output to what `INFER` returns, in place."""
    calls: list[Call]
    """From the input. The last one gives the answer."""


def json_number(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if np.isfinite(value) else None


def number_text(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def first_few(texts: Sequence[str]) -> str:
    return ", ".join([*texts[:5], *["..."] * (len(texts) > 5)])
