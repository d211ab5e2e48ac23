"""From a checkpoint or a config to a graph, with the steps that MMSegmentation takes on either side of it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.running import Candidate, Reference, Run, Runner, Sample
from onnxport.core.source import ImportedModel
from onnxport.errors import OnnxportError
from onnxport.formats.python_config import Config
from onnxport.options.dense import DenseOptions, ImageOptions
from onnxport.processing.base import optional
from onnxport.processing.image import resize
from onnxport.processing.segmentation import Argmax, ResizeLogits, Threshold
from onnxport.program.images import as_image, fitting
from onnxport.program.ports import Input, Interface, Output
from onnxport.sources.dense import check_image_options, load_traced
from onnxport.sources.mmseg.files import (
    Checkpoint,
    Setup,
    architecture,
    is_config,
    read_test_setup,
    section,
    tested_dataset,
)
from onnxport.sources.mmseg.library import (
    Segmenter,
    build_segmentor,
    dataset_facts,
    mmseg_imported,
    randomize,
    run_config,
    with_overrides,
)
from onnxport.sources.mmseg.options import MmsegOptions
from onnxport.sources.pytorch.call import FlatCall
from onnxport.sources.pytorch.dynamic_dimensions import export_checked
from onnxport.sources.pytorch.export import quiet
from onnxport.sources.pytorch.modules import VERSIONS, load_weights, torch_runner
from onnxport.tasks import find_task

_WINDOW_PART = "sliding_window"
_WINDOW_NOTE = "This checks the manifest's window and stride. The other checks ran one window at a time."


class _Details(BaseModel):
    backbone: str | None = optional()
    neck: str | None = optional()
    decode_head: str | None = optional()


def load(path: Path, options: MmsegOptions, job: Job) -> ImportedModel:
    """Build the segmentor in MMSegmentation, export it, and set up the comparisons with it."""
    dense_options = options.select(DenseOptions)
    config_file, checkpoint = _files(path, options, job)
    log.info("Building the network in MMSegmentation")
    with quiet(), mmseg_imported():
        origin = config_file or path
        config = checkpoint.config() if checkpoint and not config_file else run_config(origin)
        config = with_overrides(config, options, job)
        if not section(config, "model").get("decode_head"):
            raise OnnxportError(f"{origin} describes no model with a decode_head.", "Give a config of MMSegmentation.")
        setup = read_test_setup(config, origin)
        segmentor = build_segmentor(config, origin, trusted=config_file is not None)
        if checkpoint:
            load_weights(segmentor, checkpoint.weights, checkpoint.path, "Give the config that it was trained with.")
        network = Segmenter(segmentor, options.output or "logits").eval()
        legend = _legend(checkpoint, config, max(2, network.head.out_channels), options, job)
        call = FlatCall(network, _example(network, setup, options, job), options)
        shape = tuple(call.examples()[0].shape)
        if not checkpoint:
            randomize(network, shape)
        from mmseg import __version__ as version

    reference = torch_runner(call, call.input_names, call.output_names)
    model, size_checks = export_checked(call, reference, options, job)
    model.inputs = [_input(model.interface().inputs[0], setup, shape, options, job)]
    output = _output(model.outputs[0], model.inputs[0], network).model_copy(update=legend)
    model.outputs = [output]
    if output.label_steps:
        reference = torch_runner(network.with_labels, call.input_names, [output.name, output.labels_key])
    files = [config_file] if config_file else []
    if checkpoint:
        files.append(checkpoint.path)
    imported = load_traced(model, reference, files, dense_options, job, {call.input_names[0]: shape}, "segmentation")
    imported = size_checks.added_to(imported, call.input_names)
    source = model.inputs[0]
    if job.verifies and source.kind == "image" and source.window and output.label_steps and not dense_options.is_cut:
        imported.own_checks.append(sliding_window_check(network, imported.references[0]))
    return replace(imported, details=_Details(**architecture(config)), versions=VERSIONS | {"mmseg": version})


def _files(path: Path, options: MmsegOptions, job: Job) -> tuple[Path | None, Checkpoint | None]:
    """Return the config file and the checkpoint, of which one is `path`. Raises for options that do not fit them."""
    kind = "config" if is_config(path) else "checkpoint"
    if getattr(options, kind):
        raise OnnxportError(f"{path} is a {kind} itself.", f"Leave out --{kind}.")
    config, weights = (path, options.checkpoint) if kind == "config" else (options.config, path)
    if weights and options.random_weights:
        raise OnnxportError("--random-weights is for a config that has no checkpoint.", "Leave it out.")
    if not weights and not options.random_weights:
        raise OnnxportError(
            f"{path} is a config, and holds no weights.",
            "Give them with --checkpoint, or try the architecture with --random-weights.",
        )
    if not weights:
        job.warn("The weights are random: this model shows whether the architecture exports, and segments nothing.")
    if len({2, 3} & {axis for axes in options.dynamic.values() for axis in axes}) == 1:
        raise OnnxportError("The height and the width can only be dynamic together.", "Give --dynamic height,width.")
    return config, Checkpoint.read(weights) if weights else None


def _example(network: Segmenter, setup: Setup, options: MmsegOptions, job: Job) -> Any:
    """Return an input at the size that the model was tested at. `FlatCall` reshapes it to --shape."""
    first = next((part for part in network.modules() if isinstance(part, torch.nn.Conv2d)), None)
    size = (1, 1) if options.shape else setup.window or _whole_size(setup, job)
    return torch.zeros(1, first.in_channels if first else 3, *size)


def _whole_size(setup: Setup, job: Job) -> tuple[int, int]:
    """Return the height and width for a model that was tested on whole pictures."""
    size = (setup.scale.height, setup.scale.width) if setup.scale else setup.padded_size or setup.training_crop
    if size is None:
        raise OnnxportError("The config does not say at what size the model was tested.", "Give it: --shape 512x1024")
    min_size = setup.padded_size or size
    height, width = (
        math.ceil(max(pair) / setup.size_divisor) * setup.size_divisor for pair in zip(size, min_size, strict=True)
    )
    if not setup.scale:
        job.warn(f"The test pipeline fixes no size, so the config's crop, {height}x{width}, is used. See --shape.")
    elif setup.scale.keep_ratio or (height, width) != size:
        job.warn(
            f"The model was tested on pictures that kept their shape, or were padded, and this export takes exactly "
            f"{height}x{width} (height x width). If your pictures have other proportions, give --shape."
        )
    return height, width


def _input(port: Input, setup: Setup, shape: tuple[int, ...], options: MmsegOptions, job: Job) -> Input:
    """Give the input the preprocessing, the scale and the window of the test setup. The options win over that."""
    mean, std = options.mean or setup.mean, options.std or setup.std
    if shape[1] in (1, 3):
        port.layout = "NCHW"
        check_image_options(port, options.select(DenseOptions), job)
        if any(len(values) not in (1, shape[1]) for values in (mean, std) if values):
            raise OnnxportError(
                f"The config's mean and std do not fit {shape[1]} channel(s).", "Give --mean and --std."
            )
        if options.resize and setup.window:
            raise OnnxportError("--resize does not apply to a model with a sliding window.", "Leave it out.")
        port = as_image(
            port, mean, std, options.channel_order or setup.channel_order, options.resize, options.pad_value
        )
        if not mean:
            job.warn("The config has no normalisation, so the model is assumed to expect pixels from 0 to 255.")
    elif options.select(ImageOptions).given():
        raise OnnxportError(f"The model takes {shape[1]} channels, and no picture.", "Leave out the image options.")
    else:
        job.warn(
            f"The model takes {shape[1]} channels, and no picture. Normalise them yourself: mean {mean}, std {std}."
        )
    if setup.other_transforms:
        left_out = (
            f"The test pipeline also has {', '.join(setup.other_transforms)}, which the processing steps leave out."
        )
        if port.kind == "image" and setup.changes_pixels:
            job.doubt_processing(
                f"{left_out} Do that to each picture yourself, and give --config a copy of the config without it."
            )
        else:
            job.warn(left_out)
    port.scale = setup.scale
    if setup.window and setup.stride:
        # Another --shape is another window, with the same share of overlap.
        height, width = (
            max(1, s * new // old) for s, new, old in zip(setup.stride, shape[2:], setup.window, strict=True)
        )
        port.window, port.stride = (shape[2], shape[3]), (height, width)
        job.warn(
            f"The model was tested with a sliding window. This export is one window of {shape[2]}x{shape[3]}: move it "
            f"by {height}x{width} over a larger picture, and average the logits."
        )
    return port


def _output(port: Output, source: Input, network: Segmenter) -> Output:
    """Give the output the postprocessing steps that turn logits into labels."""
    head = network.head
    if network.output == "labels":
        return port.model_copy(update={"task": "labels"})
    height, width = (size if isinstance(size, int) else None for size in (source.shape or [])[2:])
    resize = ResizeLogits(height=height, width=width, align_corners=bool(head.align_corners))
    decide = Argmax() if head.out_channels > 1 else Threshold(threshold=head.threshold)
    return port.model_copy(update={"postprocess": [resize, decide] if network.output == "logits" else [decide]})


def _legend(
    checkpoint: Checkpoint | None, config: Config, count: int, options: MmsegOptions, job: Job
) -> dict[str, Any]:
    """Return the classes and the palette, where they have `count` entries. Unlike MMSegmentation, we guess none."""
    stored = {"classes": checkpoint.classes, "palette": checkpoint.palette} if checkpoint else {}
    facts = stored if stored.get("classes") else dataset_facts(tested_dataset(config))
    legend: dict[str, Any] = {}
    for key in ("classes", "palette"):
        with suppress(ValidationError):
            values = getattr(Output.model_validate({"name": "", key: facts.get(key)}), key)
            if values and len(values) == count:
                legend[key] = values
    if "classes" not in legend and not options.classes:
        job.warn(f"Neither the checkpoint nor the config names the {count} classes.")
    return legend


def sliding_window_check(network: Segmenter, one_window: Reference) -> tuple[Reference, Candidate]:
    """Compare our sliding window with MMSegmentation's. Both run the network in PyTorch, so only the windows differ."""
    (source,) = one_window.interface.inputs
    (output,) = one_window.interface.outputs
    window, stride, runner = source.window, source.stride, one_window.runner
    assert window
    assert stride
    assert runner
    unscaled = Interface(inputs=[source.model_copy(update={"scale": None})], outputs=[output])
    steps = [step for step in source.preprocess if step is not fitting(source)]
    any_size = Interface(
        inputs=[source.model_copy(update={"preprocess": steps, "shape": None})], outputs=[Output(name=output.name)]
    )

    def samples() -> list[Sample]:
        """Three windows down, and three across. Each time the last one has to move back."""
        pixels = next(sample for sample in one_window.samples() if not sample.extreme).values[source.key][:1]
        sizes = [(window[0] + 3 * stride[0] // 2, window[1]), (window[0], window[1] + 3 * stride[1] // 2)]
        return [Sample("a picture of {}x{}".format(*size), {source.key: resize(pixels, *size)}) for size in sizes]

    @contextmanager
    def open_ours() -> Iterator[Run]:
        with runner.open() as run:
            yield lambda values: find_task("segmentation").predict("", run, values, unscaled).outputs

    theirs = torch_runner(lambda tensor: [network.slide(tensor, window, stride)], [source.name], [output.name])
    reference = Reference(
        samples, Runner("MMSegmentation's sliding window", theirs.through(any_size).open), _WINDOW_PART
    )
    return reference, Candidate(
        "the sliding window", Runner(runner.runtime, open_ours), part=_WINDOW_PART, note=_WINDOW_NOTE
    )
