"""`onnxport build`: the exports that a recipe lists, each only if something has changed."""

import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from onnxport.core.manifest import Application, Manifest, Verdict, answer_metrics
from onnxport.core.messages import log, system_errors_explained
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import read_manifest
from onnxport.formats.publish import clear_leftovers
from onnxport.pipeline import run_export
from onnxport.precision import Precision
from onnxport.recipes.application import build_application
from onnxport.recipes.read import ApplicationExport, Export, read_recipe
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
    precision: Precision | None = None
    size: int | None = None
    """Bytes of the files that go to the device."""
    metric: str | None = None
    accuracy: float | None = None
    """The accuracy of the build, where the export had labels."""
    previous_accuracy: float | None = None
    """That of the bundle which was in `out` before, if it was scored on the same samples."""
    agreement: float | None = None
    """The agreement with the source, by the task's measure."""
    application: Application | None = None
    """For an application: its stages, with their cost."""


def run_recipe(path: Path, *, force: bool) -> list[Row]:
    """Run a recipe's exports, and return how each ended. Without `force`, unchanged ones are skipped.

    The whole recipe is read first, so that a slip in its last line costs no time.
    """
    exports = read_recipe(path)
    rows = []
    for number, export in enumerate(exports, 1):
        log.info("Export %d of %d: %s", number, len(exports), export.out)
        rows.append(_run(export, force))
    return rows


def _run(export: Export | ApplicationExport, force: bool) -> Row:
    start = time.monotonic()
    because = None

    def row(status: Status, reason: str | None = None, warnings: list[str] | None = None) -> Row:
        where = (str(export.source), export.to, export.chip, str(export.out))
        return Row(*where, status, because, reason, warnings or [], round(time.monotonic() - start, 1))

    try:
        with system_errors_explained():
            resolved = _resolved(export)
            because = "--force was given" if force else reason_to_build(resolved)
            if because is None:
                clear_leftovers(export.out)
                return _with_metrics(row("unchanged"), read_manifest(export.out))
            if isinstance(resolved, ApplicationExport):
                result = build_application(resolved)
            else:
                result = run_export(resolved.source, export.to, export.out, export.options)
    except OnnxportError as error:
        return row("error", str(error))
    except Exception as error:
        traceback.print_exc()
        return row("bug", f"This is a bug in onnxport: {error!r}\n  Please report it with the lines above.")
    reason = result.reason
    if reason and result.verdict == "failed":
        reason += f"\n  The report is in {result.path}."
    return _with_metrics(row(result.verdict, reason, result.warnings), result)


def _resolved(export: Export | ApplicationExport) -> Export | ApplicationExport:
    """Return the export with a folder in place of each name of a hub model."""
    if isinstance(export, ApplicationExport):
        return replace(export, stages=tuple(replace(each, source=as_path(each.source)) for each in export.stages))
    return replace(export, source=as_path(export.source))


def _with_metrics(row: Row, manifest: Manifest) -> Row:
    target = manifest.target
    accuracy = manifest.accuracy
    of_the_build = [check for check in manifest.checks if check.file == target.file or manifest.application]
    agreements = [output.agreement for output in answer_metrics(of_the_build) if output.agreement is not None]
    return replace(
        row,
        precision=target.precision,
        size=target.size,
        metric=accuracy.metric if accuracy else None,
        accuracy=accuracy.bundle if accuracy else None,
        previous_accuracy=accuracy.previous if accuracy and row.status != "unchanged" else None,
        agreement=next(iter(agreements), None) if manifest.application else min(agreements, default=None),
        application=manifest.application,
    )
