"""Nothing from the user's samples or labels reaches a bundle, the report of a failure, a pack or a program."""

import base64
import errno
import hashlib
import io
import json
import re
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from bundles import VOXELS
from PIL import Image

import onnxport
from detectors import square_detector, squares
from examples.make_lidar import random_backbone, save_checkpoint
from onnxport import OnnxportError
from onnxport.core.job import Pass
from onnxport.core.private import PrivateText
from onnxport.formats.bundle import read_manifest
from onnxport.inference.project import write_project
from onnxport.packing import write_pack
from onnxport.recipes import run_recipe
from onnxport.routes import find_target
from onnxport.sources.nemo import framework
from onnxport.targets.onnx import target as onnx_target
from programs import make, run_python
from support import EXAMPLE, ROOT, cli, save, snapshot, weights

MARK = "zq7secret"
PIXELS = np.uint8([201, 13, 77])
"""The colour of a patch in every picture."""
INTENSITY = np.float16(0.6973)
"""That of every point."""
RELEASED = ROOT / "tests/public/f870309/bundles"
RAW = {"mean": 0, "std": 255}


def marked_picture(path, picture):
    picture = picture.copy()
    picture[:8, :16] = PIXELS
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture).save(path)


def pictures(folder, size=16):
    """Four folders of three, with a stray file and a folder of one, which give warnings."""
    random = np.random.default_rng(0)
    for number in range(13):
        picture = random.integers(0, 60, (size, size, 3)) + np.roll([40 + 35 * (number // 3), 0, 90], number // 3)
        marked_picture(folder / f"{MARK}-who{number // 3}/{MARK}-{number}.png", picture.astype(np.uint8))
    (folder / f"{MARK}-notes.md").write_text(MARK)
    return folder


def pooled(path, width):
    text = f"g (float[1,3,16,16] x) => (float[1,{width}] y) {{ c = Conv(x, w) r = Relu(c) p = GlobalAveragePool(r) "
    return save(path, text + "f = Flatten(p) y = MatMul(f, m) }", w=weights(8, 3, 3, 3), m=weights(8, width, seed=1))


def classification(folder):
    data = pictures(folder / MARK)
    return pooled(folder / "m.onnx", 5), {"task": "classification", "samples": data, "labels": data, **RAW}


def embedding(folder):
    data = pictures(folder / MARK)
    options = {"task": "embedding", "samples": data, "labels": data, "precision": "int8", "min_agreement": 0.5}
    return pooled(folder / "m.onnx", 32), options | {"calibration": pictures(folder / f"{MARK}-more", 20), **RAW}


def segmentation(folder):
    text = "g (float[1,3,16,16] x) => (float[1,3,16,16] y) { y = Conv(x, w) }"
    data, masks = pictures(folder / MARK), folder / f"{MARK}-masks"
    masks.mkdir()
    for file in data.rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(file)).argmax(2).astype(np.uint8)).save(masks / file.name)
    model = save(folder / "m.onnx", text, w=np.eye(3, dtype=np.float32)[..., None, None])
    return model, {"task": "segmentation", "samples": data, "labels": masks, **RAW}


def detection(folder):
    data = folder / MARK
    (data / "labels").mkdir(parents=True)
    for seed in range(8):
        picture, boxes = squares(seed)
        marked_picture(data / f"images/{MARK}-{seed}.png", picture)
        lines = [f"{label} {(x + 16) / 192} {(y + 16) / 64} {32 / 192} 0.5\n" for x, y, _, _, label in boxes]
        if seed:
            (data / f"labels/{MARK}-{seed}.txt").write_text("".join(lines))
    options = {"task": "detection", "samples": data / "images", "labels": data / "labels"}
    return square_detector(folder / "m.onnx"), options


def rknn_int8(folder):
    model, options = detection(folder)
    return model, options | {"to": "rknn", "chip": "rk3588", "recipe": "int8-toolkit", "min_agreement": 0.5}


def speech(folder):
    (folder / MARK).mkdir()
    shutil.copy(ROOT / "examples/digits.flac", folder / MARK / f"{MARK}.flac")
    (labels := folder / f"{MARK}.csv").write_text(f"file,text\n{MARK}.flac,four two seven one {MARK}\n")
    return ROOT / "examples/digits.nemo", {"to": "sherpa-onnx", "samples": folder / MARK, "labels": labels}


def text(folder):
    from hub_models import TEXTS, sentence_encoder

    (samples := folder / f"{MARK}.txt").write_text("".join(f"{MARK} {line * 3}\n" for line in TEXTS))
    return sentence_encoder(folder / "model"), {"samples": samples}


def lidar(folder):
    (folder / MARK).mkdir()
    for seed in range(2):
        cloud = np.random.default_rng(seed).uniform([0, -2, -2, 0, 0], [6, 2, 0, 1, 1], (400, 5))
        cloud[:, 3] = INTENSITY
        np.save(folder / MARK / f"{MARK}-{seed}.npy", cloud.astype(np.float32))
    model = save_checkpoint(folder / "lidar.pth", random_backbone(widths=(16, 16, 16, 16, 16)))
    return model, {"to": "libspconv", "samples": folder / MARK, **VOXELS}


def leaks(folder, inputs=()):
    """What the files hold of the marked data, and of the hashes of `inputs`."""
    words = [MARK, "four two", *(hashlib.sha256(file.read_bytes()).hexdigest() for file in inputs)]
    found = []
    for name, content in snapshot(folder).items():
        found += [f"{name}: {word}" for word in words if word.encode() in name.encode() + content]
        arrays = [Image.open(io.BytesIO(base64.b64decode(each))) for each in re.findall(rb"base64,([\w+/=]+)", content)]
        found += [f"{name}: a picture"] if arrays else []  # Whatever it shows was drawn from a sample.
        if name.endswith((".npy", ".npz")):
            loaded = np.load(io.BytesIO(content))
            arrays = list(loaded.values()) if name.endswith(".npz") else [loaded]
        if any(is_marked(np.asarray(array)) for array in arrays) or content.count(INTENSITY.tobytes()) > 200:
            found.append(f"{name}: values")
    return found


def is_marked(array):
    if array.dtype.kind == "U":
        return MARK in str(array.tolist())
    for axis in (axis for axis, size in enumerate(array.shape) if size == 3):
        pixels = np.moveaxis(array, axis, -1).reshape(-1, 3)
        if any(np.isclose(pixels * scale, PIXELS, atol=0.6).all(1).sum() > 8 for scale in (1.0, 255.0)):
            return True
    return np.count_nonzero(array == INTENSITY) > 200


def export(case, folder, **more):
    source, options = case(folder)
    return onnxport.export(source, out=folder / "out", **{"to": "onnx", **options, **more})


def user_files(folder):
    return [file for top in folder.glob(f"{MARK}*") for file in (top, *top.rglob("*")) if file.is_file()]


@pytest.fixture
def break_exports(monkeypatch):
    def drop_a_relu(model, job):
        next(node for node in model.onnx.graph if node.op_type == "Relu").op_type = "Identity"
        return "dropped a ReLU"

    return lambda: monkeypatch.setattr(onnx_target.TARGET, "passes", lambda options, job: [Pass("wrong", drop_a_relu)])


@pytest.mark.parametrize("case", [classification, embedding, segmentation, detection, rknn_int8, speech, text, lidar])
def test_no_task_leaks(case, tmp_path, monkeypatch):
    monkeypatch.setattr(framework, "installed_version", lambda: None)  # NeMo takes long to start.
    result = export(case, tmp_path)
    assert result.verdict != "failed", result.reason
    assert MARK in result.model_dump_json()
    pack = write_pack(result.path, tmp_path / "pack")
    assert onnxport.verify(pack.path).reason.startswith("The hashes match")
    language = next(iter(find_target(result.target.name).code))
    write_project(result.path, language, tmp_path / "program")
    write_project(pack.path, language, tmp_path / "from-pack")
    for name in ("out", "pack", "program", "from-pack"):
        assert leaks(tmp_path / name, user_files(tmp_path)) == []
    assert f"report.html: {MARK}" in leaks(result.private_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in result.private_path.iterdir()} == {0o600}
    assert stat.S_IMODE(result.private_path.stat().st_mode) == 0o700
    for page in (result.path / "report.html", result.private_path / "report.html"):
        assert "A bug in onnxport" not in page.read_text()
    if result.accuracy:
        assert read_manifest(result.path).accuracy.bundle == result.accuracy.bundle
    if case is lidar:
        assert "model.voxels: values" in leaks(result.private_path)
    if case is rknn_int8:
        assert "model.calibration.npz: values" in leaks(result.private_path)
        assert set(snapshot(pack.path)) == {"model.rknn", "onnxport.json"}
        assert len(np.load(tmp_path / "from-pack/selftest/result0.npy")) >= 5
        assert "The self-test passed." in run_python(tmp_path / "from-pack", "selftest.py").stdout
        write_project(pack.path, "c", tmp_path / "c")
        assert "The self-test passed." in make(tmp_path / "c", "selftest", flags="")


def test_a_failure_leaks_nothing_and_leaves_the_earlier_private_folder(tmp_path, break_exports, monkeypatch):
    source, options = classification(tmp_path)
    options |= {"to": "onnx", "out": tmp_path / "out"}
    before = snapshot(onnxport.export(source, **options).private_path)
    break_exports()
    result = onnxport.export(source, **options)
    assert (result.verdict, result.private_path) == ("failed", tmp_path / "out.failed.private")
    assert MARK in result.reason
    assert ', on the input "sample 1"' in read_manifest(result.path).reason
    assert leaks(result.path, user_files(tmp_path)) == []
    assert snapshot(tmp_path / "out.private") == before
    monkeypatch.undo()
    onnxport.export(source, **options)
    assert sorted(path.name for path in tmp_path.glob("*out*")) == ["out", "out.private"]


def test_saved_samples_have_no_names_and_stay_out_of_packs_and_programs(tmp_path):
    result = export(classification, tmp_path, save_samples=True)
    assert {leak.partition(".")[2] for leak in leaks(result.path)} == {"input0.npy: values"}
    assert onnxport.verify(result.path).verdict == "passed"
    write_pack(result.path, tmp_path / "pack")
    write_project(result.path, "c", tmp_path / "program")
    assert leaks(tmp_path / "pack") + leaks(tmp_path / "program") == []


def test_the_models_own_class_names_stay(tmp_path):
    (names := tmp_path / "names.txt").write_text("red\ngreen\nblue\n")
    metrics = read_manifest(export(segmentation, tmp_path, classes=names).path).accuracy.metrics
    assert ({each.name for each in metrics.classes}, metrics.worst_samples) == ({"red", "green", "blue"}, [])


def test_names_are_numbered_whole():
    private = PrivateText(sentences={"Ann has one photo."})
    private.add_sample("ann/1.png", ["1.png"])
    private.add_sample("bob/11.png", ["11.png"])
    assert private.numbered("bob/11.png[3], variation 2") == "sample 2[3], variation 2"
    assert private.numbered("generated: noise") == "generated: noise"
    assert private.hidden("on 11.png; ann/1.png.") == "on sample 2; sample 1."
    assert "Ann" not in private.hidden("Unsure. Ann has one photo.")


def test_an_export_without_samples_removes_only_our_private_files(tmp_path):
    private = export(classification, tmp_path).private_path
    (private / "mine.txt").write_text("mine")
    result = onnxport.export(EXAMPLE, to="onnx", out=tmp_path / "out")
    assert (result.private_path, snapshot(private)) == (None, {"mine.txt": b"mine"})


@pytest.mark.parametrize("is_a_bundle", [False, True])
def test_a_private_folder_that_is_not_ours_is_left_alone(tmp_path, is_a_bundle):
    private = tmp_path / "out.private"
    shutil.copytree(RELEASED / "onnx-generated" if is_a_bundle else RELEASED.parent / "answers", private)
    before = snapshot(private)
    with pytest.raises(OnnxportError, match="is not a private folder"):
        export(classification, tmp_path)
    onnxport.export(tmp_path / "m.onnx", to="onnx", out=tmp_path / "out")
    assert snapshot(private) == before


def test_the_working_directory_gets_no_private_files(tmp_path, out, monkeypatch):
    source, options = classification(tmp_path)
    out.mkdir()
    monkeypatch.chdir(out)
    assert onnxport.export(source, to="onnx", out=".", **options).private_path == tmp_path / "out.private"
    assert leaks(out) == []


def test_without_room_beside_the_bundle_the_private_files_are_dropped(tmp_path, monkeypatch):
    def read_only(self, *arguments, **keywords):
        if "out.private" in self.name:
            raise OSError(errno.EROFS, "Read-only file system")
        return mkdir(self, *arguments, **keywords)

    mkdir = Path.mkdir
    monkeypatch.setattr(Path, "mkdir", read_only)
    result = export(classification, tmp_path)
    assert (result.private_path, leaks(result.path)) == (None, [])
    assert "out.private cannot be written" in result.warnings[-1]


def test_a_recipe_needs_only_the_digest(tmp_path):
    classification(tmp_path)
    recipe = tmp_path / "onnxport.toml"
    recipe.write_text(f'[[export]]\nsource = "m.onnx"\nto = "onnx"\nout = "out"\nstd = 255\nsamples = "{MARK}"\n')
    run_recipe(recipe, force=False)
    shutil.rmtree(tmp_path / "out.private")
    assert run_recipe(recipe, force=False)[0].status == "unchanged"
    marked_picture(next((tmp_path / MARK).rglob("*.png")), np.zeros((16, 16, 3), np.uint8))
    assert run_recipe(recipe, force=False)[0].built_because == "the samples changed"


PACKED = {
    "kneron": {"model.onnx"},
    "libspconv": {"model.onnx"},
    "onnx": {"model.onnx"},
    "rknn": {"model.rknn"},
    "rknn-int8": {"model.rknn"},
    "sherpa-onnx": {"encoder.onnx", "decoder.onnx", "joiner.onnx", "tokens.txt", "bpe.vocab"},
}


@pytest.mark.parametrize("name", PACKED)
def test_a_released_bundle_is_packed_without_its_private_keys(name, out):
    earlier = read_manifest(RELEASED / name)
    write_pack(RELEASED / name, out)
    assert set(snapshot(out)) == {*PACKED[name], "onnxport.json"}
    manifest = (out / "onnxport.json").read_text()
    private = [*earlier.source.samples, *(each.sha256 for each in earlier.source.samples.values()), "four two"]
    assert [word for word in private if word in manifest] == []
    assert onnxport.inspect(out)["contents"] == "pack"


def test_a_pack_runs_where_it_can_and_is_held_to_its_hashes(tmp_path, out):
    picture = RELEASED.parent / "inputs/pictures/0.png"
    assert json.loads(cli("pack", RELEASED / "onnx", "-o", out, "--json").stdout)["files"].keys() == {"model.onnx"}
    ours, theirs = (onnxport.load(each).run(picture).outputs["embedding"] for each in (out, RELEASED / "onnx"))
    np.testing.assert_array_equal(ours, theirs)
    write_pack(RELEASED / "rknn", out)
    with pytest.raises(OnnxportError, match="runs only on the device"):
        onnxport.load(out)
    (out / "model.rknn").write_bytes(b"other")
    assert onnxport.verify(out).verdict == "failed"
    with pytest.raises(OnnxportError, match="Changed or missing"):
        write_pack(out, tmp_path / "again")


def test_a_pack_never_replaces_a_bundle(out):
    before = snapshot(shutil.copytree(RELEASED / "rknn", out))
    for source, cause in ((RELEASED / "onnx", "is not a pack"), (out, "share a folder")):
        with pytest.raises(OnnxportError, match=cause):
            write_pack(source, out)
    assert snapshot(out) == before
