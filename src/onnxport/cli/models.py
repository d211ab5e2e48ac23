"""The small commands that take a model: `verify`, `check`, `inspect` and `meta`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxport import api
from onnxport.cli.flags import CommandWithOptions, given, target_option
from onnxport.cli.output import Outcome, reporting
from onnxport.core.messages import log
from onnxport.errors import OnnxportError
from onnxport.keywords import check_keywords, verify_keywords
from onnxport.options.commands import BOARD_TIMEOUT
from onnxport.options.declare import as_pairs

if TYPE_CHECKING:
    from rich.console import Console


@click.command("verify", cls=CommandWithOptions, keywords=lambda: {*verify_keywords(), "labels"})
@click.argument("reference", type=click.Path(readable=False))
@click.argument("candidate", required=False, type=click.Path(readable=False))
@click.option(
    "--device-outputs",
    type=click.Path(readable=False),
    metavar="DIR",
    help="What a device returned for the bundle's stored samples, as .npy or raw .bin files.",
)
@click.option("--on", metavar="BOARD", help="Run the bundle on a board: ssh://USER@HOST[:PORT] or adb://SERIAL.")
@click.option("--language", metavar="NAME", help="With --on: c or python. Default: C where it can be built.")
@click.option(
    "--timeout", metavar="SECONDS", help=f"With --on: the longest wait for one answer. Default: {BOARD_TIMEOUT}."
)
@reporting
def verify_command(reference: str, candidate: str | None, **options: Any) -> Outcome:
    """Compare two models or bundles, whoever made them, or a bundle with its stored samples.

    --precision chooses the limits. --inputs and --outputs name tensors that both models have.

    \b
    onnxport verify model.onnx converted.onnx
    onnxport verify out/face
    onnxport verify out/face --on ssh://root@board --samples faces/
    onnxport verify out/face --device-outputs from-board/
    """
    from onnxport.core.board import BoardResult
    from onnxport.core.manifest import EXIT_CODES
    from onnxport.report.board import print_board_result
    from onnxport.report.summary import print_checks, print_summary

    result = api.verify(reference, candidate, **given(options))
    return Outcome(
        result.model_dump(mode="json"),
        lambda console: (
            print_board_result(console, result) if isinstance(result, BoardResult) else print_summary(console, result)
        ),
        EXIT_CODES[result.verdict],
        show_details=lambda console: print_checks(console, result),
    )


@click.command("check", cls=CommandWithOptions, keywords=check_keywords)
@click.argument("model", type=click.Path(readable=False))
@target_option("The target to check the file for.")
@reporting
def check_command(model: str, to: str, **options: Any) -> Outcome:
    """Say what a target will refuse in an ONNX file, or run on its CPU. Exits with 1 on findings."""
    from onnxport.report.terminal import print_findings

    result = api.check(model, to=to, **given(options))
    exit_code = 1 if result.findings else 0
    return Outcome(result.model_dump(mode="json"), lambda console: print_findings(console, result), exit_code)


@click.command("inspect")
@click.argument("path", type=click.Path(readable=False))
@reporting
def inspect_command(path: str) -> Outcome:
    """Say what a model or bundle is, and give the command that exports it."""
    from onnxport.report.summary import print_bundle
    from onnxport.report.terminal import print_description

    description = api.inspect(path)
    show = print_bundle if description["kind"] == "bundle" else print_description
    return Outcome(description, lambda console: show(console, description))


@click.command("meta")
@click.argument("model", type=click.Path(readable=False, path_type=Path))
@click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Add or replace a key. Repeatable.")
@click.option("--unset", multiple=True, metavar="KEY", help="Remove a key. Repeatable.")
@click.option("--clear", is_flag=True, help="Remove every key first.")
@reporting
def meta_command(model: Path, pairs: tuple[str, ...], unset: tuple[str, ...], clear: bool) -> Outcome:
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
