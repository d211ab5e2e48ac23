"""From a model in its library to a graph with processing steps, and the checks of both against the library."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import version

import numpy as np
import onnx_ir as ir
import torch

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Reference, Run, Runner, Sample
from onnxport.core.source import ImportedModel
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.hub import HubFolder
from onnxport.options.dense import DenseOptions
from onnxport.processing import Array, Tensors, apply_steps
from onnxport.processing.boxes import NonMaxSuppression
from onnxport.program.answers import answer_of
from onnxport.program.ports import Input, Interface
from onnxport.program.statements import feed_for
from onnxport.sources.dense import load_traced
from onnxport.sources.hub.kinds import Kind, architecture
from onnxport.sources.hub.network import Decoding, Network, TaskOutputs, reading
from onnxport.sources.hub.options import HubOptions
from onnxport.sources.pytorch.call import FlatCall
from onnxport.sources.pytorch.export import export_with_guards, quiet
from onnxport.sources.pytorch.failures import error_text
from onnxport.sources.pytorch.modules import VERSIONS, torch_runner
from onnxport.tasks import find_task

_PREPARATION = "preparation"
_DECODING = "decoding"
_MAX_SAMPLES = 16
_GIVEN = "the sample"


def load(folder: HubFolder, kind: Kind, options: HubOptions, job: Job) -> ImportedModel:
    """Open the model in its library, export it, and set up the comparisons with that library."""
    dense_options = options.select(DenseOptions)
    is_cut = dense_options.is_cut
    _check_options(folder, kind, options, is_cut)
    versions = {name.replace("_", "-"): version(name) for name in kind.libraries}
    main_library = next(iter(versions))
    library = f"{main_library} {versions[main_library]}"
    log.info("Opening the model in %s", library)
    network = open_network(folder, kind, options, job)
    model, call = _export(network, folder, options, job)
    _describe_answer(model, network, kind, options, is_cut)
    whole = model.interface()
    in_torch = torch_runner(call, call.input_names, call.output_names)
    traced = {name: example.shape for name, example in zip(call.input_names, call.examples(), strict=True)}
    imported = load_traced(
        model, in_torch, folder.files(), dense_options, job, traced if kind.takes == "image" else {}, kind.task
    )
    runner = library_runner(network, whole, in_torch, library)

    def by_library(reference: Reference) -> Reference:
        def samples() -> list[Sample]:
            if network.samples:
                return network.samples(whole.inputs)
            # Only other proportions give the graph other sizes.
            is_dynamic = kind.takes == "image" and network.dynamic_axes
            return reference.samples() + (network.edge_cases(whole.inputs)[1::2] if is_dynamic else [])

        # In generated audio there is nothing to hear, and its scores show that the output follows the input.
        silent = {port.key for port in whole.outputs if port.scores_key and not job.data.samples}
        return replace(reference, samples=cache(samples), runner=runner, fixed_outputs=reference.fixed_outputs | silent)

    if is_cut:  # The library is then the reference for the whole graph, and the cut graph that for the files.
        imported.own_checks = [(by_library(reference), candidate) for reference, candidate in imported.own_checks]
    else:
        imported.references = [by_library(each) for each in imported.references]
    if job.verifies:
        checks = [preparation_check(network, whole.inputs, imported.references[0].samples, library)]
        if network.decoding and not is_cut:
            checks.append(decoding_check(network.decoding, whole, library))
        imported.own_checks[:0] = checks
    return replace(
        imported, details=folder.details, versions=VERSIONS | versions, processing_files=network.processing_files
    )


def open_network(folder: HubFolder, kind: Kind, options: HubOptions, job: Job) -> Network:
    """Open the model with the function that its kind names."""
    module, _, function = kind.reader.partition(".")
    with reading(folder, kind.libraries[0].replace("_", "-")):
        network: Network = getattr(import_module(f"{__package__}.{module}"), function)(folder, options, job)
    return network


def _describe_answer(model: Model, network: Network, kind: Kind, options: HubOptions, is_cut: bool) -> None:
    """Give the model its classes, and the postprocessing steps that turn its outputs into the answer."""
    first = model.outputs[0]
    measure = find_task(kind.task).measure.key
    decoding = network.decoding
    first.classes = network.classes
    if decoding is None or decoding.output_steps:
        first.task = measure
    if decoding and decoding.output_steps:
        first.source_name, first.postprocess = measure, decoding.output_steps
    elif decoding and not is_cut:
        model.postprocess = [
            step.model_copy(update={"iou_threshold": options.iou_threshold})
            if isinstance(step, NonMaxSuppression)
            else step
            for step in decoding.answer_steps
        ]


def _check_options(folder: HubFolder, kind: Kind, options: HubOptions, is_cut: bool) -> None:
    task = options.task_name
    if task not in (None, kind.task) and not is_cut:
        flag = options.named_task.flags[0].split()[0] if options.named_task else "--task"
        raise OnnxportError(f"{flag} is for {task}, and {folder.name} is a model for {kind.task}.", "Leave it out.")
    if kind.takes == "audio" and options.outputs:
        raise OnnxportError(f"--outputs does not apply to {folder.name}, a speech model.", "Leave it out.")
    if any(axis for axes in options.dynamic.values() for axis in axes):
        raise OnnxportError(
            f"--dynamic: the files of {folder.name} say which sizes it takes.", "Give only --dynamic batch, or none."
        )


def _export(network: Network, folder: HubFolder, options: HubOptions, job: Job) -> tuple[Model, FlatCall]:
    examples, axes = network.examples, dict(network.dynamic_axes)
    if options.dynamic and 0 not in axes:  # torch takes a size of 1 for a constant.
        examples = {name: each[[0, 0]] for name, each in examples.items()}
        axes = {0: "batch"} | axes
    try:
        with quiet():
            call = FlatCall(TaskOutputs(network), examples, options.model_copy(update={"shape": {}}))
        graph, _ = export_with_guards(call, options, job, dict.fromkeys(call.input_names, axes) if axes else {})
    except OnnxportError as error:
        if options.given().keys() & {"input_names", "output_names", "shape", "dynamic"}:
            raise
        hint = "Try one fixed size with --shape." if axes else "Please report this."
        raise OnnxportError(f"{folder.name}, a {architecture(folder)}: {error.message}", hint) from None
    if network.output_axes:  # torch names them by a long formula.
        for value in graph.graph.outputs:
            value.shape = ir.Shape([network.output_axes.get(axis, size) for axis, size in enumerate(value.shape or ())])
    model = Model.of(graph)
    model.inputs = [network.port(port, name) for port, name in zip(model.interface().inputs, examples, strict=True)]
    return model, call


def library_runner(network: Network, interface: Interface, module: Runner, library: str) -> Runner:
    """Return a runner that goes from a sample to the outputs in the library, with its own preprocessing.

    `module` takes what our preprocessing gives. It serves for an array that is the network's own input already.
    """
    port, first = interface.inputs[0], interface.outputs[0]
    keys = [output.scores_key or output.key for output in interface.outputs]

    def run(values: Tensors) -> Tensors:
        given = values[port.key]
        if not _is_raw(given, port):
            with module.through(interface).open() as run_module:
                return run_module(values)
        given = _whole_batch(given, port)
        found = network.predict(given) if network.predict else network.outputs(network.model, network.prepare(given))
        outputs = {key: each.numpy(force=True).copy() for key, each in zip(keys, found.values(), strict=True)}
        if network.decoding and first.scores_key:
            return {first.key: network.decoding.library(outputs, given)} | outputs
        return outputs

    return _in_library(library, run)


def preparation_check(
    network: Network, ports: list[Input], samples: Callable[[], list[Sample]], library: str
) -> tuple[Reference, Candidate]:
    """Compare our preprocessing steps alone with the library's processor."""
    first = ports[0]
    names = dict(zip((port.name for port in ports), network.examples, strict=True))

    def chosen() -> list[Sample]:
        real = [each for each in samples() if not each.generated][:_MAX_SAMPLES]
        return [each for each in real if _is_raw(each.values[first.key], first)] + network.edge_cases(ports)

    def theirs(values: Tensors) -> Tensors:
        prepared = network.prepare(_whole_batch(values[first.key], first))
        return {ours: prepared[name].numpy() for ours, name in names.items()}

    # A mask may well be all ones, and the types all zeros.
    reference = Reference(chosen, _in_library(library, theirs), _PREPARATION, fixed_outputs=frozenset(list(names)[1:]))
    return reference, Candidate(
        "the preparation", _steps_runner(lambda values: feed_for(ports, values)), part=_PREPARATION
    )


