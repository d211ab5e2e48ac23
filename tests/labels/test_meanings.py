"""Labels that are easy to read as something else: gaps, markup, palettes and other orders of the classes."""

import json

import numpy as np
import pytest
from PIL import Image

from onnxport import OnnxportError
from onnxport.core.running import Sample
from onnxport.labels.classes import class_numbers, read_classes
from onnxport.labels.matching import LabelEntry
from onnxport.labels.rows import IDENTITY
from onnxport.labels.tables import read_word_labels
from onnxport.program.ports import Output
from onnxport.tasks.segmentation.accuracy import MeanIoU
from onnxport.tasks.speech.accuracy import WordErrorRate

PETS = ["dog", "cat"]
MASK = np.array([[0, 1], [2, 2]], np.uint8)


def samples(folder, *names):
    return [Sample(name, {}, file=folder / name) for name in names]


def written(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    return file


def classes_in(folder, text, files=("a.png", "b.png"), **options):
    table = written(folder / "labels.txt", text)
    found = read_word_labels(table, samples(folder, *files), pytest.fail, **{"classes": PETS} | options)
    return [found[name].value for name in files]


def said(folder, text, warn=pytest.fail):
    table = written(folder / "said.txt", text)
    metric = WordErrorRate(Output(name="y"), None)
    return list(metric.read_labels(table, samples(folder, "a.wav", "b.wav"), warn).values())


@pytest.mark.parametrize(
    "text",
    [
        "a|0 46797 yes\nb|0 31000 null",
        "a|yes <PERIOD>\nb|[noise] null <unk> [vocalized-noise]",
        '{"audio": {"path": "a.wav"}, "sentence": "yes"}\n{"audio": {"path": "b.wav"}, "sentence": "null"}',
    ],
)
def test_only_the_words_are_read(tmp_path, text):
    assert said(tmp_path, text) == ["yes", "null"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((f"a;yes\nb;{gap}", "line 2.*is missing") for gap in ("#NV", "#N/A", "#DIV/0!", "#NAME?", "NaN")),
        ('{"file": "a.wav", "text": "yes"}\n{"file": "b.wav", "text": NaN}', "line 2.*is missing"),
        ('{"a.wav": "yes", "b.wav": null}', "b.wav is missing"),
        ("a|yes\nb|and [he] left", "unclear whether"),
        ("a 1 ann 0.00 2.50 <o,f0,male> yes\nb 1 ann 0.00 1.50 no", "STM"),
    ],
)
def test_what_is_not_a_transcript_is_refused(tmp_path, text, message):
    with pytest.raises(OnnxportError, match=message):
        said(tmp_path, text)


def test_an_empty_transcript_is_said_to_be_silence(tmp_path):
    warnings = []
    assert said(tmp_path, "file,text\na.wav,yes\nb.wav,", warnings.append) == ["yes", ""]
    assert "silence: b.wav" in warnings[0]


@pytest.mark.parametrize("text", ["file,label\na.png,Ann\nb.png,#N/A", "label,file\nAnn,a.png\n#N/A,b.png"])
def test_a_spreadsheets_error_is_not_a_person(tmp_path, text):
    with pytest.raises(OnnxportError, match="is missing"):
        classes_in(tmp_path, text, kind=IDENTITY)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a.png": "dog", "b.png": "cat"}', PETS),
        ("file;cat;dog\na.png;FALSCH;WAHR\nb.png;WAHR;FALSCH", PETS),
        ("file,pet_kind_cat,pet_kind_dog\na.png,False,True\nb.png,True,False", PETS),
        ("file,label,label_name\na.png,0,dog\nb.png,1,cat", ["0", "1"]),
    ],
)
def test_other_tables_of_classes(tmp_path, text, expected):
    assert classes_in(tmp_path, text) == expected


@pytest.mark.parametrize("heading", ["label_name", "species", "Art"])
def test_numbers_must_agree_with_names(tmp_path, heading):
    with pytest.raises(OnnxportError, match="class 0 of the model"):
        classes_in(tmp_path, f"file,label,{heading}\na.png,1,dog\nb.png,0,cat")


def test_predictions_may_differ_from_the_labels(tmp_path):
    assert classes_in(tmp_path, "file,label,predicted\na.png,0,dog\nb.png,0,cat") == ["0", "0"]


@pytest.mark.parametrize(
    ("text", "step"),
    [
        ("id;label\n1;dog\n2;cat", "number format 000,"),
        ('[{"annotations": [], "data": {}, "file_upload": "001.png"}]', "JSON-MIN"),
        ('[{"file": "001.png", "a": "dog", "b": "cat"}]', "JSON list of objects"),
    ],
)
def test_the_next_step_fits_the_table(tmp_path, text, step):
    with pytest.raises(OnnxportError) as caught:
        classes_in(tmp_path, text, ["001.png", "002.png"])
    assert step in caught.value.hint


