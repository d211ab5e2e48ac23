"""The Python interface. Heavy imports wait until a function is called."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxport.core.messages import system_errors_explained
from onnxport.errors import OnnxportError
from onnxport.keywords import check_keywords, parse_options, verify_keywords
from onnxport.options.commands import BoardOptions, EvaluateOptions, RunOptions, VerifyBundleOptions
from onnxport.options.dense import NormalizationOptions

if TYPE_CHECKING:
    from onnxport.core.manifest import Exported, VerificationResult
    from onnxport.core.records import Evaluation, Findings
    from onnxport.inference.bundle import Bundle
    from onnxport.options import Options


def export(source: Any, *, to: str, out: str | os.PathLike[str], **options: Any) -> Exported:
    """Write a verified bundle into the folder `out`. A keyword is a flag with underscores.

    Returns the manifest, with the folder as `path`. Look at its `verdict`: when that is "failed", `out` is
    untouched and `path` holds the report. Bad input raises `OnnxportError`.
    """
    from onnxport.pipeline import run_export
    from onnxport.routes import as_path

    with system_errors_explained():
        return run_export(as_path(source), to, Path(out), parse_options(options))


def verify(
    reference: Any,
    candidate: Any = None,
    *,
    device_outputs: str | os.PathLike[str] | None = None,
    on: str | None = None,
    **options: Any,
) -> VerificationResult:
    """Compare two models or bundles. Returns the `verdict`, its `reason`, the `checks` and `warnings`.

    A bundle alone is held against its hashes and its stored samples. With `device_outputs`, the answers in that folder
    are compared in place of those of this machine, and `mistakes` names what explains a failure. With `on`, such as
    "ssh://USER@HOST", the bundle runs on that board, and the result also has `board`, `timing` and `report`.
    """
    from onnxport.routes import as_path
    from onnxport.verification.comparison import run_comparison
    from onnxport.verification.device import verify_bundle

    of_a_board = {key: options.pop(key, None) for key in ("language", "timeout")}
    if on is not None:
        from onnxport.board.check import verify_on_board

        if candidate is not None or device_outputs is not None:
            raise OnnxportError(
                "--on takes the place of the candidate and of --device-outputs.", "Name the bundle alone."
            )
        given = _parse_only(options, BoardOptions.keywords(), "a check on a board").given()
        with system_errors_explained():
            return verify_on_board(as_path(reference), on, BoardOptions.parse(given | of_a_board))
    if misplaced := [key for key, value in of_a_board.items() if value is not None]:
        raise OnnxportError(f"--{misplaced[0]} applies only to a check on a board.", "Add --on, or leave it out.")
    if candidate is None:
        parsed = _parse_only(options, VerifyBundleOptions.keywords(), "a bundle alone")
        with system_errors_explained():
            return verify_bundle(as_path(reference), as_path(device_outputs), parsed)
    if device_outputs is not None:
        raise OnnxportError("--device-outputs takes the place of the candidate.", "Name the bundle alone.")
    parsed = _parse_only(options, verify_keywords(), "verify")
    with system_errors_explained():
        return run_comparison(as_path(reference), as_path(candidate), parsed)


def load(bundle: str | os.PathLike[str], **options: Any) -> Bundle:
    """Open a bundle, ready to `run` on files or arrays through its processing steps.

    `mean`, `std`, `channel_order` and `resize` are for a bundle that was exported without a mean and std.
    With `gallery` and an optional `match_threshold`, each result names its embeddings in `identities`.
    """
    from onnxport.inference.bundle import Bundle

    with system_errors_explained():
        of_a_gallery = {key: options.pop(key, None) for key in ("gallery", "match_threshold")}
        preparation = _parse_only(options, NormalizationOptions.keywords(), "load").given()
        return Bundle(Path(bundle), RunOptions.parse(preparation | of_a_gallery))


def evaluate(
    bundle: str | os.PathLike[str], *, samples: Any, labels: str | os.PathLike[str] | None = None, **options: Any
) -> Evaluation:
    """Measure a bundle's accuracy on labelled samples: its `metric` and `value`, with further ones in `metrics`.

    A data.yaml as `samples` brings its own labels. The other keywords are those of `load` for pictures.
    """
    from onnxport.inference.evaluation import evaluate_bundle

    with system_errors_explained():
        parsed = _parse_only({"samples": samples, "labels": labels} | options, EvaluateOptions.keywords(), "eval")
        return evaluate_bundle(Path(bundle), parsed.select(EvaluateOptions))


def check(model: str | os.PathLike[str], *, to: str, **options: Any) -> Findings:
    """Find what the target will refuse in an ONNX file, or run on its CPU. No `findings` means nothing was found.

    `chip` may name several, with commas. `chips` then compares them.
    """
    from onnxport.inspection import run_check

    with system_errors_explained():
        return run_check(Path(model), to, _parse_only(options, check_keywords(), "check"))


def inspect(path: Any) -> dict[str, Any]:
    """Say what a model or bundle is, as the JSON of `onnxport inspect --json`."""
    from onnxport.inspection import describe
    from onnxport.routes import as_path

    with system_errors_explained():
        return describe(as_path(path), os.fspath(path) if isinstance(path, str | os.PathLike) else None)


def _parse_only(options: dict[str, Any], allowed: Collection[str], command: str) -> Options:
    parsed = parse_options(options)
    parsed.refuse_others(allowed, f"to {command}")
    return parsed
