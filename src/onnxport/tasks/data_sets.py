"""What `--samples data.yaml` brings to a task: its labels, and the names of its classes."""

from collections.abc import Sequence
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.running import Sample
from onnxport.data.datasets import DataYaml, data_yaml_among, label_file_of
from onnxport.errors import OnnxportError
from onnxport.program.ports import Interface, Output
from onnxport.tasks.classes import read_classes
from onnxport.tasks.parts import Task


def adopt_class_names(task: Task, interface: Interface, outputs: Sequence[Output], job: Job) -> None:
    """Give the answer among `outputs` the data set's names, if it has none and the counts agree."""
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
    """Those of --labels, or of the data set. A data set whose labels cannot score this task still gives pictures.

    With `required`, that is an error.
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
