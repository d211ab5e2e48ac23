"""Pictures need a stated preparation, and with labels a clearly better one is named."""

import json
import shlex

import numpy as np
import pytest
from PIL import Image

import onnxport
from onnxport import OnnxportError
from support import EXAMPLE, cli, run_onnx, save, sweep_except, weights
from trained import write_classes


def remedy(sentences):
    """The options that the sentence about the preparation names."""
    found = [
        each.partition(" with: ")[2].partition("\n")[0]
        for each in sentences
        if "preprocessing is probably wrong" in each
    ]
    words = shlex.split("".join(found))
    return {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}


@pytest.mark.parametrize("given", [{"mean": 0, "std": 1}, {"std": 255}, {"mean": 127.5, "std": 127.5}])
def test_the_named_options_mend_the_scale_and_the_order(scene_classifier, out, given):
    data = {"samples": scene_classifier.folder, "labels": scene_classifier.folder}
    wrong = onnxport.export(scene_classifier.model, to="onnx", out=out, **given, **data)
    assert (wrong.verdict, wrong.accuracy.source == wrong.accuracy.bundle < 0.4) == ("inconclusive", True)
    assert remedy(onnxport.evaluate(out, **data).warnings[1:]) == remedy([wrong.reason])
    mended = onnxport.export(scene_classifier.model, to="onnx", out=out, **given | remedy([wrong.reason]), **data)
    assert (mended.verdict, mended.accuracy.source) == ("passed", 1)


def test_a_mistake_that_costs_a_few_points_is_found_and_the_right_preparation_passes(tmp_path, out):
    """The model says whether a picture is brighter than mid-grey. ImageNet's mean moves that line a little."""
    text = "g (float[1,3,4,4] x) => (float[1,2] y) { m = GlobalAveragePool(x)  f = Flatten(m)  y = MatMul(f, w) }"
    model = save(tmp_path / "m.onnx", text, w=np.float32([[-1, 1]] * 3))
    levels = np.arange(60, 196)
    labels = (levels > 127) ^ (levels % 20 == 0)  # A few are wrong, as in any real set.
    write_classes(tmp_path / "set", [np.full((4, 4, 3), level, np.uint8) for level in levels], labels * 1, ["0", "1"])
    data = {"samples": tmp_path / "set", "labels": tmp_path / "set", "task": "classification"}
    wrong = onnxport.export(model, to="onnx", out=out, mean="123.675,116.28,103.53", std=58, **data)
    assert (wrong.verdict, remedy([wrong.reason])) == ("inconclusive", {"mean": "127.5", "std": "127.5"})
    assert wrong.accuracy.source > 0.85
    assert onnxport.export(model, to="onnx", out=out, mean=127.5, std=128, **data).verdict == "passed"


@pytest.mark.parametrize(
    ("purpose", "options"), [("calibrate", {"precision": "int8"}), ("measure the accuracy", {"labels": ""})]
)
@pytest.mark.parametrize("stated", [{}, {"resize": "center-crop"}])
def test_pictures_do_not_calibrate_and_are_not_scored_on_a_guess(scene_classifier, out, purpose, options, stated):
    options = {name: value or scene_classifier.folder for name, value in options.items()}
    with pytest.raises(OnnxportError, match=f"(?s)To {purpose} on pictures.*--mean 0 --std 1"):
        onnxport.export(scene_classifier.model, to="onnx", out=out, samples=scene_classifier.folder, **options | stated)
    assert not out.exists()


@pytest.mark.parametrize("stated", sweep_except([{}, {"channel_order": "bgr"}], {}))
def test_run_and_eval_ask_for_what_the_bundle_lacks_and_take_it(scene_classifier, out, stated):
    folder, picture = scene_classifier.folder, next(scene_classifier.folder.rglob("*.png"))
    onnxport.export(scene_classifier.model, to="onnx", out=out, samples=folder, **stated)
    right = ["--mean", "127.5", "--std", "127.5", "--channel-order", "bgr", "--json"]
    for command in (["run", out, picture], ["eval", out, "--samples", folder, "--labels", folder]):
        asked = cli(*command)
        assert (asked.returncode, "--mean 0 --std 1" in asked.stderr) == (2, True)
    assert json.loads(cli(*command, *right).stdout)["value"] == 1
    (scores,) = json.loads(cli("run", out, picture, *right).stdout)["results"][0]["outputs"].values()
    pixels = np.asarray(Image.open(picture), np.float32)[..., ::-1].transpose(2, 0, 1)[None]
    np.testing.assert_allclose(scores["values"], run_onnx(scene_classifier.model, pixels / 127.5 - 1)[0][0], atol=1e-4)
    with pytest.raises(OnnxportError, match="To run the model on pictures"):
        onnxport.load(out).run(np.asarray(Image.open(picture)))


