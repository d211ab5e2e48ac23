"""Each route, from a bundle to a result that is held against the source."""

import gc
import json
import tempfile

import numpy as np
import pytest
import skimage.data
import soundfile
from PIL import Image

import onnxport
from examples.make_lidar import random_backbone, save_checkpoint
from onnxport import OnnxportError
from onnxport.data.points import generate_scene
from onnxport.inference.results import run_inputs
from onnxport.recipes import run_recipe
from onnxport.sources.torchvision_ops import prepare_torchvision
from support import EXAMPLE, ROOT, cli, relative_l2, run_onnx, save, snapshot, weights

FACE = {"mean": 127.5, "std": 128, "channel_order": "bgr"}
PIXELS = skimage.data.astronaut()[40:168:4, 160:288:4]
SPOKEN = "four two seven one"


def embedding_of(rgb):
    return run_onnx(EXAMPLE, ((rgb[None, ..., ::-1] - 127.5) / 128).transpose(0, 3, 1, 2).astype(np.float32))[0]


def run(bundle, given, out=None):
    """What --json prints."""
    return json.loads(json.dumps(run_inputs(bundle, [given], out).json, allow_nan=False))


@pytest.fixture(scope="module")
def face(tmp_path_factory):
    return onnxport.export(EXAMPLE, to="onnx", out=tmp_path_factory.mktemp("face"), **FACE).path


def test_an_rknn_bundle_gives_embeddings_from_the_onnx_beside_it(tmp_path, out):
    bundle = onnxport.export(EXAMPLE, to="rknn", chip="rk3588", out=tmp_path / "rknn", cut_l2_norm=True, **FACE).path
    pictures = {"a/face.png": PIXELS, "b/face.png": PIXELS[::-1]}
    for name, pixels in pictures.items():
        (tmp_path / name).parent.mkdir()
        Image.fromarray(pixels).save(tmp_path / name)
    done = cli("run", bundle, tmp_path / "a", tmp_path / "b/face.png", "-o", out)
    assert "model.onnx ran in place of model.rknn" in done.stdout
    first, second = map(embedding_of, pictures.values())
    assert f"similarity to the first {(first @ second.T).item():.4g}" in done.stdout
    assert relative_l2(np.load(out / "face.embedding.npy"), first) < 1e-5
    assert relative_l2(np.load(out / "face.embedding.2.npy"), second) < 1e-5


@pytest.mark.parametrize("options", [{"to": "onnx"}, {"to": "kneron", "chip": "kl720", "bake_normalization": True}])
def test_load_takes_pixels_and_files(options, tmp_path, out):
    Image.fromarray(PIXELS).save(tmp_path / "face.png")
    with onnxport.load(onnxport.export(EXAMPLE, out=out, cut_l2_norm=True, **FACE, **options).path) as bundle:
        for given in (PIXELS, PIXELS[None], tmp_path / "face.png", Image.open(tmp_path / "face.png")):
            assert relative_l2(bundle.run(given).outputs["embedding"], embedding_of(PIXELS)) < 1e-5
        assert not bundle.warnings
    with pytest.raises(OnnxportError, match="closed"):
        bundle.run(PIXELS)


def test_class_scores_of_a_model_with_two_inputs(tmp_path, out):
    text = "m (float[1,4] x, float[1,9] b) => (float[1,9] p) { y = Gemm(x, w, b)  p = Softmax(y) }"
    model, x, b = save(tmp_path / "m.onnx", text, w=weights(4, 9)), weights(1, 4), weights(1, 9)
    onnxport.export(model, to="onnx", out=out)
    (expected,) = run_onnx(model, x, b)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "b.npy", b)
    (tmp_path / "list.txt").write_text("x.npy b.npy\n")
    (result,) = run(out, tmp_path / "list.txt")["results"]
    assert [each["label"] for each in result["outputs"]["p"]["top"]] == np.argsort(-expected[0])[:5].tolist()
    bundle = onnxport.load(out)
    assert np.allclose(bundle.run({"x": x[0].astype(float), "b": b}).outputs["p"], expected)
    with pytest.raises(OnnxportError, match="takes x, b"):
        bundle.run(x)


