"""The sentences that the terminal and the HTML report share."""

import re
from collections.abc import Sequence

from onnxport.core.manifest import (
    END_TO_END,
    NO_MEASURE,
    STEP,
    STORED_ANSWERS,
    TRANSCRIPTS,
    Budget,
    Check,
    Manifest,
    Trial,
    Verdict,
    VerificationResult,
)
from onnxport.core.messages import agreement_text, counted, in_brackets, layer_text, measure_text, some_of
from onnxport.core.records import ChipResult, Cost, Coverage
from onnxport.precision import Precision
from onnxport.processing import ChannelOrder
from onnxport.program.ports import DataKind, Input, Output, Port, shape_text
from onnxport.verification.errors import format_beside_limit

_MEANINGS: dict[Verdict, str] = {
    "passed": "The files agree with the source.",
    "unchecked": "The files were not compared with the source.",
    "inconclusive": "The comparison cannot show whether the files are right.",
    "failed": "No model was written.",
}
_GENERATED_SAMPLE = re.compile(r"^(generated|steered): |^generated scene \d+$|, variation \d+$")
_STORED_SAMPLE = re.compile(r"sample\d+\.(input|expected|original)\d+\.")
_STARTS: dict[DataKind, str] = {
    "image": "start from RGB pixels (0-255, height x width x 3)",
    "points": "start from the point cloud",
    "audio": "start from the audio",
    "text": "start from the text",
    "tensor": "start from the input as the source model takes it",
}
# Control codes, marks that turn the direction of writing, and what UTF-8 cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace characters that a terminal or a page must not get with their escape sequences."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def verdict_meaning(verification: VerificationResult) -> str:
    """Return what the verdict means. A pass under a threshold promises less than one without, and says so."""
    outputs = [output for check in verification.checks if check.decisive for output in check.outputs]
    thresholds = {_at_least(o.measure, o.min_agreement): None for o in outputs if o.measure and o.min_agreement}
    if verification.budget and verification.budget.max_drop is not None:
        thresholds[threshold_text(verification.budget)] = None
    if verification.verdict == "inconclusive" and any(output.too_few_samples for output in outputs):
        return "The files are written, but the samples are too few to show that they meet the threshold."
    if verification.verdict != "passed" or not thresholds:
        return _MEANINGS[verification.verdict]
    within = f"within the threshold: {' and '.join(thresholds)}."
    if any(check.against_baseline for check in verification.checks):
        return f"The fp32 build agrees with the source, and these files agree with the fp32 build {within}"
    return f"The files agree with the source {within}"


def _at_least(measure: str, threshold: float) -> str:
    return f"{measure_text(measure)} of at least {threshold:g}"


def reference_text(check: Check) -> str:
    if check.reference is None:
        return "nothing"
    if check.reference == STORED_ANSWERS:
        return "the source's outputs that are stored in the bundle"
    return check.reference if check.against_baseline or check.against_bundle else f"the source, in {check.reference}"


def files_text(*checks: Check) -> str:
    """Return what these checks ran. A file gets its number format, and a description such as "the graph" does not."""
    names = some_of([*dict.fromkeys(check.file for check in checks)])
    return names if names.startswith("the ") or names.endswith(".txt") else f"{names} ({checks[0].precision})"


def outcome_text(check: Check) -> str:
    """Return a check's verdict, or "for information" if it decides nothing."""
    return check.verdict if check.decisive else "for information"


def main_checks(verification: VerificationResult) -> list[Check]:
    """Return the checks that say most about the verdict: of the shipped files, in one runtime against one reference."""

    def weight(check: Check) -> tuple[bool, ...]:
        is_whole, is_reduced = check.subject in END_TO_END, check.precision is not Precision.FP32
        return check.verdict == verification.verdict, is_reduced, is_whole, check.subject == TRANSCRIPTS

    decisive = [check for check in verification.checks if check.decisive]
    if not decisive:
        return []
    main = max(decisive, key=weight)
    alike = [each for each in decisive if (each.runtime, each.reference) == (main.runtime, main.reference)]
    return [main] if main.subject in END_TO_END else [each for each in alike if weight(each) == weight(main)]


