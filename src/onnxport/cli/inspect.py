import click

from onnxport import api
from onnxport.cli.output import Outcome, reporting


@click.command("inspect")
@click.argument("path", type=click.Path(readable=False))
@reporting
def command(path: str) -> Outcome:
    """Say what a model or bundle is, and give the command that exports it."""
    from onnxport.report.summary import print_bundle
    from onnxport.report.terminal import print_description

    description = api.inspect(path)
    show = print_bundle if description["kind"] == "bundle" else print_description
    return Outcome(description, lambda console: show(console, description))
