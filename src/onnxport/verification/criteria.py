"""What each output of a build must meet. All of it is decided here, before the build runs.

The comparators only measure outputs against a `Criterion`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from onnxport.core.manifest import END_TO_END, STEP, Limits, Manifest
from onnxport.core.running import Candidate, HalfFormat, Reference, Requirement
from onnxport.core.source import TaskChoice
from onnxport.errors import OnnxportError
from onnxport.options import Options
from onnxport.options.dense import AnyTaskOptions
from onnxport.options.general import AUTO, ExportOptions
from onnxport.precision import Precision
from onnxport.processing import Array, Derived, Key, Role
from onnxport.program.ports import shape_text
from onnxport.tasks import FALLBACK, find_task, likely_tasks, task_with_measure
from onnxport.tasks.choice import task_of_interface
from onnxport.tasks.parts import DEFAULT_THRESHOLD, Measure

_RELATIVE_L2 = {Precision.FP32: 1e-4, Precision.FP16: 1e-2}
_IN_BF16 = 8e-2
"""The limit for a source in bf16, which has three bits fewer than fp16."""
_LOST_CHANNEL = 0.5
_BEYOND_THE_WEIGHTS = 3
"""A build rounds the tensors between the layers too, and rounds fused weights in its own way."""
_WIDEST = 5
"""A model that is more sensitive than this many times the limit does not suit fp16."""

MeasureFunction = Callable[..., Any]


@dataclass(frozen=True)
class Tolerances:
    """What decides the limits on the error of a tensor."""

    precision: Precision = Precision.FP32
    tolerance: float | None = None
    """The user's own limit for the relative L2 error."""
    threshold: float | None = None
    """The lowest mean agreement that passes. With one, the limits only catch what a task's measure cannot see."""
    source_format: HalfFormat | None = None
    """The format that the source computes the output in, where that is not fp32."""

    def computed_in(self, source_format: HalfFormat | None) -> Self:
        """Return the tolerances for an output that the source computes in 16 bits, which no build can match more
        closely.
        """
        if source_format is None:
            return self
        precision = Precision.FP16 if self.precision is Precision.FP32 else self.precision
        return replace(self, precision=precision, source_format=source_format)

    @property
    def has_threshold(self) -> bool:
        return self.threshold is not None

    @property
    def limits(self) -> Limits:
        if self.threshold is not None:
            # Three times the error of two embeddings whose cosine is just the threshold.
            limit = self.tolerance or round(min(max(0.25, 3 * math.sqrt(2 * (1 - self.threshold))), 0.9), 2)
            return Limits(relative_l2=limit, worst_element=2.0, worst_channel=max(limit, _LOST_CHANNEL))
        limit = self.tolerance or (_IN_BF16 if self.source_format == "bf16" else _RELATIVE_L2[self.precision])
        local = min(float(f"{10 * limit:.6g}"), max(limit, _LOST_CHANNEL))
        return Limits(relative_l2=limit, worst_element=local, worst_channel=local)


def widened(limits: Limits, by_weights: float) -> Limits:
    """Return the limits of fp16 for a sample whose answer moves by `by_weights` when the weights are rounded."""
    limit = min(_BEYOND_THE_WEIGHTS * by_weights, _WIDEST * limits.relative_l2)
    return Tolerances(tolerance=float(f"{limit:.2g}")).limits if limit > limits.relative_l2 else limits


def tolerance_of(manifest: Manifest) -> float | None:
    """Return the tolerance that an export was given, or the limit that it measured for a model sensitive to fp16."""
    options = manifest.options
    if options.get("tolerance") or options.keys() & {"min_agreement", "max_drop"} or options.get("precision") == AUTO:
        return options.get("tolerance")
    limits = [check.limits.relative_l2 for check in manifest.checks if check.precision is Precision.FP16]
    return max((limit for limit in limits if _RELATIVE_L2[Precision.FP16] < limit < _IN_BF16), default=None)