def verdict_text(verification: VerificationResult) -> str:
    return f"{verification.reason or verdict_meaning(verification)} {guess_text(verification)}".strip()


def guess_text(verification: VerificationResult) -> str:
    """Return the sentences for a task that was only assumed, with the agreement under the other tasks. Often empty."""
    checks = [check for check in verification.checks if check.decisive]
    guessed = [output for check in checks for output in check.outputs if output.assumed and output.measure]
    if not guessed:
        return ""
    output = min(guessed, key=lambda each: min([each.agreement or 0, *each.other_readings.values()]))
    others = "".join(
        f" If the task is {task}, the agreement is {agreement_text(value)}."
        for task, value in output.other_readings.items()
    )
    return (
        f"The task is a guess from the shape of output {output.output!r}. Its {measure_text(output.measure)} is "
        f"{agreement_text(output.agreement)}.{others} Name the task with --task."
    )


def task_text(task: str, assumed: bool) -> str:
    return f"Task: {task}, a guess from the shape of the output." if assumed else f"Task: {task}."


def threshold_text(budget: Budget) -> str:
    """Return what a search held its builds to, in words that complete "The threshold was ..."."""
    if budget.max_drop is not None:
        return f"a loss of accuracy of at most {budget.max_drop:g}"
    if budget.measure == NO_MEASURE:
        only_fp16 = all(trial.precision is Precision.FP16 for trial in budget.trials)
        return "the limits of fp16" if only_fp16 else f"an agreement of at least {budget.min_agreement:g}"
    return _at_least(budget.measure, budget.min_agreement)


def steps_around(manifest: Manifest) -> list[str]:
    """Describe the processing steps that use the whole model, such as a sliding window."""
    from onnxport.tasks import find_task

    wrapping = find_task(manifest.task).wrapping(manifest.program.interface) if manifest.task else None
    return [step.describe() for step in wrapping.steps] if wrapping else []


def checked_lines(manifest: Manifest) -> list[str]:
    """Return what was compared with the source, in one line for each runtime."""
    groups: dict[tuple[str, str | None], list[Check]] = {}
    for check in manifest.checks:
        if check.reference and any(output.verdict != "unchecked" for output in check.outputs):
            groups.setdefault((check.runtime, check.reference), []).append(check)
    lines = []
    for (runtime, _), checks in sorted(groups.items(), key=lambda group: not any(c.decisive for c in group[1])):
        *others, last = dict.fromkeys(check.file for check in checks)
        files = f"{', '.join(others)} and {last}" if others else last
        steps = [len(check.samples) for check in checks if check.subject == STEP]
        counts = sorted(len(check.samples) for check in checks if check.subject != STEP) or steps
        fewest = f"{counts[0]} to " if counts[0] < counts[-1] else ""
        samples = fewest + counted(counts[-1], "sequence" if manifest.program.stream else "input")
        if len(counts) > 1:
            samples += " each"
        if steps:
            samples += f" and {counted(max(steps), 'single step')}"
        verdicts = " and ".join(dict.fromkeys(map(outcome_text, checks)))
        lines.append(f"{re.sub('^the ', 'The ', files)} in {runtime}, on {samples}: {verdicts}.")
    if lines and any(map(instructions, [*manifest.inputs, *manifest.outputs])):
        lines.append("The preprocessing and postprocessing were part of the comparison.")
    return lines


def not_checked_lines(manifest: Manifest, caveats: Sequence[str]) -> list[str]:
    """Return what the checks leave open. `caveats` are the target's."""
    lines = [check.reason for check in manifest.checks if check.verdict == "unchecked" and check.reason]
    if not checked_lines(manifest):
        return ["Whether the export gives the same outputs as the source.", *lines]
    if chip := manifest.options.get("chip"):
        lines.append(f"The {str(chip).upper()} itself: nothing ran on a device.")
    lines += caveats
    if manifest.coverage and manifest.coverage.unproven:
        lines.append(_unproven_text(manifest.coverage))
    if any(port.window for port in manifest.inputs):
        lines.append("The files on a whole picture. Each sample was one window of it.")
    if manifest.accuracy:
        return lines
    if not manifest.source.samples and not (manifest.source.data and manifest.source.data.samples):
        lines.append("Your own data. Give real inputs with --samples.")
    given = ", or the mean and std that you gave" if manifest.options.keys() & {"mean", "std"} else ""
    if manifest.options.keys() & {"sample_rate", "chunk", "context"}:
        given = ", or the sample rate and the chunks that you gave"
    return [*lines, f"Whether the source itself is right{given}."]