def test_a_point_cloud_gives_a_birds_eye_map(tmp_path, out):
    checkpoint = save_checkpoint(tmp_path / "lidar.pth", random_backbone(widths=(16, 16, 16, 16, 16)))
    grid = {"point_range": "0,-6.4,-3,25.6,6.4,1", "voxel_size": "0.1,0.1,0.1"}
    sparse, standard = (onnxport.export(checkpoint, to=to, out=tmp_path / to, **grid) for to in ("libspconv", "onnx"))
    cloud = generate_scene(sparse.inputs[0].preprocess[0], 5).astype(np.float32)
    cloud = cloud[cloud[:, 0] < 6]
    cloud.tofile(tmp_path / "frame.bin")
    array, picture = run(sparse.path, tmp_path / "frame.bin", out)["results"][0]["files"]
    (expected,) = onnxport.load(standard.path).run(cloud).outputs.values()
    assert relative_l2(np.load(array), expected) < 1e-2
    lit = np.asarray(Image.open(picture)).max(2) > 40
    assert (lit.shape, lit[:, :8].any(), lit[:, 12:].any()) == ((16, 32), True, False)


def test_a_recording_gives_its_transcript(tmp_path, out):
    model, clip = ROOT / "examples/digits.nemo", ROOT / "examples/digits.flac"
    bundle = onnxport.export(model, to="sherpa-onnx", out=tmp_path / "digits", verify=False).path
    summary = run(bundle, clip, out)
    assert summary["results"][0]["text"] == SPOKEN
    assert (out / "digits.transcript.txt").read_text() == SPOKEN + "\n"
    assert "unchecked" in summary["warnings"][0]
    with onnxport.load(bundle) as loaded:
        assert loaded.run(soundfile.read(clip)[0]).text == SPOKEN
        with pytest.raises(OnnxportError, match="mono audio"):
            loaded.run(np.zeros(16000, np.int16))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("mode", "head", "options", "least"),
    [
        ("whole", "CONFIG", {"to": "kneron", "chip": "kl720", "bake_normalization": True}, 0.999),
        pytest.param("whole", "ONE_CHANNEL", {}, 0.999, marks=pytest.mark.sweep),
        ("whole", "CONFIG", {"dynamic": "height,width"}, 0.999),
        ("slide", "CONFIG", {}, 0.999),
        pytest.param("slide", "CONFIG", {"output": "labels"}, 0.8, marks=pytest.mark.sweep),
    ],
)
def test_masks_are_those_of_mmsegmentation(mode, head, options, least, tmp_path, out):
    prepare_torchvision()
    import torch
    from mmseg.structures import SegDataSample

    from tests.sources.mmseg import test_segmentors as real

    test = "mode='slide', crop_size=(64, 96), stride=(48, 40)" if mode == "slide" else "mode='whole'"
    keeps_ratio = mode == "slide" or "dynamic" in options
    config = getattr(real, head).replace("mode='whole'", test).replace("keep_ratio=False", f"keep_ratio={keeps_ratio}")
    segmentor = real.train(config, tmp_path / "model.pth")
    bundle = real.export(tmp_path / "model.pth", tmp_path / "bundle", save_samples=True, **options).path
    assert onnxport.verify(bundle).verdict == "passed"

    photo, size = skimage.data.astronaut()[:300, :210], (160, 112) if keeps_ratio else (128, 160)
    bgr = torch.from_numpy(photo[..., ::-1].transpose(2, 0, 1).copy())[None].float()
    resized = torch.nn.functional.interpolate(bgr, size, mode="bilinear").round()[0]
    sample = SegDataSample(metainfo={"ori_shape": photo.shape[:2], "img_shape": size})
    with torch.no_grad():
        expected = segmentor.test_step({"inputs": [resized], "data_samples": [sample]})[0].pred_sem_seg.data[0].numpy()
    assert len(np.unique(expected)) > 1

    Image.fromarray(photo).save(tmp_path / "street.png")
    (result,) = run(bundle, tmp_path / "street.png", out)["results"]
    mask = np.asarray(Image.open(out / "street.mask.png"))
    assert np.mean(mask == expected) > least
    if head == "CONFIG":
        assert result["mask"]["classes"][0]["name"] == real.CLASSES[np.bincount(mask.ravel()).argmax()]
        blend = (photo + np.array(real.PALETTE)[mask]) / 2
        assert np.abs(np.asarray(Image.open(out / "street.overlay.png")) - blend).max() <= 1
    assert onnxport.load(bundle).run(photo[:4:2]).mask.shape == (2, photo.shape[1])


