"""From a model in its library to a graph with processing steps, and the checks of both against the library."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import version

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.running import Reference, Sample
from onnxport.core.source import ImportedModel
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.options.dense import DenseOptions
from onnxport.processing.boxes import NonMaxSuppression
from onnxport.sources.dense import load_traced
from onnxport.sources.hub.kinds import Kind, architecture
from onnxport.sources.hub.libraries import reading
from onnxport.sources.hub.network import Network, TaskOutputs
from onnxport.sources.hub.options import HubOptions
from onnxport.sources.hub.references import decoding_check, library_runner, preparation_check
from onnxport.sources.pytorch.call import FlatCall
from onnxport.sources.pytorch.export import export_with_guards, quiet
from onnxport.sources.pytorch.reference import VERSIONS, torch_runner
from onnxport.tasks import find_task


def load(folder: HubFolder, kind: Kind, options: HubOptions, job: Job) -> ImportedModel:
    _check_options(folder, kind, options)
    versions = {name.replace("_", "-"): version(name) for name in kind.libraries}
    library = "{} {}".format(*next(iter(versions.items())))
    log.info("Opening the model in %s", library)
    network = open_network(folder, kind, options, job)
    model, call = _export(network, folder, options, job)
    is_cut = options.select(DenseOptions).is_cut
    _describe_answer(model, network, kind, options)
    whole, in_torch = model.interface(), torch_runner(call, call.input_names, call.output_names)
    traced = {name: example.shape for name, example in zip(call.input_names, call.examples(), strict=True)}
    imported = load_traced(
        model,
        in_torch,
        folder.files(),
        options.select(DenseOptions),
        job,
        traced if kind.takes == "image" else {},
        kind.task,
    )
    runner = library_runner(network, whole, in_torch, library)

    def by_library(reference: Reference) -> Reference:
        def samples() -> list[Sample]:
            if network.samples:
                return network.samples(whole.inputs)
            # Only other proportions give the graph other sizes.
            is_open = kind.takes == "image" and network.open_axes
            return reference.samples() + (network.edge_cases(whole.inputs)[1::2] if is_open else [])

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
    module, _, function = kind.reader.partition(".")
    with reading(folder, kind.libraries[0].replace("_", "-")):
        network: Network = getattr(import_module(f"{__package__}.{module}"), function)(folder, options, job)
    return network


def _describe_answer(model: Model, network: Network, kind: Kind, options: HubOptions) -> None:
    first, measure, decoding = model.outputs[0], find_task(kind.task).measure.key, network.decoding
    first.classes = network.classes
    if decoding is None or decoding.output_steps:
        first.task = measure
    if decoding and decoding.output_steps:
        first.source_name, first.postprocess = measure, decoding.output_steps
    elif decoding and not options.select(DenseOptions).is_cut:
        model.postprocess = [
            step.model_copy(update={"iou_threshold": options.iou_threshold})
            if isinstance(step, NonMaxSuppression)
            else step
            for step in decoding.answer_steps
        ]


def _check_options(folder: HubFolder, kind: Kind, options: HubOptions) -> None:
    task = options.task_name
    if task not in (None, kind.task) and not options.select(DenseOptions).is_cut:
        flag = options.named_task.flags[0].split()[0] if options.named_task else "--task"
        raise OnnxportError(f"{flag} is for {task}, and {folder.name} is a model for {kind.task}.", "Leave it out.")
    if kind.takes == "audio" and options.outputs:
        raise OnnxportError(f"--outputs does not apply to {folder.name}, a speech model.", "Leave it out.")
    if any(axis for axes in options.dynamic.values() for axis in axes):
        raise OnnxportError(
            f"--dynamic: the files of {folder.name} say which sizes it takes.", "Give only --dynamic batch, or none."
        )


def _export(network: Network, folder: HubFolder, options: HubOptions, job: Job) -> tuple[Model, FlatCall]:
    examples, axes = network.examples, dict(network.open_axes)
    if options.dynamic and 0 not in axes:  # torch takes a size of 1 for a constant.
        examples, axes = {name: each[[0, 0]] for name, each in examples.items()}, {0: "batch"} | axes
    try:
        with quiet():
            call = FlatCall(TaskOutputs(network), examples, options.model_copy(update={"shape": {}}))
        graph, _ = export_with_guards(call, options, job, dict.fromkeys(call.input_names, axes) if axes else {})
    except OnnxportError as error:
        if options.given().keys() & {"input_names", "output_names", "shape", "dynamic"}:
            raise
        hint = "Try one fixed size with --shape." if axes else "Please report this."
        raise OnnxportError(f"{folder.name}, a {architecture(folder)}: {error.message}", hint) from None
    for value in graph.graph.outputs if network.output_axes else ():  # torch names them by a long formula.
        value.shape = ir.Shape([network.output_axes.get(axis, size) for axis, size in enumerate(value.shape or ())])
    model = Model.of(graph)
    model.inputs = [network.port(port, name) for port, name in zip(model.interface().inputs, examples, strict=True)]
    return model, call
