"""--mean and --std for `run` and `eval`, where the bundle was exported without them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.running import Candidate, Run, Runner
from onnxport.data.tensor import as_the_source_has_it
from onnxport.errors import OnnxportError
from onnxport.options.dense import DenseOptions, NormalizationOptions
from onnxport.processing import Array, ChannelOrder, Normalize, Tensors
from onnxport.processing.image import order_channels
from onnxport.program.images import as_image, fitting, lacks_normalization
from onnxport.program.ports import Input
from onnxport.program.statements import feed_for
from onnxport.sources.dense import check_image_options, is_raw

_EXPORT_AGAIN = "Export the model again with {}."


def with_normalization(candidate: Candidate, manifest: Manifest, options: NormalizationOptions, job: Job) -> Candidate:
    """The candidate with the picture options in front of it. Without any, it is returned as it is."""
    inputs = candidate.interface.inputs
    given = list(options.select(NormalizationOptions).given())
    if not given:
        return candidate
    ports = {port.key: as_the_source_has_it(port) for port in inputs}
    ports = {key: port for key, port in ports.items() if lacks_normalization(port)}
    if not ports:
        raise OnnxportError(
            f"{options.flag(given[0])} does not apply: this bundle says itself how its inputs are prepared.",
            "Leave it out, or export the model again with it.",
        )
    if not (options.mean or options.std):
        return candidate
    for port in ports.values():
        check_image_options(port, options.select(DenseOptions), job)
        if port.kind == "image":
            _require_changeable(port, manifest, options)
    prepared = {key: _prepared(port, options) for key, port in ports.items()}

    def fed(values: Tensors) -> Tensors:
        return values | {key: _feed(values[key], ports[key], prepared[key]) for key in ports}

    @contextmanager
    def open_normalized() -> Iterator[Run]:
        with candidate.runner.open() as run:
            yield lambda values: run(fed(values))

    runner = Runner(candidate.runner.runtime, open_normalized, candidate.runner.concurrent)
    interface = candidate.interface.model_copy(update={"inputs": [prepared.get(port.key, port) for port in inputs]})
    return replace(candidate, runner=runner, interface=interface)


def _require_changeable(port: Input, manifest: Manifest, options: NormalizationOptions) -> None:
    """For an input that has processing steps of its own, and only lacks the mean and std."""
    if options.resize:
        raise OnnxportError("This bundle resizes its pictures itself.", _EXPORT_AGAIN.format("--resize"))
    if options.channel_order and ChannelOrder(order=options.channel_order) not in port.preprocess:
        raise OnnxportError("This bundle orders the channels itself.", _EXPORT_AGAIN.format("--channel-order"))
    if not is_raw(options) and any(each.dtype == "uint8" for each in manifest.inputs):
        raise OnnxportError(
            f"{manifest.target.file} takes uint8 pixels, so its mean and std must be inside it.",
            _EXPORT_AGAIN.format("--mean and --std"),
        )


def _prepared(port: Input, options: NormalizationOptions) -> Input:
    if port.kind != "image":
        return as_image(port, options.mean, options.std, options.channel_order or "rgb", options.resize)
    steps = [step for step in port.preprocess if step is fitting(port) or isinstance(step, ChannelOrder)]
    scale = Normalize(mean=options.mean or [0], std=options.std or [1])
    return port.model_copy(update={"preprocess": [*steps, scale], "needs_normalization": False})


def _feed(pixels: Array, port: Input, prepared: Input) -> Array:
    """What the bundle's own `port` must be given. If that takes pixels, its steps leave these values as they are."""
    if port.kind != "image":
        return feed_for([prepared], {port.key: pixels})[prepared.name]
    values = pixels
    for step in prepared.preprocess:
        values = step.apply(values)
    if values.shape[-1] == 1:
        return np.repeat(values, 3, axis=-1)
    return order_channels(values, "bgr" if ChannelOrder(order="bgr") in port.preprocess else "rgb")
