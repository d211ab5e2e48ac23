import re

import numpy as np
import pytest

import onnxport
from onnxport.targets.rknn.chips import INT8_ONLY_CHIPS
from support import EXAMPLE, save, sweep_except, weights

IMAGES = {"to": "rknn", "mean": "100,120,140", "std": "50,60,70", "channel_order": "bgr", "cut_l2_norm": True}


@pytest.mark.parametrize("chip", sweep_except(INT8_ONLY_CHIPS, "rv1106"))
def test_a_chip_without_fp16_takes_int8(out, photos, chip):
    result = onnxport.export(EXAMPLE, out=out, chip=chip, precision="int8", samples=photos, **IMAGES)
    assert (result.verdict, result.target.precision) == ("passed", "int8"), result.reason
    assert [(check.file, check.precision) for check in result.checks] == [
        ("model.onnx", "fp32"),
        ("model.rknn", "int8"),
    ]
    assert result.budget.trials[0].agreement > 0.999


def test_every_scheme_builds(out, photos):
    samples = sorted(photos.iterdir())[::5]
    result = onnxport.export(
        EXAMPLE, out=out, chip="rk3588", precision="auto", min_agreement=1, samples=samples, **IMAGES
    )
    trials = {trial.recipe: trial.agreement for trial in result.budget.trials}
    assert result.verdict == "failed"
    names = [re.sub(r"keep-\d+", "keep-N", name) for name in trials]
    assert names == ["int8", "int8-toolkit", "int8-keep-N", "hybrid-proposal", "int16", "fp16"]
    assert min(trials.values()) > 0.99
    assert min(trials["int16"], trials["fp16"]) > trials["int8"]


def test_calibration_of_several_inputs_and_scores_lost_beside_boxes(tmp_path, out):
    text = """g (float[1,5,4,6] x, float[1,1,4,6] u) => (float[1,5,4,6] y) {
        boxes = Conv(x, w)  scores = Sigmoid(u)  y = Concat<axis=1>(boxes, scores) }"""
    path = save(tmp_path / "m.onnx", text, w=weights(4, 5, 1, 1, scale=100))
    np.savez(tmp_path / "s.npz", x=weights(120, 5, 4, 6), u=weights(120, 1, 4, 6))
    options = {"to": "rknn", "chip": "rk3588", "recipe": "int8", "min_agreement": 0.95, "samples": tmp_path / "s.npz"}
    joined = onnxport.export(path, out=out, **options)
    assert (joined.verdict, joined.budget.trials[0].agreement > 0.95) == ("failed", True)
    assert any("--outputs boxes --outputs scores" in warning for warning in joined.warnings)
    assert onnxport.export(path, out=out, outputs=["boxes", "scores"], **options).verdict == "passed"


@pytest.mark.sweep
def test_mobilefacenet_meets_its_threshold_in_less_than_fp16(data, face_sets, tmp_path, out):
    path, (folder, unseen) = data / "models/mobilefacenet.onnx", face_sets
    options = {"to": "rknn", "chip": "rk3588", "mean": 127.5, "std": 128}
    half = onnxport.export(path, out=tmp_path / "half", **options)
    result = onnxport.export(path, out=out, precision="auto", samples=folder, **options)
    assert result.verdict == "passed"
    assert result.files["model.rknn"].size < half.files["model.rknn"].size

    # A saved file cannot be simulated, so the winner is built again: the same faces calibrate, and unseen ones judge.
    calibrating = [folder / name for name in result.budget.calibration_samples]
    for index, face in enumerate(unseen[: len(calibrating)]):
        np.save(tmp_path / f"{index}.npy", face)
    samples = [each for index, face in enumerate(calibrating) for each in (face, tmp_path / f"{index}.npy")]
    again = onnxport.export(path, out=out, recipe=result.budget.trials[-1].recipe, samples=samples, **options)
    assert again.budget.calibration_samples == result.budget.calibration_samples
    assert again.budget.trials[0].agreement >= 0.99
