"""A toy task: whether a model's one number says that a picture is bright or dark."""

import numpy as np

from onnxport.core.accuracy import Metrics, Score
from onnxport.core.panels import Cell, Panel, Table
from onnxport.tasks.base import Agreement, Metric, ResultFile, Summary, Task
from onnxport.tasks.label_tables import read_word_labels


def word(output):
    return "bright" if output.item() > 0 else "dark"


class Hits(Metric):
    name, title = "hits", "share of hits"

    def read_labels(self, path, samples, warn):
        return {name: entry.value for name, entry in read_word_labels(path, samples, warn).items()}

    def grade(self, label, result):
        return label == word(result.outputs[self.port.key])

    def score(self, grades):
        hits = np.mean(list(grades.values()))
        return Score(metric=self.name, value=hits, samples=len(grades), metrics=Metrics(chance=0.5))


class Brightness(Task):
    name, measure, measure_name = "brightness", "sign", "sign agreement"
    metric = Hits

    def fits(self, port, interface):
        return port.shape == [1, 1]

    def agreement(self, expected, actual, limit):
        return Agreement(float(word(expected) == word(actual)))

    def panel(self, comparison):
        rows = [[Cell.of(word(pair.expected)), Cell.of(word(pair.actual))] for pair in comparison.pairs]
        return Panel("Bright or dark", Table(["Source", "Export"], rows))

    def summarize(self, result, interface):
        said = word(result.outputs[self.answer(interface).key])
        return Summary({"light": said}, f"It is {said}.")

    def files(self, result, interface):
        return [ResultFile("light", ".txt", lambda path: path.write_text(self.summarize(result, interface).text))]


TASK = Brightness()
