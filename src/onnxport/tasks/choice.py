"""Deciding a model's task, once: from the user, the source, the metadata or the graph, and last from a shape."""

from dataclasses import replace

from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.options import Options
from onnxport.core.source import TaskChoice
from onnxport.core.text import some_of
from onnxport.errors import OnnxportError
from onnxport.passes.graph import is_op
from onnxport.passes.shapes import infer_shapes
from onnxport.program.ports import Interface, Output, shape_text
from onnxport.tasks import FALLBACK, all_tasks, find_task, likely_tasks, task_with_measure
from onnxport.tasks.base import Task
from onnxport.tasks.classes import read_classes
from onnxport.tasks.data_sets import adopt_class_names
from onnxport.tasks.stated import StatedHead, stated_head

_SAME_ANSWER = ("Identity", "Cast", "Softmax", "LogSoftmax", "Sigmoid", "ArgMax", "LpNormalization")


def choose_task(model: Model, job: Job, stated: str | None = None) -> TaskChoice:
    """Marks the model's outputs, and gives them the task's host steps. `stated` is what the source knows."""
    options = job.options
    for task in all_tasks() if model.kind == "dense graph" else ():
        task.mark(model, job)
    interface, names = with_output_shapes(model), read_classes(options.classes) if options.classes else None
    if head := stated_head(model):
        _refuse_other_tasks(head, interface, options)
    chosen = named_task(options) or (_with_classes(interface, head.task if head else stated) if names else None)
    known = chosen or stated or _measured_by(options.measure, interface)
    choice = TaskChoice(known) if known else task_of_interface(interface)
    if choice.assumed and options.cut_l2_norm:
        choice = TaskChoice("embedding")
    if head and not head.allows(choice.name, options) and not options.cut_l2_norm:
        choice = TaskChoice(FALLBACK)
    if head and choice.name == FALLBACK:
        _prevent_guesses(model, interface)
    task = find_task(choice.name)
    # Only an option that names the task may add host steps, since they change what the caller has to do.
    if chosen and chosen != stated:
        for port in _answers(task, model, interface, names, job):
            own = next(each for each in model.outputs if each.key == port.key)
            own.shape, own.dtype = port.shape, port.dtype
            task.adopt(model, own, job)
        interface = with_output_shapes(model)
    task.check_inputs(interface)
    if names:
        _name_classes(task, model, interface, names, job)
    else:
        adopt_class_names(task, interface, model.outputs, job)
    possible = [each for each in all_tasks() if head is None or head.allows(each.name, options)]
    advice = [] if known or choice.name != FALLBACK else [each.advice(model, interface) for each in possible]
    return replace(choice, advice=tuple(filter(None, advice)))


def named_task(options: Options) -> str | None:
    """By --task, or by an option that only one task takes."""
    for task in all_tasks():
        for name in sorted(task.options & options.given()):
            if options.task not in (None, task.name):
                raise OnnxportError(f"{options.flag(name)} does not apply to the task {options.task}.", "Leave it out.")
            return task.name
    return options.task


def adopt_budget(job: Job, choice: TaskChoice) -> None:
    """Without --min-agreement, the budget is the task's own."""
    job.options = job.options.with_default_budget(find_task(choice.name).default_budget)


def only_task(name: str, job: Job) -> TaskChoice:
    """For a source whose models have no other."""
    if job.options.task and find_task(job.options.task).name != name:
        raise OnnxportError(f"--task {job.options.task}: this is a model for {name}.", "Leave it out.")
    return TaskChoice(name)


def task_of_interface(interface: Interface) -> TaskChoice:
    if shown := next((task for task in all_tasks() if task.recognises(interface)), None):
        return TaskChoice(shown.name)
    likely = [likely_tasks(port.shape, port.dtype) for port in interface.outputs]
    if likely and all(likely) and not any(port.task for port in interface.outputs):
        return TaskChoice(likely[0][0].name, assumed=True)
    return TaskChoice(FALLBACK)


def task_of_bundle(manifest: Manifest, interface: Interface) -> TaskChoice:
    """The first release stored no task, so that of its bundles follows from their ports."""
    if manifest.task:
        return TaskChoice(manifest.task, manifest.task_assumed)
    measured = _measured_by(manifest.options.get("measure"), interface)
    return TaskChoice(measured) if measured else task_of_interface(interface)


