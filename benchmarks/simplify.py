"""Simplification beside onnxslim."""

import os
import statistics
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from benchmarks.harness import measure, onnxport, peer, table
from benchmarks.models import resnet18

_RANDOM = np.random.default_rng(0)
_FEEDS = {
    "silero_vad": {"input": np.ones((1, 576), "f"), "state": np.zeros((2, 1, 128), "f"), "sr": np.array(16000)},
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
    return f"""## Simplification

Node counts. The ratio is the median run time of our result over onnxslim's, in onnxruntime with its optimiser on, on
one thread.

{table(["Model", "Source", "onnxport", "onnxslim", "Run time ratio"], rows)}"""


def _nodes(path: Path) -> int:
    return sum(1 for _ in ir.load(path.resolve()).graph.all_nodes())


def _fixed(shape: list[int | str | None]) -> list[int]:
    return [size if isinstance(size, int) else 320 if axis else 1 for axis, size in enumerate(shape)]


def _speed_ratio(ours: Path, theirs: Path, feeds: dict | None) -> float:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    sessions = [onnxruntime.InferenceSession(path, settings) for path in (ours, theirs)]
    feeds = feeds or {each.name: _RANDOM.random(_fixed(each.shape), np.float32) for each in sessions[0].get_inputs()}
    times: list[list[float]] = [[], []]
    end = time.perf_counter() + 3
    while time.perf_counter() < end:
        for session, taken in zip(sessions, times, strict=True):
            start = time.perf_counter()
            session.run(None, feeds)
            taken.append(time.perf_counter() - start)
    return statistics.median(times[0]) / statistics.median(times[1])
