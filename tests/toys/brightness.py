"""A toy task: whether a model's one number says that a picture is bright or dark."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onnxport.core.panels import Cell, Panel, Table
from onnxport.core.records import Metrics, Score
from onnxport.labels.tables import read_word_labels
from onnxport.options import Options
from onnxport.options.general import TASK_SECTION
from onnxport.processing import Normalize
from onnxport.tasks.parts import Agreement, Head, Measure, Metric, Printer, Task
from onnxport.tasks.results import Result, ResultFile, Summary


class BrightnessOptions(Options):
    bright_above: Annotated[float, TASK_SECTION.flag("The output from which a picture counts as bright.", "X")] = 0.0


def word(output):
    return "bright" if output.item() > 0 else "dark"


class SameSign(Measure):
    key, title = "sign", "sign agreement"

    def agreement(self, expected, actual, limit):
        return Agreement(float(word(expected) == word(actual)))

    def panel(self, comparison):
        rows = [[Cell.of(word(pair.expected)), Cell.of(word(pair.actual))] for pair in comparison.pairs]
        return Panel("Bright or dark", Table(["Source", "Export"], rows))


class OneNumber(Head):
    takes = "an output with one number"

    def fits(self, port, interface):
        return port.shape == [1, 1]

    def adopt(self, model, port, options, job):
        super().adopt(model, port, options, job)
        if options.bright_above:
            port.postprocess.append(Normalize(mean=[options.bright_above], std=[1]))


@dataclass(frozen=True, kw_only=True)
class Light(Result):
    light: str

    @classmethod
    def predict(cls, name, run, values, interface, port):
        outputs = run(values)
        return cls(name, outputs, port, light=word(outputs[port.key]))

    def summary(self):
        return Summary({"light": self.light}, f"It is {self.light}.")

    def files(self):
        return [ResultFile("light", ".txt", lambda path: path.write_text(self.summary().text))]


class Hits(Metric):
    name, title = "hits", "share of hits"

    def read_labels(self, path, samples, warn):
        return {name: entry.value for name, entry in read_word_labels(path, samples, warn).items()}

    def grade(self, label, result):
        return label == result.light

    def score(self, grades):
        hits = np.mean(list(grades.values()))
        return Score(metric=self.name, value=hits, samples=len(grades), metrics=Metrics(chance=0.5))


def light_lines(results, names, classes):
    return [f"It is {word(results[0])}."]


TASK = Task("brightness", OneNumber(SameSign()), result=Light, metric=Hits, printer=Printer(light_lines))
