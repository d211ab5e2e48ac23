"""The task is decided once, and export and run agree on it."""

import json
import shutil

import numpy as np
import onnx
import pytest

import onnxport
from onnxport import OnnxportError
from onnxport.tasks import TASKS
from support import EXAMPLE, cli, parse, save, weights

ROWS = "g (float[1,16] x) => (float[1,{0}] y) {{ z = MatMul(x, w)  y = {1}(z) }}"


def rows(folder, width, last="Identity"):
    return save(folder / f"{width}.onnx", ROWS.format(width, last), w=weights(16, width))


@pytest.mark.parametrize(
    ("width", "last", "options", "task", "assumed"),
    [
        (128, "Identity", {}, "embedding", True),
        (127, "Identity", {}, "classification", True),
        (128, "Softmax", {}, "classification", False),
        (127, "LpNormalization", {}, "embedding", False),
        (128, "Identity", {"task": "Classification"}, "classification", False),
        (128, "Identity", {"measure": "classes"}, "classification", False),
        (128, "Softmax", {"task": "tensors"}, "tensors", False),
    ],
)
def test_the_user_and_the_graph_come_before_the_shape(tmp_path, out, width, last, options, task, assumed):
    result = onnxport.export(rows(tmp_path, width, last), to="onnx", out=out, **options)
    assert (result.verdict, result.task, result.task_assumed) == ("passed", task, assumed)
    assert result.checks[0].outputs[0].assumed == assumed
    np.save(tmp_path / "x.npy", weights(1, 16))
    said = cli("run", out, tmp_path / "x.npy").stdout
    assert ("highest" in said, "length" in said) == (task == "classification", task == "embedding")
    assert f"Task: {task}" in said


def test_128_classes_are_judged_as_127_are(tmp_path, out):
    np.save(tmp_path / "x.npy", weights(600, 16, seed=3))
    options = {"to": "onnx", "out": out, "precision": "int8", "samples": tmp_path / "x.npy"}
    for width in (127, 128):
        result = onnxport.export(rows(tmp_path, width), task="classification", **options)
        assert (result.verdict, result.budget.measure) == ("passed", "top-1 agreement")
    top1 = result.checks[0].outputs[0].agreement

    done = cli(
        "export", rows(tmp_path, 128), "--to", "onnx", "--recipe", "int8", "--samples", tmp_path / "x.npy", "-o", out
    )
    verdict = done.stdout.splitlines()[0]
    assert verdict.startswith("passed")
    assert "a guess" in verdict
    other = json.loads((out / "onnxport.json").read_text())["checks"][0]["outputs"][0]["other_readings"]
    assert other["classification"] == top1 < 1
    assert f"If the task is classification, the agreement is {other['classification']:.6g}" in verdict


@pytest.mark.parametrize("count", [1, 64])
def test_a_guess_does_not_hide_a_lost_column(tmp_path, count):
    text = """g (float[{0},8] x) => (float[{0},5] y) {{
        b = Gemm(x, w, k)  l = MatMul(x, v)  p = Sigmoid(l)  s = {1}  y = Concat<axis=1>(b, s) }}"""
    constants = {"w": weights(8, 4, scale=30), "v": weights(8, 1), "k": np.float32([300] * 4)}
    ends = {"a.onnx": "Identity(p)", "b.onnx": "Sub(p, p)"}
    models = [save(tmp_path / name, text.format(count, end), **constants) for name, end in ends.items()]
    np.save(tmp_path / "x.npy", weights(20, count, 8))
    (output,) = onnxport.verify(*models, precision="int8", samples=tmp_path / "x.npy").checks[0].outputs
    assert (output.verdict, output.agreement, "index 4 of axis 1" in output.reason) == ("failed", 1, True)


