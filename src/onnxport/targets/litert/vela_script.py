"""Runs as a worker that compiles."""

import subprocess
import sys


def compile_file(arguments: list[str]) -> str:
    """Return what Vela has printed. Its C++ core prints past Python's own streams."""
    command = [sys.executable, "-m", "ethosu.vela", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False)
    print(done.stdout)
    if done.returncode:
        raise RuntimeError(f"It ended with the status {done.returncode}")
    return done.stdout
