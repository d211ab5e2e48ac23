"""The written graphs in onnxruntime, driven as sherpa-onnx drives them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from onnxport.core.errors import RunError
from onnxport.core.running import Candidate, Run, Runner, Tensors
from onnxport.core.speech import CACHES, Speech
from onnxport.formats.onnx.metadata import read_metadata
from onnxport.runtimes.ort import ort_runner
from onnxport.targets.sherpa.durations import columns
from onnxport.targets.sherpa.files import FILES


def graph_candidates(folder: Path, speech: Speech) -> list[Candidate]:
    candidates = []
    for graph in speech.graphs:
        path = folder / FILES[graph]
        runner = ort_runner(path)
        if speech.streaming and graph == speech.graphs[0]:
            runner = _driven(runner, partial(_stream, path))
        elif graph == "joiner":
            runner = _driven(runner, partial(_join, speech))
        candidates.append(Candidate(path.name, runner, subject=graph))
    return candidates


def _driven(runner: Runner, drive: Callable[[Run, Tensors], Tensors]) -> Runner:
    @contextmanager
    def open_driven() -> Iterator[Run]:
        with runner.open() as run:
            yield partial(drive, run)

    return Runner(runner.runtime, open_driven)


def _stream(path: Path, run: Run, values: Tensors) -> Tensors:
    """Whole features, window by window. The sizes come from the file's metadata, so that is checked too."""
    features, lengths, keys = values["audio_signal"], values["length"], read_metadata(path)
    try:
        window, shift = int(keys["window_size"]), int(keys["chunk_shift"])
        state = {
            cache: np.zeros([len(features), *(int(keys[f"{cache}_dim{axis}"]) for axis in (1, 2, 3))], np.float32)
            for cache in CACHES[:2]
        } | {CACHES[2]: np.zeros_like(lengths)}
        starts = range(0, max(features.shape[2] - window, 0) + 1, max(shift, 1))
    except (KeyError, ValueError) as error:
        raise RunError(f"Its streaming metadata is missing or wrong: {error}.") from None
    steps = []
    for start in starts:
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