def default_threshold(task: TaskChoice | None) -> float:
    """Return the task's threshold. A guessed task has it only if its agreement counts changed answers."""
    measure = find_task(task.name if task else FALLBACK).measure
    return DEFAULT_THRESHOLD if task and task.assumed and not measure.answers_decide else measure.default_threshold


@dataclass(frozen=True)
class Acceptance:
    """What the user asks of a build, with the task's defaults filled in."""

    tolerance: float | None = None
    threshold: float = DEFAULT_THRESHOLD
    """The lowest mean agreement that passes, for a build that is compared by its answers."""
    is_default: bool = False
    """Whether the threshold is the task's. It is then only for the answer, and other outputs have a higher one."""
    fp16_has_threshold: bool = False
    """Integer formats always have one. fp16 is otherwise held to the limits of rounding."""
    max_drop: float | None = None
    min_accuracy: float | None = None
    by_accuracy: bool = False
    """Whether accuracy against labels decides on the task's answer, in place of the threshold."""
    choosing_for: int | None = None
    """Set while builds are compared before the test: the number of test samples."""
    measure: str | MeasureFunction | None = None
    """The user's choice, for every output of floats."""
    has_samples: bool = False
    has_shape: bool = False
    has_normalization: bool = False
    """These three say what the user stated, and so which mistakes are worth looking for or mentioning."""

    @classmethod
    def of(cls, options: Options, task: TaskChoice | None) -> Self:
        """Read it from all the options of a command."""
        asked, stated = options.select(ExportOptions), options.select(AnyTaskOptions)
        return cls(
            tolerance=asked.tolerance,
            threshold=asked.min_agreement or default_threshold(task),
            is_default=asked.min_agreement is None,
            fp16_has_threshold=asked.asks_for_threshold,
            max_drop=asked.max_drop,
            min_accuracy=asked.min_accuracy,
            by_accuracy=asked.max_drop is not None and asked.min_agreement is None,
            measure=asked.measure,
            has_samples=bool(asked.samples),
            has_shape=bool(stated.shape),
            has_normalization=bool(stated.mean or stated.std),
        )

    @property
    def needs_labels(self) -> bool:
        return self.max_drop is not None or self.min_accuracy is not None

    def threshold_for(self, precision: Precision) -> float | None:
        """Return the threshold for a build in this format, or None if it is held to the limits of rounding."""
        if precision.is_quantized or (precision is Precision.FP16 and self.fp16_has_threshold):
            return self.threshold
        return None

    def tolerances(self, precision: Precision, reference: Reference | None = None) -> Tolerances:
        """Return the tolerances for a build in this format, against this reference."""
        threshold = self.threshold_for(precision)
        if reference and reference.mixes_rows and self.tolerance is None:
            # In 16 bits, rounding picks other queries in a detector like RT-DETR. Only its boxes can be compared then.
            is_half = precision is Precision.FP16 or bool(reference.half_outputs)
            if is_half:
                threshold = self.threshold
        return Tolerances(precision, self.tolerance, threshold)

    def must_agree(self, candidate: Candidate) -> bool:
        """Whether a difference in this candidate's answers fails the export."""
        if candidate.requirement is Requirement.MEETS_THRESHOLD:
            return self.has_samples and self.threshold_for(candidate.precision) is not None
        return candidate.requirement is Requirement.AGREES


def with_threshold_of(manifest: Manifest | None, options: Options) -> Options:
    """Return the options with the threshold and the measure that a bundle was made under, unless they name others."""
    if manifest is None or manifest.budget is None:
        return options
    by_agreement = any(output.min_agreement for check in manifest.checks for output in check.outputs)
    if not by_agreement and manifest.budget.max_drop is None:
        return options
    measure = manifest.options.get("measure")
    recorded = {
        "min_agreement": manifest.budget.min_agreement,
        "measure": measure if task_with_measure(measure) else None,  # A Python function is known by its name only.
    }
    return options.parse(recorded | options.given())


