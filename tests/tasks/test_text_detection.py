"""Text detection: its geometry against OpenCV and RapidOCR, its agreement, and the task from export to C."""

import json

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from shapely import Polygon

import onnxport
from onnxport import OnnxportError
from onnxport.cli import onnxport as command_line
from onnxport.processing.tensor import resize_map
from onnxport.processing.text_regions import (
    FindRegions,
    connected_runs,
    convex_hull,
    corners_of,
    find_regions,
    in_reading_order,
    runs_of,
    smallest_rectangle,
)
from onnxport.program.ports import Interface
from onnxport.tasks import find_task
from programs import make, new_program, python_results, run_c, saved_results, with_onnxruntime
from rendered_text import page_of
from support import save, sweep_except, weights
from text_models import bar_detector, page_of_bars, trained, write_pages

TASK = "text-detection"
SETTINGS = {"pixel_threshold": 0.3, "region_threshold": 0.5, "unclip_ratio": 1.6}


def export(model, out, to="onnx", **options):
    result = onnxport.export(model, to=to, task=TASK, out=out, **options)
    assert result.verdict == "passed", result.reason
    return result


def run(bundle, pixels):
    with onnxport.load(bundle) as loaded:
        return loaded.run(pixels)


def row(left, top, right, bottom, score=0.9):
    return [left, top, right, top, right, bottom, left, bottom, score]


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return write_pages(tmp_path_factory.mktemp("text") / "pages", 2)


@pytest.fixture(scope="module")
def bundle(pages):
    export(bar_detector(pages.with_name("m.onnx")), pages.with_name("out"), shape="96x128", samples=pages)
    return pages.with_name("out")


@pytest.mark.parametrize("seed", range(4))
def test_patches_and_their_rectangles_are_those_of_opencv(seed):
    mask = resize_map(weights(1, 1, 14, 9, seed=seed), 60, 80, False)[0, 0] > 0.4
    count, labels = cv2.connectedComponents(mask.astype(np.uint8), connectivity=8)
    patches = connected_runs(runs_of(mask))
    assert len(patches) == count - 1 > 3
    for runs in patches:
        pixels = np.argwhere(labels == labels[runs[0][0], runs[0][1]])[:, ::-1]
        assert sum(last + 1 - first for _, first, last in runs) == len(pixels)
        if len(hull := convex_hull([(x, y) for y, first, last in runs for x in (first, last)])) > 2:
            rectangle = Polygon(corners_of(*smallest_rectangle(hull)))
            assert rectangle.area == pytest.approx(np.prod(cv2.minAreaRect(pixels.astype(np.int32))[1]), 1e-4)
            assert rectangle.buffer(1e-6).covers(Polygon(hull))


def test_a_core_grows_by_its_area_over_its_perimeter():
    probabilities = np.zeros((60, 120), np.float32)
    probabilities[20:30, 30:70] = 0.9
    probabilities[40:42, 10:100] = 0.9  # Too thin.
    probabilities[48:58, 10:100] = 0.4  # Too faint.
    margin = round(1.6 * 400 / 100)
    expected = row(30 - margin, 20 - margin, 70 + margin, 30 + margin, 0.9 * 400 / (41 * 11))
    np.testing.assert_allclose(find_regions(probabilities, **SETTINGS), [expected], 1e-6)


def test_tilted_regions_get_the_corners_and_the_scores_of_paddleocrs_rule():
    from rapidocr.ch_ppocr_det.utils import DBPostProcess

    reference, random, errors = (
        DBPostProcess(0.3, 0.5, unclip_ratio=1.6, use_dilation=True),
        np.random.default_rng(1),
        [],
    )
    for length, height, degrees in random.uniform((25, 7, -25), (90, 20, 25), (60, 3)):
        bar = page_of_bars([(96, 64, length, height, degrees)], 128, 192)[..., 0] == 0
        probabilities = cv2.GaussianBlur(bar.astype(np.float32), (5, 5), 1)
        (corners,), (score,) = reference(probabilities[None, None], probabilities.shape)
        (found,) = find_regions(probabilities, **SETTINGS)
        errors.append([np.abs(np.rint(found[:8]) - corners.ravel()).max(), abs(found[8] - score)])
    corner_errors, score_errors = np.transpose(errors)
    assert np.mean(corner_errors == 0) >= 0.85
    assert (corner_errors.max() <= 1, score_errors.mean() < 0.003) == (True, True)


