import re
import shutil

import numpy as np
import onnx
import pytest

import onnxport
from onnxport import OnnxportError
from onnxport.core import parallel
from onnxport.data import tensor
from support import EXAMPLE, cli, operators, relative_l2, run_onnx, save, snapshot, weights

IMAGES = {"to": "onnx", "mean": 127.5, "std": 128, "channel_order": "rgb", "cut_l2_norm": True}


def rows(folder, count, width):
    np.save(folder / "rows.npy", weights(count, width, seed=7))
    return folder / "rows.npy"


def test_int8_is_judged_on_samples_that_did_not_calibrate_it(out, photos):
    result = onnxport.export(EXAMPLE, out=out, precision="int8", samples=photos, meta="a=b", **IMAGES)
    assert (result.verdict, result.target.precision, result.warnings) == ("passed", "int8", [])
    assert (result.budget.measure, result.budget.min_agreement) == ("embedding similarity", 0.95)
    calibrating, judging = set(result.budget.calibration_samples), set(result.checks[0].samples)
    assert (len(calibrating), len(judging), calibrating & judging) == (20, 20, set())
    assert result.files["model.onnx"].size == result.budget.trials[0].size < 0.5 * EXAMPLE.stat().st_size
    assert [(each.key, each.value) for each in onnx.load(out / "model.onnx").metadata_props] == [("a", "b")]
    assert onnxport.verify(EXAMPLE, out, samples=photos).verdict == "passed"
    assert onnxport.verify(EXAMPLE, out, samples=photos, min_agreement=0.9999999).verdict == "failed"


def test_a_picture_is_decoded_once_and_the_cores_change_no_figure(tmp_path, photos, monkeypatch):
    decoded, read_image, results = [], tensor.read_image, []
    monkeypatch.setattr(tensor, "read_image", lambda path, *rest: decoded.append(path) or read_image(path, *rest))
    for cores in (1, 4):
        monkeypatch.setattr(parallel, "usable_cores", lambda cores=cores: cores)
        results.append(onnxport.export(EXAMPLE, out=tmp_path / str(cores), precision="int8", samples=photos, **IMAGES))
    assert results[0].checks == results[1].checks
    assert len(decoded) == 2 * 40


def test_a_copy_of_a_sample_is_not_a_second_sample(tmp_path, out, photos):
    for name in ("a.png", "b.png"):
        shutil.copy(photos / "00.png", tmp_path / name)
    for samples in (None, tmp_path):
        with pytest.raises(OnnxportError, match="calibrated on real inputs"):
            onnxport.export(EXAMPLE, out=out, precision="int8", samples=samples, **IMAGES)


def test_too_few_samples_get_the_number_that_settles_it(tmp_path, out):
    text = "g (float[1,8] x) => (float[1,8] y) { y = MatMul(x, w) }"
    model = save(tmp_path / "m.onnx", text, w=20 * np.eye(8, dtype=np.float32))

    def export(count):
        np.save(tmp_path / "x.npy", np.eye(8, dtype=np.float32)[np.arange(count) % 7] + weights(count, 8, scale=0.01))
        options = {"task": "classification", "recipe": "int8", "samples": tmp_path / "x.npy"}
        return onnxport.export(model, to="onnx", out=out, **options)

    few = export(32)
    (output,) = few.checks[0].outputs
    assert (few.verdict, output.agreement, (out / "model.onnx").exists()) == ("inconclusive", 1, True)
    assert output.agreement_interval == pytest.approx((0.025 ** (1 / 16), 1), abs=2e-3)
    assert f"16 test samples are not enough to decide. About {output.samples_needed} are needed" in few.reason
    needed = int(re.search(r"(\d+) to --samples", few.reason)[1])
    assert (export(needed).verdict, export(needed - 24).verdict) == ("passed", "inconclusive")


@pytest.fixture
def sensitive(tmp_path):
    """Six layers. The third reads a tensor in which one huge channel drowns the others, and ignores that channel."""
    matrices = {f"w{i}": weights(64, 64, seed=i, scale=1 / 8) for i in range(6)}
    matrices["w2"][0] = 0
    spike = np.ones(64, np.float32)
    spike[0] = 300
    layers = [f"m{i} = MatMul({'s' if i == 2 else f't{i}'}, w{i}) t{i + 1} = Tanh(m{i})" for i in range(6)]
    layers.insert(2, "s = Mul(t2, spike)")
    text = f"g (float[1,64] t0) => (float[1,64] t6) {{ {' '.join(layers)} }}"
    return save(tmp_path / "m.onnx", text, spike=spike, **matrices)


