import shutil

import numpy as np
import pytest
from PIL import Image

import onnxport
from detectors import COLOURS, square_detector, write_squares
from onnxport import OnnxportError
from onnxport.data.datasets import DataYaml
from onnxport.data.listing import visible_files
from onnxport.recipes import run_recipe
from trained import DIGITS

TRAIN, VAL = [f"{n}.png" for n in range(6)], [f"{n}.png" for n in range(6, 10)]
SPLITS = "train: images/train\nval: images/val\n"
DETECT = {"to": "onnx", "task": "detection"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return square_detector(tmp_path_factory.mktemp("detector") / "squares.onnx")


@pytest.fixture(scope="module")
def detector(model):
    return onnxport.export(model, out=model.with_name("out"), **DETECT).path


@pytest.fixture
def data_yaml(tmp_path):
    """The labels of `train` are wrong, so a figure shows whether they were scored."""
    root = tmp_path / "set"
    write_squares(root, 10)
    for name in TRAIN:
        (root / "labels" / name).with_suffix(".txt").write_text("0 0.5 0.5 1 1")
    for file in [*root.glob("*/*")]:
        split = file.parent / ("train" if f"{file.stem}.png" in TRAIN else "val")
        split.mkdir(exist_ok=True)
        file.rename(split / file.name)
    (root / "data.yaml").write_text(f"{SPLITS}names: {COLOURS}\n")
    return root / "data.yaml"


@pytest.mark.parametrize(
    "text",
    [
        SPLITS,
        f"path: .\n{SPLITS}test:\n",
        f"path: set\n{SPLITS}",
        f"path: /content/moved\n{SPLITS}",
        "path: images\ntrain: train\nvalidation: val\n",
        "train: ../images/train\nval: ../images/val\n",
        "train: [images\\train]\nval:\n  - images/val\n",
        "train: train.txt\nval: val.txt\n",
    ],
)
def test_the_splits_are_found_however_they_are_written(data_yaml, text, monkeypatch):
    monkeypatch.chdir(data_yaml.parent.parent)
    for split, names in (("train", TRAIN), ("val", VAL)):
        data_yaml.with_name(f"{split}.txt").write_text("".join(f"./images/{split}/{name}\n" for name in names))
    np.save(data_yaml.parent / "images/val/6.npy", np.zeros(3))
    data_yaml.write_text(text)
    found = DataYaml.read(data_yaml)
    assert [file.name for file in found.train_pictures()] == TRAIN
    assert [file.name for file in found.test_pictures()[0]] == VAL


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images/train", "has no `val`"),
        ("train: images/val\nval: images/val", "every picture of `val` is also in `train`"),
        ("val: {a: b}", "not a path"),
        ("val: labels/val", "holds no pictures"),
        ("- a", "does not describe a data set"),
        ("val: gone\ndownload: open('ran', 'w')", "was not found"),
        (f"path: .\n{SPLITS}", "could be"),
    ],
)
def test_a_data_set_without_a_clear_test_is_refused(detector, data_yaml, tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images/val").mkdir(parents=True)
    data_yaml.write_text(text)
    with pytest.raises(OnnxportError, match=message):
        onnxport.evaluate(detector, samples=data_yaml)
    assert not (tmp_path / "ran").exists()


def test_train_calibrates_and_val_tests(model, data_yaml, out):
    shutil.copy(data_yaml.parent / "images/train/0.png", data_yaml.parent / "images/val/copy.png")
    result = onnxport.export(model, out=out, samples=data_yaml, precision="int8", max_drop=0.7, **DETECT)
    assert (result.verdict, result.accuracy.drop < 0.2) == ("passed", True), result.reason
    assert result.budget.calibration_samples == list(result.source.calibration) == TRAIN
    assert (list(result.source.samples), result.accuracy.samples) == (VAL, 4)
    assert (result.outputs[0].classes, result.accuracy.source > 0.9) == (COLOURS, True)
    assert onnxport.evaluate(out, samples=data_yaml).value == result.accuracy.bundle
    assert onnxport.verify(model, out, samples=data_yaml).checks[0].samples == VAL


def test_eval_scores_no_picture_of_train(detector, data_yaml):
    root = data_yaml.parent
    expected = onnxport.evaluate(detector, samples=root / "images/val", labels=root / "labels")
    for options in ({"samples": data_yaml}, {"samples": root / "images", "labels": data_yaml}):
        result = onnxport.evaluate(detector, **options)
        assert (result.value, result.samples) == (expected.value, 4)
    shutil.rmtree(root / "images/train")
    assert {each.name for each in onnxport.evaluate(detector, samples=data_yaml).metrics.classes} <= set(COLOURS)
    with pytest.raises(OnnxportError, match="cannot be mixed"):
        onnxport.evaluate(detector, samples=[data_yaml, root / "images/val"])


def test_a_model_for_another_task_uses_only_the_pictures(model, data_yaml, out):
    result = onnxport.export(model, to="onnx", out=out, samples=data_yaml)
    assert (result.verdict, result.accuracy, list(result.source.samples)) == ("passed", None, VAL)
    with pytest.raises(OnnxportError, match=r"are boxes.*task.* tensors"):
        onnxport.export(model, to="onnx", out=out, samples=data_yaml, precision="int8", max_drop=0.1)


def test_a_recipe_notices_each_part_of_a_data_set(model, data_yaml):
    root, recipe = data_yaml.parent, data_yaml.with_name("onnxport.toml")
    keys = 'to = "onnx"\nout = "out"\ntask = "detection"\nrecipe = "int8"\nmax_drop = 0.7\nsamples = "data.yaml"'
    recipe.write_text(f'[[export]]\nsource = "{model}"\n{keys}')

    def reason():
        return run_recipe(recipe, force=False)[0].built_because

    assert [reason(), reason()] == ["there is no bundle yet", None]
    (root / "images/train/0.png").unlink()
    assert reason() == "the calibration samples changed"
    (root / "labels/val/6.txt").write_text((root / "labels/val/6.txt").read_text().splitlines()[0])
    assert reason() == "the labels changed"


@pytest.fixture
def digit_splits(digit_classifier, tmp_path):
    """The first 40 digits are in valid/, and the next 30 in train/."""
    for index, file in enumerate(digit_classifier.files[:70]):
        folder = tmp_path / "digits" / ("valid" if index < 40 else "train") / file.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    return tmp_path / "digits"


def test_split_folders_are_not_classes(digit_classifier, digit_splits, out):
    right = digit_classifier.scores.argmax(1) == digit_classifier.labels
    data = {"samples": digit_splits, "labels": digit_splits}
    options = {"std": 255, "classes": digit_classifier.classes, "precision": "int8", "max_drop": 0.1}
    result = onnxport.export(digit_classifier.model, to="onnx", out=out, **options, **data)
    assert (result.accuracy.samples, len(result.budget.calibration_samples)) == (40, 30)
    assert result.accuracy.source == pytest.approx(right[:40].mean())
    whole = onnxport.evaluate(out, **data)
    assert (whole.samples, "with train/" in whole.warnings[0]) == (70, True)
    shutil.copytree(digit_splits / "valid/one", digit_splits / "one")
    with pytest.raises(OnnxportError, match="train and valid could be splits or labels"):
        onnxport.evaluate(out, **data)


def test_split_folders_are_not_identities(digit_classifier, digit_splits, out):
    onnxport.export(digit_classifier.model, to="onnx", out=out, std=255, outputs="hidden", task="embedding")
    result = onnxport.evaluate(out, samples=digit_splits, labels=digit_splits)
    plain = onnxport.evaluate(out, samples=digit_classifier.files[:70], labels=digit_classifier.folder)
    assert (result.value, {each.name for each in result.metrics.classes}) == (plain.value, set(DIGITS))


def test_train_among_other_classes_is_a_class_and_may_be_a_link(digit_classifier, tmp_path, out):
    (tmp_path / "names.txt").write_text("\n".join(["train", *DIGITS[1:]]))
    onnxport.export(digit_classifier.model, to="onnx", out=out, std=255, classes=tmp_path / "names.txt")
    shutil.copytree(digit_classifier.folder / "one", tmp_path / "s/one")
    (tmp_path / "s/train").symlink_to(digit_classifier.folder / "zero")
    result = onnxport.evaluate(out, samples=tmp_path / "s", labels=tmp_path / "s")
    counts = {each.name: each.samples for each in result.metrics.classes}
    assert counts == {"train": (digit_classifier.labels == 0).sum(), "one": (digit_classifier.labels == 1).sum()}


def test_links_are_followed_without_looping(tmp_path):
    for name in ("s/real/1.png", "elsewhere/2.png", "outside.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1)).save(tmp_path / name)
    links = {"s/linked": "elsewhere", "s/alias": "s/real", "s/up": ".", "elsewhere/back": "s", "s/real/self": "s/real"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert visible_files(tmp_path / "s") == [tmp_path / "s/linked/2.png", tmp_path / "s/real/1.png"]