def test_known_classes_are_judged_by_the_answers_alone(tmp_path):
    text = "g (float[1,16] x) => (float[1,9] y) {{ z = MatMul(x, w)  y = Mul(z, k) }}"
    models = [save(tmp_path / f"{k}.onnx", text.format(), w=weights(16, 9), k=np.float32(k)) for k in (1, 1.6)]
    np.save(tmp_path / "x.npy", weights(150, 16))
    options = {"precision": "int8", "samples": tmp_path / "x.npy"}
    assert onnxport.verify(*models, **options).verdict == "failed"
    assert onnxport.verify(*models, task="classification", **options).verdict == "passed"
    assert onnxport.verify(*models, task="classification", samples=tmp_path / "x.npy").verdict == "failed"


def test_a_detector_with_an_argmax_keeps_its_boxes(tmp_path, out, faces):
    text = """g (float[1,3,16,16] x) => (float[1,4,4,4] boxes, int64[1,4,4] labels) {
        boxes = Conv<strides=[4,4]>(x, w)  s = Conv<strides=[4,4]>(x, v)  labels = ArgMax<axis=1, keepdims=0>(s) }"""
    model = save(tmp_path / "m.onnx", text, w=weights(4, 3, 4, 4), v=weights(5, 3, 4, 4, seed=1))
    assert onnxport.export(model, to="onnx", out=out, mean=128, std=128).task == "tensors"
    result = onnxport.load(out).run(faces / "cat.webp")
    assert (list(result.outputs), result.mask) == (["boxes", "labels"], None)


def test_ultralytics_metadata_gives_the_task_and_the_names(tmp_path, out):
    model = rows(tmp_path, 2)
    cli("meta", model, "--set", "task=classify", "--set", "names={0: 'cat', 1: 'dog'}")
    result = onnxport.export(model, to="onnx", out=out)
    assert (result.task, result.task_assumed, result.outputs[0].classes) == ("classification", False, ["cat", "dog"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "clasification"}, "Did you mean classification"),
        ({"task": "speech"}, "needs a recogniser"),
        ({"task": "segmentation"}, "embedding is float32"),
        ({"task": "embedding", "classes": "classes.txt"}, "does not apply to the task embedding"),
        ({"classes": "classes.txt"}, "names 2 classes, from 'a' to 'b', and output 'embedding' has"),
        ({"classes": "absent.txt"}, "is not a file"),
        ({"pad_value": 0}, "without a letterbox"),
        ({"labels": "classes.txt"}, "without --samples"),
        ({"max_drop": 0.01, "precision": "int8"}, "without --labels"),
    ],
)
def test_options_that_do_not_fit(tmp_path, out, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "classes.txt").write_text("a\nb\n")
    with pytest.raises(OnnxportError, match=message):
        onnxport.export(EXAMPLE, to="onnx", out=out, **options)


def test_mobilefacenet_is_an_embedding_in_run_too(data, faces, out):
    result = onnxport.export(data / "models/mobilefacenet.onnx", to="onnx", out=out, mean=127.5, std=128)
    said = cli("run", out, faces).stdout
    assert (result.task, "similarity to the first" in said, "highest" in said) == ("embedding", True, False)


MAP_AND_ROW = """g (float[1,3,16,16] x) => (float[1,5,4,4] map, float[1,5] row) {
    map = Conv<strides=[4,4]>(x, w)  pooled = GlobalAveragePool(map)  row = Flatten(pooled) }"""
OWN_TASKS = {"classify": "classification", "detect": "detection", "semantic": "segmentation"}
OWN_TASKS |= {"segment": "instance-segmentation", "pose": "pose", "obb": "oriented-detection"}
STATED = [*OWN_TASKS, "depth"]


def stating(folder, task, text=MAP_AND_ROW):
    """A model whose metadata states the task. Its shapes fit classes, an embedding and a label map alike."""
    model = parse(text, w=weights(5, 3, 4, 4))
    onnx.helper.set_model_props(model, {"task": task})
    onnx.save(model, folder / "stated.onnx")
    return folder / "stated.onnx"


