"""With --task, what cannot stay on the NPU at the end of a graph moves to the host."""

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxport
from detectors import square_detector, write_squares
from support import operators, parse, run_onnx, weights

CONSTANTS = {
    "w": weights(5, 3, 4, 4, scale=0.01),
    "m": weights(5, 5),
    "size": np.int64([1, 5, 32, 48]),
    "first": np.int64([0]),
    "limit": np.float32(0.5),
}
MAP = "c = Conv<strides=[4,4]>(x, w)"
FULL = f'{MAP} r = Resize<mode="linear">(c, , , size)'
ROW = f"{MAP} p = GlobalAveragePool(c) f = Flatten(p) g = Gemm(f, m)"
PICTURE = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
PIXELS = {"mean": 128, "std": 1}


def saved(folder, body, outputs="y"):
    used = {name: value for name, value in CONSTANTS.items() if f" {name})" in body}
    declared = ", ".join(f"float {name}" for name in outputs.split())
    model = parse(f"g (float[1,3,32,48] x) => ({declared}) {{ {body} }}", **used)
    for output in model.graph.output:
        output.ClearField("type")
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "m.onnx")
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("options", "task", "body", "steps"),
    [
        ({}, "classification", f"{ROW} y = Softmax(g)", "softmax"),
        ({}, "classification", f"{ROW} y = LogSoftmax(g)", "softmax"),
        ({}, "classification", f"{ROW} y = ArgMax<axis=-1, keepdims=0>(g)", "index_of_max"),
        ({"chip": "kl730"}, "classification", f"{ROW} y = Softmax(g)", ""),
        ({}, "embedding", f"{ROW} n = ReduceL2<axes=[1]>(g) y = Div(g, n)", "l2_normalize"),
        ({}, "segmentation", f"{FULL} y = Softmax<axis=1>(r)", "interpolate softmax"),
        ({}, "segmentation", f"{FULL} y = Identity(r)", "argmax"),
        ({}, "segmentation", f"{FULL} y = Transpose<perm=[0,2,3,1]>(r)", "interpolate transpose classes_first argmax"),
        ({}, "segmentation", f"{FULL} a = ArgMax<axis=1>(r) y = Cast<to=6>(a)", "interpolate index_of_max cast"),
        (
            {},
            "segmentation",
            f"{MAP} t = Transpose<perm=[0,2,3,1]>(c) y = ArgMax<axis=3, keepdims=0>(t)",
            "transpose index_of_max",
        ),
        ({"opset": 11}, "tensors", f"{MAP} y = Softmax<axis=1>(c)", "transpose softmax transpose"),
        ({"chip": "kl520"}, "tensors", f"{MAP} s = Sigmoid(c) y = Greater(s, limit)", "sigmoid greater"),
        ({"chip": "kl520"}, "tensors", f"{MAP} y = Squeeze(c, first)", "reshape"),
    ],
)
def test_the_bundle_gives_the_sources_answers(tmp_path, options, task, body, steps):
    source, picture = saved(tmp_path, body), tmp_path / "picture.png"
    Image.fromarray(PICTURE).save(picture)
    options = {"to": "kneron", "chip": "kl720", "task": task, **PIXELS, **options}
    bundle = onnxport.export(source, out=tmp_path / "out", **options)
    assert (bundle.verdict, bundle.target.findings) == ("passed", []), bundle.reason
    assert [step.op for step in bundle.outputs[0].postprocess][: len(steps.split()) or None] == steps.split()

    (expected,) = run_onnx(source, PICTURE.transpose(2, 0, 1)[None].astype(np.float32) - 128)
    result = onnxport.load(bundle.path).run(picture)
    np.testing.assert_allclose(result.outputs["y"], expected, atol=1e-5, strict=True)
    if task == "segmentation":
        plain = onnxport.export(source, to="onnx", task=task, out=tmp_path / "plain", verify=False, **PIXELS)
        np.testing.assert_array_equal(result.mask, onnxport.load(plain.path).run(picture).mask)


def test_without_a_task_the_outputs_stay_and_the_remedy_names_it(tmp_path, out):
    bundle = onnxport.export(saved(tmp_path, f"{ROW} y = Softmax(g)"), to="kneron", chip="kl720", out=out)
    assert (bundle.outputs[0].name, bundle.outputs[0].postprocess) == ("y", [])
    assert "--task" in bundle.target.findings[0]["remedy"]


def test_labels_from_the_host_are_scored_like_the_sources(tmp_path, out):
    source = saved(tmp_path, f"{FULL} y = ArgMax<axis=1, keepdims=0>(r)")
    (labels,) = run_onnx(source, PICTURE.transpose(2, 0, 1)[None].astype(np.float32) - 128)
    data = {"samples": tmp_path / "pictures", "labels": tmp_path / "masks"}
    for folder, content in zip(data.values(), (PICTURE, labels[0].astype(np.uint8)), strict=True):
        folder.mkdir()
        Image.fromarray(content).save(folder / "a.png")
    bundle = onnxport.export(source, to="kneron", chip="kl720", task="segmentation", out=out, **PIXELS, **data)
    assert (bundle.verdict, bundle.outputs[0].shape) == ("passed", [1, 5, 8, 12]), bundle.reason
    assert bundle.accuracy.bundle == onnxport.evaluate(out, **data).value == 1


def test_a_detectors_head_comes_off(tmp_path, out):
    source, samples = square_detector(tmp_path / "m.onnx"), write_squares(tmp_path, 8)["samples"]
    bundle = onnxport.export(source, to="kneron", chip="kl720", task="detection", samples=samples, out=out)
    assert (bundle.verdict, bundle.target.findings) == ("passed", []), bundle.reason
    assert bundle.postprocess[0].op == "yolov8_head"
    assert onnxport.verify(source, out, samples=samples).verdict == "passed"


def test_outputs_that_share_a_tail(tmp_path, out):
    source = saved(tmp_path, f"{ROW} s = Softmax(g) y = ArgMax<axis=1>(s)", "g s y")
    bundle = onnxport.export(source, to="kneron", chip="kl720", task="classification", out=out)
    assert (bundle.verdict, bundle.target.findings) == ("passed", []), bundle.reason
    assert [port.key for port in bundle.outputs] == ["g", "s", "y"]
    assert onnxport.verify(source, out).verdict == "passed"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"{ROW} y = ArgMax<axis=1, select_last_index=1>(g)", "ArgMax"),
        (f"{ROW} s = Softmax(g) y = Gemm(s, m)", "Softmax"),
        (f'{MAP} r = Resize<mode="cubic">(c, , , size) y = ArgMax<axis=1>(r)', "MatMul"),
    ],
)
def test_what_no_processing_step_computes_stays_in_the_graph(tmp_path, out, body, left):
    bundle = onnxport.export(saved(tmp_path, body), to="kneron", chip="kl720", task="tensors", out=out)
    assert bundle.verdict == "passed", bundle.reason
    assert left in operators(out / "model.onnx")