@pytest.mark.parametrize("degrees", [-60, -20, 0, 20, 60])
def test_the_first_side_of_a_region_runs_along_its_line(degrees):
    probabilities = (page_of_bars([(64, 48, 70, 8, degrees)])[..., 0] == 0).astype(np.float32)
    ((x0, y0, x1, y1, x2, y2, *_),) = find_regions(probabilities, **SETTINGS)
    assert np.degrees(np.arctan2(y1 - y0, x1 - x0)) == pytest.approx(degrees, abs=1.5)
    assert np.degrees(np.arctan2(y2 - y1, x2 - x1)) == pytest.approx(degrees + 90, abs=1.5)


@pytest.mark.parametrize("degrees", [-12, 0, 12])
@pytest.mark.parametrize("scale", [0.3, 1, 8])
def test_regions_are_in_reading_order_on_a_page_of_any_size_and_tilt(degrees, scale):
    words = [(x, 30 * line + jitter) for line in range(4) for x, jitter in ((0, 3), (150, -3), (300, 1))]
    rows = np.array([row(x, y, x + 120, y + 20, number) for number, (x, y) in enumerate(words)])
    corners = (rows[:, 0:8:2] + 1j * rows[:, 1:8:2]) * scale * np.exp(1j * np.radians(degrees))
    rows[:, 0:8:2], rows[:, 1:8:2] = corners.real.round(), corners.imag.round()
    assert in_reading_order(np.random.default_rng(0).permutation(rows))[:, 8].tolist() == list(range(12))


@pytest.mark.parametrize(
    ("actual", "agreement"),
    [
        ([row(0, 0, 200, 20)], 1),
        ([row(0, -2, 200, 22)], 1),  # A little higher, with the same letters.
        ([row(0, 0, 160, 20)], 0.8),
        ([row(0, 10, 200, 30)], 0),
        ([row(0, 0, 100, 20), row(100, 0, 200, 20)], 1 / 4),
        ([row(0, 0, 200, 20), row(0, 50, 200, 70)], 1 / 2),
        ([row(0, 0, 200, 20), row(0, 50, 200, 70, 0.501)], 1 / 1.02),
        ([], 0),
    ],
)
def test_agreement_counts_the_lost_length_of_lines(actual, agreement):
    interface = Interface(inputs=[], outputs=[], postprocess=[FindRegions(output="y", logits=False, **SETTINGS)])
    found = find_task(TASK).measure.compare(np.array([row(0, 0, 200, 20)]), np.reshape(actual, (-1, 9)), interface)
    assert found.value == pytest.approx(agreement)


def test_polygons_are_in_the_pixels_of_the_picture(bundle):
    result = run(bundle, page_of_bars([(130, 160, 80, 20, 0), (130, 60, 160, 20, 0)], 288, 256))
    # The picture is shrunk to a third, and the margins are 1.6 * area / perimeter.
    expected = [row(50 - 14, 50 - 14, 210 + 14, 70 + 14)[:8], row(90 - 13, 150 - 13, 170 + 13, 170 + 13)[:8]]
    np.testing.assert_allclose(result.polygons.reshape(2, 8), expected, atol=4)
    assert run(bundle, page_of_bars([])).polygons.shape == (0, 4, 2)


def test_a_dynamic_model_with_logits_finds_the_same_and_takes_hundreds(bundle, pages, out):
    export(bar_detector(out.with_name("m.onnx"), end="Identity"), out, samples=pages)
    page = np.asarray(Image.open(pages / "0.png"))
    np.testing.assert_allclose(run(out, page).polygons, run(bundle, page).polygons, atol=2)
    centres = [(40 + 60 * x, 20 + 24 * y) for y in range(30) for x in range(12)]
    found = run(out, page_of_bars([(*each, 30, 6, 0) for each in centres], 736, 768))
    np.testing.assert_allclose(found.polygons.mean(1), centres, atol=1)