@pytest.mark.parametrize("stated", STATED)
def test_no_option_reads_a_stated_task_as_another(tmp_path, out, stated):
    model, own = stating(tmp_path, stated), OWN_TASKS.get(stated)
    asking = [({"task": name}, name) for name in TASKS if name != "tensors"]
    asking += [({"decoder": "yolov8"}, "detection"), ({"measure": "classes"}, "classification")]
    asking += [({"measure": "labels"}, "segmentation"), ({"measure": "embedding"}, "embedding")]
    for options in (options for options, task in asking if task != own):
        with pytest.raises(OnnxportError, match=f"task={stated}") as refusal:
            onnxport.export(model, to="onnx", out=out, **options)
        assert (f"--task {own}" if own else "not supported yet") in refusal.value.hint
    assert onnxport.export(model, to="onnx", out=out, task="tensors").verdict == "passed"


@pytest.mark.parametrize("stated", STATED)
def test_class_names_go_to_the_stated_task(tmp_path, out, stated):
    (tmp_path / "names.txt").write_text("\n".join("abcde"))
    options = {"to": "onnx", "out": out, "classes": tmp_path / "names.txt"}
    if stated in ("classify", "semantic"):
        assert onnxport.export(stating(tmp_path, stated), **options).task == OWN_TASKS[stated]
    else:
        with pytest.raises(OnnxportError, match=f"--classes does not fit.*task={stated}") as refusal:
            onnxport.export(stating(tmp_path, stated), **options)
        assert ("Leave out --classes" if stated == "depth" else f"Add --task {OWN_TASKS[stated]}") in refusal.value.hint


@pytest.mark.parametrize("stated", ["detect", "Segment", "pose", "obb"])
@pytest.mark.parametrize(
    "end",
    [
        "(float[1,5] y) {{ {} p = GlobalAveragePool(m)  y = Flatten(p) }}",
        "(float[1,5] y) {{ {} p = GlobalAveragePool(m)  f = Flatten(p)  y = Softmax(f) }}",
        "(float[1,5,4,4] y) {{ {} y = Identity(m) }}",
        "(int64[1,1,4,4] y) {{ {} y = ArgMax<axis=1>(m) }}",
    ],
)
def test_neither_the_graph_nor_a_shape_overrules_a_stated_task(tmp_path, out, stated, end):
    text = "g (float[1,3,16,16] x) => " + end.format("m = Conv<strides=[4,4]>(x, w)")
    result = onnxport.export(stating(tmp_path, stated, text), to="onnx", out=out)
    assert (result.verdict, result.task, result.checks[0].outputs[0].assumed) == ("passed", "tensors", False)
    assert result.checks[0].outputs[0].measure != "top-1 agreement"
    assert not any("--task segmentation" in advice for advice in result.advice)


def test_a_stated_head_that_does_not_fit_leaves_the_shapes_and_the_steps_alone(tmp_path, out):
    text = "g (float[N,3,H,W] x) => (float[N,5,H,W] y) { y = Conv(x, w) }"
    result = onnxport.export(stating(tmp_path, "pose", text), to="onnx", out=out, verify=False)
    assert (result.task, result.inputs[0].shape) == ("tensors", ["N", 3, "H", "W"])
    assert "shape" not in [step.name for step in result.steps]


def test_the_features_of_a_stated_model_may_be_an_embedding(tmp_path, out):
    model = stating(tmp_path, "classify")
    assert onnxport.export(model, to="onnx", out=out, task="embedding", outputs="row").task == "embedding"
    assert onnxport.verify(model, out).verdict == "passed"
    assert onnxport.export(model, to="onnx", out=out, outputs="row").task_assumed


def test_metadata_that_is_wrong_can_be_removed(tmp_path, out):
    model = stating(tmp_path, "segment")
    done = cli("export", model, "--to", "onnx", "--task", "segmentation", "-o", out)
    assert (done.returncode, "meta FILE --unset task" in " ".join(done.stderr.split())) == (2, True)
    cli("meta", model, "--unset", "task")
    assert onnxport.export(model, to="onnx", out=out, task="segmentation").task == "segmentation"


def picture_model(path, outputs):
    """Outputs of these shapes, for a picture of 64x64. Only the shapes mean anything."""
    ports = ", ".join(f"float{shape} y{at}" for at, shape in enumerate(outputs))
    nodes = " ".join(f"y{at} = Mul(mean, w{at})" for at in range(len(outputs)))
    text = f"g (float[1,3,64,64] x) => ({ports}) {{ mean = ReduceMean<keepdims=0>(x)  {nodes} }}"
    return save(path, text, **{f"w{at}": weights(*shape, seed=at) for at, shape in enumerate(outputs)})


