import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from detectors import COLOURS, squares, write_squares
from onnxport import OnnxportError
from onnxport.core.running import Sample
from onnxport.program.ports import Output
from onnxport.tasks.detection.accuracy import read_true_boxes

COUNT, SIZE = 6, np.array([192, 64, 192, 64])
TRUE = [squares(seed)[1] for seed in range(COUNT)]


@pytest.fixture
def root(tmp_path):
    write_squares(tmp_path / "set", COUNT)
    return tmp_path / "set"


def read(labels, pictures, names=COLOURS, count=3):
    """The boxes of each picture, in pixels, with their classes."""
    samples = [Sample(file.name, {}, file=file) for file in sorted(pictures.glob("*.png"))]
    found = read_true_boxes(labels, samples, Output(name="y", classes=names), count, lambda warning: None)
    return [
        np.column_stack([each.rows[:, :4] * (1 if each.in_pixels else SIZE), each.rows[:, 5]])
        for each in (found[sample.name] for sample in samples)
    ]


def assert_true(labels, pictures, **model):
    np.testing.assert_allclose(read(labels, pictures, **model), TRUE, atol=0.02)


def write_yolo(root, line):
    """`line` makes the text of a class, a centre and a size."""
    for seed, boxes in enumerate(TRUE):
        rows = [line(label, (x + 16) / 192, (y + 16) / 64, 32 / 192, 0.5) for x, y, _, _, label in boxes]
        (root / f"labels/{seed}.txt").write_text("\n".join(rows), newline="")


def spaced(*values):
    return " ".join(map(str, values))


