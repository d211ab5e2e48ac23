"""The command line. Its commands parse and print, and import the rest when they run."""

import gc

import click

from onnxport.cli.build import build_command
from onnxport.cli.bundles import code_command, eval_command, pack_command, run_command
from onnxport.cli.export import export_command
from onnxport.cli.installation import doctor_command, setup_command
from onnxport.cli.models import check_command, inspect_command, meta_command, verify_command

_COMMANDS = [
    export_command,
    verify_command,
    check_command,
    inspect_command,
    run_command,
    eval_command,
    code_command,
    pack_command,
    meta_command,
    build_command,
    doctor_command,
    setup_command,
]


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="onnxport", message="%(package)s %(version)s")
def onnxport() -> None:
    """Export a trained model to an edge runtime, and check that it computes the same thing."""


def main() -> None:
    gc.set_threshold(500_000)  # The imports make 300,000 objects, and a large graph many more. They all stay.
    try:
        onnxport(prog_name="onnxport")
    finally:
        gc.freeze()  # Nor is there any point in collecting them on the way out.
