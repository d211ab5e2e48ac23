"""Deciding a model's task, once: from the user, the source, the metadata or the graph, and last from a shape.

The task then gets its class names and labels, from the options or from `--samples data.yaml`.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.messages import some_of
from onnxport.core.model import Model, ModelKind
from onnxport.core.running import Sample
from onnxport.core.source import TaskChoice
from onnxport.data.datasets import DataYaml, data_yaml_among, label_file_of
from onnxport.errors import OnnxportError
from onnxport.labels.classes import read_classes
from onnxport.options.dense import DenseOptions, NamedTask, SourceOptions
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.graph import is_op
from onnxport.passes.shapes import infer_shapes
from onnxport.program.ports import Interface, Output, shape_text
from onnxport.tasks import FALLBACK, all_tasks, find_task, likely_tasks, task_with_measure
from onnxport.tasks.graphs import StatedHead, stated_head
from onnxport.tasks.parts import Task

AnyDense = TypeVar("AnyDense", bound=DenseOptions)
_SAME_ANSWER = ("Identity", "Cast", "Softmax", "LogSoftmax", "Sigmoid", "ArgMax", "LpNormalization")


def choose_task(model: Model, options: DenseOptions, job: Job, stated: str | None = None) -> TaskChoice:
    """Decide the task, mark the model's outputs, and give them the task's processing steps.

    `stated` is the task that the source knows the model to have.
    """
    for task in all_tasks():
        if task.recognizer and model.kind == ModelKind.DENSE:
            task.recognizer.mark(model, job, is_cut=bool(options.outputs))
    interface = with_output_shapes(model)
    reads_its_own = options.task_name is not None and find_task(options.task_name).head.reads_classes
    names = read_classes(options.classes) if options.classes and not reads_its_own else None
    head = stated_head(model)
    if head:
        _refuse_other_tasks(head, interface, options)
    chosen = options.task_name
    if chosen is None and names:
        chosen = _with_classes(interface, head.task if head else stated)
    known = chosen or stated or _measured_by(options.measure, interface)
    choice = TaskChoice(known) if known else task_of_interface(interface)
    if choice.assumed and options.cut_l2_norm:
        choice = TaskChoice("embedding")
    if head and not head.allows(choice.name, options) and not options.cut_l2_norm:
        choice = TaskChoice(FALLBACK)
    if head and choice.name == FALLBACK:
        _prevent_guesses(model, interface)
    task = find_task(choice.name)
    # Only an option that names the task may add processing steps, since they change what the caller has to do.
    if chosen and chosen != stated:
        _adopt(task, model, _answers(task, model, interface, names, options, job), options, job)
        interface = with_output_shapes(model)
    task.head.check_inputs(interface)
    if names:
        _name_classes(task, model, interface, names, options, job)
    else:
        adopt_class_names(task, interface, model.outputs, job)
    if known or choice.name != FALLBACK:
        return choice
    possible = [each for each in all_tasks() if head is None or head.allows(each.name, options)]
    advice = [each.recognizer.advice(model, interface) for each in possible if each.recognizer]
    return replace(choice, advice=tuple(filter(None, advice)))


def with_stated_task(model: Model, options: AnyDense, job: Job) -> AnyDense:
    """Return the options as if they named the task in the metadata, where that is enough."""
    head = stated_head(model)
    is_asked_otherwise = options.named_task or options.measure or options.is_cut or options.cut_l2_norm
    if not (head and head.task and head.is_enough and job.constraints.is_export) or is_asked_otherwise:
        return options
    task = find_task(head.task)
    own = options.select(task.options)
    return options.model_copy(update={"named_task": NamedTask(task.name, (f"--task {task.name}",), own)})


def fits_named_task(model: Model, options: DenseOptions, job: Job) -> bool:
    """Whether the model's outputs fit the task that the options name. The model stays as it is."""
    named = options.named_task
    assert named
    trial, quiet = model.clone(), replace(job.unrecorded(), doubts=[])
    try:
        if options.shape:
            fix_shapes(trial, options.shape, quiet)
        else:
            find_task(named.name).head.fix_shapes(trial, named.options, quiet)
        choose_task(trial, options, quiet)
    except OnnxportError:
        return False
    return True


