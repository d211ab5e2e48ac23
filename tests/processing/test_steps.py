import cv2
import numpy as np
import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st

from onnxport.processing import points, run_calls
from onnxport.processing.points import Voxelize
from onnxport.program.images import fit_step
from onnxport.program.ports import Input
from onnxport.program.statements import feed_for

PHOTO = skimage.data.coffee()  # 400x600
SIDES = st.integers(1, 90)


@pytest.mark.parametrize(("mode", "top"), [("letterbox", 16), ("letterbox-corner", 0)])
def test_a_letterbox_is_opencvs_resize_on_a_grey_ground(mode, top):
    expected = np.full((96, 96, 3), 114)
    expected[top : top + 64] = cv2.resize(PHOTO, (96, 64))
    known = run_calls(fit_step(mode, 96, 96).calls("x", "x"), {"x": PHOTO[None]})
    assert np.abs(known["x"][0] - expected).max() <= 1
    assert known["x placement"].tolist() == [top, 0, 64, 96]


def test_a_center_crop_is_the_middle_of_opencvs_resize():
    expected = cv2.resize(PHOTO, (96, 64))[:, 16:80].astype(int)
    assert np.abs(fit_step("center-crop", 64, 64).apply(PHOTO[None])[0] - expected).max() <= 1


@given(st.sampled_from(["stretch", "letterbox", "letterbox-corner", "center-crop"]), SIDES, SIDES, SIDES, SIDES)
def test_any_picture_gets_the_size_and_one_that_has_it_stays(mode, height, width, high, wide):
    step = fit_step(mode, height, width, pad_value=0)
    fitted = step.apply(np.full((1, high, wide, 3), 200, np.uint8))
    assert (fitted.shape, fitted.dtype, fitted.max()) == ((1, height, width, 3), np.uint8, 200)
    np.testing.assert_array_equal(step.apply(fitted), fitted)


def test_two_inputs_share_one_voxelisation(monkeypatch):
    step = Voxelize(range=(0, 0, 0, 1, 1, 1), voxel_size=(0.5, 0.5, 0.5), max_points=2, max_voxels=9, channels=3)
    ports = [
        Input(name=take, source_name="points", preprocess=[step.model_copy(update={"take": take})])
        for take in ("features", "coords")
    ]
    runs, real = [], points.voxelize
    monkeypatch.setattr(points, "voxelize", lambda *given, **settings: runs.append(1) or real(*given, **settings))
    fed = feed_for(ports, {"points": np.float32([[0.1, 0.1, 0.7], [0.3, 0.1, 0.9]])})
    assert (len(runs), fed["coords"].tolist()) == (1, [[0, 1, 0, 0]])
    np.testing.assert_allclose(fed["features"], [[0.2, 0.1, 0.8]])
