"""`run`, `load`, `eval` and `verify` give the answers of the int8 build, or say whose they give."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import onnxport
from onnxport import OnnxportError
from onnxport.errors import RunError
from onnxport.formats.bundle import read_manifest, write_manifest
from onnxport.formats.files import record_files
from onnxport.inference.results import run_inputs
from onnxport.packing import write_pack
from onnxport.processing import Cast, ChannelOrder, L2Normalize, Layout, Normalize, Resize
from onnxport.program.images import as_image
from onnxport.program.ports import Input, Interface
from onnxport.targets.rknn.details import QUANTIZERS, device_interface, normalization_config
from onnxport.targets.rknn.toolkit import Toolkit
from support import EXAMPLE, ROOT, cli, relative_l2, save, sweep_except, weights

RKNN = {"to": "rknn", "chip": "rk3588"}


ABSENT = {"ONNXPORT_RKNN_PYTHON": "/absent/python"}
BOTH = pytest.mark.parametrize("kind", ["quantized", "calibrated"])


def export_digits(digits, recipe, out):
    data = {"samples": digits.folder, "labels": digits.folder, "classes": digits.classes}
    return onnxport.export(
        digits.model, out=out, std=255, recipe=recipe, max_drop=0.05, save_samples=True, **data, **RKNN
    )


@pytest.fixture(scope="module")
def quantized(digit_classifier, tmp_path_factory):
    """A bundle from onnxport's quantiser."""
    return export_digits(digit_classifier, "int8", tmp_path_factory.mktemp("int8"))


@pytest.fixture(scope="module")
def calibrated(digit_classifier, tmp_path_factory):
    """A bundle that the toolkit calibrated."""
    return export_digits(digit_classifier, "int8-toolkit", tmp_path_factory.mktemp("int8-toolkit"))


@pytest.fixture
def never_started(monkeypatch):
    """Call it, and from then on a toolkit that starts fails the test."""
    return lambda: monkeypatch.setattr(Toolkit, "_start", lambda self: pytest.fail("The toolkit was started."))


def logits_of(report):
    return np.array([result["outputs"]["logits"]["values"] for result in report.json["results"]])


def assert_repeats_the_export(bundle, exported, digits):
    judged = [digits.folder / name for name in exported.checks[-1].samples]
    result = onnxport.evaluate(bundle, samples=judged, labels=digits.folder)
    assert (result.file, result.precision, "simulator" in result.runtime) == ("model.rknn", "int8", True)
    assert (result.value, result.metrics) == (exported.accuracy.bundle, exported.accuracy.metrics)
    again = onnxport.verify(bundle)
    assert (again.verdict, "simulator" in again.checks[-1].runtime) == ("passed", True)
    for now, then in zip(again.checks[-1].outputs, exported.checks[-1].outputs, strict=True):
        assert (now.agreement, now.relative_l2) == (then.agreement, pytest.approx(then.relative_l2))


def test_eval_and_verify_repeat_the_export_from_the_calibration_samples(calibrated, digit_classifier):
    assert (calibrated.target.calibration, calibrated.budget.quantization) == ("model.calibration.npz", None)
    assert_repeats_the_export(calibrated.path, calibrated, digit_classifier)


def test_eval_and_verify_repeat_the_export_from_the_qdq_file_alone(quantized, digit_classifier, out):
    assert quantized.target.qdq == "model.qdq.onnx"
    assert not [*quantized.path.glob("*.npz"), *quantized.private_path.glob("*.npz")]
    assert_repeats_the_export(shutil.copytree(quantized.path, out), quantized, digit_classifier)


def test_run_takes_the_qdq_file_unless_it_is_asked_for_the_simulator(quantized, digit_classifier, never_started):
    files = digit_classifier.files[::12]
    done = json.loads(cli("run", quantized.path, *files, "--simulator", "--json").stdout)
    assert (done["file"], "simulator" in done["runtime"], done["warnings"]) == ("model.rknn", True, [])
    simulated = np.array([result["outputs"]["logits"]["values"] for result in done["results"]])
    never_started()
    quick = run_inputs(quantized.path, files, None)
    assert (quick.json["file"], quick.json["runtime"].split()[0]) == ("model.qdq.onnx", "onnxruntime")
    (warning,) = quick.json["warnings"]
    assert all(words in warning for words in ("model.qdq.onnx ran in place of model.rknn", "--simulator"))
    step = np.diff(np.unique(simulated)).min()
    assert np.abs(logits_of(quick) - simulated).max() <= 1.01 * step
    assert np.isclose(logits_of(quick), simulated, atol=step / 100).mean() > 0.9


