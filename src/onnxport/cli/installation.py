"""The commands about what is installed: `doctor` and `setup`."""

from typing import TYPE_CHECKING

import click

from onnxport.cli.flags import one_of
from onnxport.cli.output import Outcome, reporting
from onnxport.core.messages import log
from onnxport.errors import OnnxportError
from onnxport.targets import TARGETS

if TYPE_CHECKING:
    from rich.console import Console


@click.command("doctor")
@click.option("--on", metavar="BOARD", help="Look at a board instead: ssh://USER@HOST[:PORT] or adb://SERIAL.")
@reporting
def doctor_command(on: str | None) -> Outcome:
    """Say which routes and inputs work here, and the command that adds each missing one."""
    if on is not None:
        return _look_at_board(on)

    from onnxport.inspection import input_states, route_states
    from onnxport.report.terminal import say

    routes = route_states()
    inputs = input_states()

    def show(console: "Console") -> None:
        rows = [(f"{route['source']} to {route['target']}", route) for route in routes]
        rows += [(f"reading {each['input']}", each) for each in inputs]
        for title, row in rows:
            state = ("ready    ", "green") if row["ready"] else ("missing  ", "red")
            say(console, state, title)
            for each in row["missing"]:
                need = "checks more with" if each["only_for_checks"] else "needs"
                say(console, f"           {need} {each['what']}: ", (each["command"], "bold"))

    return Outcome({"routes": routes, "inputs": inputs}, show)


def _look_at_board(address: str) -> Outcome:
    from onnxport.board.facts import examine
    from onnxport.report.board import print_board

    board, problems = examine(address)
    data = {"board": board.model_dump(mode="json"), "problems": problems}
    return Outcome(data, lambda console: print_board(console, board, problems))


@click.command("setup")
@click.argument("toolchain", metavar="TARGET", shell_complete=one_of(lambda ctx: TARGETS))
@click.option("--version", metavar="VERSION", help="Another version than the default. Exports use it from then on.")
@click.option("--force", is_flag=True, help="Install it again.")
@reporting
def setup_command(toolchain: str, version: str | None, force: bool) -> Outcome:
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
