"""`run` and `eval` give the answers of the int8 build, or say that they cannot."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import onnxport
from onnxport import OnnxportError
from onnxport.formats.bundle import read_manifest, write_manifest
from onnxport.formats.files import record_files
from onnxport.processing import Cast, ChannelOrder, L2Normalize, Layout, Normalize, Resize
from onnxport.program.images import as_image
from onnxport.program.ports import Input, Interface
from onnxport.targets.rknn.details import QUANTIZERS, device_interface, normalization_config
from support import EXAMPLE, ROOT, cli, relative_l2, save, sweep_except, weights

RKNN = {"to": "rknn", "chip": "rk3588"}


@pytest.fixture(scope="module")
def quantized(digit_classifier, tmp_path_factory):
    data = {"samples": digit_classifier.folder, "labels": digit_classifier.folder, "classes": digit_classifier.classes}
    options = {"std": 255, "precision": "int8", "max_drop": 0.05, "save_samples": True, **data, **RKNN}
    return onnxport.export(digit_classifier.model, out=tmp_path_factory.mktemp("int8"), **options)


def test_eval_repeats_the_exports_figure_in_the_simulator(quantized, digit_classifier):
    judged = [digit_classifier.folder / name for name in quantized.checks[-1].samples]
    result = onnxport.evaluate(quantized.path, samples=judged, labels=digit_classifier.folder)
    assert (result.file, result.precision, "simulator" in result.runtime) == ("model.rknn", "int8", True)
    assert (result.value, result.metrics) == (quantized.accuracy.bundle, quantized.accuracy.metrics)
    again = onnxport.verify(quantized.path)
    assert (again.verdict, again.checks[-1].outputs[0].agreement) == ("passed", quantized.budget.trials[0].agreement)


@pytest.mark.parametrize("recipe", sweep_except(QUANTIZERS, "hybrid-proposal"))
def test_each_scheme_is_built_again_exactly(out, photos, recipe):
    options = {"mean": 127.5, "std": 128, "samples": sorted(photos.iterdir())[::5], "recipe": recipe, **RKNN}
    exported = onnxport.export(EXAMPLE, out=out, cut_l2_norm=True, **options)
    exact = onnxport.export(EXAMPLE, to="onnx", out=out.with_name("float"), mean=127.5, std=128).path
    files = [photos / name for name in exported.checks[-1].samples]
    with onnxport.load(out) as bundle:
        assert (bundle.file, bundle.warnings) == ("model.rknn", [])
        pairs = zip(bundle.run_all(*files), onnxport.load(exact).run_all(*files), strict=True)
        errors = [relative_l2(ours.outputs["embedding"], theirs.outputs["embedding"]) for ours, theirs in pairs]
    assert max(errors) == pytest.approx(exported.checks[-1].outputs[0].relative_l2, rel=0.01)


def test_tensors_go_in_as_the_source_takes_them(tmp_path, out):
    model = save(
        tmp_path / "m.onnx", "g (float[1,5,4,6] x) => (float[1,4,4,6] y) { y = Conv(x, w) }", w=weights(4, 5, 1, 1)
    )
    np.save(tmp_path / "x.npy", x := weights(12, 5, 4, 6))
    onnxport.export(model, out=out, recipe="int8", min_agreement=0.9, samples=tmp_path / "x.npy", **RKNN)
    expected = np.einsum("oc,chw->ohw", weights(4, 5), x[0])[None]
    assert 1e-3 < relative_l2(next(onnxport.load(out).run_all(tmp_path / "x.npy")).outputs["y"], expected) < 0.05


def test_without_the_toolkit_run_warns_and_eval_refuses(quantized, digit_classifier):
    absent, folder = {"ONNXPORT_RKNN_PYTHON": "/absent/python"}, digit_classifier.folder
    ran = json.loads(cli("run", quantized.path, digit_classifier.files[0], "--json", **absent).stdout)
    assert ran["file"] == "model.onnx"
    assert all(words in ran["warnings"][0] for words in ("model.onnx ran in place of model.rknn", "int8"))
    refused = cli("eval", quantized.path, "--samples", folder, "--labels", folder, **absent)
    assert (refused.returncode, "onnxport setup rknn" in refused.stderr) == (2, True)


def test_changed_calibration_samples_are_not_used(quantized, digit_classifier, out):
    shutil.copytree(quantized.path, out)
    with pytest.raises(OnnxportError, match=r"calibration samples are needed: .*out\.private"):
        onnxport.evaluate(out, samples=digit_classifier.folder, labels=digit_classifier.folder)
    (shutil.copytree(quantized.private_path, out.with_name("out.private")) / "model.calibration.npz").unlink()
    with pytest.raises(OnnxportError, match=r"model.calibration.npz has changed or is missing"):
        onnxport.evaluate(out, samples=digit_classifier.folder, labels=digit_classifier.folder)


def test_calibration_samples_in_the_bundle_are_used_as_in_the_last_release(quantized, out):
    manifest = read_manifest(shutil.copytree(quantized.path, out))
    manifest.files |= record_files([Path(shutil.copy(quantized.private_path / "model.calibration.npz", out))])
    write_manifest(out, manifest)
    with onnxport.load(out) as bundle:
        assert (bundle.file, bundle.warnings) == ("model.rknn", [])


def test_of_an_older_bundle_only_fp16_can_be_scored(tmp_path):
    release = ROOT / "tests/public/f870309"
    (tmp_path / "labels.csv").write_text("".join(f"{number}.png,{'ab'[number % 2]}\n" for number in range(8)))
    data = {"samples": release / "inputs/pictures", "labels": tmp_path / "labels.csv"}
    with pytest.raises(OnnxportError, match="does not hold the calibration samples"):
        onnxport.evaluate(release / "bundles/rknn-int8", **data)
    result = onnxport.evaluate(release / "bundles/rknn", **data)
    assert (result.metric, result.precision, "simulator" in result.runtime) == ("rank1", "fp16", True)


def test_a_step_that_the_file_cannot_take_stays_with_the_host():
    port = as_image(Input(name="x", shape=[1, 3, 4, 6], dtype="float32"), [1], [2])
    (usual,) = device_interface(Interface(inputs=[port], outputs=[])).inputs
    assert [type(step) for step in usual.preprocess] == [Resize, ChannelOrder]
    assert [type(step) for step in usual.absorbed] == [Normalize, Layout]

    port.preprocess += [L2Normalize(axis=1), Cast(dtype="float32")]
    device = device_interface(Interface(inputs=[port], outputs=[]))
    assert device.inputs[0].preprocess == [*port.preprocess, Layout(layout="NHWC")]
    assert (device.inputs[0].dtype, normalization_config(device)) == ("float32", {})