@BOTH
def test_bad_input_is_refused_before_the_toolkit_starts(kind, request, digit_classifier, tmp_path, never_started):
    bundle, folder = request.getfixturevalue(kind).path, shutil.copytree(digit_classifier.folder, tmp_path / "digits")
    never_started()
    damaged = max(folder.rglob("*.png"))
    damaged.write_bytes(damaged.read_bytes()[:50])
    with pytest.raises(OnnxportError, match=damaged.name):
        run_inputs(bundle, [folder], None, simulator=True)
    with pytest.raises(OnnxportError, match=r"absent\.png"):
        run_inputs(bundle, [tmp_path / "absent.png"], None)
    with pytest.raises(OnnxportError, match=damaged.name):
        onnxport.evaluate(bundle, samples=folder, labels=folder)
    with onnxport.load(bundle) as loaded:
        assert (loaded.file, "simulator" in loaded.runtime) == ("model.rknn", True)
        with pytest.raises(OnnxportError, match=damaged.name):
            next(loaded.run_all(folder))
        with pytest.raises(OnnxportError, match="The input"):
            loaded.run(np.zeros(5))


def test_a_build_that_cannot_be_repeated_gives_no_verdict(quantized, monkeypatch):
    def time_out(*arguments):
        raise RunError("rknn-toolkit2 did not answer.")

    monkeypatch.setattr(Toolkit, "_start", lambda self: setattr(self, "version", ""))
    monkeypatch.setattr(Toolkit, "build", time_out)
    with pytest.raises(OnnxportError, match=r"model\.rknn cannot be built again. rknn-toolkit2 did not answer"):
        onnxport.verify(quantized.path)


def test_another_version_of_the_toolkit_is_not_used(quantized, digit_classifier, out, never_started):
    manifest = read_manifest(shutil.copytree(quantized.path, out))
    manifest.versions["rknn-toolkit2"] = "2.0.0"
    write_manifest(out, manifest)
    never_started()
    with pytest.raises(OnnxportError, match=r"built with rknn-toolkit2 2\.0\.0, and 2\.\d\.\d is installed"):
        run_inputs(out, digit_classifier.files[:1], None, simulator=True)
    with onnxport.load(out) as bundle:
        assert (bundle.file, "2.0.0" in bundle.warnings[0]) == ("model.qdq.onnx", True)
        assert bundle.run(digit_classifier.files[0]).outputs["logits"].argmax() == digit_classifier.scores[0].argmax()


@pytest.mark.parametrize("name", ["model.qdq.onnx", "model.rknn"])
def test_a_changed_file_is_not_taken_for_the_build(quantized, digit_classifier, out, name):
    shutil.copy(quantized.path / "model.onnx", shutil.copytree(quantized.path, out) / name)
    printed = run_inputs(out, digit_classifier.files[:1], None).json
    assert (printed["file"], "not the answers of the int8 build" in printed["warnings"][-1]) == ("model.onnx", True)
    with pytest.raises(OnnxportError, match=f"{name} has changed or is missing"):
        onnxport.evaluate(out, samples=digit_classifier.folder, labels=digit_classifier.folder)


def test_the_simulator_needs_an_rknn_bundle(quantized, digit_classifier, out):
    assert set(write_pack(quantized.path, out).files) == {"model.rknn"}
    for simulator in (False, True):
        with pytest.raises(OnnxportError, match="is a pack"):
            run_inputs(out, digit_classifier.files[:1], None, simulator=simulator)
    other = onnxport.export(digit_classifier.model, to="onnx", out=out.with_name("onnx"), std=255)
    with pytest.raises(OnnxportError, match="--simulator does not apply"):
        run_inputs(other.path, digit_classifier.files[:1], None, simulator=True)