def test_auto_keeps_the_sensitive_layer_in_float_and_the_winner_replays(sensitive, tmp_path, out):
    options = {"to": "onnx", "samples": rows(tmp_path, 40, 64), "min_agreement": 0.995}
    result = onnxport.export(sensitive, out=out, precision="auto", **options)
    trials = [(trial.recipe, trial.kept) for trial in result.budget.trials]
    assert trials == [("int8", False), ("int8-dynamic", False), ("int8-keep-1", True)]
    assert result.target.float_layers == ["m2_node"]
    assert [trial.agreement < 0.995 for trial in result.budget.trials] == [True, True, False]
    assert onnxport.export(sensitive, out=tmp_path / "whole", recipe="int8-dynamic", **options).verdict == "failed"
    assert any("embedding similarity" in warning and "guess from its shape" in warning for warning in result.warnings)
    replayed = onnxport.export(sensitive, out=tmp_path / "again", recipe="int8-keep-1", **options)
    assert (replayed.verdict, len(replayed.budget.trials)) == ("passed", 1)
    assert replayed.files["model.onnx"] == result.files["model.onnx"]


@pytest.mark.parametrize("precision", ["int8", "auto", "fp16"])
def test_a_threshold_that_nothing_meets_fails_and_leaves_the_earlier_bundle(sensitive, tmp_path, out, precision):
    onnxport.export(sensitive, to="onnx", out=out)
    before = snapshot(out)
    options = {"precision": precision, "min_agreement": 0.999999, "measure": "numbers"}
    result = onnxport.export(sensitive, to="onnx", out=out, samples=rows(tmp_path, 20, 64), **options)
    best = max(result.budget.trials, key=lambda trial: trial.agreement).recipe
    assert result.verdict == "failed"
    assert (
        f"The best was {best}, whose numerical agreement was {result.checks[0].outputs[0].agreement:.3f}"[:-1]
        in result.reason
    )
    assert snapshot(out) == before


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_the_time_limit_ends_the_search(sensitive, tmp_path, out, precision):
    result = onnxport.export(
        sensitive, to="onnx", out=out, samples=rows(tmp_path, 20, 64), precision=precision, time_limit=1e-3
    )
    assert (result.verdict, len(result.budget.trials)) == ("failed", 1)
    assert "The time limit ended the search before int8-dynamic." in result.warnings


def test_a_lower_threshold_is_advised_for_a_usable_build_only(sensitive, tmp_path, out):
    options = {"to": "onnx", "out": out, "samples": rows(tmp_path, 40, 64)}
    reason = onnxport.export(sensitive, recipe="int8-keep-1", min_agreement=0.99999, **options).reason
    advised = float(re.search(r"lower --min-agreement to (0\.\d+)", reason)[1])
    assert onnxport.export(sensitive, recipe="int8-keep-1", min_agreement=advised, **options).verdict == "passed"
    broken = onnxport.export(sensitive, recipe="int8", **options)
    assert (broken.verdict, "--min-agreement" in broken.reason) == ("failed", False)


def test_a_lower_threshold_is_not_advised_where_another_limit_fails(tmp_path, out):
    w = weights(64, 5) * np.float32([100, 100, 100, 100, 0.01])
    text = "g (float[1,64,9] x) => (float[1,5,9] y) { y = Conv(x, w) }"
    path = save(tmp_path / "m.onnx", text, w=w.T[..., None].copy())
    np.save(tmp_path / "x.npy", weights(24, 64, 9))
    options = {"to": "onnx", "out": out, "samples": tmp_path / "x.npy", "min_agreement": 0.995}
    reason = onnxport.export(path, precision="int8", **options).reason
    assert "index 4 of axis 1" in reason
    assert "--min-agreement" not in reason
    assert reason.count("Try --precision auto.") == 1
    assert onnxport.export(path, precision="auto", **options).verdict == "passed"


def test_plain_fp16_names_no_threshold(out):
    printed = cli("export", EXAMPLE, "--to", "onnx", "--precision", "fp16", "-o", out, "--verbose")
    assert "Trials (threshold: the limits of fp16)" in printed.stdout + printed.stderr


def test_a_measure_can_be_a_function(out, photos):
    def same_signs(expected, actual):
        return np.mean(np.sign(expected) == np.sign(actual))

    result = onnxport.export(
        EXAMPLE, out=out, precision="int8", samples=photos, measure=same_signs, min_agreement=0.8, **IMAGES
    )
    assert (result.verdict, result.budget.measure, result.options["measure"]) == ("passed", "same_signs", "same_signs")
    assert result.checks[0].outputs[0].agreement > 0.9


