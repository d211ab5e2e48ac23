"""What every source of an ordinary dense network shares: its image options, samples, references and passes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.manifest import STEP
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Reference, Run, Runner, Sample, evenly
from onnxport.core.source import ImportedModel
from onnxport.core.streams import steps_of, streamed
from onnxport.data.domains import Choices, Domains
from onnxport.data.generated import generate_samples
from onnxport.data.kinds import reader_for
from onnxport.data.tensor import TensorReader, has_unnormalized_picture
from onnxport.errors import OnnxportError, RunError
from onnxport.options.dense import DenseOptions, ImageOptions, NamedTask, NormalizationOptions
from onnxport.passes.cut import cut
from onnxport.passes.domains import input_domains
from onnxport.passes.graph import fixed_outputs
from onnxport.passes.l2_norm import cut_l2_norm
from onnxport.passes.observe import scratch_runner
from onnxport.passes.settings import fix_inputs
from onnxport.precision import Precision
from onnxport.processing import Tensors, run_calls
from onnxport.program.answers import answer_of
from onnxport.program.images import NO_NORMALIZATION, as_image, channel_count, image_axes, image_layout
from onnxport.program.ports import Input, shape_text
from onnxport.sources.streams import is_stream, open_stream
from onnxport.tasks import FALLBACK, find_task
from onnxport.tasks.choice import choose_task, with_output_shapes

Shapes = Mapping[str, Sequence[int]]
_UNCUT = "uncut"
_TAIL = "tail"
_SAMPLES_FOR_UNCUT = 8
_STEPS_TO_CALIBRATE = 8
_SEQUENCES_FOR_STEPS, _STEPS = 4, 24
_MIN_STD = 0.05
"""On the 0-1 scale. Below it lie the multipliers of ncnn and others, such as 1/58 and 1/255."""


def load_dense(
    model: Model,
    runner: Runner | None,
    files: list[Path],
    options: DenseOptions,
    job: Job,
    traced: Shapes | None = None,
    task: str | None = None,
    replaces: Runner | None = None,
) -> ImportedModel:
    """Choose the model's task, and set up its references and passes.

    `runner` is the original, and takes and gives the tensors of `model` as it is now, before any pass. `traced` holds
    the input shapes at which a framework recorded the graph, and `task` is the one that the source knows. `replaces` is
    the quantised model that `runner` is the float form of.
    """
    if is_stream(model, options, job):
        if replaces:
            raise OnnxportError(
                "--dequantize works on a single step, and not on a stream.",
                "First export with --dequantize --to onnx and no recordings. Then export that file as a stream.",
            )
        return _load_stream(model, runner, files, options, job)
    choice = choose_task(model, options, job, task)
    references = [_reference(model, runner, job, traced)] if runner else []
    passes = [cut_l2_norm(options.outputs)] if options.cut_l2_norm else []
    imported = ImportedModel(model, choice, references, files, passes)
    if replaces and references:
        imported.own_checks.append(_dequantization_check(references[0], replaces.through(model.interface())))
    wants_cut = job.constraints.reduced_precision or job.constraints.lacking_operators
    is_tail_cut = wants_cut and find_task(choice.name).head.cut_tail(model, job)
    if is_tail_cut and references:
        # The cut graph becomes the reference, once it and its processing steps have given the source's answers.
        cut_graph = _reference(model, scratch_runner(model.onnx, job), job, traced)
        imported.references = [replace(cut_graph, samples=references[0].samples)]
        imported.own_checks.append(_tail_check(references[0], cut_graph))
    return imported


def _load_stream(
    model: Model, runner: Runner | None, files: list[Path], options: DenseOptions, job: Job
) -> ImportedModel:
    """Like `load_dense`, with one reference for whole sequences and one for single steps."""
    runner, task = open_stream(model, runner, options, job)
    named = options.named_task or NamedTask(task, (), find_task(task).options())
    choice = choose_task(model, options.model_copy(update={"named_task": named}), job)
    for port in model.outputs:  # With an axis for the steps, their shapes would suggest tasks that they are not.
        port.task = find_task(FALLBACK).measure.key
    passes = [cut_l2_norm(options.outputs)] if options.cut_l2_norm else []
    if runner is None:
        return ImportedModel(model, choice, [], files, passes)
    loop = model.stream
    assert loop
    step = _reference(model, runner, job, None)
    assert step.runner
    sequences = streamed(Candidate("", step.runner, interface=step.interface), loop)

    @cache
    def samples() -> list[Sample]:
        found = reader_for(sequences.interface.inputs, job).samples()
        if loop.state:
            _doubt_short_sequences(found, sequences.interface.inputs[0], job)
        return found

    whole = replace(step, samples=samples, runner=sequences.runner, interface=sequences.interface)

    def steps() -> list[Sample]:
        usual = [sample for sample in samples() if not sample.extreme]
        return steps_of(evenly(usual, _SEQUENCES_FOR_STEPS), runner, step.interface, loop, _STEPS)

    step = replace(step, part=STEP, samples=steps, graph=replace(model.clone(), stream=None))
    return ImportedModel(model, choice, [whole, step], files, passes)


def _doubt_short_sequences(samples: Sequence[Sample], port: Input, job: Job) -> None:
    """The state starts as zeros. In short sequences it is neither tested, nor calibrated at its real size."""
    needed = _STEPS_TO_CALIBRATE if job.constraints.may_quantize else 2
    lengths = (math.ceil(len(sample.values[port.key]) / (port.hop or 1)) for sample in samples if not sample.generated)
    if job.data.samples and not any(length >= needed for length in lengths):
        job.doubt(
            f"No sample has {needed} steps or more, so the state that is fed back was not tested. "
            "Give longer sequences. In an array, the first axis is for the steps."
        )


def _dequantization_check(in_floats: Reference, quantized: Runner) -> tuple[Reference, Candidate]:
    """Compare the float graph with the quantised file that it came from.

    The two differ by the rounding of int8, so the threshold decides.
    """
    assert in_floats.runner
    note = "--dequantize removes the source's int8 rounding, so this check has the threshold of int8."
    candidate = Candidate(
        "the dequantised graph", in_floats.runner, Precision.INT8, interface=in_floats.interface, note=note
    )
    return replace(in_floats, runner=quantized), candidate


def _tail_check(source: Reference, cut_graph: Reference) -> tuple[Reference, Candidate]:
    """Compare the cut graph and its postprocessing steps with the whole source."""
    runner, interface, key = cut_graph.runner, cut_graph.interface, source.interface.answer_key
    assert source.runner
    assert runner
    assert key
    first = interface.postprocess[0].answer_calls()
    rebuilt = [port.key for port in source.interface.outputs if port.key in first[-1].gives]

    def changed(original: Runner, change: Callable[[Tensors, Tensors], Tensors]) -> Runner:
        @contextmanager
        def open_changed() -> Iterator[Run]:
            with original.open() as run:
                yield lambda values: change(run(values), values)

        return Runner(original.runtime, open_changed)

    def ours(outputs: Tensors, values: Tensors) -> Tensors:
        known = run_calls(first, outputs)
        return {**{name: known[name] for name in rebuilt}, key: answer_of(outputs, interface, values)}

    def theirs(outputs: Tensors, values: Tensors) -> Tensors:
        return {**{name: outputs[name] for name in rebuilt}, key: answer_of(outputs, source.interface, values)}

    reference = replace(
        source, part=_TAIL, samples=lambda: _subset(source.samples()), runner=changed(source.runner, theirs)
    )
    return reference, Candidate("the cut graph with its processing steps", changed(runner, ours), part=_TAIL)


def load_traced(
    model: Model,
    runner: Runner,
    files: list[Path],
    options: DenseOptions,
    job: Job,
    traced: Shapes,
    task: str | None = None,
) -> ImportedModel:
    """Like `load_dense`, for a framework, which cannot start or end at the tensors of --inputs and --outputs.

    The whole graph is compared with the framework, and the cut graph then serves as the reference for the files.
    """
    if not options.is_cut:
        return load_dense(model, fix_inputs(model, runner, options.constant, job), files, options, job, traced, task)
    own_checks = []
    if job.verifies:
        # Samples are for the new inputs.
        is_same_input = not (options.inputs or options.constant or is_stream(model, options, job))
        whole_job = job if is_same_input else job.without_samples()
        whole = _reference(model, runner, whole_job, traced)
        reference = replace(whole, part=_UNCUT, samples=lambda: _subset(whole.samples()))
        graph = scratch_runner(model.onnx, job).through(whole.interface)
        own_checks.append(
            (reference, Candidate("the graph before the cut", graph, part=_UNCUT, interface=whole.interface))
        )
    job.record("cut", cut(model, options.inputs, options.cut_outputs, job))
    if options.inputs:
        apply_image_options(model, options, job)
    fix_inputs(model, None, options.constant, job)
    cut_runner = scratch_runner(model.onnx, job) if job.verifies or job.data.samples or job.data.calibration else None
    task = task if task and any(map(find_task(task).head.owns, model.outputs)) else None
    imported = load_dense(model, cut_runner, files, options, job, None if options.inputs else traced, task)
    return replace(imported, own_checks=own_checks + imported.own_checks)


def _subset(samples: list[Sample]) -> list[Sample]:
    """Keep the first few real samples, and all generated ones."""
    real = [sample for sample in samples if not sample.generated]
    return real[:_SAMPLES_FOR_UNCUT] + [sample for sample in samples if sample.generated]


def _reference(model: Model, runner: Runner, job: Job, traced: Shapes | None) -> Reference:
    graph = model.onnx.graph
    interface = model.interface()
    domains = input_domains(model)
    whole = runner.through(interface)

    @cache
    def samples() -> list[Sample]:
        ports = _with_sizes(interface.inputs, traced, 0) if traced and not job.data.samples else interface.inputs
        other_sizes = _at_other_sizes(interface.inputs, traced, domains) if traced else []
        return dense_samples(ports, domains, whole, job) + other_sizes

    constant = fixed_outputs(graph)
    return Reference(samples, whole, interface=with_output_shapes(model), fixed_outputs=constant, graph=model.clone())


def dense_samples(ports: Sequence[Input], domains: Domains, runner: Runner, job: Job) -> list[Sample]:
    """Return the samples of --samples, or else generated ones that the source in `runner` can run."""
    reader = reader_for(ports, job)
    if not isinstance(reader, TensorReader):
        return reader.samples()
    if not job.data.samples:
        domains = _runnable_domains(domains, ports, runner)
    samples = TensorReader(ports, job, domains).samples()
    if not samples[0].generated and has_unnormalized_picture(samples[0], ports):
        job.warn(NO_NORMALIZATION)
    return samples


def _with_sizes(ports: Sequence[Input], traced: Mapping[str, Sequence[int]], growth: int) -> list[Input]:
    """The ports with each dynamic dimension at what was traced, plus `growth`. A batch grows by one at most."""
    sized = []
    for port in ports:
        shape = [
            size if isinstance(size, int) else traced[port.name][axis] + (growth if axis else min(growth, 1))
            for axis, size in enumerate(port.shape or [])
        ]
        sized.append(port.model_copy(update={"shape": shape}))
    return sized


def _at_other_sizes(ports: Sequence[Input], traced: Mapping[str, Sequence[int]], domains: Domains) -> list[Sample]:
    """Generate samples at other sizes than the traced one.

    A trace can freeze a size or a branch on one, which only shows at another size, and often only an odd one.
    """
    samples: dict[str, Sample] = {}
    for growth in (32, 7):
        grown = _with_sizes(ports, traced, growth)
        name = "generated: at " + ", ".join(shape_text(port.shape) for port in grown)
        if name not in samples and any(old.shape != new.shape for old, new in zip(ports, grown, strict=True)):
            usual = next(sample for sample in generate_samples(grown, domains) if not sample.extreme)
            samples[name] = replace(usual, name=name)
    return list(samples.values())


def _runnable_domains(domains: Domains, ports: Sequence[Input], runner: Runner) -> Domains:
    """Drop the input values on which the source does not run at these sizes, such as a second sample rate."""
    settings = {name: domain for name, domain in domains.items() if isinstance(domain, Choices)}
    if not settings:
        return domains
    kept = dict(domains)
    with suppress(RunError), runner.open() as run:

        def runs(name: str, value: float) -> bool:
            with suppress(RunError):
                return bool(run(generate_samples(ports, kept | {name: Choices((value,))})[0].values))
            return False

        for name, setting in settings.items():
            kept[name] = Choices(tuple(value for value in setting.values if runs(name, value)) or setting.values)
    return kept


def apply_image_options(model: Model, options: DenseOptions, job: Job) -> None:
    """Turn --mean, --std, --channel-order and --resize into the processing steps of every image input."""
    mean, std, order = options.mean, options.std, options.channel_order
    if not options.select(ImageOptions).given():
        return
    ports = model.interface().inputs
    if not any(map(image_layout, ports)):
        found = "; ".join(f"{port.name} is {port.dtype} {shape_text(port.shape)}" for port in ports)
        raise OnnxportError(
            f"--mean, --std, --channel-order and --resize describe an image input, and this model has none: {found}.",
            "An image input has four axes, with 1 or 3 channels first or last. If they are dynamic, give --shape.",
        )
    is_unstated = mean is None and std is None and not _task_prepares_pictures(options)
    for index, port in enumerate(ports):
        if image_layout(port):
            check_image_options(port, options, job)
            scale = (None, None) if port.dtype == "uint8" else (mean, std)
            model.inputs[index] = as_image(port, *scale, order or "rgb", options.resize, options.pad_value)
            model.inputs[index].needs_normalization = is_unstated and port.dtype != "uint8"
    if any(port.needs_normalization for port in model.inputs):
        job.warn(NO_NORMALIZATION)
    elif order is None and not _task_prepares_pictures(options) and any(map(_is_in_colour, ports)):
        job.warn(
            "The channel order is assumed to be RGB. If the model expects BGR, give --channel-order bgr. "
            "In a recipe, that key is channel_order."
        )


def _is_in_colour(port: Input) -> bool:
    return image_layout(port) is not None and channel_count(port) == 3


def is_raw(options: NormalizationOptions) -> bool:
    """Whether --mean and --std leave the pixels as they are."""
    return not any(options.mean or [0]) and all(value == 1 for value in options.std or [1])


def _task_prepares_pictures(options: DenseOptions) -> bool:
    name = options.task_name
    return name is not None and find_task(name).head.prepares_pictures


def check_image_options(port: Input, options: DenseOptions, job: Job) -> None:
    """Raise if the image options do not fit this input. Note a doubt if they seem to be on the wrong scale."""
    channels = channel_count(port)
    for flag, values in (("--mean", options.mean), ("--std", options.std)):
        if values is not None and len(values) not in (1, channels):
            raise OnnxportError(
                f"{flag} has {len(values)} values, and input {port.name!r} has {channels} channel(s).",
                "Give one value, or one per channel with commas between.",
            )
        if values is not None and port.dtype == "uint8" and not is_raw(options):
            raise OnnxportError(f"Input {port.name!r} takes uint8 pixels as they are.", f"Leave out {flag}.")
    if channels == 1 and options.channel_order == "bgr":
        raise OnnxportError(f"Input {port.name!r} is grey.", "Leave out --channel-order.")
    has_letterbox = (options.resize or "").startswith("letterbox") or _task_prepares_pictures(options)
    if options.pad_value is not None and not has_letterbox:
        raise OnnxportError(
            "--pad-value has no effect without a letterbox.", "Add --resize letterbox, or leave it out."
        )
    sizes = [(port.shape or [])[axis] for axis in image_axes(image_layout(port))[:2]]
    if options.resize and not all(isinstance(size, int) for size in sizes):
        raise OnnxportError(
            f"--resize needs a fixed height and width, and input {port.name!r} has {shape_text(port.shape)}.",
            f"Fix them, for example with --shape {port.name}=224x224",
        )
    if problem := _wrong_scale(options.mean or [0], options.std or [1]):
        job.doubt(problem)


def _wrong_scale(mean: list[float], std: list[float]) -> str | None:
    """Say why the mean and std look like they are on another scale than 0-255, or return None.

    Both sides of a comparison get the same mean and std, so no check can show that they are wrong.
    """
    largest_mean, largest_std = max(map(abs, mean)), max(map(abs, std))
    if largest_std < _MIN_STD:
        inverse = _listed(1 / value for value in std)
        return f"Pixels are divided by --std, and {_listed(std)} looks like a multiplier. If so, give --std {inverse}"
    if largest_std < 1 and largest_mean < 1:
        return "--mean and --std are on the 0-255 scale, and these look like 0-1 values: multiply them by 255."
    if largest_std < 1 or 0 < largest_mean < 1:
        flag, values = ("--std", std) if largest_std < 1 else ("--mean", mean)
        return (
            f"--mean and --std are both on the 0-255 scale, and {flag} {_listed(values)} looks like the 0-1 scale. "
            f"If so, give {flag} {_listed(255 * value for value in values)}"
        )
    return None


def _listed(values: Iterable[float]) -> str:
    return ",".join(f"{value:.6g}" for value in values)
