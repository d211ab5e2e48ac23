import numpy as np
import onnx
import pytest
import soundfile

import onnxport
from hub_models import sentence_encoder, wav2vec2
from onnxport import OnnxportError
from onnxport.recipes import run_recipe
from support import save, weights

INT8 = {"to": "onnx", "recipe": "int8", "min_agreement": 0.5}


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "m.onnx", "g (float[1,24] x) => (float[1,2,12] y) { m = MatMul(x, w)  y = Reshape(m, s) }",
                w=weights(24, 24), s=np.array([1, 2, 12]))  # fmt: skip


def stack(path, rows):
    np.save(path, rows)
    return path


def input_scale(folder):
    graph = onnx.load(folder / "model.onnx").graph
    name = next(node.input[1] for node in graph.node if node.op_type == "QuantizeLinear" and node.input[0] == "x")
    return next(float(onnx.numpy_helper.to_array(each)) for each in graph.initializer if each.name == name)


def test_only_the_calibration_samples_set_the_scales_and_all_others_judge(model, tmp_path, out):
    wide, usual = weights(6, 24, seed=1, scale=4), weights(12, 24, seed=2)
    calibration = [stack(tmp_path / "a.npy", wide[:3]), stack(tmp_path / "b.npy", wide[3:])]
    samples = stack(tmp_path / "test.npy", np.vstack([usual, wide[:1]]))
    result = onnxport.export(model, out=out, calibration=calibration, samples=samples, **INT8)
    assert result.verdict == "passed", result.reason
    assert input_scale(out) == pytest.approx(np.ptp(wide) / 255, rel=1e-3)
    assert result.checks[0].samples == [f"test.npy[{index}]" for index in range(12)]
    assert "left out of the test: test.npy[12]" in " ".join(result.warnings)
    assert list(result.source.calibration) == result.options["calibration"] == ["a.npy", "b.npy"]

    alone = onnxport.export(model, to="onnx", out=out, recipe="int8", calibration=calibration, verify=False)
    assert (alone.verdict, len(alone.budget.calibration_samples)) == ("unchecked", 6)
    assert input_scale(out) == pytest.approx(np.ptp(wide) / 255, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": None}, "--calibration has no effect without --precision"),
        ({"precision": "fp16"}, "--calibration has no effect without --precision"),
        ({"samples": None}, "There are no test samples"),
        ({"verify": False}, "--samples has no effect with --no-verify"),
        ({"calibration": "gone"}, "--calibration gone does not exist"),
        ({}, "none is left for the test"),
    ],
)
def test_calibration_without_an_effect_or_a_test_is_refused(model, tmp_path, out, options, message):
    file = stack(tmp_path / "a.npy", weights(4, 24))
    with pytest.raises(OnnxportError, match=message):
        onnxport.export(
            model, to="onnx", out=out, **{"precision": "int8", "samples": file, "calibration": file} | options
        )


def test_a_recipe_is_built_again_when_its_calibration_changes(model, tmp_path):
    stack(tmp_path / "a.npy", weights(8, 24, seed=1))
    stack(tmp_path / "b.npy", weights(8, 24, seed=2))
    keys = 'recipe = "int8"\nmin_agreement = 0.5\nsamples = "a.npy"\ncalibration = ["b.npy"]'
    (tmp_path / "onnxport.toml").write_text(f'[[export]]\nsource = "m.onnx"\nto = "onnx"\nout = "out"\n{keys}')
    assert [run_recipe(tmp_path, force=False)[0].status for _ in range(2)] == ["passed", "unchanged"]
    stack(tmp_path / "b.npy", weights(8, 24, seed=3))
    assert run_recipe(tmp_path, force=False)[0].built_because == "the calibration samples changed"


def test_clouds_calibrate(checkpoint, voxels, tmp_path, out):
    frames = [tmp_path / f"{seed}.bin" for seed in range(4)]
    for seed, frame in enumerate(frames):
        x, y, brightness = np.random.default_rng(seed).random((3, 3000))
        np.float32([6.4 * x, 4.8 * y - 2.4, np.sin(5 * x + seed) * y - 1.5, brightness]).T.tofile(frame)
    options = {"precision": "int8", "min_agreement": 0.5, "calibration": frames[:2], "samples": frames[2:]}
    result = onnxport.export(checkpoint, to="libspconv", out=out, **options, **voxels)
    assert (result.budget.calibration_samples, result.checks[0].samples) == (["0.bin", "1.bin"], ["2.bin", "3.bin"])


def test_texts_calibrate(tmp_path, out):
    (tmp_path / "a.txt").write_text("the cat\na dog\n")
    (tmp_path / "b.txt").write_text("the dog\nthe cat\na cat\n")
    source = sentence_encoder(tmp_path / "model")
    result = onnxport.export(source, out=out, calibration=tmp_path / "a.txt", samples=tmp_path / "b.txt", **INT8)
    assert result.budget.calibration_samples == ["a.txt[0]", "a.txt[1]"]
    assert next(check.samples for check in result.checks if check.precision == "int8") == ["b.txt[0]", "b.txt[2]"]


def test_recordings_calibrate(tmp_path, out):
    clips = [tmp_path / f"{seed}.wav" for seed in range(4)]
    for seed, clip in enumerate(clips):
        soundfile.write(clip, weights(8000, seed=seed, scale=0.1), 16000)
    result = onnxport.export(wav2vec2(tmp_path / "model"), out=out, calibration=clips[:2], samples=clips[2:], **INT8)
    assert result.budget.calibration_samples == ["0.wav", "1.wav"]
    assert next(check.samples for check in result.checks if check.precision == "int8") == ["2.wav", "3.wav"]
