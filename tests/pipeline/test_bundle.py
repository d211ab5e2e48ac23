import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import onnxport
from onnxport import OnnxportError
from onnxport.core.job import Pass
from onnxport.formats.publish import claim
from onnxport.targets.onnx import target as onnx_target
from support import EXAMPLE, save, snapshot, weights


def export(out, **options):
    return onnxport.export(EXAMPLE, to="onnx", out=out, **options)


@pytest.fixture
def break_exports(monkeypatch):
    def drop_a_relu(model, job):
        next(node for node in model.onnx.graph if node.op_type == "Relu").op_type = "Identity"
        return "dropped a ReLU"

    return lambda: monkeypatch.setattr(onnx_target.TARGET, "passes", lambda options, job: [Pass("wrong", drop_a_relu)])


def test_the_manifest_describes_the_bundle(out, faces):
    export(out, cut_l2_norm=True, mean="1,2,3", std=128, samples=faces, name="face")
    text = (out / "onnxport.json").read_text()
    manifest = json.loads(text)
    assert (manifest["format"], manifest["verdict"]) == (1, "passed")
    assert manifest["files"] == {
        name: {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in snapshot(out).items()
        if name != "onnxport.json"
    }
    assert set(manifest["files"]) == {"face.onnx", "report.html"}
    assert {"op": "normalize", "mean": [1, 2, 3], "std": [128] * 3} in manifest["inputs"][0]["preprocess"]
    assert manifest["outputs"][0]["postprocess"] == [{"op": "l2_normalize", "axis": 1, "scale": 1.0}]
    assert manifest["source"]["files"]["embedding.onnx"]["sha256"] == hashlib.sha256(EXAMPLE.read_bytes()).hexdigest()
    assert manifest["checks"][0]["samples"] == [f"sample {number}" for number in range(1, 7)]
    assert (manifest["source"]["samples"], manifest["source"]["data"]["samples"]) == ({}, 6)
    private = json.loads(out.with_name("out.private").joinpath("onnxport.json").read_text())
    assert private["checks"][0]["samples"] == list(private["source"]["samples"]) == sorted(snapshot(faces))
    assert '"/' not in text


def test_an_earlier_bundle_is_replaced_and_other_files_are_kept(out):
    export(out, name="old")
    export(out, name="middle")
    assert set(snapshot(out)) == {"middle.onnx", "report.html", "onnxport.json"}
    (out / "notes").mkdir()
    (out / "notes/mine.txt").write_text("mine")
    export(out)
    assert set(snapshot(out)) == {"model.onnx", "report.html", "onnxport.json", "notes/mine.txt"}
    assert [path.name for path in out.parent.iterdir()] == ["out"]


def test_a_file_that_is_not_ours_is_never_overwritten(out):
    export(out, name="old")
    (out / "model.onnx").write_text("mine")
    before = snapshot(out)
    with pytest.raises(OnnxportError, match="would be overwritten"):
        export(out)
    assert snapshot(out) == before


def test_a_folder_with_other_files_or_with_the_source_is_refused(out):
    out.mkdir()
    shutil.copy(EXAMPLE, out / "model.onnx")
    with pytest.raises(OnnxportError, match="not a bundle"):
        export(out)
    with pytest.raises(OnnxportError, match="holds the source"):
        onnxport.export(out / "model.onnx", to="onnx", out=out)
    assert snapshot(out.parent) == {"out/model.onnx": EXAMPLE.read_bytes()}


def test_a_manifest_cannot_make_us_delete_outside_its_folder(out):
    export(out)
    (out.parent / "mine").write_text("mine")
    manifest = out / "onnxport.json"
    manifest.write_text(manifest.read_text().replace('"report.html"', '"../mine"'))
    with pytest.raises(OnnxportError, match="outside the bundle"):
        export(out)
    assert (out.parent / "mine").exists()


def test_the_working_directory_can_be_the_output(out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    export(".")
    export(".")
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "onnxport.json", "report.html"]


def test_a_failed_export_leaves_the_earlier_bundle_and_reports_beside_it(out, break_exports, monkeypatch):
    export(out)
    before = snapshot(out)
    break_exports()
    result = export(out)
    assert (result.verdict, result.path) == ("failed", out.with_name("out.failed"))
    assert snapshot(out) == before
    assert set(snapshot(result.path)) == {"onnxport.json", "report.html"}
    monkeypatch.undo()
    export(out)
    assert not result.path.exists()


def test_without_verification_the_verdict_says_so(out, break_exports):
    break_exports()
    result = export(out, verify=False)
    assert (result.verdict, result.checks) == ("unchecked", [])


@pytest.mark.parametrize("renames", range(6))
def test_an_interrupted_swap_is_undone(out, monkeypatch, renames):
    export(out, name="old")
    (out / "mine.txt").write_text("mine")
    before, rename, count = snapshot(out.parent), Path.rename, iter(range(99))

    def interrupted(self, target):
        if next(count) == renames:
            raise KeyboardInterrupt
        return rename(self, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(out)
    assert snapshot(out.parent) == before


def test_two_exports_cannot_share_a_folder(out):
    with claim(out), pytest.raises(OnnxportError, match="Another onnxport"):
        export(out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chip": "rk3588"}, "--chip does not apply from onnx to onnx"),
        ({"mean": "1,2"}, "--mean has 2 values.*3 channel"),
        ({"std": 0}, "--std 0: every value must be above zero"),
        ({"mean": "nan"}, "--mean"),
        ({"meta": "novalue"}, "not KEY=VALUE"),
        ({"name": "../up"}, "--name"),
        ({"cut_l2": True}, "Did you mean cut_l2_norm"),
        ({"verify": False, "tolerance": 0.1}, "no effect with --no-verify"),
    ],
)
def test_a_wrong_option_is_an_error_and_leaves_nothing(tmp_path, options, message):
    with pytest.raises(OnnxportError, match=message):
        export(tmp_path / "deep/out", **options)
    assert not list(tmp_path.iterdir())


def test_mean_needs_an_image_input(tmp_path, out):
    path = save(tmp_path / "m.onnx", "g (float[1,4] x) => (float[1,4] y) { y = Abs(x) }")
    with pytest.raises(OnnxportError, match="this model has none"):
        onnxport.export(path, to="onnx", out=out, mean=1)


@pytest.mark.parametrize("name", ["fastestdet", "mnist", "mobilefacenet", "ultraface_rfb_320", "yunet_n_dynamic"])
def test_trained_models_pass(data, out, name):
    result = onnxport.export(data / f"models/{name}.onnx", to="onnx", out=out)
    assert (result.verdict, result.warnings) == ("passed", [])
    assert len(ir.load(out / "model.onnx").graph.inputs) == 1


def test_silero_asks_for_samples_and_passes_with_them(data, tmp_path, out):
    path = data / "models/silero_vad.onnx"
    with pytest.raises(OnnxportError, match="--samples"):
        onnxport.export(path, to="onnx", out=out)
    for rate, length in ((16000, 576), (8000, 288)):
        np.savez(tmp_path / f"{rate}.npz", input=weights(1, length, scale=0.1), state=np.zeros((2, 1, 128)), sr=rate)
    assert onnxport.export(path, to="onnx", out=out, samples=list(tmp_path.glob("*.npz"))).verdict == "passed"