def decoding_check(decoding: Decoding, interface: Interface, library: str) -> tuple[Reference, Candidate]:
    """Compare our postprocessing steps alone with the library's decoding, on generated outputs."""
    key = interface.inputs[0].key
    interface = interface.model_copy(update={"postprocess": decoding.answer_steps})
    name = interface.answer_key or interface.outputs[0].key

    def samples() -> list[Sample]:
        return [
            Sample(f"generated: outputs {number}", {**outputs, _GIVEN: given}, generated=True)
            for number, (outputs, given) in enumerate(decoding.cases(), 1)
        ]

    def by_steps(outputs: Tensors, given: Array) -> Array:
        if decoding.output_steps:
            return apply_steps(decoding.output_steps, next(iter(outputs.values())))
        return answer_of(outputs, interface, {key: given})

    def run_of(decode: Callable[[Tensors, Array], Array]) -> Run:
        def run(values: Tensors) -> Tensors:
            outputs = {port: value for port, value in values.items() if port != _GIVEN}
            # With an axis, made-up words are not shown as a transcript.
            return {name: np.atleast_1d(decode(outputs, values[_GIVEN]))}

        return run

    theirs, ours = _in_library(library, run_of(decoding.library)), _steps_runner(run_of(by_steps))
    return Reference(samples, theirs, _DECODING), Candidate("the decoding", ours, part=_DECODING)


def _is_raw(given: Array, port: Input) -> bool:
    return port.kind != "image" or given.dtype == np.uint8


def _whole_batch(given: Array, port: Input) -> Array:
    batch = (port.shape or [None])[0]
    return given.repeat(batch, 0) if port.kind == "image" and isinstance(batch, int) and len(given) == 1 else given


def _steps_runner(run: Run) -> Runner:
    return Runner("the processing steps", lambda: nullcontext(run))


def _in_library(library: str, run: Run) -> Runner:
    def guarded(values: Tensors) -> Tensors:
        try:
            with torch.no_grad(), quiet():
                return run(values)
        except RunError:
            raise
        except Exception as error:
            raise RunError(f"{library} cannot run it. {error_text(error)}") from None

    return Runner(library, lambda: nullcontext(guarded))
