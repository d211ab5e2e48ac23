from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxport.cli.flags import CommandWithOptions
from onnxport.cli.output import Outcome, reporting
from onnxport.options.commands import RunOptions

if TYPE_CHECKING:
    from rich.console import Console

    from onnxport.inference.results import RunReport


@click.command("run", cls=CommandWithOptions, keywords=RunOptions.keywords)
@click.argument("bundle", type=click.Path(readable=False, path_type=Path))
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write each output as .npy, with the mask, boxes, overlay, map or transcript.",
)
@click.option(
    "--crops", is_flag=True, help="Also write each box as a picture into DIR/crops. Faces are aligned to 112x112."
)
@reporting
def command(bundle: Path, inputs: tuple[Path, ...], out: Path | None, crops: bool, **options: Any) -> Outcome:
    """Run a bundle on images, point clouds, audio or arrays.

    An input is a file, a folder or a list file. The manifest's processing steps are applied on both sides.

    \b
    onnxport run out/face first.jpg second.jpg
    onnxport run out/streets photos/ -o masks/
    """
    from onnxport.inference.results import run_inputs

    report = run_inputs(bundle, inputs, out, RunOptions.parse(options), crops=crops)
    return Outcome(report.json, lambda console: _show(console, report))


def _show(console: "Console", report: "RunReport") -> None:
    from onnxport.report.terminal import say
    from onnxport.report.wording import task_text

    printed = report.json
    task = task_text(printed["task"], printed["task_assumed"])
    say(console, (f"{printed['file']} in {printed['runtime']}. {task}", "dim"))
    for warning in printed["warnings"]:
        say(console, ("warning: ", "yellow"), warning)
    for result, lines in zip(printed["results"], report.lines, strict=True):
        say(console, (result["input"], "bold"))
        for line in lines:
            say(console, f"  {line}")
