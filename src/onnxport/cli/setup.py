import click

from onnxport.cli.output import Outcome, reporting
from onnxport.core.progress import log


@click.command("setup")
@click.argument("toolchain", type=click.Choice(["rknn"]))
@click.option("--force", is_flag=True, help="Install it again.")
@reporting
def command(toolchain: str, force: bool) -> Outcome:
    """Install a vendor toolchain into an environment of its own."""
    from onnxport.report.terminal import say
    from onnxport.targets.rknn import environment

    log.warning(environment.LICENCE)
    python = environment.install(force=force)
    return Outcome(
        {"toolchain": toolchain, "version": environment.TOOLKIT_VERSION, "python": str(python)},
        lambda console: say(console, f"rknn-toolkit2 {environment.TOOLKIT_VERSION} is ready in {python.parents[1]}"),
    )
