"""The small commands that take a bundle: `run`, `eval`, `code` and `pack`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxport import api
from onnxport.cli.flags import CommandWithOptions
from onnxport.cli.output import Outcome, reporting
from onnxport.options.commands import EvaluateOptions, RunOptions

if TYPE_CHECKING:
    from rich.console import Console

    from onnxport.core.manifest import Exported
    from onnxport.core.target import Language
    from onnxport.inference.project import Project
    from onnxport.inference.results import RunReport


@click.command("run", cls=CommandWithOptions, keywords=RunOptions.keywords)
@click.argument("bundle", type=click.Path(readable=False, path_type=Path))
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write the boxes, mask or transcript, or else the outputs as .npy. For a video: every frame's answer.",
)
@click.option(
    "--crops", is_flag=True, help="Also write each box as a picture into DIR/crops. Faces are aligned to 112x112."
)
@click.option(
    "--gallery",
    type=click.Path(readable=False),
    metavar="DIR",
    help="Name each embedding: a folder with a subfolder of pictures for each name, or a gallery that C has saved.",
)
@click.option(
    "--match-threshold",
    metavar="X",
    help="The minimum cosine for a gallery match. Default: measured on the build's labels.",
)
@click.option("--raw", is_flag=True, help="Also write the outputs as .npy where there are boxes or a mask.")
@click.option("--simulator", is_flag=True, help="For RKNN: build the bundle again, and give the simulator's answers.")
@reporting
def run_command(
    bundle: Path, inputs: tuple[Path, ...], out: Path | None, crops: bool, raw: bool, simulator: bool, **options: Any
) -> Outcome:
    """Run a bundle on images, videos, point clouds, audio or arrays.

    An input is a file, a folder or a list file. The manifest's processing steps are applied on both sides.

    \b
    onnxport run out/face first.jpg second.jpg
    onnxport run out/door visitors.jpg --gallery people/
    onnxport run out/streets photos/ -o masks/
    onnxport run out/yolo street.mp4 -o results/
    """
    from onnxport.inference.results import run_inputs

    report = run_inputs(bundle, inputs, out, RunOptions.parse(options), crops=crops, raw=raw, simulator=simulator)
    return Outcome(report.json, lambda console: _show_results(console, report))


def _show_results(console: "Console", report: "RunReport") -> None:
    from onnxport.report.terminal import say
    from onnxport.report.wording import task_text

    printed = report.json
    task = task_text(printed["task"], printed["task_assumed"])
    say(console, (f"{printed['file']} in {printed['runtime']}. {task}", "dim"))
    if "match_threshold" in printed:
        say(console, (f"A gallery match needs a cosine of at least {printed['match_threshold']:g}.", "dim"))
    for warning in printed["warnings"]:
        say(console, ("warning: ", "yellow"), warning)
    for result, lines in zip(printed["results"], report.lines, strict=True):
        say(console, (result["input"], "bold"))
        for line in lines:
            say(console, f"  {line}")


@click.command("eval", cls=CommandWithOptions, keywords=EvaluateOptions.keywords)
@click.argument("bundle", type=click.Path(readable=False))
@reporting
def eval_command(bundle: str, samples: tuple[str, ...], labels: str | None, **options: Any) -> Outcome:
    """Measure the accuracy of a bundle on labelled samples.

    \b
    onnxport eval out/pets --samples photos/ --labels photos/
    onnxport eval out/streets --samples photos/ --labels masks/
    onnxport eval out/yolo --samples data.yaml
    onnxport eval out/speech --samples clips/ --labels manifest.jsonl
    """
    from onnxport.report.terminal import print_evaluation

    result = api.evaluate(bundle, samples=samples, labels=labels, **options)
    return Outcome(result.model_dump(mode="json"), lambda console: print_evaluation(console, result))


@click.command("code")
@click.argument("bundle", type=click.Path(readable=False, path_type=Path))
@click.option("--language", type=click.Choice(["c", "python"]), required=True, help="The language of the program.")
@click.option("-o", "--out", type=click.Path(path_type=Path), metavar="DIR", required=True, help="The folder to write.")
@click.option(
    "--prefix", metavar="NAME", default="model", help="In C: starts the library's symbols, and names its header."
)
@click.option("--force", is_flag=True, help="Replace the program's files in DIR, even if you have changed them.")
@reporting
def code_command(bundle: Path, language: "Language", out: Path, prefix: str, force: bool) -> Outcome:
    """Write a program that runs a bundle on the device, without onnxport.

    It has the processing steps, the runtime's calls, a self-test and a check for the device.

    \b
    onnxport code out/detector --language c -o detector/
    onnxport code out/faces --language c --prefix face -o face/
    onnxport code out/speech --language python -o speech/
    """
    from dataclasses import asdict

    from onnxport.inference.project import write_project

    project = write_project(bundle, language, out, force=force, prefix=prefix)
    return Outcome(asdict(project), lambda console: _show_project(console, project))


def _show_project(console: "Console", project: "Project") -> None:
    from onnxport.report.terminal import say

    for warning in project.warnings:
        say(console, ("warning: ", "yellow"), warning)
    say(console, f"Wrote {project.program} into ", (project.path, "bold"), ".")
    for note in project.notes:
        say(console, f"  {note}")
    say(console, "  Run `make selftest` there, and read its README.md.")


@click.command("pack")
@click.argument("bundle", type=click.Path(readable=False, path_type=Path))
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    required=True,
    help="A new folder, an empty one or a pack.",
)
@reporting
def pack_command(bundle: Path, out: Path) -> Outcome:
    """Copy only what the device needs from a bundle.

    The pack has a manifest, and no report, log or sample. `verify` checks its hashes, and `code` works from it.

    \b
    onnxport pack out/face -o release/face
    """
    from onnxport.packing import write_pack

    pack = write_pack(bundle, out)
    return Outcome(pack.model_dump(mode="json"), lambda console: _show_pack(console, pack))


def _show_pack(console: "Console", pack: "Exported") -> None:
    from onnxport.report.terminal import say
    from onnxport.report.wording import size_text

    if pack.verdict != "passed":
        say(console, ("warning: ", "yellow"), f"The export's verdict was {pack.verdict}. {pack.reason or ''}".strip())
    say(console, "Wrote the device's files and their manifest into ", (str(pack.path), "bold"), ".")
    for name, record in pack.files.items():
        say(console, f"  {name} ({size_text(record.size)})")
