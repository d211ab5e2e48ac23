from typing import TYPE_CHECKING

import click

from onnxport.cli.output import Outcome, reporting

if TYPE_CHECKING:
    from rich.console import Console


@click.command("doctor")
@reporting
def command() -> Outcome:
    """Say which routes and inputs work here, and the command that adds each missing one."""
    from onnxport.inspection import input_states, route_states
    from onnxport.report.terminal import say

    routes, inputs = route_states(), input_states()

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
