"""`onnxport export`, whose help groups the options by route."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxport import api
from onnxport.cli.flags import CommandWithOptions, given, target_option
from onnxport.cli.output import Outcome, reporting
from onnxport.keywords import all_options
from onnxport.options import Section
from onnxport.options.dense import INPUT
from onnxport.options.general import LIDAR, SPEECH
from onnxport.options.pytorch import MMSEGMENTATION, PYTORCH
from onnxport.targets import TARGETS

if TYPE_CHECKING:
    from rich.console import Console

# Each route's title, examples and remark stand before the first section of options that is its own.
ROUTES: dict[Section, tuple[str, list[str], str]] = {
    INPUT: (
        "An ONNX file",
        [
            "model.onnx --to onnx --outputs features -o out/",
            "face.onnx --to rknn --chip rk3588 --cut-l2-norm --mean 127.5 --std 128 -o out/",
            "face.onnx --to kneron --chip kl720 --mean 127.5 --std 128 --bake-normalization -o out/",
            "yolo.onnx --to ncnn --task detection --precision fp16 -o out/",
            "yolo.onnx --to openvino --task detection --precision int8 --samples photos/ -o out/",
            "face.onnx --to qnn --chip sm8650 --precision w8a16 --samples faces/ -o out/",
        ],
        "`onnxport doctor` lists the targets that each kind of source can reach.",
    ),
    PYTORCH: (
        "PyTorch, and spconv modules",
        ["net.py:build --checkpoint last.pth --shape 1x3x224x224 --to onnx -o out/", "model.pt2 --to onnx -o out/"],
        "A dense network also takes the options for an ONNX file, and a sparse one those for LiDAR.",
    ),
    MMSEGMENTATION: (
        "MMSegmentation",
        ["stdc.pth --to kneron --chip kl720 --bake-normalization --samples street.jpg -o out/"],
        "It also takes most options for an ONNX file and for PyTorch.",
    ),
    LIDAR: (
        "A LiDAR backbone to libspconv or onnx",
        ["second.pth --to libspconv --preset kitti --samples frame.bin -o out/"],
        "",
    ),
    SPEECH: (
        "A NeMo speech model or Whisper to sherpa-onnx",
        [
            "parakeet.nemo --to sherpa-onnx --samples speech.wav -o out/",
            "hf:openai/whisper-tiny --to sherpa-onnx --precision int8 --samples clips/ -o out/",
        ],
        "",
    ),
}


class _ByRoute(CommandWithOptions):
    def format_section(
        self, section: Section | None, rows: list[tuple[str, str]], formatter: click.HelpFormatter
    ) -> None:
        if section is not None and section in ROUTES:
            title, examples, remark = ROUTES[section]
            formatter.write(f"\n{f'== {title} '.ljust(formatter.width, '=')}\n")
            formatter.write("".join(f"  onnxport export {example}\n" for example in examples))
            if remark:
                with formatter.indentation():
                    formatter.write_paragraph()
                    formatter.write_text(remark)
        super().format_section(section, rows, formatter)


@click.command("export", cls=_ByRoute, keywords=lambda: all_options().keywords())
@click.argument("source", type=click.Path(readable=False))
@target_option(f"One of: {', '.join(TARGETS)}.")
@click.option("-o", "--out", required=True, type=click.Path(), help="A new folder, an empty one or a bundle.")
@click.option("--show", is_flag=True, help="Open the report in a browser.")
@reporting
def export_command(source: str, to: str, out: str, show: bool, **options: Any) -> Outcome:
    """Write a verified bundle.

    The kind of SOURCE is recognised from its content. The options that routes share come first, and then each route
    with its examples and its own options.

    SOURCE can also be a Hugging Face model, as hf:OWNER/NAME[@REVISION] or a saved folder. Its own files give the
    task and the preparation, so it needs only --to and --samples.
    """
    from onnxport.core.manifest import EXIT_CODES
    from onnxport.report.summary import print_bundle_details, print_summary, report_of

    result = api.export(source, to=to, out=out, **given(options))
    return Outcome(
        result.model_dump(mode="json"),
        lambda console: print_summary(console, result, samples=options["samples"]),
        EXIT_CODES[result.verdict],
        partial(_open_in_browser, report_of(result)) if show else None,
        lambda console: print_bundle_details(console, result),
    )


def _open_in_browser(report: Path, errors: "Console") -> None:
    from onnxport.report.terminal import say

    # In a process of its own, because browsers print, and standard output is for the result alone.
    program = "import sys, webbrowser; sys.exit(not webbrowser.open(sys.argv[1]))"
    command = [sys.executable, "-I", "-c", program, report.resolve().as_uri()]
    if not report.exists():
        say(errors, "There is no report to show.")
    elif subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        say(errors, f"No browser could be opened. Set BROWSER, or open {report} yourself.")
