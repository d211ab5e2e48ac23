"""Joins two models into the program of an application, and runs that program."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from onnxport.core.running import Run, Runner, program_runner
from onnxport.errors import OnnxportError
from onnxport.processing import Array, Tensors
from onnxport.processing.regions import AlignFace, CropBox, Straighten, step_for_boxes
from onnxport.program import Interface, Output, Program
from onnxport.program.application import STAGES, application_program
from onnxport.program.images import fitting, lacks_normalization
from onnxport.tasks import all_tasks
from onnxport.tasks.parts import Task

_PLAIN_PICTURE = np.full((1, 64, 64, 3), 128, np.uint8)


@dataclass(frozen=True)
class Stage:
    """One model of an application in one runtime: its source, or its build."""

    task: Task
    interface: Interface
    runner: Runner

    def answer(self, run: Run, pixels: Array) -> Array:
        return self.task.answer(run, {self.interface.inputs[0].key: pixels}, self.interface)


def application_runner(program: Program, stages: Sequence[Stage]) -> Runner:
    """Return a runner from a picture to its regions and their answers."""
    runners = {name: _as_network(stage, program.networks[name]) for name, stage in zip(STAGES, stages, strict=True)}
    return program_runner(program, runners)


def _as_network(stage: Stage, ports: Interface) -> Runner:
    @contextmanager
    def open_stage() -> Iterator[Run]:
        with stage.runner.open() as run:

            def answer(feeds: Tensors) -> Tensors:
                return {ports.outputs[0].name: stage.answer(run, feeds[ports.inputs[0].name])}

            yield answer

    return Runner(stage.runner.runtime, open_stage, stage.runner.concurrent)


def join_stages(first: Stage, last: Stage) -> Program:
    """Return the program that runs `last` on each region of `first`. Raise if they do not go together."""
    if first.task.finder is None:
        finders = " or ".join(task.name for task in all_tasks() if task.finder)
        raise OnnxportError(
            f"The task of stage 1 is {first.task.name}, which finds no regions.",
            f"Put the detector first, and give it the task {finders}.",
        )
    for number, stage in enumerate((first, last), 1):
        _require_one_picture(stage, number)
    is_decoded = last.interface.answer_key is not None
    if last.task.finder or (last.task.wrapping(last.interface) and not is_decoded):
        raise OnnxportError(
            f"The task of stage 2 is {last.task.name}, whose answers are places within a region.",
            "The second stage must give one answer for each region, such as an embedding, a class or a text.",
        )
    if not is_decoded and len(last.interface.outputs) > 1:
        names = ", ".join(port.key for port in last.interface.outputs)
        raise OnnxportError(
            f"Stage 2 has the outputs {names}, and an application gives one answer for each region.",
            'Choose one in that stage, with outputs = ["NAME"].',
        )
    regions, answer = _answer_port(first), _answer_port(last)
    cut: CropBox | AlignFace | Straighten
    if first.task.finder.form == "quadrilaterals":
        cut = Straighten(turns_tall=True)
    else:
        assert regions.shape is not None
        fit = fitting(last.interface.inputs[0])
        cut = step_for_boxes(int(regions.shape[1] or 0), (fit.height, fit.width) if fit else None)
    return application_program(regions, cut, answer, is_joined=is_decoded)


def _require_one_picture(stage: Stage, number: int) -> None:
    inputs = stage.interface.inputs
    if len(inputs) == 1 and lacks_normalization(inputs[0]):
        raise OnnxportError(
            f"The mean and std of stage {number} are unknown.",
            "Give that stage the mean and std from training. For raw pixels, write mean = 0 and std = 1.",
        )
    if [port.kind for port in inputs] != ["image"]:
        raise OnnxportError(
            f"Stage {number} does not take one picture.",
            "Each stage of an application needs a picture as its only input, with a mean and a std.",
        )


def _answer_port(stage: Stage) -> Output:
    """Describe a stage's answer, by what it makes of a plain picture. A decoded one has any number of rows."""
    with stage.runner.open() as run:
        answer = stage.answer(run, _PLAIN_PICTURE)
    shape = [None, *answer.shape[1:]] if stage.interface.answer_key else list(answer.shape)
    own = stage.task.head.answer(stage.interface) or stage.interface.outputs[0]
    return Output(name="", shape=shape, dtype=answer.dtype.name, task=own.task, classes=own.classes)
