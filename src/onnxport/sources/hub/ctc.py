"""wav2vec2 and its kin: a waveform in, and a character's scores for each frame out."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from onnxport.core.job import Job
from onnxport.core.running import Sample
from onnxport.data.audio import LONGEST_SECONDS, AudioReader, pieces_of
from onnxport.data.generated import MIN_SAMPLES
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.processing import Array, PortStep, Reshape, Tensors
from onnxport.processing.speech import DecodeCtc, Standardize
from onnxport.program.ports import Input
from onnxport.sources.hub.network import LOCAL_ONLY, Decoding, Network, TorchTensors, logits, open_model, require_file
from onnxport.sources.hub.options import HubOptions

_EPSILON = 1e-7
"""Wav2Vec2FeatureExtractor has it in its code."""


def recognizer(folder: HubFolder, options: HubOptions, job: Job) -> Network:
    """Open a CTC speech model, with our steps for its feature extractor and its tokeniser."""
    from transformers import AutoFeatureExtractor, AutoTokenizer

    if job.constraints.static_shapes or options.shape or options.dynamic:
        raise OnnxportError(
            f"{folder.name} takes one recording of any length, and padding would change its words.",
            "Export it with --to onnx, without --shape and --dynamic.",
        )
    require_file(folder, ("preprocessor_config.json", "processor_config.json"), "processor")
    require_file(folder, ("vocab.json",), "processor")
    extractor = AutoFeatureExtractor.from_pretrained(folder.path, **LOCAL_ONLY)
    tokenizer = AutoTokenizer.from_pretrained(folder.path, **LOCAL_ONLY)
    model, _ = open_model(folder, "AutoModelForCTC", optional="masked_spec_embed")  # Only training reads it.
    rate, count = extractor.sampling_rate, model.config.vocab_size
    steps: list[PortStep] = [Standardize(epsilon=_EPSILON)] if extractor.do_normalize else []

    def port(port: Input, name: str) -> Input:
        preprocess = [*steps, Reshape(shape=[1, -1])]
        return port.model_copy(update={"kind": "audio", "sample_rate": rate, "preprocess": preprocess})

    def prepare(audio: Array) -> TorchTensors:
        return dict(extractor(audio, sampling_rate=rate, return_tensors="pt"))

    def words(outputs: Tensors, audio: Array) -> Array:
        (scores,) = outputs.values()
        text = tokenizer.decode(scores[0].argmax(-1).tolist(), clean_up_tokenization_spaces=False)
        return np.array(" ".join(text.split()))

    def cases() -> list[tuple[Tensors, Array]]:
        """Every token, repeated with and without a blank between."""
        paths = [np.random.default_rng(seed).permutation(count) for seed in range(MIN_SAMPLES)]
        rows = [np.column_stack([path, path, np.full(count, tokenizer.pad_token_id), path]).ravel() for path in paths]
        return [({"logits": (row[None, :, None] == np.arange(count)).astype(np.uint8)}, np.zeros(0)) for row in rows]

    special = {tokenizer.pad_token: "", tokenizer.word_delimiter_token: " "}
    texts = [special.get(token, token) for token in tokenizer.convert_ids_to_tokens(list(range(count)))]
    decode = DecodeCtc(tokens=[text.lower() for text in texts] if tokenizer.do_lower_case else texts)
    return Network(
        model,
        logits,
        {"input_values": torch.randn(1, rate, generator=torch.Generator().manual_seed(0))},
        port,
        prepare,
        _generated,
        samples=lambda ports: _samples(ports, job),
        dynamic_axes={1: "samples"},
        output_axes={1: "frames"},
        decoding=Decoding(words, cases, output_steps=[decode]),
    )


def _samples(ports: list[Input], job: Job) -> list[Sample]:
    given = [piece for sample in AudioReader(ports, job).given() for piece in _in_pieces(sample, ports[0], job)]
    return given + _generated(ports)[len(given) :]


def _in_pieces(sample: Sample, port: Input, job: Job) -> Iterator[Sample]:
    """Yield a recording, cut as `run` cuts it if it is long. Attention needs memory by the square of the length."""
    pieces = pieces_of(sample, port)
    first, second = next(pieces), next(pieces, None)
    if second is None:
        yield sample
        return
    job.warn(f"{sample.name} is longer than {LONGEST_SECONDS} s, so it was cut at pauses and no label counts for it.")
    for index, piece in enumerate((first, second, *pieces)):
        yield replace(piece, name=f"{sample.name}[{index}]")


def _generated(ports: list[Input]) -> list[Sample]:
    """Noise on a rising tone and an offset, at several lengths and levels."""
    (port,) = ports
    random = np.random.default_rng(0)
    samples = []
    for seconds, level in ((1.37, 0.3), (0.11, 0.5), (3.01, 0.02), (0.73, 0.001)):
        time = np.arange(int(seconds * (port.sample_rate or 0))) / (port.sample_rate or 1)
        audio = level * (np.sin(900 * time * (1 + time)) + random.normal(0.2, 0.3, len(time)))
        samples.append(Sample(f"generated: {seconds} s", {port.key: audio.astype(np.float32)}, generated=True))
    return samples
