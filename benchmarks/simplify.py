"""Simplification beside onnxslim and onnxsim."""

import os
import statistics
import sysconfig
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from benchmarks.harness import measure, onnxport, peer, table
from benchmarks.models import chain, resnet18

_ONNXSIM_BESIDE_TORCH = "import sys; sys.path.append(sys.argv.pop(1)); import onnxsim; onnxsim.main()"
_RANDOM = np.random.default_rng(0)
_FEEDS = {
    "silero_vad": {"input": np.ones((1, 576), "f"), "state": np.zeros((2, 1, 128), "f"), "sr": np.array(16000)},
    "yunet_n_dynamic": {"input": _RANDOM.random((1, 3, 320, 320), np.float32)},
    "all-MiniLM-L6-v2": dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones((1, 64), np.int64)),
}


def run(folder: Path) -> str:
    from huggingface_hub import hf_hub_download

    data = os.environ.get("ONNXPORT_TEST_DATA")
    models = {path.stem: path for path in sorted(Path(data).glob("models/*.onnx"))} if data else {}
    models["all-MiniLM-L6-v2"] = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    models["resnet18"] = resnet18(folder / "resnet18.onnx")
    ours, theirs, rows = folder / "out/model.onnx", folder / "theirs.onnx", []
    for name, path in models.items():
        measure(onnxport("export", path, "--to", "onnx", "--no-verify", "-o", ours.parent), 1)
        measure(peer("onnxslim", path, theirs), 1)
        rows.append([name, *map(_nodes, (path, ours, theirs)), f"{_speed_ratio(ours, theirs, _FEEDS.get(name)):.2f}"])

    long = chain(folder / "chain.onnx", 20_000)
    own = measure(onnxport("export", long, "--to", "onnx", "--no-verify", "-o", ours.parent))
    peers = {
        "torch installed": peer("python", "-c", _ONNXSIM_BESIDE_TORCH, sysconfig.get_path("purelib"), long, theirs),
        "no torch": peer("onnxsim", long, theirs),
    }
    timing = []
    for name, command in peers.items():
        other = measure(command)
        sizes = f"{_nodes(ours):,} and {_nodes(theirs):,}"
        timing.append([name, own, other, sizes, f"{own.seconds / other.seconds:.2f}"])
    return f"""## Simplification

Nodes, subgraphs included. The last column is the median time of our result over that of onnxslim's, run in turn in
onnxruntime with its default optimiser on one thread. The first models are those in `ONNXPORT_TEST_DATA`.

{table(["Model", "Source", "onnxport", "onnxslim", "Run time ratio"], rows)}

A chain of 20,000 nodes, without verification. onnxsim imports torch wherever it finds it, so it is timed both ways.

{table(["Environment", "onnxport", "onnxsim", "Nodes left", "Time ratio"], timing)}"""


def _nodes(path: Path) -> int:
    return sum(1 for _ in ir.load(path.resolve()).graph.all_nodes())


def _speed_ratio(ours: Path, theirs: Path, feeds: dict | None) -> float:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    sessions = [onnxruntime.InferenceSession(path, settings) for path in (ours, theirs)]
    feeds = feeds or {each.name: _RANDOM.random(each.shape, np.float32) for each in sessions[0].get_inputs()}
    times: list[list[float]] = [[], []]
    end = time.perf_counter() + 3
    while time.perf_counter() < end:
        for session, taken in zip(sessions, times, strict=True):
            start = time.perf_counter()
            session.run(None, feeds)
            taken.append(time.perf_counter() - start)
    return statistics.median(times[0]) / statistics.median(times[1])
