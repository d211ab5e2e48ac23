"""Keypoints, outlines and corners in label files."""

import json

import numpy as np
import pytest
from PIL import Image

from onnxport import OnnxportError
from onnxport.core.running import Sample
from onnxport.labels.boxes import BOXES, Wanted
from onnxport.program.ports import Output
from onnxport.tasks.detection.accuracy import read_true_boxes

TWO_POINTS, OUTLINE, CORNERS = Wanted("keypoints", 2), Wanted("outline"), Wanted("corners")
DIAMOND = [[100, 20], [140, 50], [100, 80], [60, 50]]
DOTA = "100 20 140 50 100 80 60 50"


@pytest.fixture
def read(tmp_path):
    """Reads the labels of one picture of 200x100: the text of its file, or the annotation for COCO's JSON."""

    def labels(given, wanted, data_set=None, names=("car", "small vehicle")):
        Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
        path = tmp_path
        if isinstance(given, str):
            (tmp_path / "a.txt").write_text(given, newline="")
        else:
            annotation = {"image_id": 1, "category_id": 7, "bbox": [60, 20, 80, 60]} | given
            content = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 7, "name": names[1]}]}
            (path := tmp_path / "coco.json").write_text(json.dumps(content | {"annotations": [annotation]}))
        if data_set:
            (path := tmp_path / "data.yaml").write_text(f"val: .\n{data_set}")
        samples, port = [Sample("a", {}, file=tmp_path / "a.png")], Output(name="y", classes=names and [*names])
        return read_true_boxes(path, samples, port, 2, print, wanted)["a"].in_picture((100, 200))

    return labels


@pytest.mark.parametrize(
    "given",
    [
        "1 0.5 0.5 0.4 0.6 0.4 0.3 2 0 0 0",
        "1 0.5 0.5 0.4 0.6 0.4 0.3 1.000000 nan nan nan",
        "1;0,5;0,5;0,4;0,6;0,4;0,3;2;0;0;0;0,87\r\n\r\n",
        "1 0.5 0.5 0.4 0.6 0.4 0.3 0 0",
        "1 0.5 0.5 0.4 0.6 0.4 0.3 -1 -1",
        {"keypoints": [80, 30, 2, 0, 0, 0]},
    ],
)
def test_keypoints(read, given):
    true = read(given, TWO_POINTS)
    np.testing.assert_allclose(true.rows, [[60, 20, 140, 80, 0, 1]])
    np.testing.assert_allclose(true.keypoints.points[0, 0, :2], [80, 30])
    assert (true.keypoints.points[0, :, 2] > 0).tolist() == [True, False]


def test_a_data_set_gives_its_sigmas_and_must_have_the_models_keypoints(read):
    line = "1 0.5 0.5 0.4 0.6 0.4 0.3 2 0 0 0"
    true = read(line, TWO_POINTS, "kpt_shape: [2, 3]\nkpt_oks_sigmas: [0.1, 0.2]")
    assert true.keypoints.sigmas.tolist() == [0.1, 0.2]
    with pytest.raises(OnnxportError, match="has 3 keypoints, and the model has 2"):
        read(line, TWO_POINTS, "kpt_shape: [3, 2]")


@pytest.mark.parametrize("wanted", [CORNERS, OUTLINE])
@pytest.mark.parametrize(
    "given",
    [
        "1 0.5 0.2 0.7 0.5 0.5 0.8 0.3 0.5",
        "1 0.5 0.2 0.7 0.5 0.5 0.8 0.3 0.5 0.91",
        f"imagesource:GoogleEarth\r\ngsd:null\r\n{DOTA} small-vehicle 0\r\n",
        f"{DOTA} Small Vehicle",
        "100.0,20.0,140.0,50.0,100.0,80.0,60.0,50.0,small_vehicle,0",
        {"segmentation": [np.ravel(DIAMOND).tolist()]},
        {"segmentation": np.ravel(DIAMOND).tolist()},
    ],
)
def test_corners_and_outlines(read, given, wanted):
    true = read(given, wanted)
    np.testing.assert_allclose(true.rows, [[60, 20, 140, 80, 0, 1]])
    np.testing.assert_allclose(true.outlines[0].polygons, [DIAMOND])
    spans = true.outlines[0].spans((100, 200))
    assert (spans[:, 2] - spans[:, 1]).sum() == pytest.approx(2400, rel=0.01)