def roles_text(budget: Budget) -> str:
    """Return how many samples calibrated and chose, and what the figures of the trials are therefore about."""
    text = (
        f"Calibration used {counted(len(budget.calibration_samples), 'sample')}. " if budget.calibration_samples else ""
    )
    if budget.choice_samples:
        text += (
            f"The schemes were compared on {counted(len(budget.choice_samples), 'sample')}, which the test did not use."
        )
    return text.strip()


def trial_outcome(trial: Trial, budget: Budget) -> str:
    if (
        budget.max_drop is None
        and trial.agreement is not None
        and trial.agreement < budget.min_agreement
        and not trial.kept
    ):
        return "below the threshold"
    return "kept" if trial.kept else trial.reason or "not kept"


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.2f} GB"


def port_text(port: Input | Output) -> str:
    layout = f" {port.layout}" if isinstance(port, Input) and port.layout else ""
    return f"{port.dtype or 'not a tensor'} {shape_text(port.shape)}{layout}"


def instructions(port: Port) -> list[str]:
    """Describe the processing steps of a port, in their order."""
    if isinstance(port, Output):
        return [step.describe() for step in port.postprocess]
    assert isinstance(port, Input)
    stays_rgb = ChannelOrder(order="rgb")
    steps = [step.describe() for step in port.preprocess if step != stays_rgb]
    return [_STARTS[port.kind], *steps] if port.preprocess else []


def metrics_text(*checks: Check) -> str:
    """Return the worst metrics over all outputs: the task's own first, and then the error of the tensors."""
    parts = []
    outputs = [output for check in checks for output in check.outputs]
    for measure in dict.fromkeys(
        output.measure for output in outputs if output.measure and output.agreement is not None
    ):
        lowest = min((output for output in outputs if output.measure == measure), key=lambda each: each.agreement or 0)
        interval = in_brackets(lowest.agreement_interval)
        parts.append(f"{measure_text(measure)} {agreement_text(lowest.agreement or 0.0)}{interval}")
        if lowest.agreement_interval:
            parts += [f"{name} {value:.3g}" for name, value in lowest.other_measures.items()]
    measured = [(o, check.limits.relative_l2) for check in checks for o in check.outputs if o.relative_l2 is not None]
    if limited := [(output.relative_l2 or 0, limit) for output, limit in measured if not output.answers_decide]:
        error, limit = max(limited, key=lambda pair: pair[0] / pair[1])
        parts.append(f"worst relative L2 error {format_beside_limit(error, limit)} (limit {limit:g})")
    elif measured:
        parts.append(f"worst relative L2 error {max(output.relative_l2 or 0 for output, _ in measured):.2g}")
    return ", ".join(parts) or "no metrics"


def samples_text(*checks: Check) -> str:
    """Return how many real and generated inputs the largest of these checks had."""
    names = max((check.samples for check in checks), key=len)
    if checks[0].subject not in END_TO_END:
        return counted(len(names), "single step" if checks[0].subject == STEP else "input")
    generated = sum(map(is_generated_sample, names))
    parts = []
    if generated < len(names) or not names:
        parts.append(counted(len(names) - generated, "sample"))
    if generated:
        parts.append(counted(generated, "generated input"))
    return " and ".join(parts)


def is_generated_sample(sample: str) -> bool:
    """Whether this is the name of an input that onnxport generated."""
    return bool(_GENERATED_SAMPLE.search(sample))


def is_stored_sample(file: str) -> bool:
    """Whether this is the name of a file that --save-samples wrote."""
    return bool(_STORED_SAMPLE.search(file))


def stored_samples_text(manifest: Manifest) -> str:
    sizes = [record.size for name, record in manifest.files.items() if is_stored_sample(name)]
    return f"{len(sizes):,} files of stored samples ({size_text(sum(sizes))})" if sizes else ""