def test_a_mask_has_the_pictures_size_and_the_normalisation_given_to_run(tmp_path, out):
    text = "g (float[1,3,8,8] x) => (float[1,4,8,8] y) { y = Conv(x, w) }"
    model, scale = save(tmp_path / "m.onnx", text, w=weights(4, 3, 1, 1)), {"mean": [90, 120, 150], "std": 60}
    picture = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    onnxport.export(model, to="onnx", out=out, task="segmentation")
    assert "--mean 0 --std 1" in cli("code", out, "--language", "python", "-o", tmp_path / "program").stderr
    later = onnxport.load(out, **scale).run(picture).mask
    onnxport.export(model, to="onnx", out=out, task="segmentation", **scale)
    np.testing.assert_array_equal(later, onnxport.load(out).run(picture).mask)
    with pytest.raises(OnnxportError, match="has its own preprocessing"):
        onnxport.load(out, **scale)


def test_inspect_says_when_the_mean_and_std_are_needed():
    assert "--mean and --std" in cli("inspect", EXAMPLE).stdout


def test_a_mean_and_std_on_the_wrong_scale_are_inconclusive(out):
    result = onnxport.export(EXAMPLE, to="onnx", out=out, mean=0.5, std=0.5)
    assert (result.verdict, "multiply them by 255" in result.reason) == ("inconclusive", True)


@pytest.mark.sweep
def test_a_forgotten_normalisation_of_a_face_model_is_found(data, out):
    model, faces = data / "models/mobilefacenet.onnx", {"samples": data / "faces", "labels": data / "faces"}
    result = onnxport.export(model, to="onnx", out=out, task="embedding", mean=0, std=1, **faces)
    assert (result.verdict, remedy([result.reason]).keys()) == ("inconclusive", {"mean", "std"}), result.reason


def test_the_named_option_mends_the_resize(tmp_path, out):
    """The model tells red from blue, and a wide red margin outweighs the middle."""
    text = "g (float[1,3,8,8] x) => (float[1,2] y) { m = GlobalAveragePool(x)  f = Flatten(m)  y = MatMul(f, w) }"
    model = save(tmp_path / "m.onnx", text, w=np.float32([[1, 0], [0, 0], [0, 1]]))
    labels, colours = np.arange(12) % 2, np.uint8([[200, 0, 0], [0, 0, 200]])
    pictures = [np.full((10, 40, 3), colours[0]) for _ in labels]
    for picture, label in zip(pictures, labels, strict=True):
        picture[:, 15:25] = colours[label]
    write_classes(tmp_path / "set", pictures, labels, ["0", "1"])
    data = {"samples": tmp_path / "set", "labels": tmp_path / "set", "std": 255, "channel_order": "rgb"}
    better = remedy([onnxport.export(model, to="onnx", out=out, **data).reason])
    assert better == {"resize": "center-crop"}
    assert onnxport.export(model, to="onnx", out=out, **data | better).accuracy.source == 1


def test_labels_of_another_model_get_no_options(digit_classifier, tmp_path, out):
    shuffled = np.random.default_rng(0).permutation(digit_classifier.labels)
    (tmp_path / "labels.csv").write_text("".join(map("{},{}\n".format, digit_classifier.files, shuffled)))
    data = {"samples": digit_classifier.folder, "labels": tmp_path / "labels.csv"}
    result = onnxport.export(digit_classifier.model, to="onnx", out=out, std=255, **data)
    assert (result.verdict, remedy([result.reason])) == ("inconclusive", {})