@pytest.mark.parametrize("recipe", sweep_except(["int8", "int8-keep-1", *QUANTIZERS], "int8-keep-1", "hybrid-proposal"))
def test_each_scheme_is_built_again_exactly(out, photos, recipe):
    options = {"mean": 127.5, "std": 128, "samples": sorted(photos.iterdir())[::5], "recipe": recipe, **RKNN}
    exported = onnxport.export(EXAMPLE, out=out, cut_l2_norm=True, **options)
    exact = onnxport.export(EXAMPLE, to="onnx", out=out.with_name("float"), mean=127.5, std=128).path
    files = [photos / name for name in exported.checks[-1].samples]
    with onnxport.load(out) as bundle:
        pairs = zip(bundle.run_all(*files), onnxport.load(exact).run_all(*files), strict=True)
        errors = [relative_l2(ours.outputs["embedding"], theirs.outputs["embedding"]) for ours, theirs in pairs]
        assert (bundle.file, bundle.warnings) == ("model.rknn", [])
    assert max(errors) == pytest.approx(exported.checks[-1].outputs[0].relative_l2, rel=0.01)


@pytest.mark.parametrize("recipe", sweep_except(["int8", "int8-toolkit"], "int8-toolkit"))
def test_tensors_go_in_as_the_source_takes_them(tmp_path, out, recipe):
    model = save(
        tmp_path / "m.onnx", "g (float[1,5,4,6] x) => (float[1,4,4,6] y) { y = Conv(x, w) }", w=weights(4, 5, 1, 1)
    )
    np.save(tmp_path / "x.npy", x := weights(12, 5, 4, 6))
    onnxport.export(model, out=out, recipe=recipe, min_agreement=0.9, samples=tmp_path / "x.npy", **RKNN)
    expected = np.einsum("oc,chw->ohw", weights(4, 5), x[0])[None]
    assert 1e-3 < relative_l2(next(onnxport.load(out).run_all(tmp_path / "x.npy")).outputs["y"], expected) < 0.05


@pytest.mark.parametrize(("kind", "file"), [("quantized", "model.qdq.onnx"), ("calibrated", "model.onnx")])
def test_without_the_toolkit_run_warns_and_eval_refuses(kind, file, request, digit_classifier):
    bundle, folder = request.getfixturevalue(kind).path, digit_classifier.folder
    ran = json.loads(cli("run", bundle, digit_classifier.files[0], "--json", **ABSENT).stdout)
    assert (ran["file"], f"{file} ran in place of model.rknn" in ran["warnings"][0]) == (file, True)
    assert ("not the answers of the int8 build" in ran["warnings"][0]) == (kind == "calibrated")
    refused = cli("eval", bundle, "--samples", folder, "--labels", folder, **ABSENT)
    assert (refused.returncode, "onnxport setup rknn" in refused.stderr) == (2, True)


def test_changed_calibration_samples_are_not_used(calibrated, digit_classifier, out):
    shutil.copytree(calibrated.path, out)
    with pytest.raises(OnnxportError, match=r"calibration samples are needed: .*out\.private"):
        onnxport.evaluate(out, samples=digit_classifier.folder, labels=digit_classifier.folder)
    (shutil.copytree(calibrated.private_path, out.with_name("out.private")) / "model.calibration.npz").unlink()
    with pytest.raises(OnnxportError, match=r"model.calibration.npz has changed or is missing"):
        onnxport.evaluate(out, samples=digit_classifier.folder, labels=digit_classifier.folder)


def test_a_bundle_as_in_the_last_release_is_built_from_the_samples_inside_it(calibrated, digit_classifier, out):
    manifest = read_manifest(shutil.copytree(calibrated.path, out))
    manifest.files |= record_files([Path(shutil.copy(calibrated.private_path / "model.calibration.npz", out))])
    manifest.budget.trials[0].recipe = "int8"
    write_manifest(out, manifest)
    printed = run_inputs(out, digit_classifier.files[:1], None).json
    assert (printed["file"], "simulator" in printed["runtime"], printed["warnings"]) == ("model.rknn", True, [])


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
