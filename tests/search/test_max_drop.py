import numpy as np
import onnx
import pytest

import onnxport
from onnxport.verification.checks import Verifier
from support import cli, save, snapshot, weights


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


def test_a_loss_passes_inside_the_limit_and_is_inconclusive_across_it(fragile, options, out):
    across = onnxport.export(fragile, recipe="int8", max_drop=0.01, **options)
    low, high = across.accuracy.drop_interval
    assert (across.verdict, low < 0.01 < across.accuracy.drop < high) == ("inconclusive", True)
    assert "140 test samples are not enough to decide. About" in across.reason
    assert (out / "model.onnx").exists()
    assert onnxport.export(fragile, recipe="int8", max_drop=high, **options).verdict == "passed"
    assert onnxport.export(fragile, recipe="int8", max_drop=high, min_agreement=0.9999, **options).verdict == "failed"


def test_auto_chooses_without_the_test_samples_and_tests_one_build(fragile, options, monkeypatch):
    ran, check = [], Verifier.check
    monkeypatch.setattr(Verifier, "check", lambda *a, **k: ran.append(found := check(*a, **k)) or found)
    result = onnxport.export(fragile, precision="auto", max_drop=0.035, **options)
    budget, tested = result.budget, set(result.checks[0].samples)
    assert (result.verdict, budget.trials[0].kept, budget.trials[-1].kept) == ("passed", False, True), result.reason
    assert not tested & {*budget.calibration_samples, *budget.choice_samples}
    count = len(result.checks)
    assert ran[-count:] == result.checks
    assert all(each.samples == budget.choice_samples for each in ran[:-count])
    assert [trial.accuracy for trial in budget.trials[:-1]] == [None] * (len(budget.trials) - 1)


def test_a_floor_keeps_the_good_bundle_from_a_damaged_source(digit_classifier, options, out, tmp_path):
    good = onnxport.export(digit_classifier.model, min_accuracy=0.85, **options)
    assert (good.verdict, good.accuracy.previous) == ("passed", None)
    before = snapshot(out)
    model = onnx.load(digit_classifier.model)
    (matrix,) = (each for each in model.graph.initializer if each.name == "w1")
    values = onnx.numpy_helper.to_array(matrix)
    matrix.CopyFrom(onnx.numpy_helper.from_array(values + weights(*values.shape, scale=values.std()), "w1"))
    onnx.save(model, tmp_path / "noisy.onnx")
    bad = onnxport.export(tmp_path / "noisy.onnx", min_accuracy=0.85, **options)
    assert (bad.verdict, "The source itself has only" in bad.reason, snapshot(out)) == ("failed", True, before)
    near = onnxport.export(digit_classifier.model, min_accuracy=good.accuracy.bundle - 0.005, **options)
    assert near.verdict == "inconclusive"
    replacing = onnxport.export(tmp_path / "noisy.onnx", **options)
    assert replacing.accuracy.previous == good.accuracy.bundle > replacing.accuracy.bundle
    assert f"had {good.accuracy.bundle:.4f} on the same samples" in cli("inspect", out).stdout
    assert onnxport.export(digit_classifier.model, precision="int8", **options).accuracy.previous is None


def test_a_source_near_chance_proves_nothing(digit_classifier, options):
    result = onnxport.export(digit_classifier.model, precision="int8", max_drop=0.05, **options | {"mean": 2000})
    assert result.verdict == "inconclusive"