def test_numbers_past_the_last_class_may_be_names():
    with pytest.raises(OnnxportError) as caught:
        class_numbers([LabelEntry("", "3", "here")], Output(name="y"), 3, pytest.fail)
    assert "--classes" in caught.value.hint


def test_the_table_of_another_split_is_refused(tmp_path):
    table, test = written(tmp_path / "train.csv", "a.png,dog"), samples(tmp_path / "test", "a.png")
    written(tmp_path / "test/a.png", "one")
    assert read_word_labels(table, test, pytest.fail)["a.png"].value == "dog"  # It was moved out of train/.
    written(tmp_path / "train/a.png", "two")
    with pytest.raises(OnnxportError, match="by the table's name"):
        read_word_labels(table, test, pytest.fail)
    assert read_word_labels(written(table, "test/a.png,cat"), test, pytest.fail)["a.png"].value == "cat"


def test_training_and_testing_are_splits(tmp_path):
    written(tmp_path / "Training/dog/a.png", "")
    written(tmp_path / "Testing/cat/a.png", "")
    assert read_word_labels(tmp_path, samples(tmp_path / "Testing/cat", "a.png"), pytest.fail)["a.png"].value == "cat"


@pytest.mark.parametrize(
    "text",
    [
        "# label:color_rgb:parts:actions\ndog:255,0,0::\ncat:0,255,0::\n",
        json.dumps([{"name": "dog", "color": "#f00"}, {"name": "cat"}]),
        json.dumps([{"id": 2, "name": "cat"}, {"id": 1, "name": "dog"}]),
        json.dumps({"0": ["n1", "dog"], "1": ["n2", "cat"]}),
    ],
)
def test_class_files_of_other_tools(tmp_path, text):
    assert read_classes(written(tmp_path / "names", text)) == PETS


def test_a_label_map_is_named(tmp_path):
    with pytest.raises(OnnxportError, match="TensorFlow label map"):
        read_classes(written(tmp_path / "map.pbtxt", "item {\n id: 1\n name: 'dog'\n}\n"))


def masks(folder, *images, suffix="png"):
    """The classes that are read from each of the images."""
    for at, image in enumerate(images):
        image.save(folder / f"{at}.{suffix}")
    metric = MeanIoU(Output(name="y", dtype="int64", shape=[1, 2, 2], classes=list("abc")), None)
    pictures = [written(folder / f"pictures/{at}.bmp", "") for at in range(len(images))]
    found = metric.read_labels(folder, [Sample(file.name, {}, file=file) for file in pictures], pytest.fail)
    return [metric._read(each.path)[0].tolist() for each in found.values()]


def indexed(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


def test_a_palette_of_class_numbers_is_read_by_its_greys(tmp_path):
    reordered, for_viewing = [2, 2, 2, 1, 1, 1, 0, 0, 0], [0, 0, 0, 127, 127, 127, 255, 255, 255]
    assert masks(tmp_path, indexed(2 - MASK, reordered), indexed(MASK, for_viewing)) == [MASK.tolist()] * 2


def test_pixels_that_do_not_count_may_share_a_colour_with_a_class(tmp_path):
    palette, ignoring = [0, 0, 0, 9, 0, 0, 0, 9, 0] + [0] * 759, np.array([[0, 1], [2, 255]], np.uint8)
    assert masks(tmp_path, indexed(MASK, palette), indexed(ignoring, palette)) == [MASK.tolist(), ignoring.tolist()]


def test_a_reordered_palette_of_colours_is_refused(tmp_path):
    assert masks(tmp_path, indexed(MASK, [0, 0, 0, 128, 0, 0, 0, 128, 0])) == [MASK.tolist()]
    with pytest.raises(OnnxportError, match="unusual order"):
        masks(tmp_path, indexed(2 - MASK, [0, 128, 0, 128, 0, 0, 0, 0, 0]))
    with pytest.raises(OnnxportError, match="indices are not class numbers"):
        masks(tmp_path, indexed(MASK, [9, 0, 0, 0, 9, 0, 0, 0, 9]), indexed(2 - MASK, [0, 0, 9, 0, 9, 0, 9, 0, 0]))


def test_the_advice_for_colours_works(tmp_path):
    colours = [(0, 0, 0), (128, 0, 0), (0, 128, 0)]
    with pytest.raises(OnnxportError) as caught:
        masks(tmp_path, Image.fromarray(np.array(colours, np.uint8)[MASK]))
    file = tmp_path / "0.png"
    exec(caught.value.hint.partition("order: ")[2], globals() | {"colours": colours, "old": file, "new": file})
    assert np.array(Image.open(file)).tolist() == MASK.tolist()


def test_jpeg_masks_are_named(tmp_path):
    with pytest.raises(OnnxportError, match="JPEG changes"):
        masks(tmp_path, Image.fromarray(MASK), suffix="jpg")
