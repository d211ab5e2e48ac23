"""Running the candidates after the reference, one after the other, and recording the checks."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.manifest import (
    END_TO_END,
    STEP,
    WHOLE_MODEL,
    Check,
    OutputMetrics,
    Transcript,
    Verdict,
    VerificationResult,
    worst_verdict,
)
from onnxport.core.messages import output_text
from onnxport.core.records import Accuracy
from onnxport.core.running import Candidate, Reference, Requirement, Run, Runner, Sample, SampleResult
from onnxport.core.source import ImportedModel, TaskChoice
from onnxport.data.cache import TensorCache
from onnxport.errors import RunError
from onnxport.precision import Precision
from onnxport.processing import Tensors
from onnxport.program.answers import with_labels
from onnxport.program.ports import Interface
from onnxport.verification.accuracy import Grades, GroundTruth, compare_accuracy, with_cached_outputs
from onnxport.verification.answers import comparators_for, compare_sample, excuse_constant_parts
from onnxport.verification.comparator import Comparator
from onnxport.verification.criteria import Acceptance, criteria_for
from onnxport.verification.emptiness import is_text
from onnxport.verification.preparation import better_preparation, near_chance_warning, preparation_with_more_boxes
from onnxport.verification.reference import Expected, Outputs, run_reference, with_graph_facts
from onnxport.verification.rounding import SourceRounding

_MAX_KEPT_RESULTS = 12
_KEPT_BYTES = 1 << 26
_FIRST_SAMPLES = 2
_MANY_SAMPLES = 16


class Verifier:
    """Compares candidates with their references. The references run once, when their outputs are first needed."""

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
        self._job = job
        self._task = task
        self._truth = truth
        self.logs: list[Path] = []
        """The logs of the runtimes that failed."""
        self.results: list[SampleResult] = []

    @cached_property
    def expected(self) -> list[Expected]:
        """The samples and outputs of each reference. Computing them also tests the preprocessing of pictures."""
        truth = self._truth
        job = self._job
        outputs = TensorCache(self._job.scratch)
        found = [
            run_reference(each, outputs, truth if each.part in END_TO_END else None, self.acceptance.tolerance, job)
            for each in self._references
        ]
        for each in found:
            runner = each.reference.runner
            interface = each.reference.interface
            if each.grades and runner:
                self._check_preparation(each.grades, runner, interface, each.samples)
            elif (
                runner
                and each.reference.part == WHOLE_MODEL
                and (key := interface.answer_key)
                and self._preprocessing_is_assumed
            ):
                real = [at for at, sample in enumerate(each.samples) if sample.file and not sample.generated]
                answers = [each.outputs[at][key] for at in real]
                samples = [each.samples[at] for at in real]
                if better := preparation_with_more_boxes(answers, runner, interface, samples):
                    job.doubt(better)
        return found

    @property
    def _preprocessing_is_assumed(self) -> bool:
        """Whether the user has left the preprocessing of pictures to us, for a model whose task is known."""
        return self._task is not None and not self.acceptance.has_normalization

    def _check_preparation(self, grades: Grades, runner: Runner, interface: Interface, samples: list[Sample]) -> None:
        truth = self._truth
        assert truth is not None
        if better := better_preparation(truth, grades, runner, interface, samples):
            self._job.doubt(better)
        elif truth.is_near_chance(score := truth.score(grades)):
            self._job.warn(near_chance_warning(truth, score))

    def before_a_build(self) -> list[Expected]:
        """Run the references far enough to show bad samples and the real output shapes.

        For a target with static shapes and many samples, only the first few run, so that its compiler need not wait.
        """
        whole = next((each for each in self._references if each.part == WHOLE_MODEL), None)
        real = [sample for sample in whole.samples() if not sample.generated] if whole else []
        if not self._job.constraints.static_shapes or whole is None or len(real) <= _MANY_SAMPLES:
            return self.expected
        first = replace(whole, samples=lambda: real[:_FIRST_SAMPLES])
        return [run_reference(first, TensorCache(self._job.scratch), None, self.acceptance.tolerance, self._job)]

    def verify(self, candidates: Sequence[Candidate], main_file: str | None = None) -> VerificationResult:
        """Check each candidate against the references for its part, and return the overall verdict.

        With labels, the accuracy is that of `main_file`.
        """
        self.results = []
        checks: list[Check] = []
        verdicts: list[tuple[Verdict, str]] = []
        accuracy = None
        for candidate in self.with_steps(candidates):
            matching = [expected for expected in self.expected if expected.reference.part == candidate.part]
            if not matching and self.acceptance.must_agree(candidate):
                verdicts.append(("unchecked", f"Nothing could be compared with {candidate.file}."))
            for expected in matching:
                is_first = candidate.file == main_file and accuracy is None
                is_scored = candidate.part in END_TO_END and (is_first or self._rests_on_accuracy(candidate))
                grades: Grades | None = {} if self._truth and is_scored else None
                if candidate.max_samples and any(verdict == "failed" for verdict, _ in verdicts):
                    continue  # It would take long, and could not change the verdict.
                check = self._check_enough(candidate, expected, grades)
                checks.append(check)
                if check.decisive:
                    verdicts.append((check.verdict, check.reason or ""))
                if grades is not None and check.outputs:
                    scored, by_labels = self._accuracy(candidate, expected, grades)
                    is_worse = accuracy and (scored.drop or 0) > (accuracy.drop or 0)
                    if is_first or (is_worse and any(verdict != "passed" for verdict, _ in by_labels)):
                        accuracy = scored
                    verdicts += by_labels
        for check in checks:
            if not check.decisive and check.verdict == "failed" and all(v != "failed" for v, _ in verdicts):
                self._job.warn(f"This does not change the verdict: {check.reason} {check.note}".strip())
        overall = worst_verdict(each for each, _ in verdicts)
        reason = next((reason for each, reason in verdicts if each == overall), "Nothing was compared.")
        return VerificationResult(
            verdict=overall, reason=reason or None, accuracy=accuracy, checks=checks, warnings=self._job.warnings
        )

    def with_steps(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return the candidates, and after them the single steps of those with state.

        A step shows a fault in the state that the answers hide. It says nothing where a threshold decides, or where
        the two models keep different states.
        """
        states = [_keys_of(each.interface) for each in self._references if each.part == STEP]
        whole = [each for each in candidates if self.acceptance.must_agree(each)]
        steps = [replace(each.step, precision=each.precision) for each in whole if each.step]
        steps = [each for each in steps if not self.acceptance.threshold_for(each.precision)]
        return [*candidates, *(each for each in steps if _keys_of(each.interface) in states)]

    def _rests_on_accuracy(self, candidate: Candidate) -> bool:
        """Whether nothing but its accuracy would hold this candidate's answers to a limit."""
        acceptance = self.acceptance
        has_threshold = acceptance.threshold_for(candidate.precision) is not None
        return acceptance.by_accuracy and has_threshold and acceptance.must_agree(candidate)

    def _check_enough(self, candidate: Candidate, expected: Expected, grades: Grades | None) -> Check:
        """Check a candidate, on only some of the samples if its runtime is slow.

        It still takes all of them if it is scored against labels, or if the few leave a doubt.
        """
        fair = self._fair_samples(candidate, expected)
        max_samples = candidate.max_samples
        if max_samples and max_samples < len(fair) and grades is None:
            shown = len(self.results)
            some = [fair[index * len(fair) // max_samples] for index in range(max_samples)]
            check = self.check(candidate, expected, only=some)
            # A threshold is a mean over all the samples, which a few of them need not meet.
            has_threshold = check.outputs and self.acceptance.threshold_for(candidate.precision)
            if check.verdict != "inconclusive" and not (check.verdict == "failed" and has_threshold):
                self._job.warn(
                    f"{candidate.file} ran on {max_samples} of the {len(fair)} samples, because "
                    f"{candidate.runner.runtime} is slow. "
                    "`onnxport verify SOURCE BUNDLE --samples PATH` runs it on all of them."
                )
                return check
            del self.results[shown:]
        return self.check(candidate, expected, grades)

    def _fair_samples(self, candidate: Candidate, expected: Expected) -> list[int]:
        """Return the positions of the samples that this candidate can fairly be compared on."""
        ports = expected.reference.interface.outputs
        halves = expected.reference.half_outputs
        in_fp32 = candidate.precision is Precision.FP32 and not (halves and all(port.key in halves for port in ports))
        fair = [i for i, sample in enumerate(expected.samples) if in_fp32 or not sample.extreme]
        real = [i for i in fair if not expected.samples[i].generated]
        # A threshold is a promise about real inputs, which are all that calibration has seen.
        threshold = self.acceptance.tolerances(candidate.precision, expected.reference).threshold
        return real if len(real) > 1 and threshold else fair

    def check(
        self,
        candidate: Candidate,
        expected: Expected,
        grades: Grades | None = None,
        *,
        only: list[int] | None = None,
    ) -> Check:
        """Run one candidate, and compare its outputs with `expected`.

        `grades` is filled with the candidate's grades against the labels. `only` picks samples by their position.
        """
        fair = only or self._fair_samples(candidate, expected)
        samples = [expected.samples[i] for i in fair]
        reference = expected.reference
        check = Check(
            subject=candidate.part,
            file=candidate.file,
            runtime=candidate.runner.runtime,
            reference=reference.runner.runtime if reference.runner else None,
            against_baseline=reference.is_baseline,
            against_bundle=reference.is_bundle,
            precision=candidate.precision,
            verdict="unchecked",
            decisive=self.acceptance.must_agree(candidate),
            note=candidate.note,
            samples=[sample.name for sample in samples],
            limits=self.acceptance.tolerances(candidate.precision, reference).limits,
        )
        where = f"{candidate.file} in {candidate.runner.runtime}"
        try:
            with closing(self._run_candidate(candidate, reference, samples, grades)) as actual:
                if reference.runner and samples:
                    wanted = [expected.outputs[i] for i in fair]
                    check.outputs = self._compare(candidate, reference, samples, wanted, actual, check)
                    self._conclude(check)
                else:
                    check.outputs = _transcripts(samples, actual)
                    check.reason = f"{where} was not compared with the source."
        except RunError as error:
            if error.log:
                self.logs.append(error.log)
            check.verdict = "failed"
            check.reason = f"{where}: {error.message} {error.hint}".strip()
            check.decisive = candidate.requirement is not Requirement.NOTHING
        return check

    def _run_candidate(
        self, candidate: Candidate, reference: Reference, samples: list[Sample], grades: Grades | None
    ) -> Generator[Tensors, None, None]:
        def answer(run: Run, sample: Sample) -> tuple[Tensors, Grades]:
            values = sample.values
            graded = {}
            outputs = run(values)
            if self._truth and grades is not None:
                _require_outputs(outputs, reference.interface)
                graded = self._truth.grades(
                    sample, values, with_cached_outputs(run, values, outputs), candidate.interface
                )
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
    ) -> list[OutputMetrics]:
        """Compare every output on every sample, keep some results for the report, and return each output's metrics."""
        criteria = criteria_for(self.acceptance, candidate, reference, self._task, expected[0])
        comparators = comparators_for(criteria, samples, expected, reference.interface)
        answer = reference.interface.answer_key
        bytes_left = _KEPT_BYTES
        failed = False
        where = (candidate.part, candidate.file, candidate.runner.runtime)
        rounding = SourceRounding(reference.graph, check.limits, self._job)
        for index, sample in enumerate(samples):
            outputs = next(actual)
            rounding_tolerance = rounding.rounding_tolerance(sample)
            problems = compare_sample(
                comparators, reference, index, sample, expected[index], outputs, rounding_tolerance
            )
            bytes_left -= sum(array.nbytes for array in outputs.values())
            first_failure = any(problems) and not failed
            failed = failed or any(problems)
            if index == 0 or first_failure or (index < _MAX_KEPT_RESULTS and bytes_left > 0):
                self.results.append(SampleResult(*where, sample, dict(expected[index]), outputs, any(problems)))
            elif answer and answer in outputs:  # It is small, and only all of them show which samples are the worst.
                wanted: Tensors = {answer: expected[index][answer]}
                given: Tensors = {answer: outputs[answer]}
                self.results.append(SampleResult(*where, sample, wanted, given, any(problems)))
            del outputs  # It would stay in memory through the next run.
        for comparator in comparators.values():
            if isinstance(comparator, Comparator):
                check.limits = max(check.limits, comparator.widest_limits, key=lambda limits: limits.relative_l2)
                for allowance in comparator.allowances():
                    self._job.warn(allowance)
        metrics = {key: comparator.conclude() for key, comparator in comparators.items()}
        if answer:
            excuse_constant_parts(metrics, answer)
        return list(metrics.values())

    def _conclude(self, check: Check) -> None:
        check.verdict = worst_verdict(output.verdict for output in check.outputs)
        culprits = [output for output in check.outputs if output.verdict == check.verdict]
        culprit = min(culprits, key=lambda output: output.too_few_samples)
        output = output_text(culprit.output)
        if check.verdict == "failed":
            other = "the fp32 build" if check.against_baseline else "the source"
            if check.against_bundle:
                other = str(check.reference)
            check.reason = f"{check.file} (in {check.runtime}) disagrees with {other} in {output}: {culprit.reason}."
            if check.precision is not Precision.FP32 and not self.acceptance.has_samples:
                check.reason += " Generated inputs are a hard test of fp16 and int8, so try real ones with --samples."
        elif culprit.too_few_samples:
            check.reason = f"In {output}, {culprit.reason}"
            if not self.acceptance.has_samples:
                check.reason += " These were generated, so give real inputs with --samples."
        elif check.verdict == "inconclusive":
            next_step = "other" if self.acceptance.has_samples else "real"
            check.reason = (
                f"{output[0].upper()}{output[1:]} cannot show whether the export is right, because {culprit.reason}. "
                f"Check the model's weights, or give {next_step} inputs with --samples."
            )

    def _accuracy(
        self, candidate: Candidate, expected: Expected, grades: Grades
    ) -> tuple[Accuracy, list[tuple[Verdict, str]]]:
        """Score both sides against the labels. Return the accuracy, and the verdicts that follow from it."""
        runner = expected.reference.runner
        assert self._truth is not None
        if runner is None:
            self._check_preparation(grades, candidate.runner, candidate.interface, expected.samples)
        of_source = (runner.runtime, expected.grades) if runner else None
        return compare_accuracy(
            self._truth, of_source, (candidate.runner.runtime, grades), self.acceptance, candidate.precision
        )


def _keys_of(interface: Interface) -> tuple[set[str], set[str]]:
    return {port.key for port in interface.inputs}, {port.key for port in interface.outputs}


def _require_outputs(outputs: Tensors, interface: Interface) -> None:
    if lacking := [port.key for port in interface.outputs if port.key not in outputs]:
        raise RunError(f"It gives no output {lacking[0]!r}.")


def _transcripts(samples: list[Sample], actual: Iterator[Tensors]) -> list[OutputMetrics]:
    """Run a candidate that has no reference, and return the words that it recognises, which are worth showing."""
    transcripts: dict[str, list[Transcript]] = {}
    for outputs, sample in zip(actual, samples, strict=True):
        for name, output in outputs.items():
            if is_text(output):
                transcript = Transcript(sample=sample.name, reference=None, candidate=str(output.item()))
                transcripts.setdefault(str(name), []).append(transcript)
    return [OutputMetrics(output=name, verdict="unchecked", transcripts=texts) for name, texts in transcripts.items()]


def verify_import(imported: ImportedModel, acceptance: Acceptance, job: Job) -> VerificationResult | None:
    """Run the source's own comparisons, which need no build. Return None if it has none."""
    found = [Verifier([reference], acceptance, job).verify([candidate]) for reference, candidate in imported.own_checks]
    for later in found[1:]:
        found[0].include(later)
    return next(iter(found), None)
