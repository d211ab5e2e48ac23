"""The code in a report runs as it stands, and gives what the verified host steps give."""

import html
import json
import re
import shutil
import subprocess
from typing import get_args

import numpy as np
import onnx
import pytest
import skimage.data
import soundfile
from PIL import Image

import onnxport
from onnxport.core.images import as_image
from onnxport.core.interface import Input, Interface, Output, Scale
from onnxport.core.stages import with_labels
from onnxport.data.scene import generate_scene
from onnxport.processing import Cast, HostStep, L2Normalize, Layout, Reshape, Resize, apply_steps
from onnxport.processing.points import SwapMapAxes
from onnxport.processing.resample import ResampleAndCrop, ResampleWithin
from onnxport.processing.segmentation import Argmax, ClassesFirst, ResizeLogits, Threshold
from onnxport.processing.speech import DecodeCtc, Standardize
from onnxport.processing.tail import Greater, IndexOfMax, Interpolate, Sigmoid, Softmax, Transpose
from onnxport.processing.text import Tokenize
from onnxport.report.html import render_report
from onnxport.runtimes.ort import ort_runner
from onnxport.targets.rknn.environment import toolkit_python
from onnxport.tasks import find_task
from support import EXAMPLE, ROOT, relative_l2, run_onnx, save


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def code_in(page):
    blocks = [html.unescape(re.sub("<.*?>", "", each)) for each in re.findall("<pre.*?>(.*?)</pre>", page, re.S)]
    assert not any("onnxport" in block for block in blocks)
    return blocks


def open_bundle(result):
    shutil.copytree(result.path, ".", dirs_exist_ok=True)
    return code_in((result.path / "report.html").read_text())


def printed(code):
    values = []
    exec(code, {"print": lambda *each: values.extend(each)})
    return values


def put_picture(height, width):
    pixels = np.asarray(Image.fromarray(skimage.data.astronaut()).resize((width, height)))
    Image.fromarray(pixels).save("picture.jpg", "PNG")  # Without loss, whatever it is called.
    return pixels[None]


def source_embedding(pixels):
    tensor = (pixels[..., ::-1] - np.float32([120, 125, 130])) / np.float32([60, 64, 68])
    return run_onnx(EXAMPLE, tensor.transpose(0, 3, 1, 2))[0]


def verified(file, interface, **values):
    with ort_runner(file).through(interface).open() as run:
        return with_labels(run(values), interface, values)


@pytest.mark.parametrize(("route", "index"), [("onnx", 0), ("kneron", 0), ("rknn", 1)])
def test_a_picture_gives_the_embedding_of_the_source(exported, route, index):
    code = open_bundle(exported(route))[index]
    expected = source_embedding(put_picture(32, 32))
    assert relative_l2(printed(code)[0], expected) < 1e-5
    expected = source_embedding(Resize(height=32, width=32).apply(put_picture(90, 50)))
    assert relative_l2(printed(code)[0], expected) < 1e-5


def test_the_code_runs_the_recipe_that_the_search_kept(exported):
    result = exported("auto")
    (code,), pixels = open_bundle(result), put_picture(32, 32)
    with ort_runner(result.path / "model.onnx", optimize=True).through(result.interface_of("model.onnx")).open() as run:
        assert relative_l2(printed(code)[0], run({"image": pixels})["embedding"]) < 1e-5


SIMULATED_BOARD = """
from rknn.api import RKNN

class RKNNLite(RKNN):
    def load_rknn(self, path):
        assert open(path, "rb").read(4) == b"RKNN"
        return self.config(**{config}) or self.load_onnx("model.onnx") or self.build(do_quantization=False)
"""


