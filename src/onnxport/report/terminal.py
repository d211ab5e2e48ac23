"""The summary at the end of a command."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxport.core.findings import Findings
from onnxport.core.interface import Input, Output, shape_text
from onnxport.core.manifest import Budget, Evidence, Exported, Manifest
from onnxport.report.wording import (
    agreement_text,
    figures_text,
    instructions,
    port_text,
    printable,
    size_text,
    trial_outcome,
    verdict_text,
)

_COLOURS = {"passed": "green", "unchecked": "yellow", "inconclusive": "yellow", "failed": "red"}
_STORED_SAMPLE = re.compile(r"sample\d+\.(input|expected)\d+\.")
_MOST_LINES = 8


def _plain(text: str, style: str = "") -> Text:
    """Names come from files, so neither markup nor escape codes in them take effect."""
    return Text(printable(text), style)


def say(console: Console, *parts: str | tuple[str, str]) -> None:
    """Print a line from texts, or from pairs of a text and its style."""
    console.print(Text.assemble(*(_plain(p) if isinstance(p, str) else _plain(*p) for p in parts)), soft_wrap=True)


def _section(console: Console, title: str, lines: list[str], most: int | None = None) -> None:
    if lines:
        say(console, (f"\n{title}", "bold"))
    for line in lines[:most]:
        say(console, "  " + line.replace("\n", "\n  "))
    if most and len(lines) > most:
        say(console, f"  ... and {len(lines) - most} more")


def print_evidence(console: Console, evidence: Evidence) -> None:
    say(console, (evidence.verdict, f"bold {_COLOURS[evidence.verdict]}"), f": {verdict_text(evidence)}")
    lines = []
    for check in evidence.checks:
        lines.append(f"{check.verdict}: {check.file} in {check.runtime}: {figures_text(check)}")
        heard = [each for output in check.outputs for each in output.transcripts]
        heard.sort(key=lambda each: each.reference in (None, each.candidate))
        for each in heard[:_MOST_LINES]:
            other = "" if each.reference in (None, each.candidate) else f', where the source has "{each.reference}"'
            lines.append(f'  {each.sample}: "{each.candidate}"{other}')
        if check.note and check.decisive:
            lines.append(f"  {check.note}")
    _section(console, "Checks", lines)
    if budget := evidence.budget:
        _section(console, f"Trials, for {budget.measure} of at least {budget.min_agreement:g}", _trials(budget))
    _section(console, "Warnings", evidence.warnings)


def _trials(budget: Budget) -> list[str]:
    width = max((len(trial.recipe) for trial in budget.trials), default=0)
    return [
        f"{trial.recipe:{width}}  {'-' if trial.size is None else size_text(trial.size):>9}  "
        f"{agreement_text(trial.agreement):10}  {trial_outcome(trial, budget)}"
        for trial in budget.trials
    ]


def print_manifest(console: Console, manifest: Manifest) -> None:
    print_evidence(console, manifest)
    where = f" in {manifest.path}" if isinstance(manifest, Exported) else ""
    files = [f"{name} ({size_text(record.size)})" for name, record in manifest.files.items()]
    if stored := [line for line in files if _STORED_SAMPLE.search(line)]:
        files = [*(line for line in files if line not in stored), f"{len(stored)} files of stored samples"]
    if manifest.verdict == "failed":
        _section(console, f"No model was written. The report is{where or ' here'}", files)
        return
    _section(console, f"Files{where}", [*files, "onnxport.json"])
    sides: dict[str, Sequence[Input | Output]] = {"Feed": manifest.inputs, "Read": manifest.outputs}
    for title, ports in sides.items():
        lines = []
        for port in sorted(ports, key=lambda port: not instructions(port)):
            steps = "; ".join(instructions(port))
            name = f"{port.graph}: {port.name}" if port.graph else port.name
            lines.append(f"{name}: {port_text(port)}" + (f"\n  You must: {steps}." if steps else ""))
        needing_steps = sum(bool(instructions(port)) for port in ports)
        _section(console, f"{title} {manifest.target.file}", lines, max(_MOST_LINES, needing_steps))
    _section(console, "Also", manifest.advice)


def print_findings(console: Console, result: Findings) -> None:
    count = len(result.findings)
    say(
        console,
        (f"{count or 'No'} finding{'s' * (count != 1)}", "bold red" if count else "bold green"),
        f": {result.basis}",
    )
    if count:
        table = Table("Node", "Operator", "Problem", "Remedy", box=SIMPLE_HEAD)
        for column in table.columns:
            column.overflow = "fold"
        for each in result.findings:
            table.add_row(*(_plain(text or "") for text in (each.node, each.operator, each.problem, each.remedy)))
        console.print(table)
    _section(console, "Warnings", result.warnings)


def print_description(console: Console, description: Mapping[str, Any]) -> None:
    """What `inspect` found, whatever keys the source gave."""
    if description["kind"] == "bundle":
        print_manifest(console, Manifest.model_validate(description))
        _section(console, "Changed since the export", description["changed"])
        return
    for key, value in description.items():
        title = key.replace("_", " ").capitalize().replace("Ir ", "IR ").replace("l2", "L2") + ": "
        if isinstance(value, list) and value and isinstance(value[0], dict):
            say(console, (title, "bold"))
            for entry in value:
                say(console, f"  {_entry_text(entry)}")
        else:
            say(console, (title, "bold"), size_text(value) if key == "size" else _value_text(value))


def _entry_text(entry: Mapping[str, Any]) -> str:
    if {"name", "dtype", "shape"} <= entry.keys():
        return f"{entry['name']}: {entry['dtype'] or 'not a tensor'} {shape_text(entry['shape'])}"
    return _value_text(entry)


def _value_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} = {_value_text(each)}" for key, each in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(_value_text, value)) or "none"
    return f"{value:,}" if type(value) is int else str(value)
