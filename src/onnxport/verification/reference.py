"""Running a reference on its samples before any candidate is built, and correcting output shapes from its results."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import overload

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.manifest import STORED_ANSWERS, WHOLE_MODEL
from onnxport.core.model import MAIN, Model, ModelKind, shape_of
from onnxport.core.running import Reference, Run, Sample
from onnxport.data.cache import TensorCache
from onnxport.data.generated import MIN_SAMPLES
from onnxport.errors import OnnxportError, RunError
from onnxport.passes.precision.formats import half_outputs
from onnxport.processing import Array, Key, Tensors
from onnxport.program.answers import with_labels
from onnxport.program.ports import Dimension, shape_text
from onnxport.verification.accuracy import Grades, GroundTruth, with_cached_outputs
from onnxport.verification.comparator import Comparator
from onnxport.verification.criteria import Tolerances, output_criterion
from onnxport.verification.ranked.source import SourceRankings

_GIVE_SAMPLES = (
    "Give real inputs with --samples (an .npz holds one array per input, and a streaming model takes recordings), "
    "or fix dynamic dimensions with --shape."
)
Outputs = Mapping[Key, Array]


@dataclass(frozen=True)
class Expected:
    """The samples of one reference, each with what the reference made of it."""

    reference: Reference
    samples: list[Sample]
    outputs: list[Outputs]
    grades: Grades = field(default_factory=dict)


def with_graph_facts(reference: Reference, job: Job) -> Reference:
    """Return the reference with what its graph says about how its outputs must be compared."""
    if reference.graph is None:
        return reference
    if reference.graph.stream:  # A ranking is measured in one run of the graph.
        return replace(reference, half_outputs=half_outputs(reference.graph))
    rankings = SourceRankings(reference.graph, job)
    mixes_rows = reference.interface.answer_key is not None and rankings.mixes_rows
    return replace(reference, half_outputs=half_outputs(reference.graph), rankings=rankings, mixes_rows=mixes_rows)


class OneOutput(Sequence[Array]):
    """One output for every sample, each fetched only when it is asked for."""

    def __init__(self, outputs: Sequence[Outputs], name: Key) -> None:
        self._outputs, self._name = outputs, name

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> "OneOutput": ...
    def __getitem__(self, index: int | slice) -> "Array | OneOutput":
        if isinstance(index, slice):
            return OneOutput(self._outputs[index], self._name)
        return self._outputs[index][self._name]

    def __len__(self) -> int:
        return len(self._outputs)


def run_reference(
    reference: Reference,
    output_cache: TensorCache,
    truth: GroundTruth | None,
    tolerance: float | None,
    job: Job,
    *,
    may_refuse: bool = False,
) -> Expected:
    """Run the reference on its samples. Those on which its own rounding comes near `tolerance` are left out.

    With `may_refuse`, so are those that the source does not run on, without a word.
    """
    samples = reference.samples()
    interface = reference.interface
    if reference.runner is None:
        return Expected(reference, samples, [])
    kept: list[tuple[Sample, Outputs]] = []
    refused: list[tuple[Sample, RunError]] = []
    nudged: dict[int, Outputs] = {}
    grades: Grades = {}

    def answer(run: Run, sample: Sample) -> tuple[Tensors, Tensors | None, Grades] | RunError:
        values = sample.values
        try:
            outputs = run(values)
            graded = truth.grades(sample, values, with_cached_outputs(run, values, outputs), interface) if truth else {}
            after_nudge = None if sample.nudged is None else with_labels(run(sample.nudged), interface, values)
            return with_labels(outputs, interface, values), after_nudge, graded
        except RunError as error:
            return error

    def keep(sample: Sample, found: tuple[Tensors, Tensors | None, Grades] | RunError) -> None:
        if isinstance(found, RunError):
            refused.append((sample, found))
            return
        outputs, after_nudge, graded = found
        if after_nudge is not None:
            nudged[len(kept)] = output_cache.keep(after_nudge)
        kept.append((sample, output_cache.keep(outputs)))
        grades.update(graded)

    try:
        runtime = reference.runner.runtime
        doing = f"Running {runtime}" if reference.is_bundle else f"Running the source in {runtime}"
        doing = f"Reading {runtime}" if runtime == STORED_ANSWERS else doing
        with closing(reference.runner.each(doing, answer, samples)) as answers:
            for sample in samples:
                keep(sample, next(answers))
    except RunError as error:
        raise OnnxportError(
            f"The source cannot serve as the reference. {error.message}",
            error.hint or "Fix the model, or export it unchecked with --no-verify.",
        ) from None
    if not may_refuse:
        _report_refused(refused, len(samples), job)
    unstable = _unstable(reference, [outputs for _, outputs in kept], nudged, tolerance)
    kept = [pair for index, pair in enumerate(kept) if index not in unstable]
    return Expected(reference, [sample for sample, _ in kept], [outputs for _, outputs in kept], grades)


def with_more_samples(
    expected: Expected, samples: list[Sample], output_cache: TensorCache, tolerance: float | None, job: Job
) -> Expected:
    """Run the reference on further generated samples. A few earlier ones come first, to give each output its scale."""
    usual = sorted(expected.samples, key=lambda sample: sample.extreme)[:MIN_SAMPLES]
    reference = replace(expected.reference, samples=lambda: usual + samples)
    return run_reference(reference, output_cache, None, tolerance, job, may_refuse=True)


def _report_refused(refused: list[tuple[Sample, RunError]], total: int, job: Job) -> None:
    """Raise if the source refused a user's sample, or too many of `total` generated ones. Otherwise warn."""
    for sample, error in refused:
        if not sample.generated:
            raise OnnxportError(
                f"The source does not run on the sample {sample.name}. {error.message}",
                "Give samples that the model accepts.",
            )
    if refused and (len(refused) == total or (not job.data.samples and 2 * len(refused) >= total)):
        raise OnnxportError(f"The source does not run on generated inputs. {refused[0][1].message}", _GIVE_SAMPLES)
    if refused:
        job.warn(f"Inputs that the source cannot run were left out: {'; '.join(sample.name for sample, _ in refused)}.")


