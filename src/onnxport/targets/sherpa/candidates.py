"""The written graphs in onnxruntime, driven as sherpa-onnx drives them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from onnxport.core.options import Precision
from onnxport.core.running import Candidate, Run, Runner, Tensors
from onnxport.errors import RunError
from onnxport.formats.onnx import read_onnx
from onnxport.formats.speech import CACHES, Speech, Streaming
from onnxport.passes.precision.as_written import as_written_runner
from onnxport.runners.ort import ort_runner
from onnxport.targets.sherpa.durations import columns
from onnxport.targets.sherpa.files import file_of
from onnxport.targets.sherpa.metadata import confirm_metadata


def graph_candidates(folder: Path, speech: Speech, precision: Precision, scratch: Path) -> list[Candidate]:
    def candidate(graph: str) -> Candidate:
        path = folder / file_of(graph, precision)
        plain = as_written_runner(lambda: read_onnx(path).model, scratch) if precision == "fp16" else ort_runner(path)
        return Candidate(path.name, _runner(plain, path, graph, speech), precision, graph)

    return [candidate(graph) for graph in speech.graphs]


def _runner(plain: Runner, path: Path, graph: str, speech: Speech) -> Runner:
    is_main = graph == speech.graphs[0]

    @contextmanager
    def open_graph() -> Iterator[Run]:
        with plain.open() as run:
            if is_main:
                confirm_metadata(path, speech)
            if is_main and speech.streaming:
                yield partial(_stream, speech.streaming, run)
            else:
                yield partial(_join, speech, run) if graph == "joiner" else run

    return Runner(plain.runtime, open_graph)


def _stream(sizes: Streaming, run: Run, values: Tensors) -> Tensors:
    """Whole features, window by window, from empty caches."""
    features, lengths, window = values["audio_signal"], values["length"], sizes.window
    empty = [
        np.zeros((len(features), *shape), np.float32) for shape in (sizes.attention_cache, sizes.convolution_cache)
    ]
    state = dict(zip(CACHES, [*empty, np.zeros_like(lengths)], strict=True))
    steps = []
    for start in range(0, max(features.shape[2] - window, 0) + 1, sizes.shift):
        chunk = {"audio_signal": features[:, :, start : start + window], "length": np.clip(lengths - start, 0, window)}
        results = run(chunk | state)
        state = {cache: results.pop(f"{cache}_next") for cache in CACHES}
        steps.append(results)
    name, time = ("logprobs", 1) if "logprobs" in steps[0] else ("outputs", 2)
    return {
        name: np.concatenate([step[name] for step in steps], time),
        "encoded_lengths": np.sum([step["encoded_lengths"] for step in steps], 0),
        **{f"{cache}_next": value for cache, value in state.items()},
    }


def _join(speech: Speech, run: Run, values: Tensors) -> Tensors:
    """The logits in the source's order, each duration read at its own index."""
    logits, places = run(values)["outputs"], columns(speech)
    if logits.shape[-1] != max(places) + 1:
        raise RunError(f"It gives {logits.shape[-1]} logits instead of {max(places) + 1}.")
    if speech.durations and not np.isin(logits[..., speech.vocab_size + 1 :].argmax(-1), speech.durations).all():
        raise RunError("It chooses a duration that the model does not have.")
    return {"outputs": logits[..., places]}