def _adopt(task: Task, model: Model, answers: list[Output], options: DenseOptions, job: Job) -> None:
    """Make the outputs in `answers` the task's answer, and let the task add its processing steps."""
    own_options = options.named_task.options if options.named_task else options.select(task.options)
    for port in answers:
        own = next(each for each in model.outputs if each.key == port.key)
        own.shape = port.shape
        own.dtype = port.dtype
        task.head.adopt(model, own, own_options, job)


def only_task(name: str, options: SourceOptions) -> TaskChoice:
    """Return the task of a source whose models have no other. Raise if the user named another."""
    if options.named_task and options.named_task.name != name:
        raise OnnxportError(f"{options.named_task.flags[0]}: this is a model for {name}.", "Leave it out.")
    return TaskChoice(name)


def task_of_interface(interface: Interface) -> TaskChoice:
    """Return the task that the marks on the outputs show, or else a guess from their shapes."""
    for task in all_tasks():
        if task.recognizer and task.recognizer.recognises(interface):
            return TaskChoice(task.name)
    likely = [likely_tasks(port.shape, port.dtype) for port in interface.outputs]
    if likely and all(likely) and not any(port.task for port in interface.outputs):
        return TaskChoice(likely[0][0].name, assumed=True)
    return TaskChoice(FALLBACK)


def task_of_bundle(manifest: Manifest, interface: Interface) -> TaskChoice:
    """Return the task that the manifest stores. The first release stored none, so there it follows from the ports."""
    if manifest.task:
        return TaskChoice(manifest.task, manifest.task_assumed)
    measured = _measured_by(manifest.options.get("measure"), interface)
    return TaskChoice(measured) if measured else task_of_interface(interface)


def advised_detection(model: Model, interface: Interface) -> str | None:
    """Return the name of the task that finds objects, if the model looks like one of those."""
    finders = [task for task in all_tasks() if task.finder]
    return next((task.name for task in finders if task.recognizer and task.recognizer.advice(model, interface)), None)


def with_output_shapes(model: Model) -> Interface:
    """Return the interface, with the shapes that an exporter left out where inference finds them."""
    interface = model.interface()
    shapes = [port.shape for port in interface.outputs]
    lacks_a_shape = any(shape is None or (len(shape) > 1 and not isinstance(shape[1], int)) for shape in shapes)
    if model.kind == ModelKind.DENSE and lacks_a_shape:
        copy = model.clone()
        infer_shapes(copy.onnx)
        return copy.interface()
    return interface


def _refuse_other_tasks(head: StatedHead, interface: Interface, options: DenseOptions) -> None:
    """Raise where an option asks for another task than the one that the metadata states."""
    if named := options.named_task:
        if not head.allows(named.name, options):
            own = find_task(head.task or FALLBACK).options
            raise head.refusal(" and ".join(named.flags), can_stay={*named.flags} <= {*map(own.flag, own.keywords())})
        return
    if (task := _measured_by(options.measure, interface)) and not head.allows(task, options):
        raise head.refusal(f"--measure {options.measure}")
    if options.classes and not (head.task and _with_classes(interface, head.task)):
        raise head.refusal("--classes", can_stay=True)


def _prevent_guesses(model: Model, interface: Interface) -> None:
    """Mark rows as plain numbers, or each would be compared and printed as the task that its shape suggests."""
    for own, port in zip(model.outputs, interface.outputs, strict=True):
        if likely_tasks(port.shape, port.dtype):
            own.task = find_task(FALLBACK).measure.key


def _measured_by(measure: object, interface: Interface) -> str | None:
    """Return the name of the task that --measure belongs to, if the model has an output for it."""
    task = task_with_measure(measure) if isinstance(measure, str) else None
    return task.name if task and task.head.answer(interface) else None


def _with_classes(interface: Interface, stated: str | None) -> str | None:
    """Return the task that --classes implies: `stated` if it has classes, or else the one that fits an output best."""
    fitting = []
    for task in [find_task(stated)] if stated else all_tasks():
        port = task.head.answer(interface)
        if port and task.head.class_count(port, interface) != 0:
            fitting.append((task.head.owns(port), task.name))
    return max(fitting, key=lambda each: each[0])[1] if fitting else None