@pytest.mark.filterwarnings("ignore")
def test_a_recipe_skips_a_checkpoint_but_no_python_source(tmp_path):
    from tests.sources.mmseg import test_segmentors as real

    real.train(real.CONFIG, tmp_path / "model.pth")
    (tmp_path / "net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(4, 3)\n")
    (tmp_path / "onnxport.toml").write_text(
        '[defaults]\nto = "onnx"\n[[export]]\nsource = "model.pth"\nout = "masks"\n'
        '[[export]]\nsource = "net.py:build"\nshape = [1, 4]\nout = "scores"'
    )
    for statuses in (["passed", "passed"], ["unchanged", "passed"]):
        rows = run_recipe(tmp_path, force=False)
        assert [row.status for row in rows] == statuses, rows
    assert onnxport.load(tmp_path / "scores").run(weights(4)).outputs.popitem()[1].shape == (1, 3)


def test_bad_input_gets_a_message(face, faces, tmp_path):
    (tmp_path / "notes.png").write_text("words")
    before = snapshot(tmp_path)
    for arguments, message in (
        ([face, "absent.png"], "absent.png does not exist"),
        ([face, "notes.png"], "cannot be read as an image"),
        ([face / "model.onnx", faces], "Name its folder"),
        ([face, ".", "-o", "results"], "among the inputs"),
    ):
        done = cli("run", *arguments, cwd=tmp_path)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert snapshot(tmp_path) == before
    bundle = onnxport.load(face)
    for given, message in ((PIXELS / 255, "uint8"), (faces, "run_all"), (None, "takes a picture")):
        with pytest.raises(OnnxportError, match=message):
            bundle.run(given)
    assert len(list(bundle.run_all(faces))) == 6


def test_a_dropped_bundle_leaves_nothing_and_a_changed_one_says_so(tmp_path, out, monkeypatch):
    onnxport.export(EXAMPLE, to="onnx", out=out)
    (out / "report.html").unlink()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    assert "report.html" in onnxport.load(out).warnings[0]
    gc.collect()
    assert not list((tmp_path / "tmp").iterdir())


def test_run_replaces_only_what_it_wrote_itself(face, tmp_path, out):
    picture, result = tmp_path / "face.png", out / "face.embedding.npy"
    for pixels in (PIXELS, PIXELS[::-1]):
        Image.fromarray(pixels).save(picture)
        run(face, picture, out)
        assert relative_l2(np.load(result), embedding_of(pixels)) < 1e-5
    (own := tmp_path / "own").mkdir()
    for folder in (out, own):
        (folder / result.name).write_bytes(b"the user's own")
        before = snapshot(folder)
        with pytest.raises(OnnxportError, match=r"face.embedding.npy exists, .* not replaced"):
            run(face, picture, folder)
        assert snapshot(folder) == before
        (folder / result.name).rename(folder / "kept")
        assert run(face, picture, folder)["results"][0]["files"] == [str(folder / result.name)]


def test_a_run_that_fails_while_writing_keeps_the_earlier_result(face, tmp_path, out, monkeypatch):
    def write_half(path, array):
        path.write_bytes(b"half")
        raise OSError("full")

    Image.fromarray(PIXELS).save(picture := tmp_path / "face.png")
    run(face, picture, out)
    before = snapshot(out)
    with monkeypatch.context() as patch:
        patch.setattr("onnxport.inference.results.write_npy", write_half)
        with pytest.raises(OSError, match="full"):
            run(face, picture, out)
    assert snapshot(out) == before
    assert run(face, picture, out)["results"][0]["files"]
