"""Judging recipes against the target's own fp32 build, which in turn is judged against the source."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from onnxport.core.errors import RunError
from onnxport.core.ladder import Ladder
from onnxport.core.manifest import Evidence, worst
from onnxport.core.route import Job
from onnxport.core.running import Probe
from onnxport.verifier import Verifier


def against_baseline(ladder: Ladder, probes: Sequence[Probe], job: Job) -> tuple[list[Probe], Evidence]:
    """Probes whose reference is the baseline, and the evidence for the baseline itself."""
    assert ladder.baseline is not None
    folder = job.scratch / "baseline"
    folder.mkdir()
    candidates = {each.subject: each for each in ladder.baseline(folder).candidates}
    verifier = Verifier(probes, job)
    evidence = verifier.judge(list(candidates.values()))
    if evidence.verdict == "failed":
        raise RunError(f"The model is already wrong in fp32. {evidence.reason}", log=next(iter(verifier.logs), None))
    found = []
    for answers in verifier.answers:
        candidate = candidates.get(answers.probe.subject)
        # What a model makes of generated samples alone is no evidence, and its probe says so by having no task.
        if candidate and (candidate.must == "agree" or answers.probe.tasks):
            samples = answers.samples + ladder.more_samples(answers.samples)
            runner = replace(candidate.runner, runtime=f"the fp32 build in {candidate.runner.runtime}")
            found.append(replace(answers.probe, samples=partial(list, samples), reference=runner))
        elif candidate:
            found.append(answers.probe)
    return found, evidence


def rest_on(evidence: Evidence, baseline: Evidence) -> None:
    """Agreeing with the baseline shows no more than the baseline's own check did."""
    evidence.checks[:0] = [check.model_copy(update={"file": f"{check.file} (fp32)"}) for check in baseline.checks]
    if (verdict := worst([evidence.verdict, baseline.verdict])) != evidence.verdict:
        evidence.verdict, evidence.reason = verdict, baseline.reason
