"""The commonest job, where start-up is most of the time. All tools share one fresh environment."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import ROOT, in_turn, table
from benchmarks.models import chain

_RUNS = 7
_IMPORTS = """
import gc, os, sys
gc.disable()
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import click, jinja2, numpy, onnx_ir, onnxruntime, PIL.Image, pydantic.main, rich.console
gc.freeze()
"""
_INFERENCE = """
for _ in range(4):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(sys.argv[1], settings)
    for _ in range(8):
        session.run(None, {session.get_inputs()[0].name: numpy.ones((1, 3, 112, 112), "f")})
"""


def install(folder: Path) -> Path:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    packages = ["--constraint", ROOT / "constraints.txt", ROOT, "onnxslim", "onnxsim==0.8.1"]
    subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True, capture_output=True)
    return folder / "bin"


def run(folder: Path) -> str:
    face, long = Path(os.environ["ONNXPORT_TEST_DATA"], "models/mobilefacenet.onnx"), chain(folder / "c.onnx", 20_000)
    programs, theirs = install(folder / "environment"), folder / "theirs.onnx"
    export = [programs / "onnxport", "export", "--to", "onnx", "-o", folder / "out"]
    verified, unverified, onnxslim, imports, inference, simplified, onnxsim = in_turn(
        [*export, face],
        [*export, face, "--no-verify"],
        [programs / "onnxslim", face, theirs, "--model-check"],
        [programs / "python", "-c", _IMPORTS],
        [programs / "python", "-c", _IMPORTS + _INFERENCE, face],
        [*export, long, "--no-verify"],
        [programs / "onnxsim", long, theirs],
        runs=_RUNS,
    )
    jobs = {
        "MobileFaceNet, verified": (verified, "onnxslim", onnxslim),
        "The same with `--no-verify`": (unverified, "onnxslim", onnxslim),
        "Only importing our dependencies": (imports, "onnxslim", onnxslim),
        "Only those imports and 32 inferences": (inference, "onnxslim", onnxslim),
        "Simplifying a chain of 20,000 nodes": (simplified, "onnxsim", onnxsim),
    }
    rows = []
    for job, (ours, name, peer) in jobs.items():
        ratios = f"{ours.seconds / peer.seconds:.2f}", f"{ours.cpu_seconds / peer.cpu_seconds:.2f}"
        rows.append([job, f"{ours.seconds:.2f} s", f"{name}: {peer.seconds:.2f} s", *ratios])
    return f"""## Small jobs

All tools share one environment without torch. Median of {_RUNS} runs. onnxport runs over 30 inferences and writes a
report. `onnxslim --model-check` runs 2, and writes none.

{table(["Job", "onnxport", "Peer", "Time ratio", "CPU time ratio"], rows)}"""