def write_coco(root, bbox=lambda x1, y1, x2, y2: [x1, y1, x2 - x1, y2 - y1], size=(192, 64), names=COLOURS, **dumping):
    images = [{"id": seed, "file_name": f"{seed}.png", "width": size[0], "height": size[1]} for seed in range(COUNT)]
    annotations = [
        {"image_id": seed, "category_id": label + 1, "bbox": bbox(*box)}
        for seed, boxes in enumerate(TRUE)
        for *box, label in boxes.tolist()
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (root / "coco.json").write_text(json.dumps(content, **dumping))
    return root / "coco.json"


def test_numpys_savetxt_is_read(root):
    for file in (root / "labels").iterdir():
        np.savetxt(file, np.loadtxt(file), header="class x y w h")
    assert_true(root / "labels", root / "images")


def test_the_first_column_is_a_number_even_where_the_names_are_numbers(root):
    dice = ["1", "2", "3"]
    assert_true(root / "labels", root / "images", names=dice)
    (root / "labels/classes.txt").write_text("1\n2\n3\n")
    assert_true(root / "labels", root / "images", names=dice)
    with pytest.raises(OnnxportError, match=r"calls this class '[123]'"):
        read(root / "labels", root / "images")


@pytest.mark.parametrize("file", ["labels/classes.txt", "classes.txt", "obj.names", "data.yaml"])
def test_the_names_say_what_each_number_is(root, file):
    write_yolo(root, lambda label, *box: spaced(2 - label, *box))
    (root / file).write_text("names: [blue, green, red]" if file.endswith("yaml") else "blue\ngreen\nRed\n")
    assert_true(root / "labels", root / "images")


def test_names_that_cannot_be_matched_are_refused(root):
    (root / "classes.txt").write_text("red\ngreen\nblue\n")
    assert_true(root / "labels", root / "images", names=None)
    with pytest.raises(OnnxportError, match=r"has 3 classes.*model has 4.*without names"):
        read(root / "labels", root / "images", names=None, count=4)
    (root / "obj.names").write_text("blue\ngreen\nred\n")
    with pytest.raises(OnnxportError, match="name different classes"):
        read(root / "labels", root / "images")


@pytest.mark.parametrize("count", [1, 2, 17])
@pytest.mark.parametrize("visibility", [[], [2]])
def test_a_box_with_keypoints_is_no_outline(root, count, visibility):
    write_yolo(root, lambda label, x, y, w, h: spaced(label, x, y, w, h, *[x + 0.01, y, *visibility] * count))
    if visibility:
        assert_true(root / "labels", root / "images")
    else:
        with pytest.raises(OnnxportError, match=r"an outline.*keypoints"):
            read(root / "labels", root / "images")
    (root / "data.yaml").write_text(f"kpt_shape: [{count}, {2 + len(visibility)}]")
    assert_true(root / "data.yaml", root / "images")
    (root / "data.yaml").write_text("kpt_shape: [5, 3]")
    with pytest.raises(OnnxportError, match="a box with 5 keypoints has 19"):
        read(root / "labels", root / "images")


def test_an_outline_counts_as_the_box_around_it(root):
    write_yolo(root, lambda label, x, y, w, h: spaced(label, x - w / 2, y, x, y - h / 2, x + w / 2, y, x, y + h / 2))
    assert_true(root / "labels", root / "images")
    (root / "data.yaml").write_text(f"names: {COLOURS}")
    assert_true(root / "data.yaml", root / "images")


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_the_labels_of_other_splits_are_ignored(root, tmp_path, layout):
    def place(kind, split):
        return tmp_path / "all" / layout.format(kind=kind, split=split)

    for kind in ("images", "labels"):
        shutil.copytree(root / kind, place(kind, "val"))
    place("labels", "train").mkdir(parents=True)
    for name in ("0.txt", "1.txt", "other.txt"):
        (place("labels", "train") / name).write_text("0 0.5 0.5 1 1")
    assert_true(tmp_path / "all", place("images", "val"))
    (place("labels", "val") / "0.txt").unlink()
    assert len(read(tmp_path / "all", place("images", "val"))[0]) == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (lambda label, *box: spaced(label + 0.5, *box), "is not a class number"),
        (lambda label, *box: spaced(*box, label), "is not a class number"),
        (lambda label, x, y, w, h: spaced(label, x, y, -w, h), "negative size"),
        (lambda label, x, y, w, h: spaced(label, x, y, "nan", h), "not a number"),
        (lambda label, x, y, w, h: spaced(label, x - w / 2, y - h / 2, x + w / 2, y + h / 2), "probably corners"),
    ],
)
def test_yolo_lines_in_another_form_are_refused(root, line, message):
    write_yolo(root, line)
    with pytest.raises(OnnxportError, match=message):
        read(root / "labels", root / "images")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": (216, 72)}, "width and height are 216 x 72, and .*0.png is 192 x 64"),
        ({"bbox": lambda *corners: corners}, "probably corners"),
        ({"bbox": lambda x, y, *_: [x / 192, y / 64, 1 / 6, 0.5]}, "not pixels"),
        ({"bbox": lambda x, y, *_: [3 * x, 3 * y, 96, 96]}, "extend outside their pictures"),
        ({"names": ["1", "2", "3"]}, "calls this class '1'"),
    ],
)
def test_coco_labels_that_do_not_fit_are_refused(root, change, message):
    with pytest.raises(OnnxportError, match=message):
        read(write_coco(root, **change), root / "images")


def test_coco_sizes_are_those_of_the_upright_picture(root):
    exif = Image.Exif()
    exif[0x0112] = 6
    for file in (root / "images").iterdir():
        Image.open(file).rotate(90, expand=True).save(file, exif=exif)
    assert_true(write_coco(root), root / "images")
    with pytest.raises(OnnxportError, match="is 192 x 64 once its EXIF rotation is applied"):
        read(write_coco(root, size=(64, 192)), root / "images")


@pytest.fixture(scope="module")
def shared_root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxes")
    write_squares(folder, COUNT)
    return folder


