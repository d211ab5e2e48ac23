from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxport.cli.output import Outcome, reporting
from onnxport.core.progress import log
from onnxport.errors import OnnxportError
from onnxport.options.declare import as_pairs

if TYPE_CHECKING:
    from rich.console import Console


@click.command("meta")
@click.argument("model", type=click.Path(readable=False, path_type=Path))
@click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Add or replace a key. Repeatable.")
@click.option("--unset", multiple=True, metavar="KEY", help="Remove a key. Repeatable.")
@click.option("--clear", is_flag=True, help="Remove every key first.")
@reporting
def command(model: Path, pairs: tuple[str, ...], unset: tuple[str, ...], clear: bool) -> Outcome:
    """Show or edit the metadata of an ONNX file, in place."""
    from onnxport.formats.bundle import is_bundle
    from onnxport.formats.onnx_metadata import edit_metadata, read_metadata
    from onnxport.report.terminal import say

    try:
        added: dict[str, str] = as_pairs(pairs)
    except ValueError as error:
        raise OnnxportError(f"--set {error}.", "Write it as --set author=me.") from None

    def edit(old: dict[str, str]) -> dict[str, str]:
        for key in unset:
            if key not in old:
                raise OnnxportError(f"{model} has no key {key!r}.", f"Its keys are: {', '.join(old) or 'none'}")
        return {key: value for key, value in old.items() if not clear and key not in unset} | added

    if added or unset or clear:
        metadata = edit_metadata(model, edit)
        if is_bundle(model.parent):
            log.warning("%s no longer has the hash in its bundle's manifest. `export --meta` avoids that.", model)
    else:
        metadata = read_metadata(model)

    def show(console: "Console") -> None:
        for line in [f"{key}={value}" for key, value in metadata.items()] or ["No metadata."]:
            say(console, line)

    return Outcome(metadata, show)
