"""The region steps against OpenCV, which cuts the regions in InsightFace and in PaddleOCR."""

import cv2
import numpy as np
import pytest
import skimage.data
from skimage.transform import SimilarityTransform

from onnxport.processing.loops import join_rows, rows_of_pass
from onnxport.processing.regions import align_face, crop_box, straighten

TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)


@pytest.fixture(scope="module")
def photo():
    return skimage.data.astronaut()


def assert_same_picture(found, expected):
    """OpenCV may round each place to 1/32 of a pixel."""
    assert found.shape == expected.shape
    difference = np.abs(found.astype(int) - expected)
    assert (difference.mean() < 0.4, difference.max() <= 8) == (True, True), (difference.mean(), difference.max())


@pytest.mark.parametrize(
    ("angle", "scale", "shift"), [(0.3, 1.4, (170, 20)), (-2.5, 0.7, (40, 60)), (0, 3, (300, 300))]
)
@pytest.mark.parametrize("size", [(112, 112), (112, 96), (160, 160)])
def test_a_face_is_aligned_as_insightface_does(photo, angle, scale, shift, size):
    height, width = size
    points = SimilarityTransform(scale=scale, rotation=angle, translation=shift)(TEMPLATE)
    points += np.random.default_rng(0).normal(0, 3, (5, 2))
    wanted = TEMPLATE * height / 112 + ((width - height) / 2, 0)
    expected = cv2.warpAffine(photo, SimilarityTransform.from_estimate(points, wanted).params[:2], (width, height))
    assert_same_picture(align_face(photo[None], np.array([0] * 6 + [*points.ravel()]), height, width)[0], expected)


@pytest.mark.parametrize(
    "corners",
    [
        [(30, 40), (300, 20), (305, 70), (35, 90)],
        [(400, 460), (520, 440), (500, 530), (380, 500)],
        [(100, 50), (140, 60), (110, 300), (70, 290)],
    ],
    ids=["tilted", "in perspective, over the edge", "tall"],
)
def test_a_quadrilateral_is_straightened_as_rapidocr_does(photo, corners):
    from rapidocr.utils.process_img import get_rotate_crop_image

    expected = get_rotate_crop_image(photo, np.float32(corners))
    assert_same_picture(straighten(photo[None], np.float32(corners).ravel(), turns_tall=True)[0], expected)


@pytest.mark.parametrize(
    ("box", "rows", "columns"),
    [
        ((2.9, 3.1, 7.2, 5), (3, 5), (2, 8)),
        ((-5, -5, 900, 2), (0, 2), (0, 512)),
        ((512, 9, 512, 9), (9, 10), (511, 512)),
    ],
)
def test_a_crop_has_every_pixel_that_its_box_touches_and_at_least_one(photo, box, rows, columns):
    np.testing.assert_array_equal(crop_box(photo[None], np.float32(box))[0], photo[slice(*rows), slice(*columns)])


def test_joined_tables_come_apart_again():
    tables = [np.float32([[1, 2], [3, 4]]), np.zeros((0, 2), np.float32), np.float32([[5, 6]])]
    joined = join_rows(tables, 2)
    assert [rows_of_pass(joined, index).tolist() for index in range(3)] == [table.tolist() for table in tables]
    assert join_rows([], 2).shape == (0, 3)
