from typing import Any

import click

from onnxport import api
from onnxport.cli.flags import GroupedCommand, given, with_options
from onnxport.cli.output import Outcome, reporting


@with_options()
@click.command("export", cls=GroupedCommand)
@click.argument("source", type=click.Path(readable=False))
@click.option("--to", required=True, metavar="TARGET", help="onnx, rknn, kneron, libspconv or sherpa-onnx.")
@click.option("-o", "--out", required=True, type=click.Path(), help="A new folder, an empty one or a bundle.")
@reporting
def command(source: str, to: str, out: str, **options: Any) -> Outcome:
    """Write a verified bundle.

    \b
    onnxport export model.onnx --to onnx --outputs features -o out/
    onnxport export face.onnx --to rknn --chip rk3588 --cut-l2-norm --mean 127.5 --std 128 -o out/
    """
    from onnxport.core.manifest import EXIT_CODES
    from onnxport.report.terminal import print_manifest

    result = api.export(source, to=to, out=out, **given(options))
    return Outcome(result.model_dump(mode="json"), lambda to: print_manifest(to, result), EXIT_CODES[result.verdict])