def coverage_lines(coverage: Coverage | None) -> list[str]:
    """Return what the inputs reached, in sentences."""
    if coverage is None:
        return []
    shares = (
        (coverage.branches, "The test inputs ran {} branches of If, Loop and Where nodes."),
        (coverage.table_rows, "The test inputs read {} rows of lookup tables, such as token embeddings."),
        (
            coverage.activations,
            "The test inputs gave both clipped and unclipped values at {} limits of Relu, Clip and similar nodes. "
            "A higher share is a more thorough test.",
        ),
    )
    lines = [text.format(f"{share.reached:,} of {share.total:,}") for share, text in shares if share]
    if lines and coverage.steered_samples:
        lines.append(f"onnxport generated {counted(coverage.steered_samples, 'more input')} to raise the coverage.")
    if coverage.unchanged:
        lines.append(
            f"These parts were not fully tested, but are the same in both graphs: {some_of(coverage.unchanged)}."
        )
    if coverage.unproven:
        lines.append(_unproven_text(coverage))
    return lines


def _unproven_text(coverage: Coverage) -> str:
    return f"These parts differ between the two graphs, and no test input reached them: {some_of(coverage.unproven)}."


def _count_text(count: int) -> str:
    scale, unit = (1e9, "G") if count >= 1e9 else (1e6, "M")
    return f"{count / scale:.2f} {unit}" if count >= 1e5 else f"{count:,}"


def cost_metrics(cost: Cost) -> dict[str, str]:
    """Return each known part of the cost in words, by its title."""
    metrics = {"File size": size_text(cost.file_size), **_chip_metrics(cost)}
    if cost.cpu_operators is not None:
        metrics["Layers on the CPU"] = _cpu_operators_text(cost.cpu_operators)
    return metrics


def _chip_metrics(cost: Cost) -> dict[str, str]:
    """Return the memory, the work and the time on the chip in words, by their titles."""
    sizes = {"Weight memory": cost.weight_memory, "Working memory": cost.working_memory}
    counts = {"Multiply-accumulates": cost.macs, "Cycles": cost.cycles}
    metrics = {title: size_text(size) for title, size in sizes.items() if size is not None}
    metrics |= {title: _count_text(count) for title, count in counts.items() if count is not None}
    if cost.clock_mhz and cost.estimated_ms is not None:
        time = f"{cost.estimated_ms:.2f} ms" if cost.estimated_ms >= 0.01 else "under 0.01 ms"
        metrics[f"Estimated time at {cost.clock_mhz / 1000:g} GHz"] = time
    return metrics


def _cpu_operators_text(operators: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in operators.items()) or "none"


def heaviest_layers(cost: Cost) -> list[str]:
    if not (cost.cycles and cost.heaviest_layers):
        return []
    return [
        f"{layer_text(each.operator, each.name)}: {each.cycles / cost.cycles:.0%} of the cycles"
        for each in cost.heaviest_layers
    ]


def cost_lines(cost: Cost) -> list[str]:
    lines = [f"{title}: {value}" for title, value in cost_metrics(cost).items()]
    if heaviest := heaviest_layers(cost):
        lines += ["Heaviest layers:", *(f"  {line}" for line in heaviest[:3])]
    return [*lines, cost.basis]


def cost_sentence(cost: Cost) -> str:
    """Return the cost in one line, without the size of the file."""
    parts = [f"{title[0].lower()}{title[1:]} {value}" for title, value in _chip_metrics(cost).items()]
    if heaviest := heaviest_layers(cost):
        parts.append(f"the heaviest layer is {heaviest[0]}")
    if cost.cpu_operators is not None:
        parts.append(f"layers on the CPU: {_cpu_operators_text(cost.cpu_operators)}")
    return "; ".join(parts)


def chip_rows(chips: Sequence[ChipResult]) -> list[list[str]]:
    """Return the rows of a table with a column for each chip, since the chips are fewer than the metrics."""
    metrics = [cost_metrics(each.cost) if each.cost else {} for each in chips]
    titles = dict.fromkeys(title for each in metrics for title in each)
    rows = [[title, *(each.get(title, "-") for each in metrics)] for title in titles]
    return [["Number format", *(each.precision or "-" for each in chips)], *rows] if rows else []