def _answers(
    task: Task, model: Model, interface: Interface, names: list[str] | None, options: DenseOptions, job: Job
) -> list[Output]:
    """Return the outputs that hold the task's answer. Raise if none fits. `names` are those of --classes."""
    outputs = model.stream.answers(interface.outputs) if model.stream else interface.outputs
    fitting = [port for port in outputs if task.head.fits(port, interface)]
    if not fitting:
        found = "; ".join(f"{port.key} is {port.dtype} {shape_text(port.shape)}" for port in interface.outputs[:6])
        raise OnnxportError(
            f"--task {task.name} needs {task.head.takes}, and this model has none: {found}.",
            "Choose another task, or name the tensor that holds the answer with --outputs.",
        )
    if task.name == FALLBACK:
        return fitting
    fitting = [port for port in fitting if names and task.head.class_count(port, interface) == len(names)] or fitting
    first, *others = [port for port in fitting if task.head.owns(port)] or fitting
    if others:
        taken = f"Several outputs fit {task.name}, and {first.key!r} is taken."
        if options.outputs or _are_one_answer([first, *others], model):
            job.warn(f"{taken} Choose another with --outputs.")
        else:
            rivals = some_of([port.key for port in others])
            job.doubt_processing(f"{taken} The answer may be in {rivals}. Name the right one first with --outputs.")
    return [first]


def _are_one_answer(ports: list[Output], model: Model) -> bool:
    """Whether the outputs are forms of one tensor, such as logits and their softmax."""
    names = {port.name for port in ports}
    origins = set()
    for value in model.onnx.graph.outputs:
        if value.name not in names:
            continue
        while (node := value.producer()) and is_op(node, *_SAME_ANSWER) and node.inputs[0]:
            value = node.inputs[0]
        origins.add(value)
    return len(origins) == 1


def _name_classes(
    task: Task, model: Model, interface: Interface, names: list[str], options: DenseOptions, job: Job
) -> None:
    """Give the answer the `names` of --classes. Raise if it has no classes, or another number of them."""
    path = options.classes
    fitting = [
        port
        for port in interface.outputs
        if task.head.fits(port, interface) and task.head.class_count(port, interface) != 0
    ]
    if not fitting:
        raise OnnxportError(f"--classes does not apply to the task {task.name}.", "Leave it out, or change --task.")
    port = task.head.answer(interface) or fitting[0]
    if (count := task.head.class_count(port, interface)) not in (None, len(names)):
        raise OnnxportError(
            f"{path} names {len(names):,} classes, from {names[0]!r} to {names[-1]!r}, "
            f"and output {port.key!r} has {count:,}.",
            "Give one name for each class, in the model's order, with any background class and without a title.",
        )
    if port.classes and port.classes != names:
        job.warn(f"--classes replaces the names that the model has itself, such as {some_of(port.classes)}.")
    next(each for each in model.outputs if each.key == port.key).classes = names


def adopt_class_names(task: Task, interface: Interface, outputs: Sequence[Output], job: Job) -> None:
    """Give the answer among `outputs` the class names of `--samples data.yaml`, if it has none and the counts agree."""
    file = data_yaml_among(job.data.samples)
    if file is None or not _is_scored_by_data_yaml(task.for_interface(interface)):
        return
    port = task.head.answer(interface)
    if port is None or port.classes or not DataYaml.read(file).has_names:
        return
    names = read_classes(file)
    if task.head.class_count(port, interface) == len(names):
        next(each for each in outputs if each.key == port.key).classes = names


def labels_to_score(task: Task, samples: Sequence[Sample], job: Job, *, required: bool) -> Path | None:
    """Return the path of the labels: that of --labels, or else the data set's YAML file.

    A data set whose labels cannot score this task still gives pictures, and the result is then None. With `required`,
    that is an error.
    """
    options = job.data
    file = data_yaml_among(options.samples)
    if options.labels or file is None:
        return options.labels
    if not _is_scored_by_data_yaml(task):
        cause = f"The labels of {file.name} are boxes, and the task of this model is {task.name}."
        step = "If it is a detector, export it with --task detection. Otherwise give --labels."
    elif not any(sample.file and label_file_of(sample.file) for sample in samples):
        cause = f"No picture of {file.name} has a label file in a folder labels/ beside its images/."
        step = "Give --labels the folder with the text files."
    else:
        return file
    if required:
        raise OnnxportError(cause, step)
    job.warn(f"The accuracy was not measured. {cause} {step}")
    return None


def _is_scored_by_data_yaml(task: Task) -> bool:
    return task.metric is not None and task.metric.reads_data_yaml
