from typing import TYPE_CHECKING

import click

from onnxport.cli.output import Outcome, reporting

if TYPE_CHECKING:
    from rich.console import Console


@click.command("doctor")
@reporting
def command() -> Outcome:
    """Say which routes work here, and the command that adds each missing one."""
    from onnxport.inspection import route_states
    from onnxport.report.terminal import say

    routes = route_states()

    def show(console: "Console") -> None:
        for route in routes:
            state = ("ready    ", "green") if route["ready"] else ("missing  ", "red")
            say(console, state, f"{route['source']} to {route['target']}")
            for each in route["missing"]:
                need = "checks more with" if each["only_for_checks"] else "needs"
                say(console, f"           {need} {each['what']}: ", (each["command"], "bold"))

    return Outcome({"routes": routes}, show)
