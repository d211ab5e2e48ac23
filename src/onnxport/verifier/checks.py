"""Running the reference and the candidates, one after the other, and recording the checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxport.core.errors import OnnxportError, RunError
from onnxport.core.exhibit import Exhibit
from onnxport.core.interface import Output
from onnxport.core.manifest import Check, Evidence, OutputFigures, Transcript, Verdict, worst
from onnxport.core.progress import log
from onnxport.core.route import Job
from onnxport.core.running import Candidate, Probe, Sample
from onnxport.verifier.judge import OutputJudge
from onnxport.verifier.shelf import Answer, OneOutput, Shelf
from onnxport.verifier.standard import Standard

_MOST_EXHIBITS, _EXHIBIT_BYTES = 12, 1 << 26
_GIVE_SAMPLES = "Give real inputs with --samples (an .npz holds one array per input), or fix open sizes with --shape."


@dataclass(frozen=True)
class Answers:
    """The samples of one probe, each with what the reference made of it."""

    probe: Probe
    samples: list[Sample]
    outputs: list[Answer]


class Verifier:
    """Asks the reference when it is made, so that bad samples show before anything is built."""

    def __init__(self, probes: Sequence[Probe], job: Job) -> None:
        self._job, self._shelf = job, Shelf(job.scratch)
        self.answers = [self._ask(probe) for probe in probes]
        self.logs: list[Path] = []
        """The logs of the runtimes that failed."""
        self.exhibits: list[Exhibit] = []

    def judge(self, candidates: Sequence[Candidate]) -> Evidence:
        self.exhibits = []
        checks: list[Check] = []
        verdicts: list[tuple[Verdict, str]] = []
        for candidate in candidates:
            matching = [answers for answers in self.answers if answers.probe.subject == candidate.subject]
            if not matching and candidate.must == "agree":
                verdicts.append(("unchecked", f"Nothing could be compared with {candidate.file}."))
            for answers in matching:
                check = self.check(candidate, answers)
                checks.append(check)
                if check.decisive:
                    verdicts.append((check.verdict, check.reason or ""))
        for check in checks:
            if not check.decisive and check.verdict == "failed" and all(v != "failed" for v, _ in verdicts):
                self._job.warn(f"{check.reason} {check.note}".strip())
        verdict = worst(verdict for verdict, _ in verdicts)
        reason = next((reason for each, reason in verdicts if each == verdict), "Nothing was compared.")
        return Evidence(verdict=verdict, reason=reason or None, checks=checks, warnings=self._job.warnings)

    def check(self, candidate: Candidate, answers: Answers) -> Check:
        fair = [i for i, sample in enumerate(answers.samples) if candidate.precision == "fp32" or not sample.extreme]
        real = [i for i in fair if not answers.samples[i].generated]
        if len(real) > 1 and self._job.options.budget_for(candidate.precision):
            fair = real  # A budget is a promise about real inputs, which are all that calibration has seen.
        samples, reference = [answers.samples[i] for i in fair], answers.probe.reference
        check = Check(
            subject=candidate.subject,
            file=candidate.file,
            runtime=candidate.runner.runtime,
            reference=reference.runtime if reference else None,
            precision=candidate.precision,
            verdict="unchecked",
            decisive=candidate.must == "agree",
            note=candidate.note,
            samples=[sample.name for sample in samples],
            limits=Standard.of(candidate.precision, self._job.options).limits,
        )
        where = f"{candidate.file} in {candidate.runner.runtime}"
        try:
            if reference and samples:
                check.outputs = self._compare(candidate, answers.probe, samples, [answers.outputs[i] for i in fair])
                self._conclude(check, where)
            else:
                check.outputs = _listen(candidate, samples)
                check.reason = f"{where} was not compared with the source."
        except RunError as error:
            self.logs += [error.log] if error.log else []
            check.verdict, check.reason = "failed", f"{where}: {error.message} {error.hint}".strip()
            check.decisive = candidate.must != "nothing"
        return check

    def _compare(
        self, candidate: Candidate, probe: Probe, samples: list[Sample], expected: list[Answer]
    ) -> list[OutputFigures]:
        tasks, standard = {**probe.tasks, **candidate.tasks}, Standard.of(candidate.precision, self._job.options)
        # Where the answer is words or labels, a budget is about those, and not about the tensors on the way.
        has_words = any("transcript" in each.probe.tasks.values() for each in self.answers)
        aside = {name for name in expected[0] if has_words and tasks.get(name) != "transcript"}
        aside |= {name for name in expected[0] if Output(name=name).labels_key in expected[0]}
        judges = {
            name: OutputJudge(name, OneOutput(expected, name), standard, tasks.get(name), aside=name in aside)
            for name in expected[0]
        }
        room, failed = _EXHIBIT_BYTES, False
        with candidate.runner.open() as run:
            for index, sample in enumerate(samples):
                log.info("Running %s in %s", candidate.file, candidate.runner.runtime, extra=_count(index, samples))
                actual = run(sample.values)
                problems = [judge.compare(index, sample.name, actual.get(name)) for name, judge in judges.items()]
                room -= sum(array.nbytes for array in actual.values())
                first_failure, failed = any(problems) and not failed, failed or any(problems)
                if index == 0 or first_failure or (index < _MOST_EXHIBITS and room > 0):
                    where = (candidate.subject, candidate.file, candidate.runner.runtime)
                    self.exhibits.append(Exhibit(*where, sample, dict(expected[index]), actual, any(problems)))
                del actual  # It would stay in memory through the next run.
        fixed = probe.fixed_outputs if judges.keys() - probe.fixed_outputs else frozenset()
        return [judge.figures(fixed=name in fixed) for name, judge in judges.items()]

    def _conclude(self, check: Check, where: str) -> None:
        check.verdict = worst(output.verdict for output in check.outputs)
        culprit = next(output for output in check.outputs if output.verdict == check.verdict)
        if check.verdict == "failed":
            check.reason = f"{where} disagrees with the source in output {culprit.output!r}: {culprit.reason}."
            if check.precision != "fp32" and not self._job.options.samples:
                check.reason += " Real inputs in --samples are a fairer test of a small number format."
        elif check.verdict == "inconclusive":
            next_step = "other" if self._job.options.samples else "real"
            check.reason = (
                f"Output {culprit.output!r} proves nothing: {culprit.reason}. "
                f"Check the model's weights, or give {next_step} inputs with --samples."
            )

    def _ask(self, probe: Probe) -> Answers:
        samples = probe.samples()
        if probe.reference is None:
            return Answers(probe, samples, [])
        kept: list[tuple[Sample, Answer]] = []
        refused: list[tuple[Sample, RunError]] = []
        nudged: dict[int, Answer] = {}
        try:
            with probe.reference.open() as run:
                for index, sample in enumerate(samples):
                    log.info("Running the source in %s", probe.reference.runtime, extra=_count(index, samples))
                    try:
                        kept.append((sample, self._shelf.keep(run(sample.values))))
                        if sample.nudged is not None:
                            nudged[len(kept) - 1] = self._shelf.keep(run(sample.nudged))
                    except RunError as error:
                        refused.append((sample, error))
        except RunError as error:
            raise OnnxportError(
                f"The source cannot serve as the reference. {error.message}",
                error.hint or "Mend the model, or export it unchecked with --no-verify.",
            ) from None
        self._account_for(refused, len(samples))
        unstable = self._unstable(probe, kept, nudged)
        kept = [pair for index, pair in enumerate(kept) if index not in unstable]
        return Answers(probe, [sample for sample, _ in kept], [outputs for _, outputs in kept])

    def _account_for(self, refused: list[tuple[Sample, RunError]], total: int) -> None:
        for sample, error in refused:
            if not sample.generated:
                raise OnnxportError(
                    f"The source does not run on the sample {sample.name}. {error.message}",
                    "Give samples that the model accepts.",
                )
        if refused and not self._job.options.samples and 2 * len(refused) >= total:
            raise OnnxportError(f"The source does not run on generated inputs. {refused[0][1].message}", _GIVE_SAMPLES)
        if refused:
            self._job.warn(f"Left out, as the source does not run on it: {_names([s for s, _ in refused])}.")

    def _unstable(self, probe: Probe, kept: list[tuple[Sample, Answer]], nudged: dict[int, Answer]) -> set[int]:
        """The samples on which the source cannot even agree with itself."""
        strict = Standard(tolerance=Standard(tolerance=self._job.options.tolerance).limits.relative_l2 / 10)
        unstable = set()
        for name in kept[0][1] if nudged else ():
            judge = OutputJudge(name, OneOutput([outputs for _, outputs in kept], name), strict, probe.tasks.get(name))
            unstable |= {index for index, outputs in nudged.items() if judge.compare(index, "", outputs[name])}
        return unstable


def _listen(candidate: Candidate, samples: list[Sample]) -> list[OutputFigures]:
    """With no reference, the candidate must still run, and what it says is worth showing."""
    heard: dict[str, list[Transcript]] = {name: [] for name, task in candidate.tasks.items() if task == "transcript"}
    with candidate.runner.open() as run:
        for index, sample in enumerate(samples):
            log.info("Running %s in %s", candidate.file, candidate.runner.runtime, extra=_count(index, samples))
            outputs = run(sample.values)
            for name, texts in heard.items():
                texts.append(Transcript(sample=sample.name, reference=None, candidate=str(outputs[name].item())))
    return [OutputFigures(output=name, verdict="unchecked", transcripts=texts) for name, texts in heard.items()]


def _count(index: int, samples: Sequence[Sample]) -> dict[str, str]:
    return {"count": f"{index + 1}/{len(samples)}"}


def _names(samples: Sequence[Sample]) -> str:
    return "; ".join(sample.name for sample in samples)
