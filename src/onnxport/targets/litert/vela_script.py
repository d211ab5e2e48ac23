"""Runs as a worker that compiles."""

from ethosu.vela.vela import main


def compile_file(arguments: list[str]) -> None:
    try:
        status = main(arguments)
    except SystemExit as end:  # An option that it does not take.
        status = end.code
    if status:
        raise RuntimeError(f"It ended with the status {status}")