def test_mixed_scales_are_warned_of_with_the_cut(tmp_path, out):
    text = """g (float[1,9,8] x) => (float[1,9,5] y) {
        boxes = MatMul(x, w)  l = MatMul(x, v)  scores = Sigmoid(l)  y = Concat<axis=2>(boxes, scores) }"""
    path = save(tmp_path / "m.onnx", text, w=weights(8, 4, scale=100), v=weights(8, 1))
    np.save(tmp_path / "x.npy", weights(24, 9, 8))
    result = onnxport.export(path, to="onnx", out=out, recipe="int8", min_agreement=0.9, samples=tmp_path / "x.npy")
    assert any(warning.endswith("cut with --outputs boxes --outputs scores") for warning in result.warnings)


def test_lost_scores_fail_a_threshold_that_the_boxes_meet(tmp_path):
    text = """g (float[1,9,8] x) => (float[1,9,5] y) {{
        m = MatMul(x, w)  b = Add(m, k)  l = MatMul(x, v)  p = Sigmoid(l)  s = {}  y = Concat<axis=2>(b, s) }}"""
    constants = {"w": weights(8, 4, scale=100), "v": weights(8, 1), "k": np.float32(300)}
    a, b = (
        save(tmp_path / name, text.format(op), **constants) for name, op in (("a", "Identity(p)"), ("b", "Sub(p, p)"))
    )
    (output,) = onnxport.verify(a, b, precision="int8").checks[0].outputs
    assert (output.verdict, output.agreement > 0.99) == ("failed", True)


def test_fp16_has_float32_ends_and_keeps_what_would_overflow_or_vanish(tmp_path, out):
    text = """g (float[1,64] x) => (float[1,64] y) {
        e = MatMul(x, w)  q = Mul(e, e)  s = ReduceSum(q)  a = Add(s, eps)  n = Sqrt(a)
        d = Div(e, n)  y = MatMul(d, v) }"""
    path = save(
        tmp_path / "m.onnx", text, w=weights(64, 64, scale=30), v=weights(64, 64, seed=1), eps=np.float32(1e-12)
    )
    result = onnxport.export(path, to="onnx", out=out, precision="fp16")
    assert (result.verdict, result.inputs[0].dtype, result.outputs[0].dtype) == ("passed", "float32", "float32")
    assert operators(out / "model.onnx") == [
        "Cast",
        "MatMul",
        "Cast",
        "Mul",
        "ReduceSum",
        "Add",
        "Sqrt",
        "Div",
        "Cast",
        "MatMul",
        "Cast",
    ]
    assert result.files["model.onnx"].size < 0.55 * path.stat().st_size
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    assert relative_l2(run_onnx(out / "model.onnx", weights(1, 64)), run_onnx(path, weights(1, 64))) < 2e-3


def test_int8_without_verification_is_unchecked(out, photos):
    result = onnxport.export(EXAMPLE, out=out, precision="int8", samples=photos, verify=False, **IMAGES)
    assert (result.verdict, len(result.budget.calibration_samples)) == ("unchecked", 40)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_agreement": 0.9}, "no effect without --precision"),
        ({"precision": "fp16", "time_limit": 5}, "without --precision auto or int8"),
        ({"precision": "auto", "verify": False}, "must verify each build"),
        ({"recipe": "int9"}, "Did you mean int8"),
        ({"precision": "int8", "to": "kneron", "chip": "kl720"}, "not available for kneron"),
    ],
)
def test_options_that_contradict(out, options, message):
    with pytest.raises(OnnxportError, match=message):
        onnxport.export(EXAMPLE, out=out, **{"to": "onnx"} | options)


@pytest.mark.parametrize(("name", "std"), [("mnist", 255), ("ultraface_rfb_320", 128), ("yunet_n_dynamic", 1)])
def test_trained_models_in_fp16(data, out, photos, name, std):
    options = {"precision": "fp16", "std": std, "samples": sorted(photos.iterdir())[:8]}
    result = onnxport.export(data / f"models/{name}.onnx", to="onnx", out=out, **options)
    assert result.verdict == "passed", result.reason


@pytest.mark.sweep
def test_mobilefacenet_meets_its_threshold_on_unseen_faces(data, face_sets, out):
    path, (folder, unseen) = data / "models/mobilefacenet.onnx", face_sets
    result = onnxport.export(path, to="onnx", out=out, precision="auto", samples=folder, mean=127.5, std=128)
    assert result.verdict == "passed"
    assert result.files["model.onnx"].size <= 0.55 * path.stat().st_size
    inputs = ((unseen - 127.5) / 128).astype(np.float32).transpose(0, 3, 1, 2)[:, None]
    exact, small = (np.concatenate([run_onnx(model, x)[0] for x in inputs]) for model in (path, out / "model.onnx"))
    cosines = (exact * small).sum(1) / np.linalg.norm(exact, axis=1) / np.linalg.norm(small, axis=1)
    assert cosines.mean() >= 0.99
