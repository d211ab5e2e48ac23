"""ONNX models that label each pixel by its strongest colour, on pictures of coloured blocks."""

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score

import onnxport
from onnxport import OnnxportError
from support import cli, save

MODELS = {
    "logits": "(float[1,3,32,32] x) => (float[1,3,32,32] y) { y = Neg(n) }",
    "coarse": "(float[1,3,32,32] x) => (float[1,3,16,16] y) { y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x) }",
    "softmax": "(float[1,3,32,32] x) => (float[1,3,32,32] y) { y = Softmax<axis=1>(x) }",
    "argmax": "(float[1,3,32,32] x) => (int64[1,1,32,32] y) { y = ArgMax<axis=1>(x) }",
    "channels last": "(float[1,32,32,3] x) => (float[1,32,32,3] y) { y = Neg(n) }",
    "open": "(float[n,3,h,w] x) => (float[n,3,h,w] y) { y = Neg(n) }",
}
IMAGE = {"to": "onnx", "std": 255, "channel_order": "rgb"}


def model(folder, kind):
    return save(folder / "m.onnx", "g " + MODELS[kind].replace("y = Neg(n)", "n = Neg(x)  y = Neg(n)"))


def blocks(seed):
    labels = np.random.default_rng(seed).integers(0, 3, (2, 4)).repeat(32, 0).repeat(32, 1)
    return (40 + 180 * np.eye(3)[labels]).astype(np.uint8), labels


@pytest.fixture
def labelled(tmp_path):
    """The masks are wrong in one corner, and leave a stripe out."""
    for folder in ("pictures", "masks"):
        (tmp_path / folder).mkdir()
    masks = []
    for seed in range(4):
        picture, mask = blocks(seed)
        mask[: 10 * seed, :50], mask[-3:] = 1, 255
        Image.fromarray(picture).save(tmp_path / f"pictures/{seed}.bmp")
        stored = Image.fromarray(mask.astype(np.uint8))
        if seed % 2:
            stored.putpalette(bytes(range(255, -1, -1)) * 3)
        stored.save(tmp_path / f"masks/{seed}.png")
        masks.append(mask)
    return {"samples": tmp_path / "pictures", "labels": tmp_path / "masks"}, np.array(masks)


@pytest.mark.parametrize("kind", MODELS)
def test_a_mask_has_the_size_of_the_picture(tmp_path, out, kind):
    result = onnxport.export(model(tmp_path, kind), out=out, task="segmentation", **IMAGE)
    assert (result.verdict, result.checks[0].outputs[-1].measure) == ("passed", "label agreement")
    picture, labels = blocks(0)
    assert np.mean(onnxport.load(out).run(picture).mask == labels) > 0.98


@pytest.mark.parametrize("mode", ["letterbox", "letterbox-corner"])
def test_a_letterbox_is_taken_off_the_mask(tmp_path, out, mode):
    options = {"task": "segmentation", "resize": mode, "pad_value": 0, "save_samples": True}
    onnxport.export(model(tmp_path, "coarse"), out=out, **options, **IMAGE)
    picture, labels = blocks(1)
    assert np.mean(onnxport.load(out).run(picture).mask == labels) > 0.97
    assert onnxport.verify(out).verdict == "passed"


@pytest.mark.parametrize("last", ["Sigmoid", "Identity"])
def test_one_channel_is_thresholded_once(tmp_path, out, last):
    text = f"g (float[1,3,32,32] x) => (float[1,1,32,32] y) {{ z = Conv(x, w)  y = {last}(z) }}"
    path = save(tmp_path / "m.onnx", text, w=np.float32([2, -1, -1]).reshape(1, 3, 1, 1))
    onnxport.export(path, out=out, task="segmentation", **IMAGE)
    picture, labels = blocks(0)
    assert np.mean(onnxport.load(out).run(picture).mask == (labels == 0)) > 0.98


@pytest.mark.parametrize(
    ("kind", "task"), [("logits", "tensors"), ("softmax", "segmentation"), ("argmax", "segmentation")]
)
def test_without_the_option_the_interface_stays(tmp_path, out, kind, task):
    result = onnxport.export(model(tmp_path, kind), to="onnx", out=out)
    assert (result.task, result.outputs[0].postprocess, result.inputs[0].preprocess) == (task, [], [])
    assert any("add --task segmentation" in line for line in result.advice) == (task == "tensors")
    mask = onnxport.load(out, mean=0, std=1).run(blocks(0)[0]).mask
    assert mask is None if task == "tensors" else np.mean(mask == blocks(0)[1]) > 0.98


