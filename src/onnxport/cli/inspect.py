import click

from onnxport import api
from onnxport.cli.output import Outcome, reporting


@click.command("inspect")
@click.argument("path", type=click.Path(readable=False))
@reporting
def command(path: str) -> Outcome:
    """Say what a model or bundle is, and what it can be exported to."""
    from onnxport.report.terminal import print_description

    description = api.inspect(path)
    return Outcome(description, lambda console: print_description(console, description))
