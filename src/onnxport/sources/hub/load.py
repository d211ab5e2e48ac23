"""From a model in its library to a graph with host steps, and to the comparisons that hold both against the library."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import version

from onnxport.core.errors import OnnxportError
from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.progress import log
from onnxport.core.running import WHOLE_MODEL, Reference
from onnxport.core.source import Loaded
from onnxport.formats.hub import HubFolder
from onnxport.processing.boxes import NonMaxSuppression
from onnxport.sources.dense import cut_points, load_traced
from onnxport.sources.hub.kinds import Kind, architecture
from onnxport.sources.hub.libraries import reading
from onnxport.sources.hub.network import Network, TaskOutputs
from onnxport.sources.hub.references import decoding_check, library_runner, preparation_check
from onnxport.sources.pytorch.call import FlatCall
from onnxport.sources.pytorch.export import export_with_guards, quiet
from onnxport.sources.pytorch.reference import VERSIONS, torch_runner
from onnxport.tasks import find_task
from onnxport.tasks.choice import named_task


def load(folder: HubFolder, kind: Kind, job: Job) -> Loaded:
    _check_options(folder, kind, job)
    versions = {name.replace("_", "-"): version(name) for name in kind.libraries}
    library = "{} {}".format(*next(iter(versions.items())))
    log.info("Opening the model in %s", library)
    module, _, function = kind.reader.partition(".")
    with reading(folder, next(iter(versions))):
        network: Network = getattr(import_module(f"{__package__}.{module}"), function)(folder, job)

    model, call = _export(network, folder, job)
    first, is_cut = model.outputs[0], any(cut_points(job))
    first.task, first.classes = None if network.decoding else find_task(kind.task).measure, network.classes
    whole = model.interface()
    if network.decoding and not is_cut:
        model.postprocess = [
            step.model_copy(update={"iou_threshold": job.options.iou_threshold})
            if isinstance(step, NonMaxSuppression)
            else step
            for step in network.decoding.steps
        ]
    in_torch = torch_runner(call, call.input_names, call.output_names)
    traced = {name: example.shape for name, example in zip(call.input_names, call.examples(), strict=True)}
    loaded = load_traced(model, in_torch, folder.files(), job, traced if kind.takes == "image" else {}, kind.task)

    def by_library(reference: Reference) -> Reference:
        samples = reference.samples
        if kind.takes == "image" and network.open_axes:  # Only other proportions give the graph other sizes.
            samples = cache(lambda: reference.samples() + network.edge_cases(whole.inputs)[1::2])
        return replace(reference, samples=samples, runner=library_runner(network, whole, in_torch, library))

    if is_cut:
        loaded.own_checks = [(by_library(reference), candidate) for reference, candidate in loaded.own_checks]
    else:
        loaded.references = [by_library(each) for each in loaded.references]
    if job.options.verify:
        samples = next(each.samples for each in loaded.references if each.part == WHOLE_MODEL)
        loaded.own_checks.insert(0, preparation_check(network, whole.inputs, samples, library))
        if network.decoding and not is_cut:
            loaded.own_checks.insert(1, decoding_check(network.decoding, whole, library))
    return replace(loaded, details=folder.details, versions=VERSIONS | versions, host_files=network.host_files)


def _check_options(folder: HubFolder, kind: Kind, job: Job) -> None:
    options, task = job.options, named_task(job.options)
    if task not in (None, kind.task) and not any(cut_points(job)):
        flag = min(options.given() & ({"task"} | find_task(str(task)).options))
        raise OnnxportError(
            f"{options.flag(flag)} is for {task}, and {folder.name} is a model for {kind.task}.", "Leave it out."
        )
    if any(axis for axes in options.dynamic.values() for axis in axes):
        raise OnnxportError(
            f"--dynamic: the files of {folder.name} say which sizes it takes.", "Give only --dynamic batch, or none."
        )


def _export(network: Network, folder: HubFolder, job: Job) -> tuple[Model, FlatCall]:
    examples, axes = network.examples, dict(network.open_axes)
    if job.options.dynamic and 0 not in axes:  # torch takes a size of 1 for a constant.
        examples, axes = {name: each[[0, 0]] for name, each in examples.items()}, {0: "batch"} | axes
    try:
        with quiet():
            call = FlatCall(TaskOutputs(network), examples, job.options.model_copy(update={"shape": {}}))
        graph, _ = export_with_guards(call, job, dict.fromkeys(call.input_names, axes) if axes else {})
    except OnnxportError as error:
        if job.options.given() & {"input_names", "output_names", "shape", "dynamic"}:
            raise
        hint = "Try one fixed size with --shape." if axes else "Please report this."
        raise OnnxportError(f"{folder.name}, a {architecture(folder)}: {error.message}", hint) from None
    model = Model.of(graph)
    model.inputs = [network.port(port, name) for port, name in zip(model.interface().inputs, examples, strict=True)]
    return model, call
