from typing import Any

import click

from onnxport import api
from onnxport.cli.flags import GroupedCommand, given, with_options
from onnxport.cli.output import Outcome, reporting


@with_options(api.VERIFY_OPTIONS)
@click.command("verify", cls=GroupedCommand)
@click.argument("reference", type=click.Path(readable=False))
@click.argument("candidate", type=click.Path(readable=False))
@reporting
def command(reference: str, candidate: str, **options: Any) -> Outcome:
    """Compare two models or bundles, whoever made them.

    --precision chooses the limits. --inputs and --outputs name tensors that both models have.
    """
    from onnxport.core.manifest import EXIT_CODES
    from onnxport.report.terminal import print_evidence

    result = api.verify(reference, candidate, **given(options))
    return Outcome(result.model_dump(mode="json"), lambda to: print_evidence(to, result), EXIT_CODES[result.verdict])
