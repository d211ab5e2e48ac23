"""A task, and the parts that it is made of. Each part's base class does what plain tensors need.

`Head` says which output is the answer, and `Recognizer` finds the task without being told. `Measure` compares two
answers, and `Metric` scores one against a label. `Result` holds one for the user, and `Printer` is for generated code.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np

from onnxport.core.job import Job
from onnxport.core.manifest import OutputMetrics
from onnxport.core.messages import Warn
from onnxport.core.model import Model
from onnxport.core.panels import Panel
from onnxport.core.records import Score
from onnxport.core.running import Run, Sample
from onnxport.options import Options
from onnxport.options.parts import declared_options
from onnxport.processing import Array, Call, Step, Tensors, run_calls
from onnxport.processing.segmentation import INFER
from onnxport.program.answers import with_labels
from onnxport.program.ports import DataKind, Dimension, Input, Interface, Output
from onnxport.tasks import TASKS
from onnxport.tasks.graphs import after_steps
from onnxport.tasks.results import Result

Label = TypeVar("Label")
Grade = TypeVar("Grade")
AnyOptions = TypeVar("AnyOptions", bound=Options)
AnyResult = TypeVar("AnyResult", bound=Result)
DEFAULT_THRESHOLD = 0.99
MAX_WORST_SAMPLES = 10


@dataclass(frozen=True)
class Agreement:
    """How far two outputs give the same answer, where 1 is fully."""

    value: float
    beyond_rounding: bool = False
    """Whether they differ by more than rounding within the limit explains."""
    weight: float = 1.0
    answer_weight: float = 0.0
    """The weight of one answer in it, such as a word or a box. 0 where agreement is only a matter of degree."""


def weighted_mean(values: Array, weights: Array) -> Callable[[Array], Array]:
    """Return the function from counts [draws, samples] to the mean of each draw."""
    return lambda counts: counts @ (values * weights) / np.maximum(counts @ weights, 1e-300)


class Accumulator:
    """What shows only over all the samples of a check."""

    def add(self, expected: Array, actual: Array) -> None:
        """Take in both outputs for one sample."""

    def metrics(self) -> dict[str, float]:
        """Further metrics of agreement, by their titles."""
        return {}

    def problem(self, threshold: float) -> str | None:
        """Why the build fails, however well it agrees on average."""
        return None

    def too_little(self) -> str | None:
        """Why meeting a threshold on these samples proves nothing."""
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

    metrics: OutputMetrics
    pairs: Sequence[OutputPair]
    interface: Interface
    port: Output

    @property
    def source(self) -> Input:
        return self.interface.inputs[0] if self.interface.inputs else Input(name="")

    @property
    def is_decoded(self) -> bool:
        """Whether this is the answer that the decoding steps make of all outputs together."""
        return self.metrics.key == self.interface.answer_key


class Measure:
    """How far a build's output agrees with the source's. It needs no labels."""

    key: ClassVar[str]
    """The value of an output's `task` in the manifest. `--measure` takes the keys of four general measures."""
    title: ClassVar[str]
    default_threshold: ClassVar[float] = DEFAULT_THRESHOLD
    """The least mean agreement with which a quantised build passes."""
    answers_decide: ClassVar[bool] = False
    """Whether a build that meets the threshold passes, whatever the error of the tensors behind its answers."""
    min_axes: ClassVar[int] = 0

    def agreement(self, expected: Array, actual: Array, limit: float) -> Agreement | None:
        """For one output and one sample. None where the numbers themselves are the answer.

        `limit` is the relative error that rounding may cause.
        """
        return None

    def importance(self, output: Array, port: Output) -> Array:
        """For the quantiser: the factor with which the squared error of each value harms the answer."""
        return np.full(output.shape, 1 / (np.square(output, dtype=np.float64).sum() or 1))

    def accumulator(self) -> Accumulator:
        return Accumulator()

    def panel(self, comparison: Comparison) -> Panel | None:
        """Both sides' answers for the report, where this task can draw them."""
        return None


