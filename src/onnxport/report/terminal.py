"""The summary at the end of a command."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from onnxport.core.accuracy import Evaluation, Metrics
from onnxport.core.findings import Findings, grouped
from onnxport.core.interface import Input, Output, shape_text
from onnxport.core.manifest import Budget, Evidence, Exported, Manifest
from onnxport.core.panels import Table
from onnxport.core.text import agreement_text, counted
from onnxport.report.cost import chip_rows, cost_lines
from onnxport.report.coverage import coverage_lines
from onnxport.report.wording import (
    budget_text,
    figures_text,
    instructions,
    port_text,
    printable,
    size_text,
    steps_around,
    task_text,
    trial_outcome,
    verdict_text,
)

_COLOURS = {"passed": "green", "unchecked": "yellow", "inconclusive": "yellow", "failed": "red"}
_STORED_SAMPLE = re.compile(r"sample\d+\.(input|expected)\d+\.")
_MOST_LINES, _MOST_ROWS_IN_AN_EXPORT = 8, 5


def _plain(text: str, style: str = "") -> Text:
    """Names come from files, so neither markup nor escape codes in them take effect."""
    return Text(printable(text), style)


def say(console: Console, *parts: str | tuple[str, str]) -> None:
    """Print a line from texts, or from pairs of a text and its style."""
    console.print(Text.assemble(*(_plain(p) if isinstance(p, str) else _plain(*p) for p in parts)), soft_wrap=True)


def _section(console: Console, title: str, lines: list[str], most: int | None = None, *, always: bool = False) -> None:
    if lines or always:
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
    _section(console, "Coverage", coverage_lines(evidence.coverage))
    if accuracy := evidence.accuracy:
        from onnxport.report.accuracy import accuracy_text

        _section(console, "Accuracy", [accuracy_text(accuracy)])
        _print_metrics(console, accuracy.metrics, _MOST_ROWS_IN_AN_EXPORT)
    if budget := evidence.budget:
        _section(console, f"Trials, for {budget_text(budget)}", _trials(budget))
    _section(console, "Warnings", evidence.warnings)


def print_evaluation(console: Console, result: Evaluation) -> None:
    from onnxport.report.accuracy import metric_title

    where = f"{counted(result.samples, 'sample')}, with {result.file} ({result.precision}) in {result.runtime}"
    say(console, (f"{metric_title(result.metric)} {result.value:.4f}", "bold"), f" on {where}")
    _print_metrics(console, result.metrics)
    _section(console, "Warnings", result.warnings)


def _print_metrics(console: Console, metrics: Metrics, most: int | None = None) -> None:
    """With `most`, only so many rows of each list, and no heat map."""
    from onnxport.report.accuracy import accuracy_tables, further_figures

    say(console, f"  {further_figures(metrics)}")
    for panel in accuracy_tables(metrics):
        assert isinstance(panel.body, Table)
        if most and any(cell.shade is not None for cell in panel.body.rows[0]):
            continue
        table = RichTable(box=SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in panel.body.headings:
            table.add_column(_plain(heading), overflow="fold")
        for row in panel.body.rows[:most]:
            table.add_row(*(_plain(" ".join(span.text for span in cell.spans)) for cell in row))
        say(console, (f"\n{panel.title}", "bold"), f" {panel.note}".rstrip())
        console.print(Padding(table, (0, 0, 0, 2), expand=False))


def _trials(budget: Budget) -> list[str]:
    width = max((len(trial.recipe) for trial in budget.trials), default=0)
    return [
        f"{trial.recipe:{width}}  {'-' if trial.size is None else size_text(trial.size):>9}  "
        f"{agreement_text(trial.agreement):10}  "
        + (f"accuracy {trial.accuracy:.4f}  " if trial.accuracy is not None else "")
        + trial_outcome(trial, budget)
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
    if manifest.task:
        _section(console, task_text(manifest.task, manifest.task_assumed), steps_around(manifest), always=True)
    for file, interface in manifest.chain.items():
        _print_ports(console, f"Feed {file}", interface.inputs)
        _print_ports(console, f"Read {file}", interface.outputs)
        _section(
            console, "Then", [f"{number}. {step.describe()}" for number, step in enumerate(interface.postprocess, 1)]
        )
    _section(console, "Cost on the chip", cost_lines(manifest.cost) if manifest.cost else [])
    _section(console, "Also", manifest.advice)


def _print_ports(console: Console, title: str, ports: Sequence[Input | Output]) -> None:
    lines = []
    for port in sorted(ports, key=lambda port: not instructions(port)):
        steps = "; ".join(instructions(port))
        name = f"{port.graph}: {port.name}" if port.graph else port.name
        lines.append(f"{name}: {port_text(port)}" + (f"\n  You must: {steps}." if steps else ""))
    _section(console, title, lines, max(_MOST_LINES, sum(bool(instructions(port)) for port in ports)))


def print_findings(console: Console, result: Findings) -> None:
    count = len(result.findings)
    say(
        console,
        (f"{count or 'No'} finding{'s' * (count != 1)}", "bold red" if count else "bold green"),
        f": {result.basis}",
    )
    if result.chips[1:]:
        _print_comparison(console, result)
    elif count:
        rows = [[each.node, each.operator, each.problem, each.remedy] for each in result.findings]
        _print_table(console, ["Node", "Operator", "Problem", "Remedy"], rows)
    if len(result.chips) == 1 and (cost := result.chips[0].cost):
        _section(console, "Cost on the chip", cost_lines(cost))
    _section(console, "Warnings", result.warnings)


def _print_comparison(console: Console, result: Findings) -> None:
    by_chip = {str(row.chip): [each for each in result.findings if each.chip == row.chip] for row in result.chips}
    counts = ["Findings", *(str(len(findings)) for findings in by_chip.values())]
    _print_table(console, ["", *by_chip], [*chip_rows(result.chips), counts])
    if any(row.cost and row.cost.cycles for row in result.chips):
        say(console, "The times are estimates from the compiler's cycles, for one NPU core. A board will be slower.")
    for chip, findings in by_chip.items():
        _section(console, f"Findings for the {chip}", grouped(findings))


def _print_table(console: Console, headings: list[str], rows: Sequence[Sequence[str | None]]) -> None:
    table = RichTable(box=SIMPLE_HEAD)
    for heading in headings:
        table.add_column(_plain(heading), overflow="fold")
    for row in rows:
        table.add_row(*(_plain(text or "") for text in row))
    console.print(table)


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
