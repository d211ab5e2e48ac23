"""The task of an application, which is put together from the tasks of its stages."""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np

from onnxport.core.manifest import Manifest
from onnxport.core.running import Run
from onnxport.errors import OnnxportError
from onnxport.processing import Array, Tensors
from onnxport.processing.loops import rows_of_pass
from onnxport.processing.regions import PICTURE
from onnxport.program import Interface, Output, Program
from onnxport.program.application import ANSWERS, FINDER, READER, REGIONS, is_joined, region_step
from onnxport.tasks import find_task
from onnxport.tasks.choice import task_of_bundle
from onnxport.tasks.parts import Finder, Printer, Task
from onnxport.tasks.regions.results import Regions, as_one_line, region_lines
from onnxport.tasks.results import Result, unit_vectors


@dataclass(frozen=True, eq=False, kw_only=True)
class ApplicationTask(Task):
    """It has the name, the measure and the metric of the last stage."""

    first: Task
    last: Task
    program: Program

    @classmethod
    def of(cls, program: Program, first: Task, last: Task) -> Self:
        task = cls(last.name, last.head, result=Regions, first=first, last=last, program=program)
        return replace(task, metric=last.metric, gives_embeddings=last.gives_embeddings)

    @property
    def regions(self) -> Finder:
        if self.first.finder is None:
            raise OnnxportError(
                f"The first stage's task is {self.first.name}.", "Restore the manifest, or build again."
            )
        return self.first.finder

    @property
    def region_port(self) -> Output:
        return self.program.networks[FINDER].outputs[0]

    @property
    def port(self) -> Output:
        """The answer for one region."""
        return self.program.networks[READER].outputs[0]

    def answer_port(self, interface: Interface) -> Output:
        return self.port

    def answers_in(self, outputs: Tensors) -> list[Array]:
        """Return the last stage's answer for each region, from the outputs of the whole program."""
        if is_joined(self.program):
            return [rows_of_pass(outputs[ANSWERS], index) for index in range(len(outputs[REGIONS]))]
        return list(outputs[ANSWERS])

    def predict(self, name: str, run: Run, values: Tensors, interface: Interface) -> Result:
        if len(values[PICTURE]) > 1:
            raise OnnxportError(f"{name} holds {len(values[PICTURE])} pictures.", "Give them one at a time.")
        outputs = run(values)
        rows, arrays = outputs[REGIONS], self.answers_in(outputs)
        answers = [self.last.result.of_answer(name, array, self.port) for array in arrays]
        texts = whole_text = None
        if any(each.name == "text" for each in fields(self.last.result)):
            texts = [str(vars(answer)["text"]) for answer in answers]
            whole_text = as_one_line(self.last.result.of_answer(name, outputs[ANSWERS][:0, 1:], self.port), texts)
        return Regions(
            name,
            outputs,
            self.port,
            found=self.first.result.of_answer(name, rows, self.region_port),
            answers=answers,
            texts=texts,
            embeddings=self._embeddings(outputs[ANSWERS]),
            rows=rows,
            outlines=self.regions.boxes(rows),
            places=[self._place(row) for row in rows],
            descriptions=[self._words(answer, array) for answer, array in zip(answers, arrays, strict=True)],
            cut=region_step(self.program),
            whole_text=whole_text,
        )

    def printer_from(self, first: Printer, last: Printer) -> Printer:
        """Return the printer of a generated program, from those of the stages."""
        settings: dict[str, Any] = {"answer_classes": self.port.classes or [], "is_joined": is_joined(self.program)}
        return Printer(partial(region_lines, place_lines=first.python, answer_lines=last.python, **settings))

    def _embeddings(self, answers: Array) -> Array | None:
        if not self.gives_embeddings:
            return None
        # A network with a fixed batch has repeated the region.
        return unit_vectors(answers[:, 0] if answers.ndim > 2 else answers)

    def _place(self, row: Array) -> str:
        assert self.first.printer is not None
        return " ".join(self.first.printer.python([row[None]], [REGIONS], self.region_port.classes or []))

    def _words(self, answer: Result, array: Array) -> str:
        if summary := answer.summary():
            return summary.text
        return f"{np.atleast_2d(array)[0].size} values"


def task_for(manifest: Manifest, interface: Interface) -> Task:
    """Return the task that runs a bundle, whether that is an application or one model with this interface."""
    if manifest.application:
        return ApplicationTask.of(manifest.program, *(find_task(stage.task) for stage in manifest.application.stages))
    return find_task(task_of_bundle(manifest, interface).name).for_interface(interface)
