from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxport.cli.output import Outcome, reporting

if TYPE_CHECKING:
    from rich.console import Console

    from onnxport.core.manifest import Exported


@click.command("pack")
@click.argument("bundle", type=click.Path(readable=False, path_type=Path))
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    required=True,
    help="A new folder, an empty one or a pack.",
)
@reporting
def command(bundle: Path, out: Path) -> Outcome:
    """Copy only what the device needs from a bundle.

    The pack has a manifest, and no report, log or sample. `verify` checks its hashes, and `code` works from it.

    \b
    onnxport pack out/face -o release/face
    """
    from onnxport.packing import write_pack

    pack = write_pack(bundle, out)
    return Outcome(pack.model_dump(mode="json"), lambda console: _show(console, pack))


def _show(console: "Console", pack: "Exported") -> None:
    from onnxport.report.terminal import say
    from onnxport.report.wording import size_text

    if pack.verdict != "passed":
        say(console, ("warning: ", "yellow"), f"The export's verdict was {pack.verdict}. {pack.reason or ''}".strip())
    say(console, "Wrote the device's files and their manifest into ", (str(pack.path), "bold"), ".")
    for name, record in pack.files.items():
        say(console, f"  {name} ({size_text(record.size)})")
