"""Answers that are far apart, or that have nothing to do with the labels, are never `passed`."""

from contextlib import nullcontext

import numpy as np
import pytest

import onnxport
from detectors import square_detector, write_squares
from onnxport.core.job import temporary_job
from onnxport.core.running import Candidate, Reference, Runner, Sample
from onnxport.precision import Precision
from onnxport.verification.checks import Verifier
from onnxport.verification.criteria import Acceptance


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """The verdict on two tables of YOLOv8's form, each given as rows of centre, size and the score of class 0."""
    folder = tmp_path_factory.mktemp("detector")
    interface = onnxport.export(
        square_detector(folder / "m.onnx"), to="onnx", out=folder / "o", task="detection"
    ).program.interface
    samples = [Sample(str(level), {"x": np.full((1, 64, 96, 3), level, np.uint8)}) for level in range(4)]

    def runner(rows):
        def run(values):
            table = np.zeros((1, 7, 30), np.float32)
            table[0, :4] = 300 + 100 * float(values["x"].max())  # Boxes without a score, which vary with the input.
            table[0, :5, : len(rows)] = np.transpose(rows)
            return {"y": table}

        return Runner("a table", lambda: nullcontext(run))

    def verdict(source, build, precision="fp32"):
        with temporary_job() as job:
            verifier = Verifier([Reference(lambda: samples, runner(source), interface=interface)], Acceptance(), job)
            return verifier.verify([Candidate("build", runner(build), Precision(precision), interface=interface)])

    return verdict


def test_a_source_whose_boxes_are_inside_out_is_inconclusive(judge):
    result = judge(*[[[40, 30, -20, 20, 0.9]]] * 2)
    assert (result.verdict, "--decoder" in result.reason) == ("inconclusive", True)


def test_small_boxes_that_move_within_the_limits_of_the_tensors_fail(judge):
    result = judge([[40, 30, 4, 4, 0.9]], [[42, 30, 4, 4, 0.9]], "fp16")
    assert [output.verdict for output in result.checks[0].outputs] == ["passed", "failed"]
    assert "box agreement is only 0" in result.reason


@pytest.mark.parametrize(
    ("source", "build"),
    [
        ([[40, 30, 20, 20, 0.249999]], [[40, 30, 20, 20, 0.250001]]),
        ([[40, 30, 20, 20, 0.9], [46, 30, 20, 20, 0.9]], [[40, 30, 20, 20, 0.9], [46, 30, 20, 20, 0.900001]]),
    ],
    ids=["at the threshold", "equal scores in NMS"],
)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_box_that_rounding_decides_passes_and_gives_no_figure(judge, source, build, precision):
    result = judge(source, build, precision)
    assert (result.verdict, result.checks[0].outputs[-1].agreement) == ("passed", None), result.reason


def test_an_map_of_zero_is_inconclusive(tmp_path, out):
    model, labelled = square_detector(tmp_path / "m.onnx"), write_squares(tmp_path / "set", 6)
    options = {"to": "onnx", "out": out, "task": "detection", **labelled}
    assert onnxport.export(model, **options).verdict == "passed"
    for path in labelled["labels"].iterdir():
        lines = path.read_text().splitlines()
        path.write_text("".join(f"{(int(line[0]) + 1) % 3}{line[1:]}\n" for line in lines))
    result = onnxport.export(model, **options)
    assert (result.verdict, result.accuracy.source) == ("inconclusive", 0)
    assert all(hint in result.reason for hint in ("--decoder", "--mean", "classes"))


def test_a_classifier_at_chance_is_inconclusive(digit_classifier, tmp_path, out):
    shuffled = np.random.default_rng(0).permutation(digit_classifier.labels)
    (tmp_path / "labels.csv").write_text("".join(map("{},{}\n".format, digit_classifier.files, shuffled)))
    data = {"samples": digit_classifier.folder, "labels": tmp_path / "labels.csv"}
    result = onnxport.export(digit_classifier.model, to="onnx", out=out, std=255, **data)
    assert (result.verdict, "--decoder" in result.reason) == ("inconclusive", False)
