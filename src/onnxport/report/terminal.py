"""Printing lines, sections and tables, and the results of `eval`, `check` and `inspect`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from onnxport.core.messages import counted, in_brackets
from onnxport.core.panels import Table
from onnxport.core.records import Evaluation, Findings, Metrics, finding_sentences
from onnxport.program.ports import shape_text
from onnxport.report.wording import (
    chip_rows,
    cost_lines,
    printable,
    size_text,
)


def _plain(text: str, style: str = "") -> Text:
    """Return text in which neither markup nor escape codes take effect, since names come from files."""
    return Text(printable(text), style)


def say(console: Console, *parts: str | tuple[str, str]) -> None:
    """Print a line from texts, or from pairs of a text and its style."""
    console.print(Text.assemble(*(_plain(p) if isinstance(p, str) else _plain(*p) for p in parts)), soft_wrap=True)


def section(
    console: Console, title: str, lines: list[str], max_lines: int | None = None, *, always: bool = False
) -> None:
    """Print a title and up to `max_lines` lines. Without lines, the title is only printed with `always`."""
    if lines or always:
        say(console, (f"\n{title}", "bold"))
    for line in lines[:max_lines]:
        say(console, "  " + line.replace("\n", "\n  "))
    if max_lines and len(lines) > max_lines:
        say(console, f"  ... and {len(lines) - max_lines} more")


def print_evaluation(console: Console, result: Evaluation) -> None:
    from onnxport.report.accuracy import accept_rate_lines, metric_title

    where = f"{counted(result.samples, 'sample')}, with {result.file} ({result.precision}) in {result.runtime}"
    say(
        console,
        (f"{metric_title(result.metric)} {result.value:.4f}", "bold"),
        f"{in_brackets(result.interval)} on {where}",
    )
    for line in accept_rate_lines(result.metrics.accept_rates):
        say(console, f"  {line}")
    print_metrics(console, result.metrics)
    section(console, "Warnings", result.warnings)


def print_metrics(console: Console, metrics: Metrics, max_rows: int | None = None) -> None:
    """Print the further metrics and their tables. With `max_rows`, tables are cut, and heat maps are left out."""
    from onnxport.report.accuracy import accuracy_tables, further_metrics_text

    say(console, f"  {further_metrics_text(metrics)}")
    for panel in accuracy_tables(metrics):
        assert isinstance(panel.body, Table)
        if max_rows and any(cell.shade is not None for cell in panel.body.rows[0]):
            continue
        table = RichTable(box=SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in panel.body.headings:
            table.add_column(_plain(heading), overflow="fold")
        for row in panel.body.rows[:max_rows]:
            table.add_row(*(_plain(" ".join(span.text for span in cell.spans)) for cell in row))
        say(console, (f"\n{panel.title}", "bold"), f" {panel.note}".rstrip())
        console.print(Padding(table, (0, 0, 0, 2), expand=False))


def print_findings(console: Console, result: Findings) -> None:
    count = len(result.findings)
    noun = "finding" if count == 1 else "findings"
    say(console, (f"{count or 'No'} {noun}", "bold red" if count else "bold green"), f": {result.basis}")
    if len(result.chips) > 1:
        _print_comparison(console, result)
    elif count:
        rows = [[each.node, each.operator, each.problem, each.remedy] for each in result.findings]
        _print_table(console, ["Node", "Operator", "Problem", "Remedy"], rows)
    if len(result.chips) == 1 and (cost := result.chips[0].cost):
        section(console, "Cost on the chip", cost_lines(cost))
    section(console, "Warnings", result.warnings)


def _print_comparison(console: Console, result: Findings) -> None:
    by_chip = {str(row.chip): [each for each in result.findings if each.chip == row.chip] for row in result.chips}
    counts = ["Findings", *(str(len(findings)) for findings in by_chip.values())]
    _print_table(console, ["", *by_chip], [*chip_rows(result.chips), counts])
    if any(row.cost and row.cost.cycles for row in result.chips):
        say(console, "The times are estimates from the compiler's cycles, for one NPU core. A board will be slower.")
    for chip, findings in by_chip.items():
        section(console, f"Findings for the {chip}", finding_sentences(findings))


def _print_table(console: Console, headings: list[str], rows: Sequence[Sequence[str | None]]) -> None:
    table = RichTable(box=SIMPLE_HEAD)
    for heading in headings:
        table.add_column(_plain(heading), overflow="fold", no_wrap=not heading)
    for row in rows:
        table.add_row(*(_plain(text or "") for text in row))
    console.print(table)


def print_description(console: Console, description: Mapping[str, Any]) -> None:
    """Print what `inspect` found, whatever keys the source gave."""
    for key, value in description.items():
        if key == "command":
            continue
        title = key.replace("_", " ").capitalize().replace("Ir ", "IR ").replace("l2", "L2") + ": "
        if isinstance(value, list) and value and isinstance(value[0], dict):
            say(console, (title, "bold"))
            for entry in value:
                say(console, f"  {_entry_text(entry)}")
        else:
            say(console, (title, "bold"), size_text(value) if key == "size" else _value_text(value))
    if command := description.get("command"):
        has_gaps = re.search(r" --\S+ [A-Z_]+ ", command)
        title = "Export it with your own values for the words in capitals:" if has_gaps else "Export it with:"
        section(console, title, [command])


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
