"""Runs as a worker that compiles."""

from contextlib import redirect_stdout
from io import StringIO

from ethosu.vela.vela import main


def compile_file(arguments: list[str]) -> str:
    """Return what Vela has printed."""
    with redirect_stdout(StringIO()) as printed:
        try:
            status = main(arguments)
        except SystemExit as end:  # An option that it does not take.
            status = end.code
    print(printed.getvalue())
    if status:
        raise RuntimeError(f"It ended with the status {status}")
    return printed.getvalue()
