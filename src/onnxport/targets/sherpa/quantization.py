"""Smaller speech bundles. They are judged against the fp32 bundle, in the same runtimes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.messages import install_extra
from onnxport.core.model import Model, dtype_of, shape_of
from onnxport.core.running import Sample
from onnxport.core.target import Artifacts, QuantizationPlan, Scheme
from onnxport.errors import OnnxportError
from onnxport.formats.speech import Speech
from onnxport.passes.precision.half import to_half
from onnxport.passes.precision.integer import quantize_products
from onnxport.passes.precision.ranges import measure_ranges
from onnxport.precision import Precision
from onnxport.processing import Tensors
from onnxport.targets.sherpa.bundle import Details, write_bundle
from onnxport.targets.sherpa.options import SherpaOptions
from onnxport.targets.sherpa.recognizer import why_it_cannot_run
from onnxport.targets.sherpa.whisper_int8 import quantize_whisper

_LONG_SECONDS = 30
"""One scale covers a whole recording, so int8 can be right on short ones and wrong on long ones."""
_FRAMES_FOR_RANGES = 400


def quantization_plan(model: Model, options: SherpaOptions, job: Job) -> QuantizationPlan:
    details = Details.of(model)
    if job.verifies and (options.asks_for_threshold or not options.asks_for(Precision.FP16)):
        if not job.data.samples:
            raise OnnxportError(
                "The threshold of a speech model is about its transcripts.", "Give recordings with --samples."
            )
        if cause := why_it_cannot_run(details.family):
            raise OnnxportError(
                f"The threshold of a speech model is judged in sherpa-onnx. {cause}", f"Run: {install_extra('sherpa')}"
            )

    return _nemo_plan(model, details.speech, job) if details.speech else _whisper_plan(model, job)


def _whisper_plan(model: Model, job: Job) -> QuantizationPlan:
    def int8(folder: Path, calibration: Sequence[Sample], *, weights_only: bool = False) -> Artifacts:
        small = model.clone()
        quantize_whisper(small, weights_only=weights_only)
        return write_bundle(small, job, folder, Precision.INT8)

    schemes = [
        Scheme("int8", Precision.INT8, int8),
        Scheme("int8-weights", Precision.INT8, partial(int8, weights_only=True)),
    ]
    return QuantizationPlan(schemes, baseline=partial(write_bundle, model, job))


def _nemo_plan(model: Model, speech: Speech, job: Job) -> QuantizationPlan:
    def int8(
        graphs: Sequence[str], folder: Path, calibration: Sequence[Sample], *, weights_only: bool = False
    ) -> Artifacts:
        small = model.clone()
        for name in graphs:
            quantize_products(small.graphs[name], weights_only=weights_only)
        return write_bundle(small, job, folder, Precision.INT8)

    def fp16(folder: Path, calibration: Sequence[Sample]) -> Artifacts:
        small = model.clone()
        for graph in small.graphs.values():
            noise = Sample("noise", _noise_for(graph, speech))
            to_half(graph, measure_ranges(graph, Model.of(graph).inputs, [noise], job))
        return write_bundle(small, job, folder, Precision.FP16)

    schemes = [Scheme("int8", Precision.INT8, partial(int8, speech.graphs))]
    schemes.append(Scheme("int8-weights", Precision.INT8, partial(int8, speech.graphs, weights_only=True)))
    if len(speech.graphs) > 1:
        schemes.append(
            Scheme("int8-encoder", Precision.INT8, partial(int8, speech.graphs[:1], weights_only=True), mixed=True)
        )
    return QuantizationPlan(
        [*schemes, Scheme("fp16", Precision.FP16, fp16)],
        baseline=partial(write_bundle, model, job),
        more_samples=partial(_long_sample, speech),
    )


def _long_sample(speech: Speech, samples: Sequence[Sample]) -> list[Sample]:
    """The recordings, or their features, joined into a long one."""
    key = next((key for key in ("audio", "audio_signal") if key in samples[0].values), None)
    if key is None:
        return []
    per_second = speech.sample_rate if key == "audio" else round(1 / speech.front_end["window_stride"])
    length = _LONG_SECONDS * per_second
    parts = [sample.values[key] if key == "audio" else sample.values[key][:1] for sample in samples]
    if max(part.shape[-1] for part in parts) >= length:
        return []
    joined = np.concatenate(parts, -1)
    values: Tensors = {key: np.take(joined, np.arange(length), -1, mode="wrap")}
    if key != "audio":
        values["length"] = np.array([length], np.int64)
    return [Sample(f"{_LONG_SECONDS} s joined from the others", values)]


def _noise_for(graph: ir.Model, speech: Speech) -> Tensors:
    """One input for a graph, to see how large its tensors get."""
    frames = speech.streaming.window if speech.streaming else _FRAMES_FOR_RANGES
    random, feeds = np.random.default_rng(0), Tensors()
    for value in graph.graph.inputs:
        shape = [size if isinstance(size, int) else 1 for size in shape_of(value) or []]
        if value.name == "audio_signal":
            noise = random.standard_normal([*shape[:2], frames])
            content = noise if speech.normalize else 3 * noise - 8
        elif value.dtype == ir.DataType.FLOAT:
            content = random.standard_normal(shape)
        else:
            content = np.full(shape, frames if value.name == "length" else 1)
        feeds[str(value.name)] = content.astype(dtype_of(value))
    return feeds
