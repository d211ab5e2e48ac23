from typing import Any

import click

from onnxport import api
from onnxport.cli.flags import GroupedCommand, given, target_option, with_options
from onnxport.cli.output import Outcome, reporting


@with_options(api.CHECK_OPTIONS)
@click.command("check", cls=GroupedCommand)
@click.argument("model", type=click.Path(readable=False))
@target_option("The target to check the file for.")
@reporting
def command(model: str, to: str, **options: Any) -> Outcome:
    """Say what a target will refuse in an ONNX file, or run on its CPU. Exits with 1 on findings."""
    from onnxport.report.terminal import print_findings

    result = api.check(model, to=to, **given(options))
    return Outcome(result.model_dump(mode="json"), lambda to: print_findings(to, result), int(bool(result.findings)))
