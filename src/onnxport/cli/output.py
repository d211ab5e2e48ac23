"""What all commands share: --json, --quiet, --verbose, progress, and how errors end the process."""

import functools
import io
import json
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import click

from onnxport.core.messages import log, system_errors_explained
from onnxport.errors import OnnxportError

if TYPE_CHECKING:
    from rich.console import Console

BAD_INPUT = 2
INTERNAL_ERROR = 70
INTERRUPTED = 130
_SECONDS_TO_CLEAN_UP = 3
_SECONDS_BETWEEN_COUNTS = 5


@dataclass(frozen=True)
class Outcome:
    """What a command returns: its result, the ways to print it, and the exit code."""

    data: Any
    """What --json prints."""
    show: "Callable[[Console], None]"
    exit_code: int = 0
    afterwards: "Callable[[Console], None] | None" = None
    """Runs when the result has been printed, with the console for errors."""
    show_details: "Callable[[Console], None] | None" = None
    """What --verbose prints after the result."""


def reporting(command: Callable[..., Outcome]) -> Callable[..., None]:
    """Give a command --json, --quiet and --verbose, print its `Outcome` or its error, and exit with the right code."""

    @click.option("--json", "as_json", is_flag=True, help="Print only the result, as JSON.")
    @click.option("-q", "--quiet", is_flag=True, help="Print nothing unless something goes wrong.")
    @click.option("-v", "--verbose", is_flag=True, help="Also print every check, and what vendor tools say.")
    @functools.wraps(command)
    def run(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
        errors = _console(sys.stderr)
        interrupts = list[float]()
        try:
            # Frameworks print as they please, and standard output is for the result alone.
            with (
                _interruptible(interrupts),
                _progress(errors, verbose, quiet or as_json),
                redirect_stdout(sys.stderr),
                system_errors_explained(),
            ):
                outcome = command(**arguments)
            # An error that escaped from here would exit with 1, which means `failed`.
            with system_errors_explained():
                _print(outcome, errors, as_json, quiet, verbose)
        except (Exception, KeyboardInterrupt) as error:
            # A library that is interrupted may raise an error of its own in its place.
            if interrupts or isinstance(error, KeyboardInterrupt):
                _fail(errors, OnnxportError("Interrupted."), as_json, INTERRUPTED)
            if isinstance(error, OnnxportError):
                _fail(errors, error, as_json, BAD_INPUT)
            traceback.print_exc()
            bug = OnnxportError(f"This is a bug in onnxport: {error!r}", "Please report it with the lines above.")
            _fail(errors, bug, as_json, INTERNAL_ERROR)
        _exit(outcome.exit_code)

    return run


def _print(outcome: Outcome, errors: "Console", as_json: bool, quiet: bool, verbose: bool) -> None:
    if as_json:
        with suppress(BrokenPipeError):
            click.echo(json.dumps(outcome.data, indent=2))
    elif not quiet or outcome.exit_code:
        console = errors if quiet else _console(sys.stdout)
        outcome.show(console)
        if verbose and outcome.show_details:
            outcome.show_details(console)
    if outcome.afterwards:
        outcome.afterwards(errors)


def _exit(code: int) -> NoReturn:
    """Exit with `code`. Python would change it if a stream cannot be flushed, so such a stream's text is dropped."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)


def _console(stream: TextIO) -> "Console":
    """Return a console for a stream. Under NO_COLOR it writes as to a pipe, without bold text and the spinner."""
    from rich.console import Console

    class PipeConsole(Console):
        def on_broken_pipe(self) -> None:
            """Go quiet when a reader such as `head` has seen enough. Rich would exit with 1."""
            self.quiet = True

    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack the letters of a name.
    return PipeConsole(stderr=stream is sys.stderr, force_terminal=False if os.environ.get("NO_COLOR") else None)


@contextmanager
def _interruptible(interrupts: list[float]) -> Iterator[None]:
    """Make Ctrl-C, `kill` and a closed terminal unwind the command, which stops its workers and removes its files.

    The time of each interrupt is added to `interrupts`.
    """

    def interrupt(number: int, frame: object) -> None:
        # An impatient second Ctrl-C would cut that short.
        if not interrupts or time.monotonic() - interrupts[-1] > _SECONDS_TO_CLEAN_UP:
            interrupts.append(time.monotonic())
            raise KeyboardInterrupt

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    earlier = {n: signal.signal(n, interrupt) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_IGN if interrupts else handler)


def _fail(console: "Console", error: OnnxportError, as_json: bool, code: int) -> NoReturn:
    from onnxport.report.terminal import say

    with suppress(OSError):  # The stream itself may be what failed.
        say(console, ("error: ", "bold red"), str(error))
        if as_json:
            click.echo(json.dumps({"error": error.message, "hint": error.hint}))
    _exit(code)


class _Progress(logging.Handler):
    """A spinner on a terminal. Elsewhere, a line whenever the work changes, and its count every few seconds."""

    def __init__(self, console: "Console", animate: bool) -> None:
        super().__init__()
        self._console = console
        self._last = ""
        self._said_at = 0.0
        self.status = console.status("") if animate else None

    def emit(self, record: logging.LogRecord) -> None:
        from rich.text import Text

        from onnxport.report.terminal import say

        message = record.getMessage()
        count = getattr(record, "count", "")
        if self.status and getattr(record, "may_prompt", False):
            self.status.stop()  # It would wipe out ssh's question for a password.
            say(self._console, (message, "dim"))
        elif self.status and record.levelno == logging.INFO:
            self.status.start()
            self.status.update(Text(f"{message} {count}"))
        elif message != self._last or (count and record.created - self._said_at > _SECONDS_BETWEEN_COUNTS):
            say(self._console, (f"{message} {count}".rstrip(), "dim"))
            self._said_at = record.created
        self._last = message


@contextmanager
def _progress(console: "Console", verbose: bool, silent: bool) -> Iterator[None]:
    handler = _Progress(console, console.is_terminal and not (verbose or silent))
    if verbose:
        log.setLevel(logging.DEBUG)
    else:
        log.setLevel(logging.WARNING if silent else logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    # What libraries log or warn of ends at the root logger, which prints it unless it has a handler.
    vendors = handler if verbose else logging.NullHandler()
    logging.root.addHandler(vendors)
    logging.captureWarnings(True)
    try:
        with handler.status or nullcontext():
            yield
    finally:
        logging.captureWarnings(False)
        logging.root.removeHandler(vendors)
        log.removeHandler(handler)
        log.propagate = True
        log.setLevel(logging.NOTSET)