def _unstable(
    reference: Reference, outputs: list[Outputs], nudged: dict[int, Outputs], tolerance: float | None
) -> set[int]:
    """Return the positions of the samples on which the source disagrees with itself after a tiny nudge."""
    if not nudged:
        return set()
    strict = Tolerances(tolerance=Tolerances(tolerance=tolerance).limits.relative_l2 / 10)
    unstable = set()
    for name in outputs[0].keys() - {reference.interface.answer_key}:
        criterion = output_criterion(name, outputs[0][name], strict, reference.interface.measures.get(name))
        comparator = Comparator(criterion, OneOutput(outputs, name))
        unstable |= {index for index, others in nudged.items() if comparator.compare(index, "", others[name])}
    return unstable


def correct_output_shapes(model: Model, expected: Sequence[Expected], job: Job) -> None:
    """Correct the output shapes that the graph declares and the reference's outputs contradict.

    Exporters often write the size that they traced. Call this before the build, so that both the file and the manifest
    get the shapes.
    """
    answers = next((each.outputs for each in expected if each.reference.part == WHOLE_MODEL), None)
    if not answers or model.kind != ModelKind.DENSE or MAIN not in model.graphs or model.stream:
        return
    graph = model.onnx.graph
    changes = []
    is_static = all(value.shape is not None and None not in _fixed_sizes(value) for value in graph.inputs)
    keys = {port.name: port.key for port in model.outputs if not port.score_steps and port.key in answers[0]}
    for value in graph.outputs:
        declared = shape_of(value)
        if value.name not in keys or declared is None or not isinstance(value.type, ir.TensorType):
            continue
        seen = {answer[keys[value.name]].shape for answer in answers}
        if value.producer() and (shape := _corrected_shape(declared, seen, is_static=is_static)) != declared:
            value.shape = ir.Shape(shape)
            changes.append(f"{value.name}: {shape_text(declared)} to {shape_text(shape)}")
    if changes:
        job.record("output-shapes", "; ".join(changes))


def _fixed_sizes(value: ir.Value) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape_of(value) or []]


def _corrected_shape(declared: list[Dimension], seen: set[tuple[int, ...]], *, is_static: bool) -> list[Dimension]:
    """Return the declared shape, changed to fit the shapes that were `seen`.

    Unless the inputs are static, a size that all samples share may still follow a dynamic dimension.
    """
    if len({len(shape) for shape in seen}) > 1:
        return declared  # ONNX has no valid way to declare a dynamic rank.
    axes = [set(sizes) for sizes in zip(*seen, strict=True)]
    found: list[Dimension] = [min(sizes) if is_static and len(sizes) == 1 else None for sizes in axes]
    if len(declared) != len(found):
        return found
    return [
        new if isinstance(old, int) and sizes != {old} else old
        for old, new, sizes in zip(declared, found, axes, strict=True)
    ]