LEVELS = [[1, channels, side, side] for side in (8, 4, 2) for channels in (64, 3, 32)]


@pytest.mark.parametrize(
    "outputs",
    [
        pytest.param([[1, 39, 84], [1, 32, 16, 16]], id="yolov8"),
        pytest.param([[1, 32, 16, 16], [1, 252, 40]], id="yolov5"),
        pytest.param([[1, 300, 38], [1, 32, 16, 16]], id="end to end"),
        pytest.param([[1, 90, 4], [1, 90, 3], [1, 90, 32], [1, 16, 16, 32]], id="yolact"),
        pytest.param([[1, 100, 4], [1, 100, 64, 64]], id="queries"),
        pytest.param([[9, 4], [9], [9, 1, 64, 64]], id="mask r-cnn"),
        pytest.param([*LEVELS, [1, 32, 16, 16]], id="split"),
    ],
)
def test_instance_masks_without_metadata_are_not_classes(tmp_path, out, outputs):
    model = picture_model(tmp_path / "m.onnx", outputs)
    (tmp_path / "names.txt").write_text("\n".join(f"class {number}" for number in range(32)))
    for options in ({"task": "segmentation"}, {"measure": "labels"}):
        with pytest.raises(OnnxportError, match="instance segmentation"):
            onnxport.export(model, to="onnx", out=out, **options)
    with pytest.raises(OnnxportError, match=r"instance segmentation|names 32 classes"):
        onnxport.export(model, to="onnx", out=out, classes=tmp_path / "names.txt")
    result = onnxport.export(model, to="onnx", out=out)
    assert (result.verdict, result.task) == ("passed", "tensors")
    assert not any("--task segmentation" in advice for advice in result.advice)


@pytest.mark.parametrize(
    "outputs",
    [
        pytest.param([[1, 252, 85], [1, 2, 64, 64]], id="roads beside boxes"),
        pytest.param([[1, 252, 85], [1, 19, 64, 64]], id="many classes beside boxes"),
        pytest.param([[1, 19, 16, 16], [1, 19, 8, 8], [1, 19, 4, 4]], id="auxiliary heads"),
        pytest.param([[1, 32, 16, 16], [1, 4]], id="one box"),
    ],
)
def test_a_label_map_may_have_other_outputs_beside_it(tmp_path, out, outputs):
    model = picture_model(tmp_path / "m.onnx", outputs)
    assert onnxport.export(model, to="onnx", out=out, task="segmentation", verify=False).task == "segmentation"


def test_the_real_mask_model_is_refused_with_and_without_its_metadata(data, tmp_path, out):
    model = shutil.copyfile(data / "models/yolov8n-seg.onnx", tmp_path / "m.onnx")
    for cause in ("task=segment", "output 'output1' holds"):
        with pytest.raises(OnnxportError, match=f"instance segmentation.*{cause}"):
            onnxport.export(model, to="onnx", out=out, task="segmentation", mean=0, std=255)
        cli("meta", model, "--clear")


def test_two_heads_that_fit_the_task_need_outputs(tmp_path, out):
    text = "g (float[1,16] x) => (float[1,5] a, float[1,5] b) {{ a = MatMul(x, v)  b = {} }}"
    heads = save(tmp_path / "heads.onnx", text.format("MatMul(x, w)"), v=weights(16, 5), w=weights(16, 5, seed=1))
    options = {"to": "onnx", "out": out, "task": "classification"}
    result = onnxport.export(heads, **options)
    assert (result.verdict, "--outputs" in result.reason) == ("inconclusive", True)
    result = onnxport.export(heads, outputs=["b", "a"], **options)
    assert (result.verdict, [port.name for port in result.outputs if port.task]) == ("passed", ["b"])
    one_head = save(tmp_path / "one.onnx", text.format("Softmax(a)"), v=weights(16, 5))
    assert onnxport.export(one_head, **options).verdict == "passed"
