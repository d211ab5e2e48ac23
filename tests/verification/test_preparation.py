"""A source near chance gets a warning, and the options that it names do better."""

import shlex

import numpy as np
import pytest

import onnxport
from support import save
from trained import write_classes


def remedy(warnings):
    (warning,) = [each for each in warnings if "near chance" in each]
    words = shlex.split(warning.partition(" with: ")[2])
    return {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}


@pytest.mark.parametrize("given", [{}, {"std": 255}, {"mean": 127.5, "std": 127.5}])
def test_the_named_options_mend_the_scale_and_the_order(scene_classifier, out, given):
    data = {"samples": scene_classifier.folder, "labels": scene_classifier.folder}
    wrong = onnxport.export(scene_classifier.model, to="onnx", out=out, **given, **data)
    assert wrong.accuracy.source == wrong.accuracy.bundle < 0.4
    assert remedy(onnxport.evaluate(out, **data).warnings) == remedy(wrong.warnings)
    mended = onnxport.export(scene_classifier.model, to="onnx", out=out, **given | remedy(wrong.warnings), **data)
    assert mended.accuracy.source == 1
    assert not any("near chance" in warning for warning in mended.warnings)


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
    better = remedy(onnxport.export(model, to="onnx", out=out, **data).warnings)
    assert better == {"resize": "center-crop"}
    assert onnxport.export(model, to="onnx", out=out, **data | better).accuracy.source == 1


def test_labels_of_another_model_get_no_options(digit_classifier, tmp_path, out):
    shuffled = np.random.default_rng(0).permutation(digit_classifier.labels)
    (tmp_path / "labels.csv").write_text("".join(map("{},{}\n".format, digit_classifier.files, shuffled)))
    data = {"samples": digit_classifier.folder, "labels": tmp_path / "labels.csv"}
    result = onnxport.export(digit_classifier.model, to="onnx", out=out, std=255, **data)
    assert remedy(result.warnings) == {}
