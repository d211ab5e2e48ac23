"""An application in words: its final answer, and a table of its stages."""

from onnxport.core.gallery import FALSE_ACCEPT_RATE, measured_threshold
from onnxport.core.manifest import Application, Manifest, StageRecord
from onnxport.core.messages import agreement_text, counted, in_brackets
from onnxport.report.wording import cost_metrics, cost_sentence, size_text


def final_answer_lines(manifest: Manifest) -> list[str]:
    """Return how far the builds agree with the sources, and the threshold for a gallery."""
    lines = []
    for check in manifest.checks:
        lines.append(f"The builds ran in {check.runtime}, on {counted(len(check.samples), 'test sample')}.")
        lines += [
            f"{str(each.measure).capitalize()}: {agreement_text(each.agreement)}{in_brackets(each.agreement_interval)}."
            for each in check.outputs
            if each.agreement is not None
        ]
    if threshold := measured_threshold(manifest):
        lines.append(
            f"A gallery match needs a cosine of at least {threshold:.4f}. The estimated false accept rate is then "
            f"1 in {round(1 / FALSE_ACCEPT_RATE):,}."
        )
    return lines


def stage_text(stage: StageRecord) -> str:
    """Return a stage in one line, with its cost."""
    target = " ".join(filter(None, (stage.target, stage.chip)))
    text = f"{stage.source} ({stage.task}) to {target} in {stage.precision}, run for each {stage.runs_for_each}"
    return f"{text}: {cost_sentence(stage.cost)}" if stage.cost else text


def stage_rows(application: Application) -> list[list[str]]:
    """Return the rows of a table with a column for each stage. Each row starts with its title."""
    columns = [_facts(stage) for stage in application.stages]
    titles = dict.fromkeys(title for column in columns for title in column)
    return [[title, *(column.get(title, "-") for column in columns)] for title in titles]


def _facts(stage: StageRecord) -> dict[str, str]:
    facts = {
        "Source": stage.source,
        "Task": stage.task,
        "Target": f"{stage.target} {stage.chip or ''}".strip(),
        "Number format": str(stage.precision),
        "Verdict of this stage": stage.verdict,
        "Runs for": f"each {stage.runs_for_each}",
    }
    if stage.agreement_alone is not None:
        facts["Final agreement if only this stage is converted"] = agreement_text(stage.agreement_alone)
    if stage.size is not None:
        facts["File size"] = size_text(stage.size)
    return facts | (cost_metrics(stage.cost) if stage.cost else {})
