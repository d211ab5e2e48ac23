"""A multi-label classifier is judged and printed by the set of classes whose sigmoid is above 0.5."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import jaccard_score

import onnxport
from onnxport import OnnxportError
from onnxport.tasks import find_task
from programs import make, new_program, run_c, run_python, with_onnxruntime
from support import cli, save

TASK = "multi-label-classification"
SHIFTED = "g (float[1,4] x) => (float[1,4] y) { y = Add(x, shift) }"


def shifted(path, shift=(0, 0, 0, 0)):
    """A model whose logits are its input plus the shift."""
    return save(path, SHIFTED, shift=np.float32(shift))


@given(st.integers(0, 1000))
def test_agreement_is_the_jaccard_index_of_the_labels(seed):
    expected, actual = np.random.default_rng(seed).normal(-1, 1, (2, 6, 4))
    found = find_task(TASK).measure.agreement(expected, actual, 1e-4)
    assert found.value == pytest.approx(jaccard_score(expected > 0, actual > 0, average="samples", zero_division=1))


def test_only_a_logit_at_zero_may_change_sides():
    agreement = find_task(TASK).measure.agreement
    assert not agreement(np.array([[3, 1e-5]]), np.array([[3, -1e-5]]), 1e-4).beyond_rounding
    assert agreement(np.array([[3, 0.1]]), np.array([[3, -0.1]]), 1e-4).beyond_rounding


def verdicts(folder, logits, shift):
    """As a build in int8, read as multi-label and as single-label."""
    np.save(folder / "x.npy", np.float32(logits))
    models = shifted(folder / "a.onnx"), shifted(folder / "b.onnx", shift)
    options = {"precision": "int8", "samples": folder / "x.npy"}
    return [onnxport.verify(*models, task=task, **options) for task in (TASK, "classification")]


def test_a_lost_second_label_fails_although_the_best_class_stays(tmp_path):
    logits = np.random.default_rng(0).normal([6, 0.2, -5, -5], [1, 0.03, 1, 1], (120, 4))
    logits[::2] = logits[::2, [2, 1, 0, 3]]
    as_set, as_top1 = verdicts(tmp_path, logits, [0, -0.35, 0, 0])
    assert (as_set.verdict, as_top1.verdict) == ("failed", "passed")
    assert "label set agreement is 0.5" in as_set.reason


def test_labels_that_change_places_pass(tmp_path):
    logits = np.random.default_rng(0).normal([4, 4, -5, -5], [0.1, 0.1, 1, 1], (120, 4))
    as_set, as_top1 = verdicts(tmp_path, logits, [0, 0.2, 0, 0])
    assert (as_set.verdict, as_top1.verdict) == ("passed", "failed")


def test_samples_without_labels_do_not_hide_a_broken_build(tmp_path):
    logits = np.random.default_rng(0).normal(-6, 1, (300, 4))
    assert verdicts(tmp_path, logits, [-9, -9, -9, -9])[0].verdict == "failed"
    logits[:2, 0] = 0.2
    assert "keeps only 0 of the 2" in verdicts(tmp_path, logits, [-0.3, 0, 0, 0])[0].reason


def test_probabilities_are_not_taken_for_logits(tmp_path, out):
    text = "g (float[1,4] x) => (float[1,8] y) { z = Neg(x)  p = Sigmoid(z)  y = Concat<axis=1>(p, p) }"
    model = save(tmp_path / "m.onnx", text)
    with pytest.raises(OnnxportError, match="comes from a Sigmoid") as refusal:
        onnxport.export(model, to="onnx", out=out, task=TASK)
    assert refusal.value.hint.endswith("--outputs z")
    assert onnxport.export(model, to="onnx", out=out, task=TASK, outputs="z").verdict == "passed"


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    (folder / "names.txt").write_text("cat\ndog\nbird\nfish\n")
    np.save(folder / "two.npy", np.float32([[1, -1, 2, 0]]))
    np.save(folder / "none.npy", np.float32([[-1, -1, -2, -3]]))
    options = {"task": TASK, "classes": folder / "names.txt", "samples": [folder / "two.npy", folder / "none.npy"]}
    result = onnxport.export(shifted(folder / "m.onnx"), to="onnx", out=folder / "out", **options)
    assert (result.verdict, result.checks[0].outputs[0].measure) == ("passed", "label set agreement")
    return result.path


def test_run_and_the_report_give_the_labels_with_their_sigmoids(tagger):
    inputs = [tagger.with_name("two.npy"), tagger.with_name("none.npy")]
    said = cli("run", tagger, *inputs).stdout
    assert "classes: bird (0.8808), cat (0.7311)\n" in said
    assert "classes: none above 0.5" in said
    two, none = json.loads(cli("run", tagger, *inputs, "--json").stdout)["results"]
    assert ([each["name"] for each in two["classes"]], none["classes"], "class" in two) == (["bird", "cat"], [], False)
    page = (tagger.with_name(f"{tagger.name}.private") / "report.html").read_text()
    assert ("Labels from y" in page, "0.8808" in page, "top-1" in page) == (True, True, False)


def test_generated_programs_print_the_labels(tagger):
    inputs = [tagger.with_name("two.npy"), tagger.with_name("none.npy")]
    expected = f"{inputs[0]}\n  bird (0.8808)\n  cat (0.7311)\n{inputs[1]}\n  no class above 0.5\n"
    assert run_python(new_program(tagger, "python"), "main.py", tagger, *inputs).stdout == expected
    folder = new_program(tagger, "c")
    make(folder, "run", with_onnxruntime())
    assert run_c(folder, tagger, *inputs).stdout == expected


def test_labels_are_refused_and_never_scored_as_top1(tagger, tmp_path, out):
    (tmp_path / "labels.csv").write_text("two.npy,bird\n")
    options = {"samples": tagger.with_name("two.npy"), "labels": tmp_path / "labels.csv"}
    with pytest.raises(OnnxportError, match=f"no metric for {TASK}"):
        onnxport.evaluate(tagger, **options)
    with pytest.raises(OnnxportError, match=f"no metric for {TASK}"):
        onnxport.export(tagger.with_name("m.onnx"), to="onnx", out=out, task=TASK, **options)
