import json
import shutil

import numpy as np
import pytest
from sklearn import metrics

import onnxport
from onnxport import OnnxportError
from support import cli
from trained import DIGITS


@pytest.fixture(scope="module")
def bundle(digit_classifier, tmp_path_factory):
    options = {"std": 255, "classes": digit_classifier.classes}
    return onnxport.export(digit_classifier.model, to="onnx", out=tmp_path_factory.mktemp("bundle"), **options).path


def test_eval_gives_scikit_learns_figures(digit_classifier, bundle):
    labels, scores, folder = digit_classifier.labels, digit_classifier.scores, digit_classifier.folder
    done = cli("eval", bundle, "--samples", folder, "--labels", folder, "--json")
    result, predicted = json.loads(done.stdout), scores.argmax(1)
    assert [result[key] for key in ("task", "metric", "samples", "warnings")] == ["classification", "top1", 240, []]
    assert result["runtime"].startswith("onnxruntime")
    assert 0.7 < result["value"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    figures = result["metrics"]
    assert figures["top5"] == pytest.approx(metrics.top_k_accuracy_score(labels, scores, k=5))
    assert figures["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, predicted))
    assert figures["confusion"] == {"classes": DIGITS, "counts": metrics.confusion_matrix(labels, predicted).tolist()}
    assert figures["classes"][0]["value"] == pytest.approx(metrics.recall_score(labels, predicted, average=None).min())
    worst = np.argmax(np.log(scores.max(1) / scores[np.arange(240), labels]))
    assert figures["worst_samples"][0]["sample"] == digit_classifier.files[worst].relative_to(folder).as_posix()

    said = cli("eval", bundle, "--samples", folder, "--labels", folder).stdout
    for text in (f"top-1 accuracy {result['value']:.4f}", "Confusion matrix", figures["worst_samples"][0]["sample"]):
        assert text in said


def test_run_names_the_class(digit_classifier, bundle):
    name = DIGITS[digit_classifier.scores[0].argmax()]
    assert f"class: {name}\n" in cli("run", bundle, digit_classifier.files[0]).stdout


@pytest.fixture
def five(digit_classifier, tmp_path):
    """Five pictures that the model gets right, and their classes."""
    (tmp_path / "five").mkdir()
    right = np.flatnonzero(digit_classifier.scores.argmax(1) == digit_classifier.labels)[:5]
    for number, index in enumerate(right):
        shutil.copy(digit_classifier.files[index], tmp_path / f"five/{number}.png")
    return tmp_path / "five", digit_classifier.labels[right]


@pytest.mark.parametrize(
    ("head", "row", "encoding"),
    [
        ("", "{n}.png,{name}\n", "utf-8"),
        ("file,class\r\n", "{n}.png,{label}\r\n", "utf-8-sig"),
        ("My labels\n\nDatei;Klasse\n", '"{n}.PNG"; {upper} ;\n;;\n', "utf-16"),
        ("label\timage\n", "{name}\tfive\\{n}.png\n", "utf-8"),
        ("", "/home/other/five/{n}.png {label}\n", "utf-8"),
        (",image_id,label,source\n", "{n},{n}.png,{label}.0,web\n", "utf-8"),
        ("id,label\n", "{n},{name}\n", "utf-8"),
    ],
)
def test_a_table_as_people_save_it(bundle, five, tmp_path, head, row, encoding):
    folder, labels = five
    rows = (row.format(n=n, label=at, name=DIGITS[at], upper=DIGITS[at].upper()) for n, at in enumerate(labels))
    (tmp_path / "labels.csv").write_bytes((head + "".join(rows)).encode(encoding))
    result = onnxport.evaluate(bundle, samples=folder, labels=tmp_path / "labels.csv")
    assert (result.value, result.samples, result.warnings) == (1, 5, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.png,one\n\ngone.png,two\n", r"labels.csv, line 3: no sample is called 'gone.png'"),
        ("file,class\ngone.png,two\n0.png,one\n", r"labels.csv, line 2: no sample"),
        ("0.png,one\n1.png,tow\n", r"labels.csv, line 2: there is no class 'tow'.\n.*two"),
        ("0.png,10\n", r"labels.csv, line 1: there is no class 10"),
        ("0.png,one\n0.png,two\n", r"line 2: 0.png already has another label, from .*line 1"),
        ("0.png,one\n1.png,\n", r"labels.csv, line 2: it lacks"),
        ("0.png,one,two\n", r"line 1: it is unclear which column"),
        ("file,class\n", r"labels.csv, line 1: no row"),
        ("\n", r"labels.csv holds no labels"),
    ],
)
def test_a_slip_in_the_labels_is_named_with_its_line(bundle, five, tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(OnnxportError, match=message):
        onnxport.evaluate(bundle, samples=five[0], labels=tmp_path / "labels.csv")


def test_equal_file_names_keep_their_own_labels(digit_classifier, bundle, tmp_path):
    folder, labels = digit_classifier.folder, tmp_path / "labels.csv"
    samples = [folder / "one/0.png", folder / "two/0.png"]
    labels.write_text("0.png,one\n")
    with pytest.raises(OnnxportError, match=r"line 1: '0\.png' could be"):
        onnxport.evaluate(bundle, samples=samples, labels=labels)
    labels.write_text("two/0.png,nine\n")
    result = onnxport.evaluate(bundle, samples=samples, labels=labels)
    assert [each.sample for each in result.metrics.worst_samples] == ["two/0.png"]
    assert all(words in result.warnings[0] for words in ("no label", ": one/0.png."))


def test_some_of_a_labelled_folder_can_be_scored(digit_classifier, bundle):
    result = onnxport.evaluate(bundle, samples=digit_classifier.folder / "six", labels=digit_classifier.folder)
    chosen = digit_classifier.labels == 6
    assert (result.samples, result.value) == (chosen.sum(), np.mean(digit_classifier.scores[chosen].argmax(1) == 6))
    assert "are not among the samples" in result.warnings[0]


def test_without_names_folders_count_in_alphabetical_order(scene_classifier, out):
    folder, options = scene_classifier.folder, {"mean": 127.5, "std": 127.5, "channel_order": "bgr"}
    result = onnxport.export(scene_classifier.model, to="onnx", out=out, samples=folder, labels=folder, **options)
    assert (result.accuracy.source, result.accuracy.bundle) == (1, 1)
    assert ["alphabetical order" in warning for warning in result.warnings] == [True]


def test_a_recipe_builds_again_when_the_labels_or_classes_change(digit_classifier, five, tmp_path):
    shutil.copy(digit_classifier.classes, tmp_path)
    (tmp_path / "labels.csv").write_text(f"0.png,{five[1][0]}\n")
    keys = 'to = "onnx"\nout = "out"\nstd = 255\nsamples = "five"\nlabels = "labels.csv"\nclasses = "classes.txt"\n'
    (tmp_path / "onnxport.toml").write_text(f'[[export]]\nsource = "{digit_classifier.model}"\n{keys}')

    def because():
        return json.loads(cli("build", tmp_path, "--json").stdout)["exports"][0]["built_because"]

    assert (because(), because()) == ("there is no bundle yet", None)
    (tmp_path / "labels.csv").write_text(f"1.png,{five[1][1]}\n")
    assert because() == "the labels changed"
    (tmp_path / "classes.txt").write_text("\n".join("abcdefghij"))
    assert because() == "the classes changed"
