"""The written graphs in onnxruntime, driven as sherpa-onnx drives them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from onnxport.core.running import Candidate, Run, Runner
from onnxport.errors import RunError
from onnxport.formats.onnx import read_onnx
from onnxport.formats.speech import CACHES, Speech, Streaming
from onnxport.passes.precision.as_written import as_written_runner
from onnxport.precision import Precision
from onnxport.processing import Tensors
from onnxport.program import ForEach, Input, Interface, Output, Program, State
from onnxport.program.statements import execute, statements_of
from onnxport.runners.ort import ort_runner
from onnxport.targets.sherpa.durations import columns
from onnxport.targets.sherpa.files import file_of
from onnxport.targets.sherpa.metadata import confirm_metadata


def graph_candidates(folder: Path, speech: Speech, precision: Precision, scratch: Path) -> list[Candidate]:
    def candidate(graph: str) -> Candidate:
        path = folder / file_of(graph, precision)
        plain = (
            as_written_runner(lambda: read_onnx(path).model, scratch)
            if precision is Precision.FP16
            else ort_runner(path)
        )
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
                yield partial(_stream, speech.streaming, speech.head == "ctc", run)
            else:
                yield partial(_join, speech, run) if graph == "joiner" else run

    return Runner(plain.runtime, open_graph)


def _stream(sizes: Streaming, is_ctc: bool, run: Run, values: Tensors) -> Tensors:
    """Whole features, window by window, from empty caches."""
    features, lengths = values["audio_signal"], values["length"]
    starts = range(0, max(features.shape[2] - sizes.window, 0) + 1, sizes.shift)
    windows = np.stack([features[:, :, start : start + sizes.window] for start in starts])
    window_lengths = np.stack([np.clip(lengths - start, 0, sizes.window) for start in starts])
    shapes = (sizes.attention_cache, sizes.convolution_cache)
    empty = [*(np.zeros((len(features), *shape), np.float32) for shape in shapes), np.zeros_like(lengths)]
    given: Tensors = {"windows": windows, "window_lengths": window_lengths}
    given.update(zip(CACHES, empty, strict=True))

    name, time = ("logprobs", 1) if is_ctc else ("outputs", 2)
    results = execute(statements_of(_streaming_program(name)), given, lambda network, feeds: run(feeds))
    return {
        name: np.concatenate(results[name], time),
        "encoded_lengths": results["encoded_lengths"].sum(0),
        **{f"{cache}_next": results[f"{cache}_next"] for cache in CACHES},
    }


def _streaming_program(output: str) -> Program:
    """The encoder on each window in turn, with its caches fed back."""
    inputs = [Input(name=name) for name in ("audio_signal", "length", *CACHES)]
    outputs = [Output(name=name) for name in (output, "encoded_lengths", *(f"{cache}_next" for cache in CACHES))]
    loop = ForEach(
        over={"audio_signal": "windows", "length": "window_lengths"},
        body=["encoder"],
        state=[State(input=cache, output=f"{cache}_next") for cache in CACHES],
    )
    return Program(networks={"encoder": Interface(inputs=inputs, outputs=outputs)}, body=[loop])


def _join(speech: Speech, run: Run, values: Tensors) -> Tensors:
    """The logits in the source's order, each duration read at its own index."""
    logits, places = run(values)["outputs"], columns(speech)
    if logits.shape[-1] != max(places) + 1:
        raise RunError(f"It gives {logits.shape[-1]} logits instead of {max(places) + 1}.")
    if speech.durations and not np.isin(logits[..., speech.vocab_size + 1 :].argmax(-1), speech.durations).all():
        raise RunError("It chooses a duration that the model does not have.")
    return {"outputs": logits[..., places]}