def test_a_difficult_object_need_not_be_found_and_plain_detection_takes_the_box_around(read):
    true = read(f"{DOTA} car 1\n{DOTA} car 0", BOXES)
    assert (true.is_ignored.tolist(), true.rows[1, :4].tolist()) == ([True, False], [60, 20, 140, 80])


@pytest.mark.parametrize(
    ("given", "wanted", "message"),
    [
        ("1 0.5 0.5 0.4 0.6", TWO_POINTS, "has only boxes"),
        ("1 0.5 0.5 0.4 0.6 0.4 0.3 2", TWO_POINTS, "line 1: it has 7 numbers"),
        ("1 0.5 0.5 0.4 0.6 0.4 0.3 2 0.4 0.3 2\n1 0.5 0.5 0.4 0.6 0.4 0.3 0 0", TWO_POINTS, "line 2: it has 8"),
        ("1 0.5 0.5 0.4 0.6 80 30 2 0.5 0.5 2", TWO_POINTS, "not normalised"),
        ("1 0.5 0.2 0.9 0.5 0.5 0.8 0.1 0.9", TWO_POINTS, "not a box with 2 keypoints"),
        (f"{DOTA} car 0", TWO_POINTS, "not a box with 2 keypoints"),
        ({}, TWO_POINTS, "no labelled keypoint"),
        ({"keypoints": [80, 30, 2]}, TWO_POINTS, "has 3 numbers for its keypoints"),
        ({"keypoints": [0.4, 0.3, 2, 0.5, 0.5, 2]}, TWO_POINTS, "no keypoint of an object is above 1"),
        ("1 0.5 0.5 0.4 0.6", OUTLINE, "line 1: it has 4 numbers"),
        ("1 0.5 0.5 0.4 0.6 0.4 0.3 2 0 0 0", OUTLINE, "boxes with keypoints"),
        ("1 0.5 0.5 0.4 0.6 0.4 0.3 0.5 0.6", OUTLINE, "could be an outline, or a box with keypoints"),
        (f"1 {DOTA}", OUTLINE, "not normalised"),
        ({"segmentation": []}, OUTLINE, "has no outline"),
        ({"segmentation": [[0, 0, 1e12, 0, 9, 9]]}, OUTLINE, "has no outline within the picture"),
        ({"segmentation": [[0.5, 0.2, 0.7, 0.5, 0.5, 0.8]]}, OUTLINE, "no point of an outline is above 1"),
        ({"segmentation": {"size": [200, 100], "counts": [5, 19995]}}, OUTLINE, "does not cover the picture"),
        ({"segmentation": {"size": [100, 200], "counts": "damaged"}}, OUTLINE, "does not cover the picture"),
        ("1 0.5 0.5 0.4 0.6 0.3", CORNERS, "line 1: it has 5 numbers"),
        ({"segmentation": [[60, 20, 140, 20, 100, 80]]}, CORNERS, "not four corners"),
        (f"{DOTA} lorry 0", CORNERS, "no class 'lorry'"),
        (f"{DOTA} car 0\n1 0.5 0.2 0.7 0.5 0.5 0.8 0.3 0.5", CORNERS, "only one of these is in DOTA's format"),
        ("0.5 0.2 0.7 0.5 0.5 0.8 0.3 0.5 car 0", CORNERS, "not pixels"),
        ("500 20 540 50 500 80 460 50 car 0\n" * 3, CORNERS, "for larger pictures"),
    ],
)
def test_labels_of_another_kind_are_refused(read, given, wanted, message):
    with pytest.raises(OnnxportError, match=message):
        read(given, wanted)
