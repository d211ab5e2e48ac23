"""The end of an export or a verification: the verdict in a few lines, and the details that --verbose adds."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from onnxport.core.manifest import Budget, Check, Exported, Manifest, VerificationResult
from onnxport.core.messages import agreement_text
from onnxport.formats.bundle import MANIFEST, REPORT
from onnxport.program.application import FINDER, READER, region_step
from onnxport.program.ports import Input, Output
from onnxport.report import wording
from onnxport.report.accuracy import accept_rate_lines, accuracy_text
from onnxport.report.application import stage_text
from onnxport.report.quantization import quantization_text
from onnxport.report.terminal import print_metrics, say, section
from onnxport.report.wording import cost_lines, cost_sentence, coverage_lines

COLOURS = {"passed": "green", "unchecked": "yellow", "inconclusive": "yellow", "failed": "red"}
_MAX_LINES = 8
_MAX_ROWS = 5
_MAX_TRANSCRIPTS = 3
_WEIGHTS = (".bin", ".data", ".weights")
_CONTENTS = {
    "pack": "A pack: only the device's files, from this export.",
    "private": "The private folder of this export. Do not share it.",
}
_INPUTS = {"image": "PHOTO", "points": "CLOUD", "audio": "RECORDING", "text": "TEXT_FILE"}


def print_summary(console: Console, verification: VerificationResult, samples: Sequence[str] = ()) -> None:
    """Print the verdict, the main comparison and the next steps. `samples` are the paths that the user gave."""
    say(
        console,
        (verification.verdict, f"bold {COLOURS[verification.verdict]}"),
        f": {wording.verdict_text(verification)}",
    )
    rows = _comparison(verification)
    if verification.budget and verification.budget.quantization:
        rows.append(("Quantiser", quantization_text(verification.budget.quantization)))
    if isinstance(verification, Manifest) and verification.cost and (cost := cost_sentence(verification.cost)):
        rows.append(("Cost", cost))
    if isinstance(verification, Manifest) and verification.application:
        rows += [(f"Stage {at}", stage_text(stage)) for at, stage in enumerate(verification.application.stages, 1)]
    if isinstance(verification, Exported):
        rows += _next_steps(verification, samples)
    for title, text in rows:
        say(console, (f"  {title:10}", "bold"), text)
    section(console, "Warnings", verification.warnings)
    if verification.budget and len(verification.budget.trials) > 1:
        _print_trials(console, verification.budget)
    if isinstance(verification, Manifest) and verification.verdict != "failed":
        section(console, "In your application", _application_steps(verification))


def _comparison(verification: VerificationResult) -> list[tuple[str, str]]:
    """Return the rows that say what ran against what, each as a title and a text."""
    if not (checks := wording.main_checks(verification)):
        return []
    main = checks[0]
    rows = [("Ran", f"{wording.files_text(*checks)} in {main.runtime}, on {wording.samples_text(*checks)}")]
    if main.reference:
        rows += [("Against", wording.reference_text(main)), ("Result", wording.metrics_text(*checks))]
    if verification.accuracy:
        rows.append(("Accuracy", accuracy_text(verification)))
        rows += [("", line) for line in accept_rate_lines(verification.accuracy.metrics.accept_rates)]
    spoken = [lines for check in verification.checks if (lines := transcript_lines(check)[:_MAX_TRANSCRIPTS])]
    if spoken:
        rows += [("Words" if number == 0 else "", line) for number, line in enumerate(spoken[-1])]
    if main.note:
        rows.append(("Note", main.note))
    return rows


def transcript_lines(check: Check) -> list[str]:
    """Return a line for each transcript, with those that differ first."""
    transcripts = [each for output in check.outputs for each in output.transcripts]
    transcripts.sort(key=lambda each: each.reference in (None, each.candidate))
    other = "this machine" if check.against_bundle else "the source"
    lines = []
    for each in transcripts:
        line = f'{each.sample}: "{each.candidate}"'
        if each.reference not in (None, each.candidate):
            line += f', but {other} has "{each.reference}"'
        lines.append(line)
    return lines


def report_of(result: Exported) -> Path:
    """Return the path of the illustrated report."""
    return (result.private_path or result.path) / REPORT


def _next_steps(result: Exported, samples: Sequence[str]) -> list[tuple[str, str]]:
    report = [("Report", str(report_of(result)))] if REPORT in result.files else []
    if result.private_path:
        report.append(("Private", f"{result.private_path} holds data from your samples. Do not share it."))
        if any(map(wording.is_stored_sample, result.files)):
            report.append(("", "With --save-samples the bundle holds samples too. `onnxport pack` leaves them out."))
    if result.verdict == "failed":
        return [("Files", "No model was written."), *report]
    # Released manifests do not list the device's files.
    weights = result.target.device_files or [
        name for name in result.files if name.endswith(_WEIGHTS) and not wording.is_stored_sample(name)
    ]
    models = dict.fromkeys(
        [*result.program.running, *weights, *(name for name in result.files if name in result.companions)]
    )
    sizes = [f"{name} ({wording.size_text(result.files[name].size)})" for name in models if name in result.files]
    kind = next((port.kind for port in result.program.interface.inputs), "tensor")
    if result.task == "speech":
        kind = "audio"
    example = samples[0] if samples else _INPUTS.get(kind, "INPUT")
    command = shlex.join(["onnxport", "run", str(result.path), example])
    rows = [("Files", f"{result.path}: {', '.join(sizes)}"), *report, ("Next", command)]
    if result.verdict == "passed" and not samples:
        rows.append(("", "To check it on your own data, export again with --samples."))
    return rows


def _application_steps(manifest: Manifest) -> list[str]:
    """Return what the application must do around the model. Leaving it out gives wrong answers without an error."""
    if manifest.application:
        step = region_step(manifest.program).describe()
        return [
            f"Run {FINDER}. For each region that it finds, {step}, and run {READER}.",
            "Each stage has steps of its own. `onnxport code` writes them all.",
        ]
    lines = [f"For a whole picture: {step}." for step in wording.steps_around(manifest)]
    for file, interface in manifest.program.running.items():
        where = f" of {file}" if manifest.stages else ""
        for side, ports in (("Input", interface.inputs), ("Output", interface.outputs)):
            for port in ports:
                lines += _listed(f"{side} {port.name!r}{where} ({wording.port_text(port)})", wording.instructions(port))
        lines += _listed("Postprocessing", [step.describe() for step in interface.postprocess])
    return lines + manifest.advice


def _listed(title: str, steps: Sequence[str]) -> list[str]:
    if len(steps) > 1:
        return [f"{title}:", *(f"  {number}. {step[0].upper()}{step[1:]}." for number, step in enumerate(steps, 1))]
    return [f"{title}: {step}." for step in steps]


def _print_trials(console: Console, budget: Budget) -> None:
    width = max(len(name) for name in ["Scheme", *(trial.recipe for trial in budget.trials)])
    lines = [f"{'Scheme':{width}}  {'Size':>9}  {'Agreement':10}  Outcome"] if budget.trials else []
    lines += [
        f"{trial.recipe:{width}}  {'-' if trial.size is None else wording.size_text(trial.size):>9}  "
        f"{agreement_text(trial.agreement):10}  "
        + wording.trial_outcome(trial, budget)
        + (f" (accuracy {trial.accuracy:.4f})" if trial.accuracy is not None else "")
        for trial in budget.trials
    ]
    if budget.choice_samples:
        lines.append(wording.roles_text(budget))
    section(console, f"Trials (threshold: {wording.threshold_text(budget)})", lines)


def print_checks(console: Console, verification: VerificationResult) -> None:
    """Print what --verbose adds to a verification: every check, the coverage and the accuracy."""
    lines = []
    for check in verification.checks:
        metrics = f"{wording.metrics_text(check)}, on {wording.samples_text(check)}"
        lines.append(f"{wording.outcome_text(check)}: {check.file} in {check.runtime}: {metrics}")
        notes = [f"Compared with {wording.reference_text(check)}."]
        if check.note and check.decisive:
            notes.append(check.note)
        lines += [f"  {line}" for line in (*notes, *transcript_lines(check)[:_MAX_LINES])]
    section(console, "Checks", lines)
    section(console, "Coverage", coverage_lines(verification.coverage))
    if verification.accuracy:
        section(console, "More about the accuracy", [], always=True)
        print_metrics(console, verification.accuracy.metrics, _MAX_ROWS)
    if verification.budget and len(verification.budget.trials) <= 1:
        _print_trials(console, verification.budget)


def print_bundle_details(console: Console, manifest: Manifest) -> None:
    """Print what --verbose adds to an export: the checks, the files, their ports and the cost."""
    print_checks(console, manifest)
    sizes = {name: record.size for name, record in manifest.files.items() if not wording.is_stored_sample(name)}
    files = [f"{name} ({wording.size_text(size)})" for name, size in sizes.items()]
    if stored := wording.stored_samples_text(manifest):
        files.append(stored)
    section(console, "Files", [*files, MANIFEST])
    if manifest.verdict == "failed":
        return
    if manifest.task:
        section(console, wording.task_text(manifest.task, manifest.task_assumed), [], always=True)
    for file, interface in manifest.program.running.items():
        section(console, f"Inputs of {file}", _ports(interface.inputs), _MAX_LINES)
        section(console, f"Outputs of {file}", _ports(interface.outputs), _MAX_LINES)
    section(console, "Cost on the chip", cost_lines(manifest.cost) if manifest.cost else [])


def _ports(ports: Sequence[Input | Output]) -> list[str]:
    lines = []
    for port in ports:
        name = f"{port.graph}: {port.name}" if port.graph else port.name
        lines.append(f"{name}: {wording.port_text(port)}")
    return lines


def print_bundle(console: Console, description: Mapping[str, Any]) -> None:
    """Print all that `inspect` has to say of a bundle."""
    manifest = Manifest.model_validate(description)
    if manifest.contents != "bundle":
        say(console, (_CONTENTS[manifest.contents], "bold"))
    print_summary(console, manifest)
    print_bundle_details(console, manifest)
    section(console, "Changed since the export", description["changed"])
