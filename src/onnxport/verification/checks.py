"""Running the candidates after the reference, one after the other, and recording the checks."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from onnxport.core.accuracy import Accuracy
from onnxport.core.job import Job
from onnxport.core.manifest import (
    END_TO_END,
    WHOLE_MODEL,
    Check,
    OutputMetrics,
    Transcript,
    Verdict,
    VerificationResult,
    worst,
)
from onnxport.core.running import Candidate, Reference, Requirement, Run, Runner, Sample, SampleResult
from onnxport.core.source import ImportedModel, TaskChoice
from onnxport.data.cache import TensorCache
from onnxport.errors import RunError
from onnxport.precision import Precision
from onnxport.processing import Key, Tensors
from onnxport.program.answers import with_labels
from onnxport.program.ports import Interface
from onnxport.verification.accuracy import Grades, GroundTruth, judge_chance, judge_drop, remembering
from onnxport.verification.answers import AnswerComparator
from onnxport.verification.comparator import Comparator
from onnxport.verification.criteria import Acceptance, criteria_for
from onnxport.verification.emptiness import ALL_ZERO, BELOW_THE_ERROR, CONSTANT, is_text
from onnxport.verification.preparation import better_preparation, near_chance_warning, preparation_with_more_boxes
from onnxport.verification.ranked.rows import compare_ranked
from onnxport.verification.reference import Expected, OneOutput, Outputs, run_reference, with_graph_facts
from onnxport.verification.rounding import RoundingTolerance, SourceRounding

_MOST_KEPT_RESULTS, _KEPT_BYTES = 12, 1 << 26
_MOST_CLASSES_IN_A_MANIFEST = 50
_FIRST_SAMPLES, _MANY_SAMPLES = 2, 16
Comparators = dict[Key, Comparator | AnswerComparator]


class CannotPass(Exception):
    """A check was given up before its last sample."""


class Verifier:
    """The references run once, when their outputs are first needed."""

    def __init__(
        self,
        references: Sequence[Reference],
        acceptance: Acceptance,
        job: Job,
        task: TaskChoice | None = None,
        truth: GroundTruth | None = None,
    ) -> None:
        self._references = [replace(with_graph_facts(each, job), samples=cache(each.samples)) for each in references]
        self.acceptance = acceptance
        self._job, self._task, self._truth = job, task, truth
        self.logs: list[Path] = []
        """The logs of the runtimes that failed."""
        self.results: list[SampleResult] = []

    @cached_property
    def expected(self) -> list[Expected]:
        truth, job, outputs = self._truth, self._job, TensorCache(self._job.scratch)
        found = [
            run_reference(each, outputs, truth if each.part in END_TO_END else None, self.acceptance.tolerance, job)
            for each in self._references
        ]
        for each in found:
            runner, interface = each.reference.runner, each.reference.interface
            if each.grades and runner:
                self._check_preparation(each.grades, runner, interface, each.samples)
            elif runner and each.reference.part == WHOLE_MODEL and (key := interface.answer_key) and self._guesses:
                real = [at for at, sample in enumerate(each.samples) if sample.file and not sample.generated]
                answers, samples = [each.outputs[at][key] for at in real], [each.samples[at] for at in real]
                if better := preparation_with_more_boxes(answers, runner, interface, samples):
                    job.doubt(better)
        return found

    @property
    def _guesses(self) -> bool:
        """Whether the user has left the preparation of pictures to us, for a model whose task is known."""
        return self._task is not None and not self.acceptance.has_normalization

    def _check_preparation(self, grades: Grades, runner: Runner, interface: Interface, samples: list[Sample]) -> None:
        truth = self._truth
        assert truth is not None
        if better := better_preparation(truth, grades, runner, interface, samples):
            self._job.doubt(better)
        elif truth.is_near_chance(score := truth.score(grades)):
            self._job.warn(near_chance_warning(truth, score))

    def before_a_build(self) -> list[Expected]:
        """What shows bad samples and the real output shapes. A compiler need not wait for more than a few."""
        whole = next((each for each in self._references if each.part == WHOLE_MODEL), None)
        real = [sample for sample in whole.samples() if not sample.generated] if whole else []
        if not self._job.constraints.static_shapes or whole is None or len(real) <= _MANY_SAMPLES:
            return self.expected
        first = replace(whole, samples=lambda: real[:_FIRST_SAMPLES])
        return [run_reference(first, TensorCache(self._job.scratch), None, self.acceptance.tolerance, self._job)]

    def judge(
        self, candidates: Sequence[Candidate], main_file: str | None = None, *, give_up: bool = False
    ) -> VerificationResult:
        """With labels, the accuracy is that of `main_file`. `give_up` raises `CannotPass` once a threshold is lost."""
        self.results = []
        checks: list[Check] = []
        verdicts: list[tuple[Verdict, str]] = []
        accuracy = None
        # One that may be given up goes first, which spares the check of the float file beside it.
        order = sorted(candidates, key=lambda candidate: give_up and candidate.precision is Precision.FP32)
        for candidate in order:
            matching = [expected for expected in self.expected if expected.reference.part == candidate.part]
            if not matching and self.acceptance.must_agree(candidate):
                verdicts.append(("unchecked", f"Nothing could be compared with {candidate.file}."))
            for expected in matching:
                is_scored = candidate.file == main_file and candidate.part in END_TO_END and accuracy is None
                grades: Grades | None = {} if self._truth and is_scored else None
                if candidate.max_samples and any(verdict == "failed" for verdict, _ in verdicts):
                    continue  # It would take long, and could not change the verdict.
                checks.append(check := self._check_enough(candidate, expected, grades, give_up))
                if check.decisive:
                    verdicts.append((check.verdict, check.reason or ""))
                if grades is not None and check.outputs:
                    accuracy, verdict = self._accuracy(candidate, expected, grades)
                    verdicts += filter(None, [verdict])
        places = [(each.file, each.runner.runtime, each.part) for each in candidates]
        checks.sort(key=lambda check: places.index((check.file, check.runtime, check.subject)))
        self.results.sort(key=lambda result: places.index((result.file, result.runtime, result.part)))
        for check in checks:
            if not check.decisive and check.verdict == "failed" and all(v != "failed" for v, _ in verdicts):
                self._job.warn(f"This does not change the verdict: {check.reason} {check.note}".strip())
        overall = worst(each for each, _ in verdicts)
        reason = next((reason for each, reason in verdicts if each == overall), "Nothing was compared.")
        return VerificationResult(
            verdict=overall, reason=reason or None, accuracy=accuracy, checks=checks, warnings=self._job.warnings
        )

    def _check_enough(self, candidate: Candidate, expected: Expected, grades: Grades | None, give_up: bool) -> Check:
        """A slow runtime takes some of the samples, unless it is scored against labels or those leave a doubt."""
        fair, most = self._fair(candidate, expected), candidate.max_samples
        if most and most < len(fair) and grades is None:
            shown, some = len(self.results), [fair[index * len(fair) // most] for index in range(most)]
            check = self.check(candidate, expected, only=some)
            # A threshold is a mean over all the samples, which a few of them need not meet.
            has_threshold = check.outputs and self.acceptance.threshold_for(candidate.precision)
            if check.verdict != "inconclusive" and not (check.verdict == "failed" and has_threshold):
                self._job.warn(
                    f"{candidate.file} ran on {most} of the {len(fair)} samples, because {candidate.runner.runtime} "
                    "is slow. `onnxport verify SOURCE BUNDLE --samples PATH` runs it on all of them."
                )
                return check
            del self.results[shown:]
        return self.check(candidate, expected, grades, give_up=give_up)

    def _fair(self, candidate: Candidate, expected: Expected) -> list[int]:
        ports, halves = expected.reference.interface.outputs, expected.reference.half_outputs
        in_fp32 = candidate.precision is Precision.FP32 and not (halves and all(port.key in halves for port in ports))
        fair = [i for i, sample in enumerate(expected.samples) if in_fp32 or not sample.extreme]
        real = [i for i in fair if not expected.samples[i].generated]
        # A threshold is a promise about real inputs, which are all that calibration has seen.
        budget = self.acceptance.tolerances(candidate.precision, expected.reference).threshold
        return real if len(real) > 1 and budget else fair

    def check(
        self,
        candidate: Candidate,
        expected: Expected,
        grades: Grades | None = None,
        *,
        give_up: bool = False,
        only: list[int] | None = None,
    ) -> Check:
        """`grades` is filled with those of the candidate. `only` picks samples by their position."""
        fair = only or self._fair(candidate, expected)
        samples, reference = [expected.samples[i] for i in fair], expected.reference
        check = Check(
            subject=candidate.part,
            file=candidate.file,
            runtime=candidate.runner.runtime,
            reference=reference.runner.runtime if reference.runner else None,
            against_baseline=reference.is_baseline,
            precision=candidate.precision,
            verdict="unchecked",
            decisive=self.acceptance.must_agree(candidate),
            note=candidate.note,
            samples=[sample.name for sample in samples],
            limits=self.acceptance.tolerances(candidate.precision, reference).limits,
        )
        where = f"{candidate.file} in {candidate.runner.runtime}"
        try:
            with closing(self._outputs(candidate, reference, samples, grades)) as actual:
                if reference.runner and samples:
                    wanted, may_end = [expected.outputs[i] for i in fair], give_up and check.decisive
                    check.outputs = self._compare(candidate, reference, samples, wanted, actual, check, may_end)
                    self._conclude(check, where)
                else:
                    check.outputs = _transcripts(samples, actual)
                    check.reason = f"{where} was not compared with the source."
        except RunError as error:
            self.logs += [error.log] if error.log else []
            check.verdict, check.reason = "failed", f"{where}: {error.message} {error.hint}".strip()
            check.decisive = candidate.requirement is not Requirement.NOTHING
        return check

    def _outputs(
        self, candidate: Candidate, reference: Reference, samples: list[Sample], grades: Grades | None
    ) -> Generator[Tensors, None, None]:
        def answer(run: Run, sample: Sample) -> tuple[Tensors, Grades]:
            values, graded = sample.values, {}
            outputs = run(values)
            if self._truth and grades is not None:
                _require_outputs(outputs, reference.interface)
                graded = self._truth.grades(sample, values, remembering(run, values, outputs), candidate.interface)
            return with_labels(with_labels(outputs, candidate.interface, values), reference.interface, values), graded

        def note_grades(found: tuple[Tensors, Grades]) -> Tensors:
            if grades is not None:
                grades.update(found[1])
            return found[0]

        doing = f"Running {candidate.file} in {candidate.runner.runtime}"
        with closing(candidate.runner.each(doing, answer, samples)) as answers:
            yield from map(note_grades, answers)

    def _compare(
        self,
        candidate: Candidate,
        reference: Reference,
        samples: list[Sample],
        expected: list[Outputs],
        actual: Iterator[Tensors],
        check: Check,
        give_up: bool,
    ) -> list[OutputMetrics]:
        comparators, answer = self._comparators(candidate, reference, expected), reference.interface.answer_key
        room, failed, where = _KEPT_BYTES, False, (candidate.part, candidate.file, candidate.runner.runtime)
        rounding = SourceRounding(reference.graph, check.limits, self._job)
        for index, sample in enumerate(samples):
            outputs, rounding_tolerance = next(actual), rounding.rounding_tolerance(sample)
            problems = _compare_sample(
                comparators, reference, index, sample, expected[index], outputs, rounding_tolerance
            )
            if give_up and any(isinstance(each, Comparator) and each.cannot_pass() for each in comparators.values()):
                raise CannotPass(f"Stopped after {index + 1} of {len(samples)} samples: it cannot meet the threshold.")
            room -= sum(array.nbytes for array in outputs.values())
            first_failure, failed = any(problems) and not failed, failed or any(problems)
            if index == 0 or first_failure or (index < _MOST_KEPT_RESULTS and room > 0):
                self.results.append(SampleResult(*where, sample, dict(expected[index]), outputs, any(problems)))
            elif answer and answer in outputs:  # It is small, and only all of them show which samples are the worst.
                wanted: Tensors = {answer: expected[index][answer]}
                given: Tensors = {answer: outputs[answer]}
                self.results.append(SampleResult(*where, sample, wanted, given, any(problems)))
            del outputs  # It would stay in memory through the next run.
        for judge in (judge for judge in comparators.values() if isinstance(judge, Comparator)):
            check.limits = max(check.limits, judge.widest_limits, key=lambda limits: limits.relative_l2)
            for allowance in judge.allowances():
                self._job.warn(allowance)
        metrics = {key: judge.conclude() for key, judge in comparators.items()}
        if answer:
            _judge_together(metrics, answer)
        return list(metrics.values())

    def _comparators(self, candidate: Candidate, reference: Reference, expected: list[Outputs]) -> Comparators:
        comparators: Comparators = {}
        for criterion in criteria_for(self.acceptance, candidate, reference, self._task, expected[0]):
            if criterion.key == reference.interface.answer_key:
                comparators[criterion.key] = AnswerComparator(criterion, expected, reference.interface)
            else:
                comparators[criterion.key] = Comparator(criterion, OneOutput(expected, criterion.key))
        return comparators

    def _conclude(self, check: Check, where: str) -> None:
        check.verdict = worst(output.verdict for output in check.outputs)
        culprit = next(output for output in check.outputs if output.verdict == check.verdict)
        if check.verdict == "failed":
            other = "the fp32 build" if check.against_baseline else "the source"
            check.reason = f"{where} disagrees with {other} in output {culprit.output!r}: {culprit.reason}."
            if check.precision is not Precision.FP32 and not self.acceptance.has_samples:
                check.reason += " Generated inputs are a hard test of fp16 and int8, so try real ones with --samples."
        elif check.verdict == "inconclusive":
            next_step = "other" if self.acceptance.has_samples else "real"
            check.reason = (
                f"Output {culprit.output!r} cannot show whether the export is right, because {culprit.reason}. "
                f"Check the model's weights, or give {next_step} inputs with --samples."
            )

    def _accuracy(
        self, candidate: Candidate, expected: Expected, grades: Grades
    ) -> tuple[Accuracy, tuple[Verdict, str] | None]:
        truth, runner, max_drop = self._truth, expected.reference.runner, self.acceptance.max_drop
        assert truth is not None
        build, source = truth.score(grades), truth.score(expected.grades) if runner else None
        if build.metrics.confusion and len(build.metrics.confusion.classes) > _MOST_CLASSES_IN_A_MANIFEST:
            build.metrics.confusion = None
        if source is None:
            self._check_preparation(grades, candidate.runner, candidate.interface, expected.samples)
        accuracy = Accuracy(
            metric=build.metric,
            source=source.value if source else None,
            bundle=build.value,
            samples=build.samples,
            drop=truth.drop(source, build) if source else None,
            reference=runner.runtime if runner else None,
            runtime=candidate.runner.runtime,
            metrics=build.metrics,
        )
        by_drop = judge_drop(truth, source, build, max_drop) if source and max_drop is not None else None
        if by_drop and by_drop[0] != "passed":
            return accuracy, by_drop
        return accuracy, judge_chance(truth, source, build) or by_drop


def _judge_together(metrics: dict[Key, OutputMetrics], answer: Key) -> None:
    """Outputs that make one answer are one table that was cut up, so a part of it may hardly vary.

    Where boxes were compared, a part may even be constant, as the classes of a detector with one class are.
    """
    parts = [each for key, each in metrics.items() if key != answer]
    has_boxes = metrics[answer].agreement is not None
    if any(each.verdict == "passed" for each in parts):
        for each in parts:
            if each.reason == BELOW_THE_ERROR or (has_boxes and each.reason in (ALL_ZERO, CONSTANT)):
                each.verdict, each.reason = "passed", None


def _compare_sample(
    comparators: Comparators,
    reference: Reference,
    index: int,
    sample: Sample,
    expected: Outputs,
    actual: Tensors,
    rounding_tolerance: RoundingTolerance | None,
) -> list[str | None]:
    """Show one sample to the judges, and return what is wrong with each output."""
    tensors = {
        name: each for name, each in comparators.items() if isinstance(each, Comparator) and each.is_fair(sample)
    }
    problems = compare_ranked(reference.rankings, tensors, index, sample, expected, actual, rounding_tolerance)
    for name, judge in comparators.items():
        if isinstance(judge, AnswerComparator):
            problems[name] = judge.compare(index, sample, actual)
        elif name in tensors and name not in problems:
            problems[name] = judge.compare(index, sample.name, actual.get(name), rounding_tolerance)
    return list(problems.values())


def _require_outputs(outputs: Tensors, interface: Interface) -> None:
    if lacking := [port.key for port in interface.outputs if port.key not in outputs]:
        raise RunError(f"It gives no output {lacking[0]!r}.")


def _transcripts(samples: list[Sample], actual: Iterator[Tensors]) -> list[OutputMetrics]:
    """With no reference, the candidate must still run, and what it says is worth showing."""
    heard: dict[str, list[Transcript]] = {}
    for outputs, sample in zip(actual, samples, strict=True):
        for name in (name for name, output in outputs.items() if is_text(output)):
            said = Transcript(sample=sample.name, reference=None, candidate=str(outputs[name].item()))
            heard.setdefault(str(name), []).append(said)
    return [OutputMetrics(output=name, verdict="unchecked", transcripts=texts) for name, texts in heard.items()]


def verify_import(imported: ImportedModel, acceptance: Acceptance, job: Job) -> VerificationResult | None:
    """From the source's comparisons that need no build."""
    found = [Verifier([reference], acceptance, job).judge([candidate]) for reference, candidate in imported.own_checks]
    for later in found[1:]:
        found[0].include(later)
    return next(iter(found), None)