def test_miou_is_scikit_learns(tmp_path, out, labelled):
    data, masks = labelled
    (tmp_path / "classes.txt").write_text("red\ngreen\nblue\n")
    exported = onnxport.export(model(tmp_path, "open"), out=out, classes=tmp_path / "classes.txt", **data, **IMAGE)
    result = onnxport.evaluate(out, **data)
    true, predicted = masks[masks != 255], np.array([blocks(seed)[1] for seed in range(4)])[masks != 255]
    expected = jaccard_score(true, predicted, average=None)
    assert (result.metric, result.samples, result.warnings) == ("miou", 4, [])
    assert result.value == exported.accuracy.source == exported.accuracy.bundle == pytest.approx(expected.mean())
    assert result.metrics.pixel_accuracy == pytest.approx(accuracy_score(true, predicted))
    assert result.metrics.classes[0].name == ["red", "green", "blue"][expected.argmin()]
    assert "The worst samples" in cli("eval", out, "--samples", data["samples"], "--labels", data["labels"]).stdout


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("0.png", np.full((64, 128), 3), "0.png has the value 3, and the model has 3 classes"),
        ("0.png", np.zeros((32, 32)), "0.png is 32x32, and 0.bmp is 64x128"),
        ("0.png", blocks(0)[0], r"0.png has the colour \(40, 40, 220\)"),
        ("9.png", np.zeros((64, 128)), "9.png: no sample is called '9'"),
    ],
)
def test_a_wrong_mask_is_named(tmp_path, out, labelled, name, mask, message):
    Image.fromarray(mask.astype(np.uint8)).save(tmp_path / "masks" / name)
    with pytest.raises(OnnxportError, match=message):
        onnxport.export(model(tmp_path, "logits"), out=out, task="segmentation", **labelled[0], **IMAGE)


def test_a_small_class_that_is_lost_fails_a_threshold_that_the_pixels_meet(tmp_path):
    text = "g (float[1,3,64,64] x) => (float[1,3,64,64] y) { y = Mul(x, k) }"
    gains = {"a.onnx": [1, 1, 1], "b.onnx": [1, 1, 0.1]}
    models = [save(tmp_path / name, text, k=np.float32(k).reshape(3, 1, 1)) for name, k in gains.items()]
    labels = np.random.default_rng(0).integers(0, 2, (6, 64, 64))
    labels[:, :4, :5] = 2
    np.save(tmp_path / "x.npy", (40 + 180 * np.eye(3)[labels]).astype(np.uint8))
    result = onnxport.verify(*models, precision="int8", task="segmentation", std=255, samples=tmp_path / "x.npy")
    assert (result.verdict, result.checks[0].outputs[-1].agreement > 0.99) == ("failed", True)
    assert "class 2 keeps only 0%" in result.reason


@pytest.mark.parametrize(("lost", "verdict"), [(2, "passed"), (60, "failed")])
def test_a_background_that_covers_most_pixels_does_not_hide_a_shrunken_mask(tmp_path, lost, verdict):
    text = "g (float[1,3,64,64] x) => (float[1,3,64,64] y) { y = Mul(x, k) }"
    gain = np.ones((3, 64, 64), np.float32)
    gain[1, 0, :lost] = 0.1
    models = [save(tmp_path / name, text, k=k) for name, k in (("a.onnx", np.float32(1)), ("b.onnx", gain))]
    labels = np.zeros((40, 64, 64), int)
    labels[:, :3] = 1
    np.save(
        tmp_path / "x.npy", (40 + 180 * np.eye(3)[labels] + np.arange(40)[:, None, None, None] / 2).astype(np.uint8)
    )
    result = onnxport.verify(*models, precision="int8", task="segmentation", std=255, samples=tmp_path / "x.npy")
    assert (result.verdict, result.checks[0].outputs[-1].agreement_interval[0] > 0.96) == (verdict, True), result.reason


def test_a_crop_is_refused(tmp_path, out):
    with pytest.raises(OnnxportError, match="without labels"):
        onnxport.export(model(tmp_path, "logits"), out=out, task="segmentation", resize="center-crop", **IMAGE)


def test_white_is_class_one_only_where_no_other_class_can_be_meant(tmp_path, out):
    for name in ("pictures", "masks"):
        (tmp_path / name).mkdir()
    for seed, mode in enumerate(["L", "1", "RGB"]):
        picture, labels = blocks(seed)
        Image.fromarray(picture).save(tmp_path / f"pictures/{seed}.png")
        Image.fromarray(labels == 0).convert(mode).save(tmp_path / f"masks/{seed}.png")
    options = {"task": "segmentation", "samples": tmp_path / "pictures", "labels": tmp_path / "masks", **IMAGE}
    with pytest.raises(OnnxportError, match="black and white, and the model has 3 classes"):
        onnxport.export(model(tmp_path, "logits"), out=out, **options)
    text = "g (float[1,3,32,32] x) => (float[1,1,32,32] y) { y = Conv(x, w) }"
    red = save(tmp_path / "red.onnx", text, w=np.float32([2, -1, -1]).reshape(1, 3, 1, 1))
    assert onnxport.export(red, out=out, **options).accuracy.bundle > 0.95