def with_output_shapes(model: Model) -> Interface:
    """The interface, with the shapes that an exporter left out where inference finds them."""
    interface = model.interface()
    shapes = [port.shape for port in interface.outputs]
    if model.kind == "dense graph" and any(s is None or (s[1:] and not isinstance(s[1], int)) for s in shapes):
        copy = model.clone()
        infer_shapes(copy.onnx)
        return copy.interface()
    return interface


def _refuse_other_tasks(head: StatedHead, interface: Interface, options: Options) -> None:
    """Raise where an option asks for another task than the one that the metadata states."""
    if task := named_task(options):
        if not head.allows(task, options):
            flags = [options.flag(name) for name in sorted(find_task(task).options & options.given())]
            raise head.refusal(" and ".join([f"--task {task}", *flags] if options.task else flags))
        return
    if (task := _measured_by(options.measure, interface)) and not head.allows(task, options):
        raise head.refusal(f"--measure {options.measure}")
    if options.classes and not (head.task and _with_classes(interface, head.task)):
        raise head.refusal("--classes")


def _prevent_guesses(model: Model, interface: Interface) -> None:
    """Mark rows as plain numbers, or each would be compared and printed as the task that its shape suggests."""
    for own, port in zip(model.outputs, interface.outputs, strict=True):
        if likely_tasks(port.shape, port.dtype):
            own.task = find_task(FALLBACK).measure


def _measured_by(measure: object, interface: Interface) -> str | None:
    task = task_with_measure(measure) if isinstance(measure, str) else None
    return task.name if task and task.answer(interface) else None


def _with_classes(interface: Interface, stated: str | None) -> str | None:
    """--classes says that the answer is classes, and the output says of what."""
    answers = ((task, task.answer(interface)) for task in ([find_task(stated)] if stated else all_tasks()))
    fitting = [
        (task.owns(port), task.name) for task, port in answers if port and task.class_count(port, interface) != 0
    ]
    return max(fitting, key=lambda each: each[0])[1] if fitting else None


def _answers(task: Task, model: Model, interface: Interface, names: list[str] | None, job: Job) -> list[Output]:
    fitting = [port for port in interface.outputs if task.fits(port, interface)]
    if not fitting:
        found = "; ".join(f"{port.key} is {port.dtype} {shape_text(port.shape)}" for port in interface.outputs[:6])
        raise OnnxportError(
            f"--task {task.name} needs {task.takes}, and this model has none: {found}.",
            "Choose another task, or name the tensor that holds the answer with --outputs.",
        )
    if task.name == FALLBACK:
        return fitting
    fitting = [port for port in fitting if names and task.class_count(port, interface) == len(names)] or fitting
    first, *others = [port for port in fitting if task.owns(port)] or fitting
    if others:
        taken = f"Several outputs fit {task.name}, and {first.key!r} is taken."
        if job.options.outputs or _are_one_answer([first, *others], model):
            job.warn(f"{taken} Choose another with --outputs.")
        else:
            rivals = some_of([port.key for port in others])
            job.doubt_processing(f"{taken} The answer may be in {rivals}. Name the right one first with --outputs.")
    return [first]


def _are_one_answer(ports: list[Output], model: Model) -> bool:
    """Whether the outputs are forms of one tensor, such as logits and their softmax."""
    names, origins = {port.name for port in ports}, set()
    for value in (value for value in model.onnx.graph.outputs if value.name in names):
        while (node := value.producer()) and is_op(node, *_SAME_ANSWER) and node.inputs[0]:
            value = node.inputs[0]
        origins.add(value)
    return len(origins) == 1


def _name_classes(task: Task, model: Model, interface: Interface, names: list[str], job: Job) -> None:
    path = job.options.classes
    fitting = [
        port for port in interface.outputs if task.fits(port, interface) and task.class_count(port, interface) != 0
    ]
    if not fitting:
        raise OnnxportError(f"--classes does not apply to the task {task.name}.", "Leave it out, or change --task.")
    port = task.answer(interface) or fitting[0]
    if (count := task.class_count(port, interface)) not in (None, len(names)):
        raise OnnxportError(
            f"{path} names {len(names):,} classes, from {names[0]!r} to {names[-1]!r}, "
            f"and output {port.key!r} has {count:,}.",
            "Give one name for each class, in the model's order, with any background class and without a title.",
        )
    if port.classes and port.classes != names:
        job.warn(f"--classes replaces the names that the model has itself, such as {some_of(port.classes)}.")
    next(each for each in model.outputs if each.key == port.key).classes = names