class DecodedMeasure(Measure):
    """For an answer that decoding steps make of all outputs together, such as boxes. It has no shape of its own."""

    smooth_values: ClassVar[tuple[str, ...]] = ()
    """What the decoding steps make of the outputs before they select anything. The quantiser keeps these close."""
    score_column: ClassVar[int | None] = 4
    """Where the answer's rows are things found in a picture, the column of their scores."""

    def smooth_answer(self, values: Sequence[Array]) -> Sequence[Array]:
        """The arrays whose errors count, from the `smooth_values`. It must use only simple NumPy arithmetic."""
        return values

    def importances(self, answer: Sequence[Array], interface: Interface) -> Sequence[Array]:
        """As `importance`, for each array of the smooth answer."""
        raise NotImplementedError

    def compare(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        """For one sample. The weight says how much there was to compare."""
        raise NotImplementedError

    def too_little(self, expected: Sequence[Array], interface: Interface) -> str | None:
        """Why agreeing with these answers, one for each sample, proves nothing."""
        return None


class Head(Generic[AnyOptions]):
    """Which output of a model is the task's answer, and the processing that the model needs for that."""

    takes: ClassVar[str] = "any outputs"
    """What `fits` asks for, in words that complete "The task needs ..."."""
    prepares_pictures: ClassVar[bool] = False
    """Whether `adopt` knows how its models take a picture, so that the picture options only override."""
    reads_classes: ClassVar[bool] = False
    """Whether `adopt` reads the file of --classes itself, in place of one name for each class."""

    def __init__(self, measure: Measure) -> None:
        self.measure = measure

    def fits(self, port: Output, interface: Interface) -> bool:
        """Whether the output can be this task's answer."""
        return True

    def owns(self, port: Output) -> bool:
        """Whether the output is known to be of this task."""
        return port.task == self.measure.key

    def answer(self, interface: Interface) -> Output | None:
        """The first output that is known to be of this task, or else the first that fits."""
        fitting = [port for port in map(after_steps, interface.outputs) if self.fits(port, interface)]
        owned = [port for port in fitting if self.owns(port)]
        return next(iter(owned or fitting), None)

    def class_count(self, port: Output, interface: Interface) -> int | None:
        """0 for a task without classes, and None where the output does not say."""
        return 0

    def fix_shapes(self, model: Model, options: AnyOptions, job: Job) -> None:
        """Fix the input dimensions that are still dynamic, where this task has usual ones."""

    def adopt(self, model: Model, port: Output, options: AnyOptions, job: Job) -> None:
        """Make `port`, one of `model.outputs`, the answer, and add any processing steps. The user named this task."""
        port.task = self.measure.key

    def check_inputs(self, interface: Interface) -> None:
        """Raise for processing steps or ports that do not go with this task."""

    def cut_tail(self, model: Model, job: Job) -> bool:
        """Move the end of the graph into postprocessing, if the job's constraints ask for it. True if it did."""
        return False

    def example_outputs(self, outputs: Tensors, interface: Interface) -> Tensors:
        """For a self-test: the network's raw outputs for a generated input, changed so that they hold an answer."""
        return outputs


class Recognizer:
    """Finds that a model is of this task, where the user does not say."""

    def __init__(self, head: Head[Any]) -> None:
        self.head = head

    def mark(self, model: Model, job: Job, *, is_cut: bool) -> None:
        """Set `task` on the outputs whose measure the graph or its metadata shows. `is_cut` is for --outputs."""

    def recognises(self, interface: Interface) -> bool:
        """Whether the marked outputs make the whole model one of this task."""
        return False

    def likelihood(self, shape: Sequence[Dimension], dtype: str) -> int:
        """How strongly the shape of an output alone suggests this task. 0 is not at all."""
        return 0

    def advice(self, model: Model, interface: Interface) -> str | None:
        """For a model that may be of this task, and is not taken for one: the option to add."""
        return None


class Metric(Generic[Label, Grade, AnyResult]):
    """Accuracy against labels. A grade is the little that has to be kept of each result."""

    name: ClassVar[str]
    """The value of `metric` in JSON."""
    title: ClassVar[str]
    perfect: ClassVar[float] = 1.0
    """The best score: 0 for an error rate. `--max-drop` takes the scores to lie between 0 and 1."""
    counts_samples: ClassVar[bool] = False
    """Whether it is the share of the samples that are right."""
    reads_data_yaml: ClassVar[bool] = False
    """Whether the labels of an Ultralytics data set are its labels."""
    near_chance: ClassVar[float] = 0.2
    """The share of the way from chance to a perfect score, below which a model has hardly used its input."""

    def __init__(self, port: Output, interface: Interface) -> None:
        self.port, self.interface = port, interface

    def for_scoring(self, interface: Interface) -> Interface:
        """The processing steps that the metric's own protocol asks for, such as other thresholds."""
        return interface

    def read_labels(self, path: Path, samples: Sequence[Sample], warn: Warn) -> Mapping[str, Label]:
        """The labels in the file or folder of --labels, by the name of the sample. Bad ones raise `OnnxportError`."""
        raise NotImplementedError

    def grade(self, label: Label, result: AnyResult) -> Grade:
        raise NotImplementedError

    def grade_missed(self, label: Label) -> Grade:
        """The grade of a picture in which an application has found no region."""
        raise NotImplementedError

    def score(self, grades: Mapping[str, Grade]) -> Score:
        """The accuracy over the grades, which are given by the name of the sample."""
        raise NotImplementedError

    def resampling(self, grades: Mapping[str, Grade]) -> Callable[[Array], Array]:
        """A function from counts [draws, samples] to the score of each draw. This one is slow on many samples."""

        def score_of(counts: Array) -> float:
            repeated = zip(grades.items(), counts.astype(int), strict=True)
            return self.score({f"{name} {at}": grade for (name, grade), n in repeated for at in range(n)}).value

        return lambda counts: np.array([score_of(row) for row in counts])

    def group(self, label: Label) -> str | None:
        """Samples of one group are scored against each other, so a selection takes all of them or none."""
        return None


@dataclass(frozen=True)
class Printer:
    """How a generated program prints the answer, which is the first of its results."""

    python: Callable[[list[Array], list[str], list[str]], list[str]]
    """Takes the results, their names and the names of the classes, and gives lines. Its source is copied."""
    c: Path | None = None
    """A file with `struct model_result`, and then what answer.h declares. Without one, C gives plain tensors."""
    score_column: int | None = None
    """For an answer whose rows are sorted by a score. The self-test lets rows with equal scores change places."""
    is_text: bool = False


@dataclass(frozen=True)
class Wrapping:
    """Calls around the whole model. They find it under the name `INFER`, as a function of its only input."""

    output: Output
    inside: list[Call]
    """From that output to what `INFER` returns, in place."""
    calls: list[Call]
    """From the input. The last one gives the answer."""
    steps: Sequence[Step] = ()
    """Those of the calls that the caller must be told about. No port lists them."""

    def answer(self, run: Run, values: Tensors, source: Input) -> Array:
        """Make the calls for a sample. `source` is the model's only input."""

        def infer(given: Array) -> Array:
            result: Array = run_calls(self.inside, run({source.key: given}))[self.output.key]
            return result

        answer: Array = run_calls(self.calls, {source.key: values[source.key], INFER: infer})[self.calls[-1].gives[0]]
        return answer


@dataclass(frozen=True)
class Finder:
    """What the first stage of an application needs of its task, whose answer has a row for each region."""

    form: Literal["boxes", "quadrilaterals"]
    """Rows start with x1, y1, x2, y2, score, class and any landmarks. Or with x and y of four corners, and a score."""
    weights: Callable[[Array, Interface], Array]
    """How much each row counts, up to 1. One near the score threshold comes and goes in any correct build."""

    def boxes(self, rows: Array) -> Array:
        """Return the upright box around each region, as x1, y1, x2, y2."""
        if self.form == "boxes":
            return rows[:, :4]
        corners = rows[:, :8].reshape(-1, 4, 2)
        return np.concatenate([corners.min(1), corners.max(1)], 1)


def _no_wrapping(interface: Interface) -> Wrapping | None:
    return None


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    """What --task takes."""
    head: Head[Any]
    recognizer: Recognizer | None = None
    """Without one, a model has this task only where the user or its source says so."""
    result: type[Result] = Result
    metric: type[Metric[Any, Any, Any]] | None = None
    printer: Printer | None = None
    """Without one, generated programs print the first values of each output."""
    wrapping: Callable[[Interface], Wrapping | None] = _no_wrapping
    """How the task uses the model, where that is more than to run it once."""
    variants: Mapping[DataKind, "Task"] = field(default_factory=dict)
    """Its forms for other kinds of input, such as detection in a point cloud."""
    finder: Finder | None = None
    """With one, it can be the first stage of an application."""
    stage_defaults: Mapping[str, object] = field(default_factory=dict)
    """The options that have another default where it is a stage of an application."""
    gives_embeddings: bool = False
    """Whether its results have `embeddings`, which a gallery can name."""

    @property
    def measure(self) -> Measure:
        return self.head.measure

    @property
    def options(self) -> type[Options]:
        """The class of options that the task's package defines."""
        return declared_options(TASKS[self.name])

    def for_interface(self, interface: Interface) -> "Task":
        """The form of this task that takes that kind of input."""
        return self.variants.get(interface.inputs[0].kind, self) if interface.inputs else self

    def answer_port(self, interface: Interface) -> Output | None:
        """The output that holds the answer, which is also what a metric scores."""
        return self.head.answer(interface)

    def predict(self, name: str, run: Run, values: Tensors, interface: Interface) -> Result:
        """The result for the sample with this `name` and these `values`."""
        return self.result.predict(name, run, values, interface, self.answer_port(interface))

    def answer(self, run: Run, values: Tensors, interface: Interface) -> Array:
        """The answer for one sample as one array, which is the first result of a generated program."""
        if wrapping := self.wrapping(interface):
            return wrapping.answer(run, values, interface.inputs[0])
        results = with_labels(run(values), interface, values)
        port = self.answer_port(interface) or interface.outputs[0]
        return results[interface.answer_key or (port.labels_key if port.label_steps else port.key)]


def class_title(label: float, classes: list[str]) -> str:
    """The name of a class, or else its number. For a `Printer`."""
    return str(classes[int(label)]) if 0 <= label < len(classes) else f"#{int(label)}"
