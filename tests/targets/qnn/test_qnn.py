import numpy as np
import onnx
import pytest

import onnxport
from converted import PICTURES, overflowing, small_network
from onnxport import OnnxportError
from onnxport.targets.qnn import target
from onnxport.targets.qnn.chips import CHIPS, SOC_MODELS, WITHOUT_FP16
from support import operators, sweep_except


@pytest.fixture
def model(tmp_path):
    return small_network(tmp_path / "m.onnx")


def export(model, out, chip="sm8650", **options):
    return onnxport.export(model, to="qnn", chip=chip, out=out, **PICTURES, **options)


@pytest.mark.parametrize("chip", sweep_except(CHIPS, "sm8550", "qcs6490"))
def test_the_context_is_for_the_chip_and_holds_every_node(model, out, photos, chip):
    result = export(model, out, chip, samples=photos, precision="w8a16" if chip in WITHOUT_FP16 else None)
    assert result.verdict == "passed", result.reason
    assert operators(out / "model_ctx.onnx") == ["EPContext"]
    written = {entry.key: entry.value for entry in onnx.load(out / "model_ctx.onnx").metadata_props}
    assert f":{SOC_MODELS[chip]}:" in written["ep_compatibility_info.QNNExecutionProvider"]
    assert result.checks[-1].outputs[0].relative_l2 > 1e-4, "the emulator computed in fp32"


def test_a_bundle_agrees_with_itself(model, out):
    export(model, out)
    assert onnxport.verify(out, out).verdict == "passed"


def test_an_overflow_in_fp16_fails_and_is_named(tmp_path, out, faces):
    result = export(overflowing(tmp_path / "m.onnx"), out, samples=faces)
    assert result.verdict == "failed"
    assert "Its answers first differ at Mul" in result.reason


def test_auto_goes_on_to_16_bits_where_8_lose_too_much(tmp_path, out, photos):
    offset = np.float32(100)  # It takes most of the steps that 8 bits have.
    model = small_network(tmp_path / "m.onnx", "a = Add(c, k)  r = Abs(a)  m = Add(r, back)", k=offset, back=-offset)
    result = export(model, out, samples=photos, precision="auto", min_agreement=0.9995)
    assert [(trial.recipe, trial.kept) for trial in result.budget.trials] == [("w8a8", False), ("w8a16", True)]
    assert (result.verdict, result.target.precision) == ("passed", "w8a16")
    assert onnxport.verify(model, out, samples=photos).checks[0].outputs[0].min_agreement == 0.9995


def test_a_slow_model_runs_on_fewer_samples_and_says_so(model, out, photos, monkeypatch):
    monkeypatch.setattr(target, "_EMULATED_MACS", 1)
    result = export(model, out, samples=photos)
    everything, some = (len(check.samples) for check in result.checks)
    assert (result.verdict, some) == ("passed", 4)
    assert [each for each in result.warnings if each.startswith(f"model_ctx.onnx ran on 4 of the {everything} samples")]
    assert len(onnxport.verify(model, out, samples=photos).checks[-1].samples) == everything


def test_accuracy_is_measured_on_all_the_samples(scene_classifier, out, monkeypatch):
    monkeypatch.setattr(target, "_EMULATED_MACS", 1)
    labelled = {"samples": scene_classifier.folder, "labels": scene_classifier.folder, "channel_order": "bgr"}
    options = {"to": "qnn", "chip": "sm8650", "mean": 127.5, "std": 127.5, "task": "classification", **labelled}
    accuracy = onnxport.export(scene_classifier.model, out=out, **options).accuracy
    assert (accuracy.samples, "emulator" in accuracy.runtime) == (40, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chip": None}, "needs --chip"),
        ({"chip": "sm8651"}, "mean sm8650"),
        ({"chip": "QCS6490"}, "has no fp16"),
        ({"precision": "int8"}, "takes: fp16, w8a16, w8a8, auto"),
    ],
)
def test_bad_options(model, out, options, message):
    with pytest.raises(OnnxportError, match=message):
        export(model, out, **options)


def test_check_compares_chips(model):
    result = onnxport.check(model, to="qnn", chip="sm8650,qcs6490")
    assert [(row.chip, row.precision) for row in result.chips] == [("sm8650", "fp16"), ("qcs6490", "w8a16")]
    assert not result.findings
