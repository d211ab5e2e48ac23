"""`onnxport build`, and its table of results."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxport.cli.output import BAD_INPUT, INTERNAL_ERROR, Outcome, reporting

if TYPE_CHECKING:
    from rich.console import Console

    from onnxport.recipes import Row

_COLOURS = {"passed": "green", "unchanged": "dim", "unchecked": "yellow", "inconclusive": "yellow"}


@click.command("build")
@click.argument("recipe", default="onnxport.toml", type=click.Path(readable=False, path_type=Path))
@click.option("--force", is_flag=True, help="Also export what is unchanged.")
@reporting
def build_command(recipe: Path, force: bool) -> Outcome:
    """Run the exports that a recipe lists. Default: onnxport.toml.

    \b
    [[export]]
    source = "face.onnx"
    to = "rknn"
    chip = ["rk3588", "rk3566"]
    cut_l2_norm = true
    out = "out/face"
    """
    from onnxport.core.manifest import EXIT_CODES
    from onnxport.recipes import run_recipe

    rows = run_recipe(recipe, force=force)
    statuses = {row.status for row in rows}
    worst_first = {
        "bug": INTERNAL_ERROR,
        "error": BAD_INPUT,
        "failed": EXIT_CODES["failed"],
        "inconclusive": EXIT_CODES["inconclusive"],
    }
    code = next((code for status, code in worst_first.items() if status in statuses), 0)
    return Outcome({"exports": [*map(_as_json, rows)]}, lambda console: _show(console, rows), code)


def _as_json(row: "Row") -> dict[str, Any]:
    entry = asdict(row)
    if application := entry.pop("application"):
        entry |= application.model_dump(mode="json", include={"stages", "lost_by"})
    return entry


def _cells(row: "Row") -> dict[str, str]:
    from onnxport.core.messages import agreement_text
    from onnxport.report.accuracy import metric_title
    from onnxport.report.wording import size_text

    return {
        "Result": row.status,
        "Bundle": row.out,
        "Target": f"{row.to} {row.chip or ''}",
        "Format": row.precision or "",
        "Size": "" if row.size is None else size_text(row.size),
        "Accuracy": "" if row.accuracy is None else f"{metric_title(str(row.metric))} {row.accuracy:.4f}",
        "Before": "" if row.previous_accuracy is None else f"{row.previous_accuracy:.4f}",
        "Agreement": "" if row.agreement is None else agreement_text(row.agreement),
        "Time": f"{row.seconds} s",
        "Built because": row.built_because or "",
    }


def _show(console: "Console", rows: "list[Row]") -> None:
    from rich.cells import cell_len

    from onnxport.formats.bundle import private_folder
    from onnxport.report.terminal import say
    from onnxport.report.wording import cost_sentence

    for row in rows:
        lines = [f"{row.status}: {row.reason}"] if row.reason else []
        lines += row.warnings
        if row.application and row.status != "unchanged":
            lines += [
                f"For each {stage.runs_for_each}: {cost_sentence(stage.cost)}"
                for stage in row.application.stages
                if stage.cost
            ]
        if not lines:
            continue
        say(console, (row.out, "bold"))
        for line in lines:
            say(console, "  " + line.replace("\n", "\n  "))
        say(console)
    # Aligned by hand, so that a path is never cut or folded.
    named = [_cells(row) for row in rows]
    headings = [heading for heading in named[0] if any(each[heading] for each in named)]
    table = [headings, *([each[heading] for heading in headings] for each in named)]
    widths = [max(map(cell_len, column)) + 2 for column in zip(*table, strict=True)]
    for cells in table:
        first, *rest = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        heading = "bold" if cells is table[0] else ""
        say(console, (first, heading or _COLOURS.get(cells[0], "red")), ("".join(rest).rstrip(), heading))
    if private := [str(folder) for row in rows if (folder := private_folder(Path(row.out))).is_dir()]:
        say(console)
        say(console, ("Do not share the folders with data from your samples: ", "bold"), ", ".join(private))
