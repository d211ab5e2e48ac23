"""The pass over a camera's frame: its colours against the standards and OpenCV, and its tensor against the steps."""

import subprocess

import cv2
import numpy as np
import pytest

from onnxport.codegen.languages import generate_code
from onnxport.formats.bundle import read_manifest, write_manifest
from onnxport.processing import Cast, ChannelOrder, Layout, Normalize, Resize
from onnxport.processing.image import CenterCrop, Letterbox, ResampleAndCrop
from onnxport.routes import find_target
from programs import STRICT, make, new_program
from support import ROOT, sweep_except
from tests.codegen.frames import COLORS, build_driver, nv12_rows, rgb_to_yuv_matrix, to_rgb

BUILDS = {"checked": STRICT, "optimised": "-O3", "plain": f"-O3 -DONNXPORT_NO_SIMD {STRICT}"}
BUNDLE = ROOT / "tests/public/f870309/bundles/onnx"


@pytest.fixture(scope="module", params=sweep_except(BUILDS, "checked"))
def driver(request, tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("frames"), BUILDS[request.param])


@pytest.mark.parametrize("count", sweep_except([300, 6000], 300))
def test_the_pass_gives_the_bytes_of_the_steps(driver, count):
    done = subprocess.run([*driver, "compare", str(count)], capture_output=True, text=True, check=False)
    assert done.stdout + done.stderr == f"{count} cases\n"


@pytest.mark.parametrize("color", COLORS)
@pytest.mark.parametrize("step", sweep_except([5, 1], 5))
def test_colours_are_within_0_6_of_the_standard(driver, color, step):
    """With a step of 1, this is every combination of Y, U and V."""
    levels, (matrix, offsets) = np.arange(0, 256, step), rgb_to_yuv_matrix(color)
    for us in np.array_split(levels, len(levels) // 32):
        pairs = np.stack(np.meshgrid(us, levels), -1).reshape(-1, 1, 2)
        luma, chroma = np.tile(levels.reshape(2, -1), (len(pairs), 1)), pairs.repeat(len(levels) // 4, 1)
        found = to_rgb(driver, nv12_rows(luma, chroma, luma.shape[1] + 3), "NV12", color, *luma.shape[::-1])
        yuv = np.dstack([luma, chroma.repeat(2, 0).repeat(2, 1)])
        assert np.abs(found - ((yuv - offsets) @ np.linalg.inv(matrix).T).clip(0, 255)).max() <= 0.6


@pytest.mark.parametrize(
    ("form", "shape", "code"),
    [
        ("NV12", (54, 70), cv2.COLOR_YUV2RGB_NV12),
        ("NV21", (54, 70), cv2.COLOR_YUV2RGB_NV21),
        ("I420", (54, 70), cv2.COLOR_YUV2RGB_I420),
        ("YUYV", (36, 70, 2), cv2.COLOR_YUV2RGB_YUYV),
        ("BGR", (36, 70, 3), cv2.COLOR_BGR2RGB),
        ("RGBA", (36, 70, 4), cv2.COLOR_RGBA2RGB),
        ("GREY", (36, 70), cv2.COLOR_GRAY2RGB),
    ],
)
def test_each_format_is_read_as_opencv_reads_it(driver, form, shape, code):
    frame = np.random.default_rng(0).integers(16, 236, shape, np.uint8)
    found = to_rgb(driver, frame.reshape(len(frame), -1), form, "BT601_LIMITED", 70, 36)
    is_yuv = form in ("NV12", "NV21", "I420", "YUYV")
    np.testing.assert_allclose(found, cv2.cvtColor(frame, code).astype(int), atol=1 if is_yuv else 0)


SIZE, BGR, NCHW = {"height": 32, "width": 32}, ChannelOrder(order="bgr"), Layout(layout="NCHW")
NORMALIZE, FLOATS = Normalize(mean=[90, 110, 140], std=[50, 60, 70]), Cast(dtype="float32")
# With the steps that remain after the pass. None is for a frame that is converted as a whole.
PREPARATIONS = {
    "crop": ([CenterCrop(**SIZE), BGR, NORMALIZE, NCHW], []),
    "corner": ([Letterbox(**SIZE, centered=False, pad_value=7), NCHW, FLOATS], []),
    "halves": ([Resize(**SIZE), NORMALIZE, NCHW, Cast(dtype="float16"), FLOATS], []),
    "late order": ([Resize(**SIZE), NORMALIZE, BGR, NCHW], ["order_channels", "to_layout"]),
    "early order": ([BGR, Resize(**SIZE), NORMALIZE, NCHW], None),
    "antialiased": ([ResampleAndCrop(**SIZE, resized=36, kernel="bicubic"), NORMALIZE, NCHW], None),
}


def manifest_with(name):
    manifest = read_manifest(BUNDLE)
    manifest.inputs[0].preprocess = PREPARATIONS[name][0]
    return manifest


@pytest.mark.parametrize("name", PREPARATIONS)
def test_the_pass_takes_over_only_the_steps_that_it_can(name):
    source = generate_code(manifest_with(name), find_target("onnx"), "c").files["bundle.c"]
    routine, remaining = source.partition("void bundle_run_frame")[2], PREPARATIONS[name][1]
    assert ("frame_pixels(" in routine) == (remaining is None)
    after_the_pass = routine.partition("frame_input(")[2].partition("run_stage(")[0]
    assert [part.partition("(")[0] for part in after_the_pass.split("step_")[1:]] == (remaining or [])


@pytest.mark.sweep
@pytest.mark.parametrize("name", PREPARATIONS)
def test_each_preparation_passes_its_selftest(out, name):
    out.mkdir()
    (out / "model.onnx").write_bytes((BUNDLE / "model.onnx").read_bytes())
    write_manifest(out, manifest_with(name))
    assert "grey frame: ok\nThe self-test passed." in make(new_program(out, "c"), "selftest")
