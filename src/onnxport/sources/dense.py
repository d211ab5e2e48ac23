"""What every source of an ordinary dense network shares: its options, inputs, samples and passes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Reference, Run, Runner, Sample
from onnxport.core.source import ImportedModel
from onnxport.data.domains import Choices, Domains
from onnxport.data.generated import generate_samples
from onnxport.data.kinds import reader_for
from onnxport.data.tensor import TensorReader, has_unnormalized_picture
from onnxport.errors import RunError
from onnxport.options.dense import DenseOptions
from onnxport.passes.cut import cut
from onnxport.passes.domains import input_domains
from onnxport.passes.graph import varying_values
from onnxport.passes.l2_norm import cut_l2_norm
from onnxport.passes.observe import scratch_runner
from onnxport.precision import Precision
from onnxport.processing import Tensors, run_calls
from onnxport.program.answers import answer_of
from onnxport.program.images import NO_NORMALIZATION
from onnxport.program.ports import Input, shape_text
from onnxport.sources.image_options import apply_image_options
from onnxport.tasks import find_task
from onnxport.tasks.choice import choose_task, with_output_shapes

Shapes = Mapping[str, Sequence[int]]
_UNCUT, _TAIL, _SAMPLES_FOR_UNCUT = "uncut", "tail", 8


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
    """`runner` is the original, and takes and gives the tensors of `model` as it is now, before any pass.

    `traced` holds the input shapes at which a framework recorded the graph, and `task` is what the source knows.
    `replaces` is the quantised model that `runner` is the float form of.
    """
    choice = choose_task(model, options, job, task)
    references = [_reference(model, runner, job, traced)] if runner else []
    imported = ImportedModel(
        model, choice, references, files, [cut_l2_norm(options.outputs)] if options.cut_l2_norm else []
    )
    if replaces and references:
        imported.own_checks.append(_dequantization_check(references[0], replaces.through(model.interface())))
    if (
        (job.constraints.reduced_precision or job.constraints.lacking_operators)
        and find_task(choice.name).head.cut_tail(model, job)
        and references
    ):
        # The cut graph becomes the reference, once it and its processing steps have given the source's answers.
        cut_graph = _reference(model, scratch_runner(model.onnx, job), job, traced)
        imported.references = [replace(cut_graph, samples=references[0].samples)]
        imported.own_checks.append(_tail_check(references[0], cut_graph))
    return imported


def _dequantization_check(in_floats: Reference, quantized: Runner) -> tuple[Reference, Candidate]:
    """The two differ by the rounding of int8, so the threshold decides."""
    assert in_floats.runner
    candidate = Candidate("the float graph", in_floats.runner, Precision.INT8, interface=in_floats.interface)
    return replace(in_floats, runner=quantized), candidate


def _tail_check(source: Reference, cut_graph: Reference) -> tuple[Reference, Candidate]:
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
        source, part=_TAIL, samples=lambda: _few(source.samples()), runner=changed(source.runner, theirs)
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
    """For a framework, which cannot start or end at the tensors of --inputs and --outputs.

    The whole graph is held against it, and the cut graph then serves as the reference for the files.
    """
    if not options.is_cut:
        return load_dense(model, runner, files, options, job, traced, task)
    own_checks = []
    if job.verifies:
        # Samples are for the new inputs.
        whole_job = job.without_samples() if options.inputs else job
        whole = _reference(model, runner, whole_job, traced)
        reference = replace(whole, part=_UNCUT, samples=lambda: _few(whole.samples()))
        graph = scratch_runner(model.onnx, job).through(whole.interface)
        own_checks.append(
            (reference, Candidate("the graph before the cut", graph, part=_UNCUT, interface=whole.interface))
        )
    job.record("cut", cut(model, options.inputs, options.cut_outputs, job))
    if options.inputs:
        apply_image_options(model, options, job)
    cut_runner = scratch_runner(model.onnx, job) if job.verifies or job.data.samples or job.data.calibration else None
    task = task if task and any(map(find_task(task).head.owns, model.outputs)) else None
    imported = load_dense(model, cut_runner, files, options, job, None if options.inputs else traced, task)
    return replace(imported, own_checks=own_checks + imported.own_checks)


def _few(samples: list[Sample]) -> list[Sample]:
    real = [sample for sample in samples if not sample.generated]
    return real[:_SAMPLES_FOR_UNCUT] + [sample for sample in samples if sample.generated]


def _reference(model: Model, runner: Runner, job: Job, traced: Shapes | None) -> Reference:
    graph = model.onnx.graph
    interface, varying = model.interface(), varying_values(graph)
    domains, whole = input_domains(model), runner.through(interface)

    @cache
    def samples() -> list[Sample]:
        ports = _sized(interface.inputs, traced, 0) if traced and not job.data.samples else interface.inputs
        other_sizes = _at_other_sizes(interface.inputs, traced, domains) if traced else []
        return dense_samples(ports, domains, whole, job) + other_sizes

    constant = frozenset(str(value.name) for value in graph.outputs if value not in varying)
    return Reference(samples, whole, interface=with_output_shapes(model), fixed_outputs=constant, graph=model.clone())


def dense_samples(ports: Sequence[Input], domains: Domains, runner: Runner, job: Job) -> list[Sample]:
    """Those of --samples, or generated ones that the source in `runner` could meet."""
    if not isinstance(reader := reader_for(ports, job), TensorReader):
        return reader.samples()
    samples = TensorReader(ports, job, domains if job.data.samples else _runnable(domains, ports, runner)).samples()
    if not samples[0].generated and has_unnormalized_picture(samples[0], ports):
        job.warn(NO_NORMALIZATION)
    return samples


def _sized(ports: Sequence[Input], traced: Mapping[str, Sequence[int]], growth: int) -> list[Input]:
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
    """A trace can freeze a size or a branch on one, which only shows at another size, and often only an odd one."""
    samples: dict[str, Sample] = {}
    for growth in (32, 7):
        grown = _sized(ports, traced, growth)
        name = "generated: at " + ", ".join(shape_text(port.shape) for port in grown)
        if name not in samples and any(old.shape != new.shape for old, new in zip(ports, grown, strict=True)):
            usual = next(sample for sample in generate_samples(grown, domains) if not sample.extreme)
            samples[name] = replace(usual, name=name)
    return list(samples.values())


def _runnable(domains: Domains, ports: Sequence[Input], runner: Runner) -> Domains:
    """Without the settings on which the source does not run at these sizes, such as a second sample rate."""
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