@dataclass(frozen=True)
class Criterion:
    """What one output must meet in one check."""

    key: Key
    tolerances: Tolerances
    measure: Measure
    function: MeasureFunction | None = None
    """The user's own measure, which takes the place of `measure`."""
    min_agreement: float | None = None
    """The threshold of this output. None where only the limits hold, or where accuracy decides."""
    limits_decide: bool = True
    """False where the task's answers make the error of the tensor irrelevant."""
    checks_channels: bool = True
    """Whether each channel must be within its limit too."""
    is_assumed: bool = False
    """Whether the measure is a guess from the shape of the output."""
    alternatives: Mapping[str, Measure] = field(default_factory=dict)
    """For a guess: the measures of the other tasks that fit the shape, by task. They are only reported."""
    may_be_constant: bool = False
    """Whether the output may be the same for every input. Otherwise that makes it `inconclusive`."""
    choosing_for: int | None = None
    """As in `Acceptance`."""

    @property
    def usual_threshold(self) -> float:
        """The default of the task that has this measure. A build below it has lost much accuracy."""
        return (task_with_measure(self.measure.key) or find_task(FALLBACK)).measure.default_threshold

    @property
    def limits(self) -> Limits:
        return self.tolerances.limits

    @property
    def compares_numbers(self) -> bool:
        """Whether it has no answer other than the values of the tensor."""
        return self.measure is find_task(FALLBACK).measure and self.function is None


def criteria_for(
    acceptance: Acceptance,
    candidate: Candidate,
    reference: Reference,
    task: TaskChoice | None,
    example: Mapping[Key, Array],
) -> list[Criterion]:
    """Return a criterion for each result that is compared. `example` holds the reference's results for one sample."""
    tolerances = acceptance.tolerances(candidate.precision, reference)
    interface = reference.interface
    decoded = interface.answer_key
    if decoded and tolerances.has_threshold:  # The decoded answer then decides alone.
        return [_decoded_criterion(decoded, tolerances, acceptance, reference)]

    measures = interface.measures | candidate.interface.measures
    answer_keys, answers_decide = _answer_of(task, candidate)
    criteria = []
    for key in example:
        if key == decoded:
            continue
        own = tolerances.computed_in(reference.half_outputs.get(_output_of(key)))
        if own.has_threshold and acceptance.is_default and (key not in answer_keys or (task and task.assumed)):
            own = replace(own, threshold=DEFAULT_THRESHOLD)
        if decoded or _leads_to_the_answer(key, example, candidate):
            criterion = _intermediate_criterion(key, example[key], own, measures.get(key))
        else:
            criterion = output_criterion(key, example[key], own, measures.get(key), acceptance.measure)
        if candidate.part == STEP and candidate.precision is not Precision.FP32:
            # An NPU's tanh is coarse for a small cell of the state. The whole sequence shows whether that matters.
            criterion = replace(criterion, checks_channels=False)
        if key in answer_keys and criterion.min_agreement is not None:
            criterion = replace(criterion, min_agreement=None if acceptance.by_accuracy else tolerances.threshold)
        if key in answer_keys and answers_decide and own.has_threshold:
            criterion = replace(criterion, limits_decide=bool(acceptance.measure or acceptance.tolerance))
        criteria.append(replace(criterion, choosing_for=acceptance.choosing_for))
    if decoded:
        criteria.append(_decoded_criterion(decoded, tolerances, acceptance, reference))
    return _with_constants_allowed(criteria, reference)