@settings(max_examples=120)
@given(
    separator=st.sampled_from([" ", "  ", "\t", ",", ", ", ";", "; ", "|"]),
    class_format=st.sampled_from(["{}", "{:.1f}", "{:.18e}", "{:02}"]),
    number_format=st.sampled_from(["{}", "{:.6f}", "{:.18e}", "{:.5E}", '"{:.5f}"']),
    decimal_mark=st.sampled_from(".,"),
    score=st.sampled_from([[], [0.9]]),
    end=st.sampled_from(["", "\r", " ", "\n", ";;"]),
)
def test_yolo_in_any_format_is_the_same_or_refused(
    shared_root, separator, class_format, number_format, decimal_mark, score, end
):
    def line(label, *box):
        words = [class_format.format(label), *(number_format.format(value) for value in (*box, *score))]
        return separator.join(word.replace(".", decimal_mark) for word in words) + end

    write_yolo(shared_root, line)
    may_be_refused = [OnnxportError] if decimal_mark == separator == "," else []
    with suppress(*may_be_refused):
        assert_true(shared_root / "labels", shared_root / "images")


@settings(max_examples=40)
@given(
    number=st.sampled_from([int, float, str, "{:.3e}".format, lambda value: f"{value},0"]),
    size=st.sampled_from([(192, 64), (192.0, 64.0), ("192", "64"), (0, 0), (None, None)]),
    indent=st.sampled_from([None, 2, "\t"]),
    sort_keys=st.booleans(),
)
def test_coco_in_any_format_is_the_same_or_refused(shared_root, number, size, indent, sort_keys):
    file = write_coco(
        shared_root, lambda x, y, *_: [*map(number, (x, y, 32, 32))], size, indent=indent, sort_keys=sort_keys
    )
    may_be_refused = [OnnxportError] if number(1) == "1,0" else []
    with suppress(*may_be_refused):
        assert_true(file, shared_root / "images")


@pytest.mark.parametrize(
    ("pictures", "labels", "file"),
    [
        ("images/val2017", "labels/val2017", "data.yaml"),
        ("images/val", "labels/val", "custom.yaml"),
        ("JPEGImages", "YOLO", "classes.txt"),
        ("JPEGImages", "YOLO", "YOLO/classes.names"),
    ],
)
def test_the_names_are_found_in_other_layouts(root, pictures, labels, file):
    write_yolo(root, lambda label, *box: spaced(2 - label, *box))
    moved = root.parent / "moved"
    shutil.copytree(root / "images", moved / pictures)
    shutil.copytree(root / "labels", moved / labels)
    described = f"names: [blue, green, red]\nval: {pictures}"
    (moved / file).write_text(described if file.endswith("yaml") else "blue\ngreen\nred\n")
    (moved / "other.yaml").write_text("names: [a, b]\nval: elsewhere")
    (moved / "broken.yaml").write_text("{")
    assert_true(moved / labels, moved / pictures)


def test_names_in_two_folders_must_agree(root):
    (root / "labels/classes.txt").write_text("red\ngreen\nblue\n")
    (root / "data.yaml").write_text("names: [blue, green, red]")
    with pytest.raises(OnnxportError, match="name different classes"):
        read(root / "labels", root / "images")


def test_a_score_before_the_box_is_refused(root):
    write_yolo(root, lambda label, *box: spaced(label, 0.9, *box))
    with pytest.raises(OnnxportError, match="probably a score"):
        read(root / "labels", root / "images")


def test_label_studios_prefix_is_removed(root):
    for file in list((root / "labels").iterdir()):
        file.rename(file.with_name(f"0a1b2c3d-{file.name}"))
    assert_true(root / "labels", root / "images")
    coco = write_coco(root)
    coco.write_text(coco.read_text().replace('"file_name": "', '"file_name": "images/0a1b2c3d-'))
    assert_true(coco, root / "images")


def test_xml_is_named(root):
    (root / "voc").mkdir()
    (root / "voc/0.xml").write_text("<annotation/>")
    with pytest.raises(OnnxportError, match="Pascal VOC"):
        read(root / "voc", root / "images")
