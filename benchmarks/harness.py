"""Measuring whole processes, and writing tables."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

RUNS = int(os.environ.get("BENCH_RUNS", "3"))
ROOT = Path(__file__).parent.parent
LIMIT_HEADINGS = [
    "Job",
    "Processor",
    "onnxport",
    "Start-up",
    "One SHA-256 pass",
    "`cp` and `sync`",
    "Ratio to the limit",
]
_EXAMPLE = ROOT / "examples/embedding.onnx"
_HASH = "import hashlib, sys; hashlib.file_digest(open(sys.argv[1], 'rb'), 'sha256')"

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
    costs = []
    for _ in range(runs):
        if before:
            before()
        with tempfile.NamedTemporaryFile("r") as report:
            done = subprocess.run(
                list(map(str, python(_STARTER, report.name, *command))), capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
            costs.append(Cost(*map(float, report.read().split()), done.stdout))
    return _typical(costs)


def in_turn(*commands: Sequence[object], runs: int = RUNS) -> list[Cost]:
    """Like `measure` for each command, but they take turns, so that a slow spell of the machine falls on all."""
    rounds = [[measure(command, 1) for command in commands] for _ in range(runs)]
    return [_typical(costs) for costs in zip(*rounds, strict=True)]


def _typical(costs: Sequence[Cost]) -> Cost:
    seconds = statistics.median(cost.seconds for cost in costs)
    cpu_seconds = statistics.median(cost.cpu_seconds for cost in costs)
    return Cost(seconds, cpu_seconds, max(cost.mebibytes for cost in costs), costs[-1].output)


def beside_the_limit(job: str, command: Sequence[object], source: Path, out: Path) -> list[list[object]]:
    """Rows for `LIMIT_HEADINGS`: a command that turns `source` into the folder `out`, beside what that must cost."""
    copy = source.with_name("copy")

    def clean() -> None:
        shutil.rmtree(out, ignore_errors=True)
        copy.unlink(missing_ok=True)
        os.sync()

    copying = measure(["sh", "-c", 'cp --reflink=never "$0" "$1" && sync', source, copy], before=clean).seconds
    start_up = measure(onnxport("export", _EXAMPLE, "--to", "onnx", "--no-verify", "-o", out), before=clean).seconds
    rows = []
    for name, prefix in {"as it is": [], "SHA instructions off": ["env", "OPENSSL_ia32cap=:~0x20000000"]}.items():
        hashing = measure([*prefix, *python(_HASH, source)]).seconds
        ours = measure([*prefix, *command], before=clean)
        ratio = (ours.seconds - start_up) / max(hashing, copying)
        rows.append([job, name, ours, *(f"{each:.2f} s" for each in (start_up, hashing, copying)), f"{ratio:.2f}"])
    return rows


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
