from typing import Any

import click

from onnxport import api
from onnxport.cli.flags import CommandWithOptions, given, target_option
from onnxport.cli.output import Outcome, reporting
from onnxport.keywords import check_keywords


@click.command("check", cls=CommandWithOptions, keywords=check_keywords)
@click.argument("model", type=click.Path(readable=False))
@target_option("The target to check the file for.")
@reporting
def command(model: str, to: str, **options: Any) -> Outcome:
    """Say what a target will refuse in an ONNX file, or run on its CPU. Exits with 1 on findings."""
    from onnxport.report.terminal import print_findings

    result = api.check(model, to=to, **given(options))
    return Outcome(result.model_dump(mode="json"), lambda to: print_findings(to, result), int(bool(result.findings)))
