"""Measuring whole processes, and writing tables."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

RUNS = int(os.environ.get("BENCH_RUNS", "3"))

# A child's peak memory starts from its parent's, so a fresh, small process does the starting.
_STARTER = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[2:])
_, status, usage = os.wait4(child.pid, 0)
with open(sys.argv[1], "w") as file:
    print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    mebibytes: float
    output: str = ""

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.mebibytes:,.0f} MiB"


def onnxport(*arguments: object) -> list[object]:
    return [sys.executable, "-m", "onnxport", *arguments]


def peer(program: str, *arguments: object) -> list[object]:
    """A program of the environment that `make bench` sets up for the peers."""
    return [Path(sys.prefix) / "peers" / "bin" / program, *arguments]


def python(code: str, *arguments: object) -> list[object]:
    return [sys.executable, "-c", code, *arguments]


def measure(command: Sequence[object], runs: int = RUNS, before: Callable[[], object] | None = None) -> Cost:
    """The median time and the highest peak memory of a command. `before` is not timed."""
    rows, output = [], ""
    for _ in range(runs):
        if before:
            before()
        with tempfile.NamedTemporaryFile("r") as report:
            done = subprocess.run(
                list(map(str, python(_STARTER, report.name, *command))), capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
            rows.append([float(number) for number in report.read().split()])
            output = done.stdout
    seconds, cpu_seconds, mebibytes = zip(*rows, strict=True)
    return Cost(statistics.median(seconds), statistics.median(cpu_seconds), max(mebibytes), output)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
