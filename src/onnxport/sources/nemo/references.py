"""What is compared: each graph on identical inputs, and the transcripts of whole recordings."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from onnxport.core.job import Job
from onnxport.core.manifest import TRANSCRIPTS
from onnxport.core.parallel import usable_cores
from onnxport.core.running import Reference, Run, Runner, Sample
from onnxport.data.audio import AudioReader
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.speech import CACHES
from onnxport.processing import Array, Tensors
from onnxport.sources.nemo.config import Context
from onnxport.sources.nemo.framework import Nemo
from onnxport.sources.nemo.network import Network
from onnxport.sources.nemo.numpy_model import NumpyModel
from onnxport.sources.speech import NotUnderstood, transcript_reference

_MAX_CLIPS = 8
_MAX_SECONDS = 30
"""How much of the recordings the graphs' checks use. Transcripts are of all of them, whole."""
_MAX_FRAMES = 6000
_WEIGHTS_FOR_A_THREAD = 1 << 18
_OTHER_REFERENCE = "Save the model again with NeMo, or add --verify-with nemo."
_LENGTHS = frozenset({"encoded_lengths", "prednet_lengths", f"{CACHES[2]}_next"})


class InNumpy:
    """The NumPy forward pass as a reference, with the same methods as `Nemo`."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._encoded: dict[bytes, Array] = {}

    def call(self, function: str, /, **arguments: Any) -> Any:
        with self.runner(function).open() as run:
            return run(Tensors(arguments.items()))

    def runner(self, function: str, *, last: bool = False) -> Runner:
        """Return a runner for a method of `NumpyModel`. Each reads the weights that it needs, and frees them."""
        network = self._network

        @contextmanager
        def open_model() -> Iterator[Run]:
            pool = ThreadPoolExecutor(usable_cores())
            model: NumpyModel | None = NumpyModel(
                network.config,
                network.archive.weights,
                network.prefixes,
                network.vocabulary.pieces,
                network.speech.durations,
                network.context,
                self._encoded,
                partial(_multiply, pool),
            )

            def run(values: dict[Any, Any]) -> Any:
                try:
                    with np.errstate(all="ignore"):  # The comparison reports what is not finite.
                        return getattr(model, function)(**values)
                except (KeyError, ValueError, TypeError, IndexError, ArithmeticError, MemoryError) as error:
                    cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                    raise RunError(f"NumPy cannot run {network.archive.name}: {cause}.", _OTHER_REFERENCE) from None

            with pool, threadpool_limits(1, "blas"):
                yield run
            model = None  # The caller may still hold `run` while the candidates load.

        return Runner(f"NumPy {np.__version__}, from the checkpoint", open_model)


def _multiply(pool: ThreadPoolExecutor, x: Array, weight: Array) -> Array:
    """Return `x @ weight.T`, a large one on all cores. BLAS's own threads would spin between the products."""
    parts = min(usable_cores(), weight.size // _WEIGHTS_FOR_A_THREAD)
    if parts < 2:
        return np.asarray(x @ weight.T)

    def product(part: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(x @ part.T)

    return np.concatenate(list(pool.map(product, np.array_split(weight, parts))), -1)


def references(network: Network, source: Nemo | InNumpy, job: Job) -> list[Reference]:
    """Return a reference for each graph, and one for the transcripts."""
    speech = network.speech
    recordings = cache(AudioReader(speech.recognizer.inputs, job).samples)

    def features() -> list[Sample]:
        real = [_features_of(clip, network, source) for clip in recordings()[:_MAX_CLIPS]]
        noise = _generated_features(network, max((int(each.values["length"][0]) for each in real), default=0))
        # A trained encoder's answer to noise can move by half in int8, so a threshold is judged on the recordings.
        return [*real, *(replace(each, generated=bool(real)) for each in noise)]

    makers = {
        "encoder": features,
        "ctc": features,
        "decoder": lambda: _decoder_samples(network),
        "joiner": lambda: _joiner_samples(network),
    }
    has_recordings = bool(job.data.samples)
    found = [
        Reference(
            makers[graph],
            source.runner(graph, last=graph == speech.graphs[-1] and not has_recordings),
            graph,
            fixed_outputs=_LENGTHS,
        )
        for graph in speech.graphs
    ]
    return [*found, transcript_reference(recordings, source.runner(TRANSCRIPTS, last=True), speech.recognizer, job)]


def _normal(seed: int, *shape: int) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _batch(name: str, features: Array, lengths: list[int], network: Network) -> Sample:
    """Make a sample of features, at least one streaming window long.

    It is not marked as generated: without recordings, a source that cannot run it is no reference.
    """
    shortest = network.speech.streaming.window if network.speech.streaming else 0
    padded = np.pad(features, [(0, 0), (0, 0), (0, max(0, shortest - features.shape[2]))])
    return Sample(name, {"audio_signal": padded, "length": np.array(lengths, np.int64)})


def _features_of(clip: Sample, network: Network, source: Nemo | InNumpy) -> Sample:
    try:
        features = source.call("features", audio=clip.values["audio"][: _MAX_SECONDS * network.speech.sample_rate])
    except RunError as error:
        raise OnnxportError(f"The features of {clip.name} cannot be computed. {error.message}", error.hint) from None
    return _batch(clip.name, features[None], [features.shape[1]], network)


def _generated_features(network: Network, real_frames: int) -> list[Sample]:
    """Return noise of several lengths. `real_frames` is the length of the longest recording's features."""
    speech = network.speech
    try:
        context = network.context or Context.parse("encoder", network.config["encoder"]).att_context_size[0]
    except NotUnderstood:
        context = [0, 0]
    # Longer than attention reaches, than a block of it, and than a cache.
    longest = min((sum(context) + 75) * speech.subsampling_factor + 3, _MAX_FRAMES)
    cases = {"noise": [150], "other noise": [150], "a short clip": [33], "a padded batch": [longest, longest // 2, 41]}
    if max(context) < 0 and real_frames >= longest:
        # Full attention has no blocks, and a recording covers the far positions. Only the padding is left to show.
        cases = {"a short clip": [33], "a padded batch": [83, 42, 17]}
    if speech.buffering:
        cases["one window"] = [speech.buffering.frames * speech.subsampling_factor]
    samples = []
    for seed, (name, lengths) in enumerate(cases.items()):
        features = _normal(seed, len(lengths), speech.features, max(lengths))
        samples.append(_batch(name, features if speech.normalize else 3 * features - 8, lengths, network))
    return samples


def _decoder_samples(network: Network) -> list[Sample]:
    assert network.speech.state
    (layers, width), blank = network.speech.state, network.speech.vocab_size
    # The embedding is a table, so every row of it is looked up.
    every = np.random.default_rng(0).permutation(np.resize(np.arange(blank + 1), (blank // 8 + 1) * 8)).reshape(-1, 8)
    cases = {"the start": np.array([[blank]]), "one step": np.array([[blank // 2]]), "every token": every}
    samples = []
    for seed, (name, targets) in enumerate(cases.items()):
        shape = (2, layers, len(targets), width)
        h, c = np.zeros(shape, np.float32) if name == "the start" else _normal(seed, *shape)
        lengths = np.full(len(targets), targets.shape[1], np.int32)
        samples.append(
            Sample(name, {"targets": targets.astype(np.int32), "target_length": lengths, "h": np.tanh(h), "c": c})
        )
    return samples


def _joiner_samples(network: Network) -> list[Sample]:
    assert network.speech.state
    samples = []
    cases = {"one step": (1, 1, 1), "another step": (1, 1, 1), "a lattice": (2, 5, 3)}
    for seed, (name, (batch, frames, tokens)) in enumerate(cases.items()):
        encoded = _normal(seed, batch, network.width, frames)
        predicted = np.tanh(_normal(seed + 10, batch, network.speech.state[1], tokens))
        samples.append(Sample(name, {"encoder_outputs": encoded, "decoder_outputs": predicted}))
    return samples
