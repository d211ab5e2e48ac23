import numpy as np
import pytest
import shapely
from hypothesis import example, given, settings
from hypothesis import strategies as st
from shapely import affinity

from onnxport.processing.lidar_boxes import rotated_iou, rotated_nms


def footprint(box):
    x, y, _, length, width, _, heading = map(float, box[:7])
    turned = affinity.rotate(shapely.box(-length / 2, -width / 2, length / 2, width / 2), heading, (0, 0), True)
    return affinity.translate(turned, x, y)


def shapely_iou(first, second):
    first, second = footprint(first), footprint(second)
    shared = shapely.intersection(first, second, grid_size=1e-9).area  # Without a grid it fails on shared edges.
    return shared / (first.area + second.area - shared)


places = st.integers(-4, 4).map(lambda n: n / 2) | st.floats(-3, 3)
sizes = st.integers(1, 4).map(float) | st.floats(0.1, 6)
headings = st.integers(-4, 4).map(lambda n: n * np.pi / 4) | st.floats(-7, 7)
boxes = st.tuples(places, places, st.just(0.0), sizes, sizes, st.just(1.0), headings).map(np.array)


@settings(max_examples=300)
@given(boxes, boxes)
@example(np.array([1, 1, 0, 4, 2, 1, 0.3]), np.array([1, 1, 0, 4, 2, 1, 0.3]))
@example(np.array([0, 0, 0, 2, 2, 1, 0.0]), np.array([2, 0, 0, 2, 2, 1, 0.0]))
def test_the_overlap_is_shapelys(first, second):
    assert rotated_iou(first, second) == pytest.approx(shapely_iou(first, second), abs=1e-6)


@pytest.mark.parametrize("groups", [[[0, 1, 2]], [[0], [2, 1]]])
@pytest.mark.parametrize("threshold", [0, 0.01, 0.3])
def test_nms_keeps_what_a_plain_loop_over_shapely_keeps(groups, threshold):
    random = np.random.default_rng(1)
    rows = random.uniform([40, -8, 0, 0.5, 0.5, 1, -4, 0, 0], [56, 8, 1, 5, 2, 2, 4, 1, 3], (90, 9)).astype(np.float32)
    rows[:, 8] = np.floor(rows[:, 8])
    expected = []
    for group in groups:
        kept = []
        for row in [row for row in sorted(rows.tolist(), key=lambda row: -row[7]) if row[8] in group][:70]:
            kept += [row] * all(shapely_iou(row, better) <= threshold for better in kept)
        expected += kept[:25]
    found = rotated_nms(rows, groups, "iou", [threshold + 1e-12] * len(groups), 70, 25, None, None)
    assert 10 < len(found) < 70
    assert found.tolist() == sorted(expected, key=lambda row: -row[7])


def test_nms_takes_no_boxes_and_drops_those_that_are_not_finite():
    rows = np.array([[0, 0, 0, np.inf, 1, 1, 0, 0.9, 0], [0, 0, 0, 1, 1, 1, 0, 0.5, 0]], np.float32)
    assert rotated_nms(rows, [[0]], "iou", [0.1], None, None, None, None).tolist() == rows[1:].tolist()
    assert rotated_nms(rows[:0], [[0]], "iou", [0.1], None, None, None, [0] * 6).shape == (0, 9)
