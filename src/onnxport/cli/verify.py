from typing import Any

import click

from onnxport import api
from onnxport.cli.flags import CommandWithOptions, given
from onnxport.cli.output import Outcome, reporting
from onnxport.keywords import verify_keywords


@click.command("verify", cls=CommandWithOptions, keywords=verify_keywords)
@click.argument("reference", type=click.Path(readable=False))
@click.argument("candidate", required=False, type=click.Path(readable=False))
@click.option(
    "--device-outputs",
    type=click.Path(readable=False),
    metavar="DIR",
    help="What a device returned for the bundle's stored samples, as .npy or raw .bin files.",
)
@reporting
def command(reference: str, candidate: str | None, device_outputs: str | None, **options: Any) -> Outcome:
    """Compare two models or bundles, whoever made them, or a bundle with its stored samples.

    --precision chooses the limits. --inputs and --outputs name tensors that both models have.

    \b
    onnxport verify model.onnx converted.onnx
    onnxport verify out/face
    onnxport verify out/face --device-outputs from-board/
    """
    from onnxport.core.manifest import EXIT_CODES
    from onnxport.report.summary import print_checks, print_summary

    result = api.verify(reference, candidate, device_outputs=device_outputs, **given(options))
    return Outcome(
        result.model_dump(mode="json"),
        lambda to: print_summary(to, result),
        EXIT_CODES[result.verdict],
        show_details=lambda to: print_checks(to, result),
    )
