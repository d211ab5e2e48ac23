"""Runs the named benchmarks, or all, and rewrites their sections of docs/benchmarks.md."""

import os
import pkgutil
import platform
import re
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import RUNS

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
NAMES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
HEAD = f"""# Benchmarks

`make bench` writes this page. Unless stated otherwise, a figure is the median wall time of {RUNS} whole processes, with
their peak memory. All tools use the library versions in `constraints.txt`. Trust the ratios more than the seconds.
"""


def hardware() -> str:
    processor = Path("/proc/cpuinfo").read_text()
    found = re.search(r"model name\s*: (.*)", processor)
    sha = "with" if re.search(r"\b(sha_ni|sha2)\b", processor) else "without"
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{found[1] if found else platform.machine()} {sha} SHA instructions, {os.cpu_count()} cores, {memory:.0f} GiB"
    )


def main(wanted: list[str]) -> None:
    for name in wanted or NAMES:
        if run := getattr(import_module(f"benchmarks.{name}"), "run", None) if name != "__main__" else None:
            with tempfile.TemporaryDirectory(prefix="onnxport-bench-") as folder:
                section = f"{run(Path(folder)).strip()}\n\n`make bench ONLY={name}` on {hardware()}."
            print(section, flush=True)
            write(name, section)


def write(name: str, section: str) -> None:
    parts = re.split(r"<!-- (\w+) -->\n", PAGE.read_text()) if PAGE.exists() else [""]
    sections = dict(zip(parts[1::2], parts[2::2], strict=True)) | {name: section}
    PAGE.write_text(HEAD + "".join(f"\n<!-- {key} -->\n{sections[key].strip()}\n" for key in sorted(sections)))


main(sys.argv[1:])