def output_criterion(
    key: Key,
    example: Array,
    tolerances: Tolerances,
    stated: str | None = None,
    chosen: str | MeasureFunction | None = None,
) -> Criterion:
    """Return the criterion for an output that is an answer.

    `example` is the reference's value for one sample, `stated` the key of its port's measure, and `chosen` the user's
    choice of measure.
    """
    if example.dtype.kind != "f":
        chosen = None
    if isinstance(chosen, str):
        stated = _usable(chosen, example)
    guesses = [] if stated or chosen else likely_tasks(example.shape, example.dtype.name)
    task = guesses[0] if guesses else task_with_measure(stated) or find_task(FALLBACK)
    return Criterion(
        key,
        _for_type_of(example, tolerances),
        task.measure,
        function=chosen if callable(chosen) else None,
        min_agreement=tolerances.threshold,
        # Under a threshold, a task says whether small channels matter. A guess at the task cannot.
        checks_channels=not tolerances.has_threshold or bool(guesses) or task.name == FALLBACK,
        is_assumed=bool(guesses),
        alternatives={other.name: other.measure for other in guesses[1:]},
    )


def _intermediate_criterion(key: Key, example: Array, tolerances: Tolerances, stated: str | None) -> Criterion:
    """Return the criterion for a tensor on the way to the answer. Only the limits hold here, and no threshold."""
    task = task_with_measure(stated) or find_task(FALLBACK)
    return Criterion(key, _for_type_of(example, tolerances), task.measure, checks_channels=not tolerances.has_threshold)


def _decoded_criterion(key: Derived, tolerances: Tolerances, acceptance: Acceptance, reference: Reference) -> Criterion:
    task = find_task(task_of_interface(reference.interface).name).for_interface(reference.interface)
    return Criterion(
        key,
        tolerances.computed_in(reference.coarsest_format),
        task.measure,
        min_agreement=None if acceptance.by_accuracy else tolerances.threshold,
        limits_decide=not tolerances.has_threshold,
        choosing_for=acceptance.choosing_for,
    )


def _answer_of(choice: TaskChoice | None, candidate: Candidate) -> tuple[set[Key], bool]:
    """Return the keys of the task's answer, and whether it is certain enough to decide without the limits."""
    if choice is None or choice.name == FALLBACK or candidate.part not in END_TO_END:
        return set(), False
    task = find_task(choice.name)
    port = task.head.answer(candidate.interface)
    if port is None:
        return set(), False
    return {port.key, port.labels_key}, task.measure.answers_decide and task.head.owns(port) and not choice.assumed


def _leads_to_the_answer(key: Key, results: Mapping[Key, Array], candidate: Candidate) -> bool:
    if candidate.part not in END_TO_END:
        return True
    if isinstance(key, Derived):
        return key.role is Role.SCORES
    return Derived(Role.LABELS, key) in results


def _output_of(key: Key) -> str:
    return key.source if isinstance(key, Derived) else key


def _for_type_of(example: Array, tolerances: Tolerances) -> Tolerances:
    """Widen the tolerances for an output in float16, which cannot be closer than its own type."""
    if tolerances.precision is Precision.FP32 and example.dtype.kind == "f" and example.itemsize < 4:
        return tolerances.computed_in("fp16")
    return tolerances


def _with_constants_allowed(criteria: list[Criterion], reference: Reference) -> list[Criterion]:
    """Allow the outputs that are constant by construction, if another one shows that the model follows its input."""

    def is_fixed(key: Key) -> bool:
        # The scores show whether the output follows the input, so their labels may well be all background.
        return key.role is Role.LABELS if isinstance(key, Derived) else key in reference.fixed_outputs

    if all(is_fixed(criterion.key) for criterion in criteria):
        return criteria
    return [replace(criterion, may_be_constant=is_fixed(criterion.key)) for criterion in criteria]


def _usable(measure: str, output: Array) -> str:
    """Return `measure`, or raise if it does not fit the output."""
    task = task_with_measure(measure)
    if task is None or output.ndim < task.measure.min_axes:
        raise OnnxportError(
            f"--measure {measure} does not fit an output of shape {shape_text(output.shape)}.", "Choose another."
        )
    return measure
