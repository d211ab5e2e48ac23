"""What each output must meet, for each kind of output and each thing that a user can ask."""

import numpy as np
import pytest

from onnxport.core.running import Candidate, Reference, Requirement
from onnxport.core.source import TaskChoice
from onnxport.keywords import parse_options
from onnxport.precision import Precision
from onnxport.processing.segmentation import Argmax
from onnxport.program import Input, Interface, Output
from onnxport.verification.criteria import Acceptance, criteria_for

SCORES = Output(name="y", shape=[1, 10], dtype="float32", task="classes")
LOGITS = Output(name="y", shape=[1, 3, 4, 4], dtype="float32", postprocess=[Argmax()])


def criteria(port, task, precision, part="model", **options):
    interface = Interface(inputs=[Input(name="x", shape=[1, 3, 4, 4], dtype="float32")], outputs=[port])
    example = {port.key: np.zeros(port.shape, np.float32)}
    if port.label_steps:
        example[port.labels_key] = np.zeros((1, 4, 4), np.int64)
    acceptance = Acceptance.of(parse_options(options), task)
    candidate = Candidate("model.onnx", None, Precision(precision), part, interface)
    return criteria_for(acceptance, candidate, Reference(list, None, part, interface), task, example)


@pytest.mark.parametrize(
    ("precision", "options", "limit", "min_agreement", "limits_decide"),
    [
        ("fp32", {}, 1e-4, None, True),
        ("fp16", {}, 1e-2, None, True),
        ("fp16", {"min_agreement": 0.9}, 0.9, 0.9, False),
        ("int8", {}, 0.85, 0.96, False),
        ("int8", {"tolerance": 0.1}, 0.1, 0.96, True),
        ("int8", {"max_drop": 0.01}, 0.85, None, False),
    ],
)
def test_class_scores(precision, options, limit, min_agreement, limits_decide):
    (found,) = criteria(SCORES, TaskChoice("classification"), precision, **options)
    assert (found.limits.relative_l2, found.min_agreement, found.limits_decide) == (limit, min_agreement, limits_decide)
    assert found.measure.key == "classes"


def test_a_guessed_task_keeps_every_limit_and_reports_the_other_reading():
    (found,) = criteria(SCORES.model_copy(update={"task": None}), TaskChoice("classification", assumed=True), "int8")
    assert (found.is_assumed, found.limits_decide, found.checks_channels) == (True, True, True)
    assert list(found.alternatives) == ["embedding"]


def test_in_int8_the_labels_decide_and_not_their_logits():
    logits, labels = criteria(LOGITS, TaskChoice("segmentation"), "int8")
    assert (logits.min_agreement, logits.limits_decide, logits.may_be_constant) == (None, False, False)
    assert (labels.key, labels.min_agreement, labels.may_be_constant) == (LOGITS.labels_key, 0.96, True)


def test_a_part_of_the_model_is_held_only_to_the_limits():
    (found,) = criteria(SCORES, TaskChoice("classification"), "int8", part="encoder")
    assert (found.min_agreement, found.limits_decide) == (None, True)


@pytest.mark.parametrize(
    ("precision", "options", "must_agree"),
    [("int8", {"samples": "clips"}, True), ("int8", {}, False), ("fp32", {"samples": "clips"}, False)],
)
def test_a_runtime_that_differs_by_design_decides_only_under_a_threshold_on_samples(precision, options, must_agree):
    candidate = Candidate("encoder.onnx", None, Precision(precision), requirement=Requirement.MEETS_THRESHOLD)
    assert Acceptance.of(parse_options(options), None).must_agree(candidate) is must_agree