def test_the_code_for_the_board_runs_in_the_simulator(exported, tmp_path):
    """The simulator has the board's calls, but cannot load a saved file, so it builds the model again."""
    result = exported("rknn")
    config = {"target_platform": "rk3588"} | result.target.model_dump(include={"mean_values", "std_values"})
    (tmp_path / "rknnlite").mkdir()
    (tmp_path / "rknnlite/api.py").write_text(SIMULATED_BOARD.format(config=config))
    expected = source_embedding(put_picture(32, 32))
    code = open_bundle(result)[0] + "np.save('result.npy', embedding)"
    done = subprocess.run([toolkit_python(), "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert relative_l2(np.load("result.npy"), expected) < 1e-2


def test_speech_is_transcribed_at_any_rate(exported):
    (code,) = open_bundle(exported("speech"))
    audio, rate = soundfile.read(ROOT / "examples/digits.flac")
    soundfile.write("speech.wav", np.stack([audio, audio], 1).repeat(2, 0), 2 * rate)
    assert [text.strip() for text in printed(code)] == ["four two seven one"]


@pytest.mark.parametrize(
    ("model", "options"),
    [("hybrid", {"head": "ctc"}), ("stream", {"streaming": True}), ("stream", {"streaming": True, "head": "ctc"})],
)
def test_other_recognisers_hear_what_their_check_heard(data, out, model, options, monkeypatch):
    monkeypatch.setattr("onnxport.sources.nemo.framework.installed_version", lambda: None)
    clip = min((data / "nemo/clips").iterdir())
    result = onnxport.export(data / f"nemo/tiny_{model}.nemo", to="sherpa-onnx", out=out, samples=clip, **options)
    soundfile.write("speech.wav", *soundfile.read(clip))
    heard = result.checks[-1].outputs[0].transcripts[0].candidate
    assert heard
    assert printed(open_bundle(result)[0])[0].strip() == heard


def put_cloud(result):
    cloud = generate_scene(result.inputs[0].preprocess[0], 7).astype(np.float32)
    cloud[5, 3], cloud[6, 0] = np.nan, 1e9
    cloud.tofile("cloud.bin")
    return cloud


def test_a_cloud_gives_the_map(exported):
    result = exported("lidar")
    (code,), cloud = open_bundle(result), put_cloud(result)
    (expected,) = verified(result.path / "model.onnx", result.interface_of("model.onnx"), points=cloud).values()
    assert relative_l2(printed(code)[0], expected) < 1e-5


def test_libspconv_gets_its_voxels_and_its_grid(exported):
    result = exported("libspconv")
    (python, cpp), cloud = open_bundle(result), put_cloud(result)
    printed(python)
    for port in result.inputs:
        expected = apply_steps(port.preprocess, cloud)
        assert len(expected) == 3000
        np.testing.assert_allclose(np.fromfile(f"{port.name}.raw", port.dtype), expected.ravel(), rtol=1e-3, atol=1e-6)
    assert "set_grid_size({41, 48, 64})" in cpp


def code_for(exported, inputs, outputs, task="tensors"):
    manifest = exported("unchecked").model_copy(update={"inputs": inputs, "outputs": outputs, "task": task})
    return code_in(render_report(manifest))[0]


TENSOR_STEPS = [
    [Layout(layout="NHWC"), Cast(dtype="float16"), Reshape(shape=[2, -1])],
    [SwapMapAxes()],
    [Interpolate(height=9, width=7, align_corners=True), Softmax(axis=1), IndexOfMax(axis=1, keepdims=True)],
    [Transpose(axes=[0, 3, 2, 1]), Softmax(axis=3, log=True)],
    [Sigmoid(), Greater(threshold=0.4), Cast(dtype="int64")],
    [L2Normalize(axis=1, scale=3.0)],
    *([L2Normalize(axis=-1, epsilon=2.5, guard=guard)] for guard in ("max", "add", "add_to_square")),
    [ResizeLogits(height=37, width=20, align_corners=False), Argmax()],
    [ResizeLogits(height=37, width=20, align_corners=True), Argmax()],
    [ResizeLogits(height=None, width=None, align_corners=False), Threshold(threshold=0.3)],
    [ClassesFirst(), Threshold(threshold=0.3, sigmoid=False)],
]


@pytest.mark.parametrize("steps", TENSOR_STEPS, ids=lambda steps: "+".join(step.op for step in steps))
def test_each_step_after_the_model(exported, tmp_path, steps):
    path = save(
        tmp_path / "model.onnx",
        "g (float[2,3,8,12] x) => (float[2,3,4,6] y) { y = MaxPool <kernel_shape=[2,2], strides=[2,2]> (x) }",
    )
    interface = Interface(inputs=[Input(name="x")], outputs=[Output(name="y", postprocess=steps)])
    np.save("x.npy", x := np.random.default_rng(0).normal(-1, 1, (2, 3, 8, 12)).astype(np.float32))
    *_, expected = verified(path, interface, x=x).values()
    (found,) = printed(code_for(exported, interface.inputs, interface.outputs))
    assert found.dtype == expected.dtype
    assert relative_l2(found, expected) < 1e-6


RESIZE_MODES = ["letterbox", "letterbox-corner", "center-crop"]


def fitted_port(mode):
    return as_image(Input(name="x", shape=[1, 3, 20, 30], dtype="float32"), resize=mode)


@pytest.mark.parametrize("mode", RESIZE_MODES)
def test_each_way_to_resize(exported, tmp_path, mode):
    save(tmp_path / "model.onnx", "g (float[1,3,20,30] x) => (float[1,3,20,30] y) { y = Identity(x) }")
    expected = apply_steps(fitted_port(mode).preprocess, put_picture(70, 45))
    np.testing.assert_array_equal(printed(code_for(exported, [fitted_port(mode)], [Output(name="y")]))[0], expected)


RESAMPLING = [
    ResampleAndCrop(height=20, width=30, resized=33, kernel="bicubic", crop_rounding="even"),
    ResampleWithin(shorter=20, longer=28, kernel="bilinear"),
]
WITH_A_HUB_MODEL = {Tokenize, Standardize, DecodeCtc}
"""tests/sources/hub runs the code of those."""


@pytest.mark.parametrize("step", RESAMPLING, ids=lambda step: step.op)
def test_each_way_to_resample(exported, tmp_path, step):
    save(tmp_path / "model.onnx", "g (uint8[1,H,W,3] x) => (uint8[1,H,W,3] y) { y = Identity(x) }")
    port, expected = Input(name="x", kind="image", preprocess=[step]), step.apply(put_picture(70, 45))
    np.testing.assert_array_equal(printed(code_for(exported, [port], [Output(name="y")]))[0], expected)


def test_no_host_step_is_left_out_of_these_tests(exported):
    ports = [*exported("onnx").inputs, *exported("lidar").inputs, *(fitted_port(mode) for mode in RESIZE_MODES)]
    tested = {type(step) for steps in [*TENSOR_STEPS, *(port.preprocess for port in ports)] for step in steps}
    assert tested | {*map(type, RESAMPLING)} | WITH_A_HUB_MODEL == set(get_args(get_args(HostStep)[0]))


@pytest.mark.parametrize(
    ("shape", "dtype"), [([1, 1, 20, 30], "float32"), ([3, 3, 20, 30], "float32"), ([1, 20, 30, 3], "uint8")]
)
def test_grey_batched_and_channels_last_pictures(exported, tmp_path, shape, dtype):
    kind = f"{dtype.removesuffix('32')}{shape}"
    save(tmp_path / "model.onnx", f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    port = as_image(Input(name="x", shape=shape, dtype=dtype))
    expected = apply_steps(port.preprocess, put_picture(20, 30)).repeat(shape[0], 0)
    assert relative_l2(printed(code_for(exported, [port], [Output(name="y")]))[0], expected) < 1e-3


@pytest.mark.parametrize("size", [(50, 70), (10, 30)])
def test_a_sliding_window_covers_the_picture(exported, tmp_path, size):
    """A model that looks at one pixel at a time gives the same labels however the picture is cut."""
    save(tmp_path / "model.onnx", "g (float[1,3,16,24] x) => (float[1,3,16,24] y) { y = Neg(x) }")
    port = as_image(Input(name="x", shape=[1, 3, 16, 24], dtype="float32"))
    port.window, port.stride = (16, 24), (11, 15)
    output = Output(name="y", postprocess=[ResizeLogits(height=16, width=24, align_corners=False), Argmax()])
    expected = put_picture(*size)[0].argmin(-1)
    np.testing.assert_array_equal(printed(code_for(exported, [port], [output], "segmentation"))[0], expected)


@pytest.mark.parametrize(
    ("size", "changes"),
    [
        ((40, 61), {"window": (16, 24), "stride": (11, 15)}),
        ((9, 30), {"window": (16, 24), "stride": (11, 15)}),
        ((100, 50), {"window": (16, 24), "scale": Scale(height=40, width=60, keep_ratio=True)}),
        ((100, 50), {}),
    ],
)
def test_the_code_gives_the_mask_of_onnxport_run(exported, tmp_path, size, changes):
    pool = "y = AveragePool <kernel_shape=[4,4], strides=[4,4]> (x)"
    path = save(tmp_path / "model.onnx", f"g (float[1,3,16,24] x) => (float[1,3,4,6] y) {{ {pool} }}")
    port = Input(name="x", shape=[1, 3, 16, 24], dtype="float32")
    port = as_image(port, [90, 110, 140], [50, 60, 70], "bgr", None if changes else "letterbox")
    output = Output(name="y", postprocess=[ResizeLogits(height=16, width=24, align_corners=False), Argmax()])
    interface = Interface(inputs=[port.model_copy(update=changes)], outputs=[output])
    with ort_runner(path).through(interface).open() as run:
        expected = find_task("segmentation").predict("", run, {"x": put_picture(*size)}, interface).mask
    assert (expected.shape, len(np.unique(expected)) > 1) == (size, True)
    np.testing.assert_array_equal(printed(code_for(exported, interface.inputs, [output], "segmentation"))[0], expected)


def test_names_stay_names(tmp_path, out):
    path = save(
        tmp_path / "m.onnx", "g (float[2] a, float[2] b) => (float[2] c, float[2] d) { c = Sub(a, b) d = Neg(a) }"
    )
    names = {"a": "np", "b": '1"\nraise SystemExit("\\', "c": "for", "d": "print</pre>ü"}
    model = onnx.load(path)
    for value in (*model.graph.input, *model.graph.output):
        value.name = names[value.name]
    for side in (side for node in model.graph.node for side in (node.input, node.output)):
        side[:] = [names[name] for name in side]
    onnx.save(model, path)
    (code,) = open_bundle(onnxport.export(path, to="onnx", out=out, name="my model"))
    for file, values in zip(re.findall(r"np\.load\((.*)\)", code), ([5, 7], [1, 2]), strict=True):
        np.save(json.loads(file), np.float32(values))
    np.testing.assert_array_equal(printed(code), [[4, 5], [-5, -7]])


def test_the_optimiser_is_switched_off_if_it_failed_its_check(exported):
    manifest = exported("onnx").model_copy(deep=True)
    assert "ORT_DISABLE_ALL" not in open_bundle(manifest)[0]
    manifest.checks[1].verdict = "failed"
    (code,) = code_in(render_report(manifest))
    expected = source_embedding(put_picture(32, 32))
    assert "ORT_DISABLE_ALL" in code
    assert relative_l2(printed(code)[0], expected) < 1e-5
