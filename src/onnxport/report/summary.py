"""The end of an export or a verification: the verdict in a few lines, and the details that --verbose adds."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from onnxport.core.manifest import Budget, Check, Exported, Manifest, VerificationResult
from onnxport.core.text import agreement_text, some_of
from onnxport.formats.bundle import MANIFEST, REPORT
from onnxport.program.ports import Input, Output
from onnxport.report import wording
from onnxport.report.accuracy import accuracy_text
from onnxport.report.cost import cost_lines, cost_sentence
from onnxport.report.coverage import coverage_lines
from onnxport.report.terminal import print_metrics, say, section

_COLOURS = {"passed": "green", "unchecked": "yellow", "inconclusive": "yellow", "failed": "red"}
_MOST_LINES, _MOST_ROWS, _MOST_TRANSCRIPTS = 8, 5, 3
_WEIGHTS = (".bin", ".data", ".weights")
_CONTENTS = {
    "pack": "A pack: only the device's files, from this export.",
    "private": "The private folder of this export. Do not hand it over.",
}
_INPUTS = {"image": "PHOTO", "points": "CLOUD", "audio": "RECORDING", "text": "TEXT_FILE"}


def print_summary(console: Console, verification: VerificationResult, samples: Sequence[str] = ()) -> None:
    """`samples` are the paths that the user gave."""
    say(
        console,
        (verification.verdict, f"bold {_COLOURS[verification.verdict]}"),
        f": {wording.verdict_text(verification)}",
    )
    rows = _comparison(verification)
    if isinstance(verification, Manifest) and verification.cost and (cost := cost_sentence(verification.cost)):
        rows.append(("Cost", cost))
    if isinstance(verification, Exported):
        rows += _next_steps(verification, samples)
    for title, text in rows:
        say(console, (f"  {title:10}", "bold"), text)
    section(console, "Warnings", verification.warnings)
    if verification.budget and verification.budget.trials[1:]:
        _print_trials(console, verification.budget)
    if isinstance(verification, Manifest) and verification.verdict != "failed":
        section(console, "In your application", _duties(verification))


def _comparison(verification: VerificationResult) -> list[tuple[str, str]]:
    if not (checks := wording.main_checks(verification)):
        return []
    main, files = checks[0], some_of([*dict.fromkeys(check.file for check in checks)])
    rows = [("Ran", f"{files} ({main.precision}) in {main.runtime}, on {wording.samples_text(*checks)}")]
    if main.reference:
        rows += [("Against", wording.reference_text(main)), ("Result", wording.figures_text(*checks))]
    if verification.accuracy:
        rows.append(("Accuracy", accuracy_text(verification.accuracy)))
    spoken = [lines for check in verification.checks if (lines := _transcripts(check)[:_MOST_TRANSCRIPTS])]
    rows += [("" if number else "Words", line) for number, line in enumerate(spoken[-1] if spoken else ())]
    return rows + [("Note", main.note)] * bool(main.note)


def _transcripts(check: Check) -> list[str]:
    """Those that differ come first."""
    heard = [each for output in check.outputs for each in output.transcripts]
    heard.sort(key=lambda each: each.reference in (None, each.candidate))
    return [
        f'{each.sample}: "{each.candidate}"'
        + ("" if each.reference in (None, each.candidate) else f', where the source has "{each.reference}"')
        for each in heard
    ]


def report_of(result: Exported) -> Path:
    """The illustrated report."""
    return (result.private_path or result.path) / REPORT


def _next_steps(result: Exported, samples: Sequence[str]) -> list[tuple[str, str]]:
    report = [("Report", str(report_of(result)))] if REPORT in result.files else []
    if result.private_path:
        report.append(("Private", f"{result.private_path} holds what comes from your samples. Do not hand it over."))
        if any(map(wording.is_stored_sample, result.files)):
            report.append(("", "With --save-samples the bundle holds samples too. `onnxport pack` leaves them out."))
    if result.verdict == "failed":
        return [("Files", "No model was written."), *report]
    weights = [name for name in result.files if name.endswith(_WEIGHTS) and not wording.is_stored_sample(name)]
    models = dict.fromkeys(
        [*result.program.running, *weights, *(name for name in result.files if name in result.companions)]
    )
    sizes = [f"{name} ({wording.size_text(result.files[name].size)})" for name in models if name in result.files]
    kind = (
        next((port.kind for port in result.program.interface.inputs), "tensor") if result.task != "speech" else "audio"
    )
    command = shlex.join(["onnxport", "run", str(result.path), *(samples[:1] or [_INPUTS.get(kind, "INPUT")])])
    rows = [("Files", f"{result.path}: {', '.join(sizes)}"), *report, ("Next", command)]
    if result.verdict == "passed" and not samples:
        rows.append(("", "To check it on your own data, export again with --samples."))
    return rows


def _duties(manifest: Manifest) -> list[str]:
    """What gives wrong answers without an error if it is left out."""
    lines = [f"For a whole picture: {step}." for step in wording.steps_around(manifest)]
    for file, interface in manifest.program.running.items():
        where = f" of {file}" if manifest.stages else ""
        for side, ports in (("Input", interface.inputs), ("Output", interface.outputs)):
            for port in ports:
                lines += _listed(f"{side} {port.name}{where}, {wording.port_text(port)}", wording.instructions(port))
        lines += _listed("From the outputs to the answer", [step.describe() for step in interface.postprocess])
    return lines + manifest.advice


def _listed(title: str, steps: Sequence[str]) -> list[str]:
    if steps[1:]:
        return [f"{title}:", *(f"  {number}. {step[0].upper()}{step[1:]}." for number, step in enumerate(steps, 1))]
    return [f"{title}: {step}." for step in steps]


def _print_trials(console: Console, budget: Budget) -> None:
    width = max((len(trial.recipe) for trial in budget.trials), default=0)
    lines = [
        f"{trial.recipe:{width}}  {'-' if trial.size is None else wording.size_text(trial.size):>9}  "
        f"{agreement_text(trial.agreement):10}  "
        + (f"accuracy {trial.accuracy:.4f}  " if trial.accuracy is not None else "")
        + wording.trial_outcome(trial, budget)
        for trial in budget.trials
    ]
    section(console, f"Trials, for {wording.budget_text(budget)}", lines)


def print_checks(console: Console, verification: VerificationResult) -> None:
    lines = []
    for check in verification.checks:
        figures = f"{wording.figures_text(check)}, on {wording.samples_text(check)}"
        lines.append(f"{wording.outcome_text(check)}: {check.file} in {check.runtime}: {figures}")
        notes = [f"Compared with {wording.reference_text(check)}.", *[check.note] * bool(check.note and check.decisive)]
        lines += [f"  {line}" for line in (*notes, *_transcripts(check)[:_MOST_LINES])]
    section(console, "Checks", lines)
    section(console, "Coverage", coverage_lines(verification.coverage))
    if verification.accuracy:
        section(console, "Accuracy of the export", [], always=True)
        print_metrics(console, verification.accuracy.metrics, _MOST_ROWS)
    if verification.budget and not verification.budget.trials[1:]:
        _print_trials(console, verification.budget)


def print_bundle_details(console: Console, manifest: Manifest) -> None:
    print_checks(console, manifest)
    sizes = {name: record.size for name, record in manifest.files.items() if not wording.is_stored_sample(name)}
    files = [f"{name} ({wording.size_text(size)})" for name, size in sizes.items()]
    section(console, "Files", [*files, *filter(None, [wording.stored_samples_text(manifest)]), MANIFEST])
    if manifest.verdict == "failed":
        return
    if manifest.task:
        section(console, wording.task_text(manifest.task, manifest.task_assumed), [], always=True)
    for file, interface in manifest.program.running.items():
        section(console, f"Inputs of {file}", _ports(interface.inputs), _MOST_LINES)
        section(console, f"Outputs of {file}", _ports(interface.outputs), _MOST_LINES)
    section(console, "Cost on the chip", cost_lines(manifest.cost) if manifest.cost else [])


def _ports(ports: Sequence[Input | Output]) -> list[str]:
    return [f"{f'{port.graph}: ' if port.graph else ''}{port.name}: {wording.port_text(port)}" for port in ports]


def print_bundle(console: Console, description: Mapping[str, Any]) -> None:
    """All that `inspect` has to say of one."""
    manifest = Manifest.model_validate(description)
    if manifest.contents != "bundle":
        say(console, (_CONTENTS[manifest.contents], "bold"))
    print_summary(console, manifest)
    print_bundle_details(console, manifest)
    section(console, "Changed since the export", description["changed"])
