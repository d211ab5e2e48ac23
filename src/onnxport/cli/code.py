from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxport.cli.output import Outcome, reporting

if TYPE_CHECKING:
    from rich.console import Console

    from onnxport.core.target import Language
    from onnxport.inference.project import Project


@click.command("code")
@click.argument("bundle", type=click.Path(readable=False, path_type=Path))
@click.option("--language", type=click.Choice(["c", "python"]), required=True, help="The language of the program.")
@click.option("-o", "--out", type=click.Path(path_type=Path), metavar="DIR", required=True, help="The folder to write.")
@click.option("--force", is_flag=True, help="Replace the program's files in DIR, even if you have changed them.")
@reporting
def command(bundle: Path, language: "Language", out: Path, force: bool) -> Outcome:
    """Write a program that runs a bundle on the device, without onnxport.

    It has the processing steps, the runtime's calls, a self-test and a check for the device.

    \b
    onnxport code out/detector --language c -o detector/
    onnxport code out/speech --language python -o speech/
    """
    from dataclasses import asdict

    from onnxport.inference.project import write_project

    project = write_project(bundle, language, out, force=force)
    return Outcome(asdict(project), lambda console: _show(console, project))


def _show(console: "Console", project: "Project") -> None:
    from onnxport.report.terminal import say

    for warning in project.warnings:
        say(console, ("warning: ", "yellow"), warning)
    say(console, f"Wrote {project.program} into ", (project.path, "bold"), ".")
    for note in project.notes:
        say(console, f"  {note}")
    say(console, "  Run `make selftest` there, and read its README.md.")
