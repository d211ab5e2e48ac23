import click

from onnxport.cli.flags import one_of
from onnxport.cli.output import Outcome, reporting
from onnxport.core.progress import log
from onnxport.errors import OnnxportError
from onnxport.targets import TARGETS


@click.command("setup")
@click.argument("toolchain", metavar="TARGET", shell_complete=one_of(lambda ctx: TARGETS))
@click.option("--version", metavar="VERSION", help="Another version than the default. Exports use it from then on.")
@click.option("--force", is_flag=True, help="Install it again.")
@reporting
def command(toolchain: str, version: str | None, force: bool) -> Outcome:
    """Install a target's toolchain into an environment of its own, such as: onnxport setup rknn"""
    from onnxport.report.terminal import say
    from onnxport.routes import all_targets, find_target

    tools = find_target(toolchain).toolchain
    if tools is None:
        names = ", ".join(target.name for target in all_targets() if target.toolchain)
        raise OnnxportError(f"{toolchain} has no toolchain to install.", f"`setup` takes: {names}")
    version = version or tools.versions[0]
    if version not in tools.versions:
        raise OnnxportError(
            f"--version {version}: onnxport is not tested with that {tools.package}.",
            f"Choose one of: {', '.join(tools.versions)}",
        )
    log.warning(tools.licence)
    python = tools.install(version, force)
    return Outcome(
        {"toolchain": toolchain, "version": version, "python": str(python)},
        lambda console: say(console, f"{tools.package} {version} is ready in {python.parents[1]}"),
    )
