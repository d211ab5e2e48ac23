"""`onnxport build`: the exports that a recipe lists, each only if something has changed."""

import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from onnxport.core.errors import OnnxportError
from onnxport.core.manifest import Verdict
from onnxport.core.progress import log
from onnxport.core.system import system_errors_explained
from onnxport.formats.publish import clear_leftovers
from onnxport.pipeline import run_export
from onnxport.recipes.read import Export, read_recipe
from onnxport.recipes.unchanged import reason_to_build
from onnxport.routes import as_path

Status = Literal[Verdict, "unchanged", "error", "bug"]


@dataclass(frozen=True)
class Row:
    """How one export ended."""

    source: str
    to: str
    chip: str | None
    out: str
    status: Status
    built_because: str | None
    reason: str | None
    warnings: list[str]
    seconds: float


def run_recipe(path: Path, *, force: bool) -> list[Row]:
    """The whole recipe is read first, so that a slip in its last line costs no time."""
    exports = read_recipe(path)
    rows = []
    for number, export in enumerate(exports, 1):
        log.info("Export %d of %d: %s", number, len(exports), export.out)
        rows.append(_run(export, force))
    return rows


def _run(export: Export, force: bool) -> Row:
    start, because = time.monotonic(), None

    def row(status: Status, reason: str | None = None, warnings: list[str] | None = None) -> Row:
        where = (str(export.source), export.to, export.options.chip, str(export.out))
        return Row(*where, status, because, reason, warnings or [], round(time.monotonic() - start, 1))

    try:
        with system_errors_explained():
            resolved = replace(export, source=as_path(export.source))
            because = "--force was given" if force else reason_to_build(resolved)
            if because is None:
                clear_leftovers(export.out)
                return row("unchanged")
            result = run_export(resolved.source, export.to, export.out, export.options)
    except OnnxportError as error:
        return row("error", str(error))
    except Exception as error:
        traceback.print_exc()
        return row("bug", f"This is a bug in onnxport: {error!r}\n  Please report it with the lines above.")
    report = f"\n  The report is in {result.path}." if result.verdict == "failed" else ""
    return row(result.verdict, result.reason and result.reason + report, result.warnings)
