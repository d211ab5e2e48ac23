import numpy as np
import onnx
import pytest

import onnxport
from support import cli, save


@pytest.fixture
def options(digit_classifier, out):
    data = {"samples": digit_classifier.folder, "labels": digit_classifier.folder, "classes": digit_classifier.classes}
    return {"to": "onnx", "out": out, "std": 255, **data}


@pytest.fixture
def fragile(digit_classifier, tmp_path):
    """The classifier with one huge hidden unit that nothing reads, and that leaves int8 no steps for the others."""
    tensors = {
        each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(digit_classifier.model).graph.initializer
    }
    tensors["w0"], tensors["w1"] = np.pad(tensors["w0"], ((0, 0), (0, 1))), np.pad(tensors["w1"], ((0, 1), (0, 0)))
    tensors["b0"] = np.append(tensors["b0"], np.float32(300))
    text = """g (float[1,1,8,8] x) => (float[1,10] logits) {
        f = Flatten(x)  g = Gemm(f, w0, b0)  hidden = Relu(g)  logits = Gemm(hidden, w1, b1) }"""
    return save(tmp_path / "fragile.onnx", text, **tensors)


def test_accuracy_is_that_of_the_samples_that_did_not_calibrate(digit_classifier, options, out):
    result = onnxport.export(digit_classifier.model, precision="int8", max_drop=0.03, save_samples=True, **options)
    names = [file.relative_to(digit_classifier.folder).as_posix() for file in digit_classifier.files]
    judged = [name not in result.budget.calibration_samples for name in names]
    right = digit_classifier.scores.argmax(1) == digit_classifier.labels
    accuracy = result.accuracy
    assert (result.verdict, accuracy.metric, accuracy.samples) == ("passed", "top1", 140)
    assert accuracy.source == pytest.approx(right[judged].mean())
    unseen = [file for file, is_judged in zip(digit_classifier.files, judged, strict=True) if is_judged]
    assert onnxport.evaluate(out, samples=unseen, labels=digit_classifier.folder).value == accuracy.bundle
    assert (
        "100 of the samples were used to calibrate"
        in onnxport.evaluate(out, **{k: options[k] for k in ("samples", "labels")}).warnings[0]
    )
    assert onnxport.verify(out).verdict == "passed"
    assert "a loss of accuracy of at most 0.03" in cli("inspect", out).stdout.splitlines()[0]


def test_a_build_that_loses_more_fails_and_auto_goes_on(fragile, options):
    lost = onnxport.export(fragile, recipe="int8", max_drop=0.01, **options)
    assert (lost.verdict, lost.accuracy.drop > 0.01) == ("failed", True)
    assert "Raise --max-drop" in lost.reason
    raised = onnxport.export(fragile, recipe="int8", max_drop=lost.accuracy.drop, **options)
    assert (raised.verdict, raised.budget.trials[0].agreement < 0.99) == ("passed", True)
    both = onnxport.export(fragile, recipe="int8", max_drop=lost.accuracy.drop, min_agreement=0.99, **options)
    assert both.verdict == "failed"
    found = onnxport.export(fragile, precision="auto", max_drop=0.01, **options)
    assert (found.verdict, found.budget.trials[0].kept, found.accuracy.drop <= 0.01) == ("passed", False, True)


def test_a_source_near_chance_proves_nothing(digit_classifier, options):
    result = onnxport.export(digit_classifier.model, precision="int8", max_drop=0.05, **options | {"mean": 2000})
    assert result.verdict == "inconclusive"
