"""Builds whose mean agreement looks good, and which lose much accuracy all the same."""

import numpy as np
import pytest

import onnxport
from support import save, weights

LINEAR = "g (float[1,8] x) => (float[1,8] y) { y = MatMul(x, w) }"


def verdict(folder, inputs, source, build, task):
    np.save(folder / "x.npy", np.float32(inputs))
    models = [save(folder / name, LINEAR, w=np.float32(w)) for name, w in (("a.onnx", source), ("b.onnx", build))]
    return onnxport.verify(*models, task=task, precision="int8", samples=folder / "x.npy")


def one_hot(count, classes):
    return np.eye(8)[np.arange(count) % classes] + weights(count, 8, scale=1e-4)


def test_narrow_flips_that_all_go_one_way_fail(tmp_path):
    source = 10 * np.eye(8)
    source[3, 4] = 9.99
    build = source.copy()
    build[3, 4] = 10.01
    result = verdict(tmp_path, one_hot(200, 8), source, build, "classification")
    assert (result.verdict, result.checks[0].outputs[0].agreement > 0.99) == ("failed", True)
    assert "class 3 keeps only 0 of its 25" in result.reason


def test_samples_of_one_class_cannot_show_that_a_build_tells_classes_apart(tmp_path):
    always_0 = np.outer(np.ones(8), 10 * np.eye(8)[0]) + np.eye(8)
    result = verdict(tmp_path, one_hot(150, 1) + weights(150, 8, scale=0.2), 10 * np.eye(8), always_0, "classification")
    assert (result.verdict, "the same class for every sample" in result.reason) == ("inconclusive", True)


@pytest.mark.parametrize(("shared", "expected"), [(0, "passed"), (4, "failed")])
def test_an_embeddings_error_is_held_against_the_distance_between_samples(tmp_path, shared, expected):
    turn = np.triu(weights(8, 8, scale=0.08), 1)
    result = verdict(tmp_path, weights(100, 8) + shared, np.eye(8), np.eye(8) + turn - turn.T, "embedding")
    assert (result.verdict, 0.95 < result.checks[0].outputs[0].agreement_interval[0] < 0.99) == (expected, True)


def labelled(folder, inputs, labels):
    for number, (row, label) in enumerate(zip(inputs, labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        np.save(folder / str(label) / f"{number}.npy", np.float32(row)[None])
    return {"samples": folder, "labels": folder, "task": "classification", "to": "onnx"}


def test_max_drop_also_holds_for_fp16_with_every_tensor_rounded(tmp_path, out):
    text = "g (float[1,8] x) => (float[1,8] y) { a = Add(x, k)  r = Relu(a)  b = Sub(r, k)  y = MatMul(b, w) }"
    model = save(tmp_path / "m.onnx", text, k=np.float32(4096), w=np.eye(8, dtype=np.float32))
    options = labelled(tmp_path / "set", one_hot(32, 8), np.arange(32) % 8)
    result = onnxport.export(model, out=out, precision="fp16", max_drop=0.2, **options)
    assert (result.verdict, result.accuracy.drop > 0.5) == ("failed", True), result.reason
    assert "--precision auto" not in result.reason


def test_labels_overrule_a_default_threshold(tmp_path, out):
    """A fifth of the samples, in every class, lead by less than one step of int8."""
    labels = np.arange(400) % 7 + 1
    inputs = weights(400, 8, scale=1e-2) + np.eye(8)[labels]
    inputs[:, 0] = np.where(np.arange(400) % 5 == 0, inputs.max(1) - 1e-5, 0)
    model = save(tmp_path / "m.onnx", LINEAR, w=10 * np.eye(8, dtype=np.float32))
    result = onnxport.export(model, out=out, recipe="int8", **labelled(tmp_path / "set", inputs, labels))
    assert (result.verdict, {check.verdict for check in result.checks}) == ("failed", {"passed"}), result.reason
    assert result.accuracy.drop_interval[0] > 0.025


@pytest.mark.parametrize(("limit", "expected"), [(2.5005, "passed"), (3.5, "failed")])
def test_a_boolean_mask_may_differ_at_its_edge_and_may_not_vanish(limit, expected, tmp_path):
    """Under 1% of the values are true, so a mask of none has over 99% of them right."""
    np.save(tmp_path / "x.npy", weights(200, 4096))
    text = "g (float[1,4096] x) => (bool[1,4096] y) { y = Greater(x, limit) }"
    models = [save(tmp_path / f"{each}.onnx", text, limit=np.float32(each)) for each in (2.5, limit)]
    result = onnxport.verify(*models, precision="int8", samples=tmp_path / "x.npy")
    assert (result.verdict, result.checks[0].outputs[0].agreement < 1) == (expected, True), result.reason
