"""A board, and the result of a check on it, for the terminal and as a page."""

from collections.abc import Sequence

from rich.console import Console

from onnxport.core.board import Board, BoardResult, Duration, Timing
from onnxport.core.manifest import Manifest
from onnxport.core.messages import counted
from onnxport.report import wording
from onnxport.report.accuracy import accuracy_text
from onnxport.report.html import accuracy_parts, render_page
from onnxport.report.summary import COLOURS, transcript_lines
from onnxport.report.terminal import say, section

Rows = list[tuple[str, str]]
_SIDES = ("this machine", "the board")
_MAX_TRANSCRIPTS = 3


def _joined(*parts: str | None, between: str = ", ") -> str:
    return between.join(filter(None, parts))


def _board_rows(board: Board) -> Rows:
    libc = _joined(board.libc, board.libc_version, between=" ")
    rows = [
        ("Board", _joined(board.address, board.model)),
        ("Processor", _joined(board.processor, board.chip) or "unknown"),
        ("System", _joined(board.system, board.kernel, libc or "an unknown C library")),
    ]
    if board.npu_runtime or board.npu_driver:
        driver = board.npu_driver or "unknown (reading its version may need root)"
        rows.append(("NPU", f"runtime {board.npu_runtime or 'unknown'}, driver {driver}"))
    return rows


def _result_rows(result: BoardResult) -> Rows:
    rows = [*_board_rows(result.board), ("Program", str(result.program))]
    for check in result.checks:
        if check.outputs:
            against = wording.reference_text(check)
            rows.append(("Ran", f"{wording.files_text(check)} on {wording.samples_text(check)}, against {against}"))
            rows.append(("Result", wording.metrics_text(check)))
        for number, line in enumerate(transcript_lines(check)[:_MAX_TRANSCRIPTS]):
            rows.append(("" if number else "Words", line))
    if result.step_samples:
        inputs = counted(result.step_samples, "input")
        rows.append(("Steps", f"The board's pre- and postprocessing agree with onnxport's, on {inputs}."))
    return rows


def _time_rows(timing: Timing) -> list[tuple[str, Duration, str]]:
    estimate = "" if timing.estimated_ms is None else f"The compiler's estimate is {timing.estimated_ms:.2f} ms."
    return [
        ("Preprocessing", timing.preparation, ""),
        ("Network", timing.network, estimate),
        ("Postprocessing", timing.decoding, ""),
        ("Total", timing.total, ""),
    ]


def _time_title(timing: Timing) -> str:
    return f"Time of {counted(timing.runs, 'run')} after warming up, on {timing.input}"


def _meaning(result: BoardResult) -> str:
    if result.reason:
        return result.reason
    if any(check.against_bundle for check in result.checks):
        return "The board agrees with the bundle on this machine, which the export compared with the source."
    return "The board agrees with the source's outputs that are stored in the bundle."


def _print_rows(console: Console, rows: Rows) -> None:
    for title, text in rows:
        say(console, (f"  {title:10}", "bold"), text)


def print_board(console: Console, board: Board, problems: Sequence[str]) -> None:
    """Print what `doctor --on` found."""
    tools = [("Compiler", board.compiler or "none"), ("Python", board.python or "none")]
    _print_rows(console, [*_board_rows(board), *tools, ("Libraries", _joined(*board.libraries.values()) or "none")])
    section(console, "Problems", list(problems))


def print_board_result(console: Console, result: BoardResult) -> None:
    say(console, (result.verdict, f"bold {COLOURS[result.verdict]}"), f": {_meaning(result)}")
    rows = _result_rows(result)
    if result.accuracy:
        rows.append(("Accuracy", accuracy_text(result, _SIDES)))
    if result.report:
        rows.append(("Report", result.report))
    _print_rows(console, rows)
    if result.timing:
        lines = [
            f"{title:15}{each.median_ms:9.2f} ms{each.p95_ms:9.2f} ms  {note}".rstrip()
            for title, each, note in _time_rows(result.timing)
        ]
        section(console, _time_title(result.timing), [f"{'median':>27}{'95%':>12}", *lines])
    section(console, "Open questions from the export, which this board has answered", result.settled)
    section(console, "Warnings", result.warnings)


def render_board_report(bundle: Manifest, result: BoardResult) -> str:
    return render_page(
        "board.html",
        manifest=result,  # Under this name, checks.html finds its checks.
        bundle=bundle,
        meaning=_meaning(result),
        rows=_result_rows(result),
        times=(_time_title(result.timing), _time_rows(result.timing)) if result.timing else None,
        accuracy=accuracy_parts(result, _SIDES),
    )
