"""The commonest job, where start-up is most of the time. Each tool has a fresh install of its own."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import ROOT, in_turn, table
from benchmarks.models import chain

_QUICK = "ml-dtypes!=0.7.0"
_IMPORTS = "import click, jinja2, numpy, onnx_ir, onnxruntime, PIL.Image, pydantic.main, rich.console"
_THROUGH_ONNX_IR = """
import gc, sys, onnx_ir as ir, onnx_ir.passes.common as common
gc.disable()
ir.save(common.ShapeInferencePass()(ir.load(sys.argv[1])).model, sys.argv[2])
"""


def install(folder: Path, *packages: object) -> Path:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True, capture_output=True)
    return folder / "bin"


def run(folder: Path) -> str:
    face, long = Path(os.environ["ONNXPORT_TEST_DATA"], "models/mobilefacenet.onnx"), chain(folder / "c.onnx", 20_000)
    ours, theirs = install(folder / "ours", ROOT, _QUICK) / "onnxport", folder / "theirs.onnx"
    ours_plain = install(folder / "ours-plain", ROOT) / "onnxport"
    export = [ours, "export", "--to", "onnx", "-o", folder / "out"]
    jobs = {
        "MobileFaceNet, verified": ([*export, face], "onnxslim", [face, theirs, "--model-check"]),
        "A chain of 20,000 nodes, simplified": ([*export, long, "--no-verify"], "onnxsim", [long, theirs]),
    }
    rows = []
    for job, (command, peer, arguments) in jobs.items():
        plain = install(folder / peer, peer, "onnxruntime") / peer
        helped = install(folder / f"{peer}-helped", peer, "onnxruntime", _QUICK) / peer
        times = in_turn([ours_plain, *command[1:]], [plain, *arguments], command, [helped, *arguments])
        pairs = times[:2], times[2:]
        rows.append([job, peer, *(f"{own:.2f} s and {other:.2f} s ({own / other:.2f})" for own, other in pairs)])
    python = ours.with_name("python")
    parts = {
        "Importing our dependencies": [python, "-c", _IMPORTS],
        "Exporting a tiny model and writing its report": [*export, ROOT / "examples/embedding.onnx", "--no-verify"],
        "MobileFaceNet, unverified": [*export, face, "--no-verify"],
        "MobileFaceNet, verified": [*export, face],
        "The chain in onnx-ir alone: load, infer shapes, save": [python, "-c", _THROUGH_ONNX_IR, long, theirs],
    }
    profile = [[part, f"{seconds:.2f} s"] for part, seconds in zip(parts, in_turn(*parts.values()), strict=True)]
    return f"""## Small jobs

Each tool is installed by pip into an empty environment, without torch. Times are medians of 7 runs in turn: ours, the
peer's, and their ratio. onnxslim runs with `--model-check`. onnx imports ml_dtypes, whose release 0.7.0 is slow to
import. `constraints.txt` excludes that release, and the last column excludes it for both tools.

{table(["Job", "Peer", "As pip installs it", "Without ml_dtypes 0.7.0"], rows)}

Where the time goes, as whole processes without that release. Verification runs eight inputs through the source, through
the result with the optimiser off and on, and through a copy that measures coverage. onnxslim runs one input through two
models, and writes no report. onnxsim holds its graph in C++, where onnx-ir makes Python objects.

{table(["Process", "Time"], profile)}
"""
