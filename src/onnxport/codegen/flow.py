"""What a program does, in no language yet: routines made of host steps' calls and runs of the stages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxport.codegen.functions import require_size, restore_pixels, transcribe_in_pieces
from onnxport.core.manifest import Manifest
from onnxport.core.running import WHOLE_MODEL
from onnxport.core.stages import joined, label_calls, plan_stages, size_calls
from onnxport.core.target import Runtime
from onnxport.data.points import grid_step
from onnxport.processing import Call, Normalize, Step
from onnxport.processing.masks import INFER
from onnxport.processing.pillars import Pillarize
from onnxport.program.ports import Input, Interface
from onnxport.tasks import find_task
from onnxport.tasks.base import AnswerForm, Task, Wrapping
from onnxport.tasks.choice import task_of_bundle


@dataclass(frozen=True)
class Stage:
    file: str
    interface: Interface
    runtime: Runtime


@dataclass(frozen=True)
class RunStage:
    index: int
    takes: tuple[str, ...]
    gives: tuple[str, ...]


@dataclass(frozen=True)
class Routine:
    takes: list[str]
    body: list[Call | RunStage]
    gives: list[str]

    def statements(self) -> Iterator[Call | RunStage]:
        """Without the shared calls whose results are there already."""
        known = set(self.takes)
        for each in self.body:
            if isinstance(each, RunStage) or each.is_needed(known):
                known.update(each.gives)
                yield each


@dataclass(frozen=True)
class Flow:
    stages: list[Stage]
    ends: Interface
    task: Task
    inputs: list[Input]
    """One for each file or array that the user gives."""
    answer: Routine
    """From those to the results. The first result is the answer."""
    infer: Routine | None
    """The model as a function, where `answer` hands it to a step under the name `INFER`."""
    check: Routine
    """From a stored sample to what `verify --device-outputs` reads."""
    stored_prefix: str
    stored_role: str
    form: AnswerForm
    classes: list[str]

    @property
    def calls(self) -> list[Call]:
        routines = filter(None, (self.infer, self.answer, self.check))
        return [each for routine in routines for each in routine.body if isinstance(each, Call)]

    @property
    def steps(self) -> list[Step]:
        steps: list[Step] = [*self.task.steps_around(self.ends)]
        for interface in (stage.interface for stage in self.stages):
            steps += [step for port in interface.inputs for step in port.preprocess]
            steps += [step for port in interface.outputs for step in port.postprocess]
            steps += interface.postprocess
        return steps

    @property
    def runtimes(self) -> list[Runtime]:
        return list({stage.runtime.source: stage.runtime for stage in self.stages}.values())


def flow_of(manifest: Manifest, runtimes: Sequence[Runtime]) -> Flow:
    """`runtimes` has one for each file of the chain."""
    stages = [
        Stage(runtime.file or file, runtime.interface or interface, runtime)
        for (file, interface), runtime in zip(manifest.chain.items(), runtimes, strict=True)
    ]
    interfaces = [stage.interface for stage in stages]
    ends, whole = joined(interfaces), _through(interfaces)
    task = find_task(task_of_bundle(manifest, ends).name).for_interface(ends)
    inputs = list({port.key: port for port in ends.inputs}.values())
    keys, port = [each.key for each in inputs], task.answer(ends)
    form, infer = task.answer_form if port or ends.postprocess else "values", None
    if wrapping := task.wrapping(ends) or _in_pieces(ends, form):
        infer = Routine(keys[:1], [*whole, *wrapping.inside], [wrapping.output.key])
        answer = Routine(keys, [*wrapping.calls], [*wrapping.calls[-1].gives])
    else:
        labels = [*(call for each in ends.outputs for call in label_calls(each)), *ends.answer_calls]
        answer_first = sorted(ends.outputs, key=lambda each: port is None or each.key != port.key)
        outputs = [each.labels_key if each.label_steps else each.key for each in answer_first]
        gives = [*labels[-1].gives] if ends.postprocess else outputs
        answer = Routine(keys, [*size_calls(ends), *whole, *labels], gives)
    # Stored pillars have lost their cells, so their cloud is stored too.
    role = "original" if isinstance(grid_step(ends.inputs), Pillarize) else "input"
    check = Routine(keys, whole, [each.key for each in ends.outputs])
    part = runtimes[0].part
    return Flow(
        stages,
        ends,
        task,
        inputs,
        answer,
        infer,
        check if role == "original" else _from_stored_inputs(interfaces, manifest),
        "" if part == WHOLE_MODEL else f"{part}.",
        role,
        form,
        (port or ends.outputs[0]).classes or [],
    )


def _through(interfaces: Sequence[Interface]) -> list[Call | RunStage]:
    body = list[Call | RunStage]()
    for index, (interface, plan) in enumerate(zip(interfaces, plan_stages(interfaces), strict=True)):
        body += plan.before
        body += [call for port in interface.inputs for call in _bound_calls(port, plan.inputs[port.name])]
        body.append(RunStage(index, tuple(plan.inputs.values()), tuple(plan.outputs.values())))
        body += [call for calls in plan.after.values() for call in calls]
    return body


def _bound_calls(port: Input, value: str) -> Iterator[Call]:
    for axis, name in enumerate(port.shape or []):
        if bound := port.bounds.get(str(name)):
            yield Call(require_size, (value,), (value,), {"axis": axis, "least": bound.min or 0, "most": bound.max})


def _from_stored_inputs(interfaces: Sequence[Interface], manifest: Manifest) -> Routine:
    """These have been through the steps that the manifest lists before the model."""
    ends, listed = joined(interfaces), {port.name: port for port in manifest.ends.inputs}
    bare = {id(port): Input(name=port.name) for port in ends.inputs}
    stages = [each.model_copy(update={"inputs": [bare.get(id(p), p) for p in each.inputs]}) for each in interfaces]
    undoing = list[Call | RunStage]()
    for port in ends.inputs:
        if port.absorbed and not (stored := listed[port.name]).absorbed:
            step = next((each for each in port.absorbed if isinstance(each, Normalize)), Normalize(mean=[0], std=[1]))
            undoing.append(
                Call(restore_pixels, (port.name,), (port.name,), step.settings() | {"layout": stored.layout})
            )
    return Routine([port.name for port in ends.inputs], undoing + _through(stages), [port.key for port in ends.outputs])


def _in_pieces(ends: Interface, form: AnswerForm) -> Wrapping | None:
    if form != "text" or [port.kind for port in ends.inputs] != ["audio"]:
        return None
    source, port = ends.inputs[0], ends.outputs[0]
    return Wrapping(
        port, [], [Call(transcribe_in_pieces, (source.key, INFER), (port.key,), {"rate": source.sample_rate})]
    )
