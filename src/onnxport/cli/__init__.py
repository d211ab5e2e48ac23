"""The command line: one file a command. They parse and print, and import the rest when they run."""

import gc

import click

from onnxport.cli import build, check, code, doctor, evaluate, export, inspect, meta, pack, run, setup, verify


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="onnxport", message="%(package)s %(version)s")
def onnxport() -> None:
    """Export a trained model to an edge runtime, and check that it computes the same thing."""


for _module in (export, verify, check, inspect, run, evaluate, code, pack, meta, build, doctor, setup):
    onnxport.add_command(_module.command)


def main() -> None:
    gc.set_threshold(200_000)  # A large graph is many small objects that all stay, so collecting often is wasted.
    try:
        onnxport(prog_name="onnxport")
    finally:
        gc.freeze()  # Nor is there any point in collecting them on the way out.
