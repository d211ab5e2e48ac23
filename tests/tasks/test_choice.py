"""The task is decided once, and export and run agree on it."""

import json

import numpy as np
import pytest

import onnxport
from onnxport import OnnxportError
from support import EXAMPLE, cli, save, weights

ROWS = "g (float[1,16] x) => (float[1,{0}] y) {{ z = MatMul(x, w)  y = {1}(z) }}"


def rows(folder, width, last="Identity"):
    return save(folder / f"{width}.onnx", ROWS.format(width, last), w=weights(16, width))


@pytest.mark.parametrize(
    ("width", "last", "options", "task", "assumed"),
    [
        (128, "Identity", {}, "embedding", True),
        (127, "Identity", {}, "classification", True),
        (128, "Softmax", {}, "classification", False),
        (127, "LpNormalization", {}, "embedding", False),
        (128, "Identity", {"task": "Classification"}, "classification", False),
        (128, "Identity", {"measure": "classes"}, "classification", False),
        (128, "Softmax", {"task": "tensors"}, "tensors", False),
    ],
)
def test_the_user_and_the_graph_come_before_the_shape(tmp_path, out, width, last, options, task, assumed):
    result = onnxport.export(rows(tmp_path, width, last), to="onnx", out=out, **options)
    assert (result.verdict, result.task, result.task_assumed) == ("passed", task, assumed)
    assert result.checks[0].outputs[0].assumed == assumed
    np.save(tmp_path / "x.npy", weights(1, 16))
    said = cli("run", out, tmp_path / "x.npy").stdout
    assert ("highest" in said, "length" in said) == (task == "classification", task == "embedding")
    assert f"Task: {task}" in said


def test_128_classes_are_judged_as_127_are(tmp_path, out):
    np.save(tmp_path / "x.npy", weights(600, 16, seed=3))
    options = {"to": "onnx", "out": out, "precision": "int8", "samples": tmp_path / "x.npy"}
    for width in (127, 128):
        result = onnxport.export(rows(tmp_path, width), task="classification", **options)
        assert (result.verdict, result.budget.measure) == ("failed", "top-1 agreement")
    top1 = max(trial.agreement for trial in result.budget.trials)

    done = cli(
        "export", rows(tmp_path, 128), "--to", "onnx", "--recipe", "int8", "--samples", tmp_path / "x.npy", "-o", out
    )
    verdict = done.stdout.splitlines()[0]
    assert verdict.startswith("passed")
    assert "a guess" in verdict
    other = json.loads((out / "onnxport.json").read_text())["checks"][0]["outputs"][0]["other_readings"]
    assert other["classification"] <= top1 < 0.99
    assert f"As classification, the agreement is {other['classification']:.6g}" in verdict


@pytest.mark.parametrize("count", [1, 64])
def test_a_guess_does_not_hide_a_lost_column(tmp_path, count):
    text = """g (float[{0},8] x) => (float[{0},5] y) {{
        b = Gemm(x, w, k)  l = MatMul(x, v)  p = Sigmoid(l)  s = {1}  y = Concat<axis=1>(b, s) }}"""
    constants = {"w": weights(8, 4, scale=30), "v": weights(8, 1), "k": np.float32([300] * 4)}
    ends = {"a.onnx": "Identity(p)", "b.onnx": "Sub(p, p)"}
    models = [save(tmp_path / name, text.format(count, end), **constants) for name, end in ends.items()]
    np.save(tmp_path / "x.npy", weights(20, count, 8))
    (output,) = onnxport.verify(*models, precision="int8", samples=tmp_path / "x.npy").checks[0].outputs
    assert (output.verdict, output.agreement, "index 4 of axis 1" in output.reason) == ("failed", 1, True)


def test_known_classes_are_judged_by_the_answers_alone(tmp_path):
    text = "g (float[1,16] x) => (float[1,9] y) {{ z = MatMul(x, w)  y = Mul(z, k) }}"
    models = [save(tmp_path / f"{k}.onnx", text.format(), w=weights(16, 9), k=np.float32(k)) for k in (1, 1.6)]
    np.save(tmp_path / "x.npy", weights(20, 16))
    options = {"precision": "int8", "samples": tmp_path / "x.npy"}
    assert onnxport.verify(*models, **options).verdict == "failed"
    assert onnxport.verify(*models, task="classification", **options).verdict == "passed"
    assert onnxport.verify(*models, task="classification", samples=tmp_path / "x.npy").verdict == "failed"


def test_a_detector_with_an_argmax_keeps_its_boxes(tmp_path, out, faces):
    text = """g (float[1,3,16,16] x) => (float[1,4,4,4] boxes, int64[1,4,4] labels) {
        boxes = Conv<strides=[4,4]>(x, w)  s = Conv<strides=[4,4]>(x, v)  labels = ArgMax<axis=1, keepdims=0>(s) }"""
    model = save(tmp_path / "m.onnx", text, w=weights(4, 3, 4, 4), v=weights(5, 3, 4, 4, seed=1))
    assert onnxport.export(model, to="onnx", out=out, mean=128, std=128).task == "tensors"
    result = onnxport.load(out).run(faces / "cat.webp")
    assert (list(result.outputs), result.mask) == (["boxes", "labels"], None)


def test_ultralytics_metadata_gives_the_task_and_the_names(tmp_path, out):
    model = rows(tmp_path, 2)
    cli("meta", model, "--set", "task=classify", "--set", "names={0: 'cat', 1: 'dog'}")
    result = onnxport.export(model, to="onnx", out=out)
    assert (result.task, result.task_assumed, result.outputs[0].classes) == ("classification", False, ["cat", "dog"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "clasification"}, "Did you mean classification"),
        ({"task": "speech"}, "needs a recogniser"),
        ({"task": "segmentation"}, "embedding is float32"),
        ({"task": "embedding", "classes": "classes.txt"}, "does not apply to the task embedding"),
        ({"classes": "classes.txt"}, "names 2 classes, from 'a' to 'b', and output 'embedding' has"),
        ({"classes": "absent.txt"}, "is not a file"),
        ({"pad_value": 0}, "without a letterbox"),
        ({"labels": "classes.txt"}, "without --samples"),
        ({"max_drop": 0.01, "precision": "int8"}, "without --labels"),
    ],
)
def test_options_that_do_not_fit(tmp_path, out, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "classes.txt").write_text("a\nb\n")
    with pytest.raises(OnnxportError, match=message):
        onnxport.export(EXAMPLE, to="onnx", out=out, **options)


def test_mobilefacenet_is_an_embedding_in_run_too(data, faces, out):
    result = onnxport.export(data / "models/mobilefacenet.onnx", to="onnx", out=out, mean=127.5, std=128)
    said = cli("run", out, faces).stdout
    assert (result.task, "similarity to the first" in said, "highest" in said) == ("embedding", True, False)
