from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxport.cli.output import Outcome, reporting

if TYPE_CHECKING:
    from rich.console import Console

_MOST_SHOWN = 5


@click.command("run")
@click.argument("bundle", type=click.Path(readable=False, path_type=Path))
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write each output as .npy, with the mask, overlay, map or transcript.",
)
@reporting
def command(bundle: Path, inputs: tuple[Path, ...], out: Path | None) -> Outcome:
    """Run a bundle on images, point clouds, audio or arrays.

    An input is a file, a folder or a list file. The manifest's host steps are applied on both sides.

    \b
    onnxport run out/face first.jpg second.jpg
    onnxport run out/streets photos/ -o masks/
    """
    from onnxport.usage.results import run_inputs

    summary = run_inputs(bundle, inputs, out)
    return Outcome(summary, lambda console: _show(console, summary))


def _show(console: "Console", summary: dict[str, Any]) -> None:
    from onnxport.report.terminal import say

    say(console, (f"{summary['file']} in {summary['runtime']}", "dim"))
    for warning in summary["warnings"]:
        say(console, ("warning: ", "yellow"), warning)
    for result in summary["results"]:
        say(console, (result["input"], "bold"))
        lines = [f'"{result["text"]}"'] if "text" in result else []
        lines += [f"{name}: {_output_text(figures)}" for name, figures in result["outputs"].items()]
        if mask := result.get("mask"):
            shares = [f"{_class_text(each)} {each['share']:.1%}" for each in mask["classes"]]
            lines.append("mask: {}x{}, ".format(*mask["shape"]) + _some(shares))
        for line in lines + [f"wrote {file}" for file in result["files"]]:
            say(console, f"  {line}")


def _output_text(figures: dict[str, Any]) -> str:
    text = f"{figures['dtype']} {figures['shape']}"
    if "top" in figures:
        return f"{text}, highest: " + _some([f"{_class_text(e)} {_number(e['score'])}" for e in figures["top"]])
    if "values" in figures:
        text += f" = {_some([*map(_number, figures['values'])])}"
    elif "min" in figures:
        text += f", from {_number(figures['min'])} to {_number(figures['max'])}"
    for key, words in (("length", "length"), ("similarity_to_first", "similarity to the first")):
        text += f"; {words} {_number(figures[key])}" if key in figures else ""
    return text


def _class_text(entry: dict[str, Any]) -> str:
    return str(entry["name"] or f"#{entry['label']}")


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _some(texts: list[str]) -> str:
    return ", ".join(texts[:_MOST_SHOWN] + ["..."] * (len(texts) > _MOST_SHOWN))