def test_run_writes_regions_an_overlay_and_crops_and_the_report_draws_them(bundle, pages, tmp_path):
    done = CliRunner().invoke(command_line, ["run", str(bundle), str(pages / "0.png"), "--crops", "-o", str(tmp_path)])
    assert "3 text regions" in done.output
    polygons = [each["polygon"] for each in json.loads((tmp_path / "0.regions.json").read_text())["regions"]]
    assert polygons == run(bundle, pages / "0.png").polygons.tolist()
    assert Image.open(tmp_path / "0.overlay.png").size == (128, 96)
    crop = np.asarray(Image.open(tmp_path / "crops/0.1.text.png"))
    # Cubic interpolation rings by a few levels at the steps of a slanted bar.
    assert crop[len(crop) // 2, 10:-10].max() < 8
    assert crop[1].min() > 247
    assert "Source: 3 regions" in bundle.with_name("out.private").joinpath("report.html").read_text()


def test_pictures_without_text_prove_nothing_in_int8(tmp_path, out):
    for number in range(4):
        Image.new("RGB", (128, 96), (250, 200 + number, 220)).save(tmp_path / f"{number}.png")
    samples = sorted(tmp_path.glob("*.png"))
    model = bar_detector(tmp_path / "m.onnx", "96,128")
    result = onnxport.export(model, to="onnx", task=TASK, precision="int8", samples=samples, out=out)
    assert result.verdict == "inconclusive"


def test_a_build_that_shortens_lines_fails(bundle, pages, tmp_path):
    text = "g (float[1,3,96,128] x) => (float[1,1,96,128] y) { z = Conv(x, w, b)  s = Sigmoid(z)  y = Mul(s, kept) }"
    constants = {"w": np.full((1, 3, 1, 1), -3, np.float32), "b": np.float32([-3])}
    model = save(tmp_path / "m.onnx", text, kept=(np.arange(128) < 64).astype(np.float32), **constants)
    result = onnxport.verify(bundle, model, samples=write_pages(tmp_path / "pages", 12), precision="int8")
    assert result.verdict == "failed"
    assert "region agreement" in result.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [({"resize": "center-crop", "shape": "32x32"}, "lose the text"), ({"pad_value": 0}, "without a letterbox")],
)
def test_options_that_do_not_fit_are_refused(tmp_path, out, options, message):
    with pytest.raises(OnnxportError, match=message):
        export(bar_detector(tmp_path / "m.onnx"), out, **options)


def test_a_coarse_map_is_refused(tmp_path, out):
    text = "g (float[1,3,32,32] x) => (float[1,1,8,8] y) { y = Conv<strides=[4,4]>(x, w) }"
    with pytest.raises(OnnxportError, match="one value for each pixel"):
        export(save(tmp_path / "m.onnx", text, w=weights(1, 3, 4, 4)), out)


@pytest.mark.parametrize("language", sweep_except(["python", "c"], "python"))
def test_a_program_gives_what_run_gives(bundle, tmp_path, language):
    page = page_of_bars([(60, 40, 90, 12, 10), (60, 90, 60, 12, 8), (150, 70, 80, 10, 90)], 131, 177)
    Image.fromarray(page).save(tmp_path / "page.ppm")
    expected = run(bundle, page)
    if language == "python":
        (found,) = python_results(bundle, tmp_path / "page.ppm")
    else:
        folder = new_program(bundle, "c")
        assert "The self-test passed." in make(folder, "selftest", "run", with_onnxruntime())
        assert len(np.load(folder / "selftest/result0.npy")) == 5  # The sixth bar lies in the padding.
        printed = run_c(folder, bundle, tmp_path / "page.ppm", "-o", "results").stdout
        assert expected.summary().text.partition("\n")[2] in printed
        (found,) = saved_results(folder / "results")
    assert len(found) == 3
    np.testing.assert_array_equal(found[:, :8].reshape(-1, 4, 2), expected.polygons)
    np.testing.assert_allclose(found[:, 8], expected.scores, 1e-5)


@pytest.mark.sweep
def test_the_trained_detector_finds_what_rapidocr_finds(tmp_path, out):
    from rapidocr import RapidOCR

    random = np.random.default_rng(5)
    pages = [page_of(random, *size) for size in ((480, 640, 0), (800, 608, 3), (300, 900, -2))]
    Image.fromarray(pages[0][0]).save(tmp_path / "page.png")
    export(trained("det"), out, samples=tmp_path / "page.png")
    reference = RapidOCR()
    for pixels, texts in pages:
        expected = reference(pixels[..., ::-1].copy(), use_cls=False, use_rec=False).boxes
        found = run(out, pixels).polygons
        assert len(found) == len(expected) == len(texts)
        np.testing.assert_allclose(found, expected, atol=2)


@pytest.mark.sweep
@pytest.mark.parametrize("precision", [{"precision": "fp16"}, {"recipe": "int8"}], ids=["fp16", "int8"])
def test_the_trained_detector_runs_wholly_on_the_rk3588s_npu(tmp_path, out, precision):
    random = np.random.default_rng(5)
    for number in range(48 if "recipe" in precision else 4):
        Image.fromarray(page_of(random, 320, 320, random.uniform(-5, 5))[0]).save(tmp_path / f"{number}.png")
    samples = sorted(tmp_path.glob("*.png"))
    result = export(trained("det"), out, "rknn", chip="rk3588", shape="320x320", samples=samples, **precision)
    assert result.target.cpu_operators == []
