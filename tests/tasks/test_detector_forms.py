"""One detector in the forms that exporters give it. Each is read right or refused."""

import numpy as np
import onnx
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image

import onnxport
from detectors import (
    ANCHORS,
    CELLS,
    HEIGHT,
    WIDTH,
    anchor_detector,
    assert_finds_the_squares,
    square_detector,
    write_squares,
)
from onnxport import OnnxportError
from programs import python_results
from support import EXAMPLE, cli, parse, save

DETECT = {"to": "onnx", "task": "detection"}
ROWS = "Transpose<perm=[0,2,1]>"
BEST = "best = ReduceMax<axes=[1]>(scores)  which = ArgMax<axis=1>(scores)  kind = Cast<to=1>(which)"
TOP_K = f"""top, places = TopK<axis=2>(best, k)  wide = Expand(places, shape)
    chosen = GatherElements<axis=2>(table, wide)  y = {ROWS}(chosen)"""
EIGHT = {"k": np.array([8]), "shape": np.array([1, 6, 8])}
SIDES = np.float32([WIDTH, HEIGHT] * 2)[:, None]
NMS = {"most": [50], "one": 1, "two": 2, "zero": [0], "overlap": np.float32([0.5]), "least": np.float32([0.1])}
PICK = "places = Gather<axis=1>(kept, two)  all = Squeeze(rows, zero)"
FORMS = {
    "top-k": ("final", f"{BEST}  table = Concat<axis=1>(xyxy, best, kind)  {TOP_K}", "float[1,8,6] y", EIGHT),
    "RT-DETR": (
        "rtdetr",
        f"{BEST}  unit = Div(boxes, units)  table = Concat<axis=1>(unit, best, kind)  {TOP_K}",
        "float[1,8,6] y",
        EIGHT | {"units": SIDES},
    ),
    "older RT-DETR": (
        "rtdetr",
        f"{BEST}  unit = Div(boxes, units)  table = Concat<axis=1>(unit, scores)  {TOP_K}",
        "float[1,8,7] y",
        EIGHT | {"units": SIDES, "shape": np.array([1, 7, 8])},
    ),
    "YOLOv6": (
        "yolov6",
        f"table = Concat<axis=1>(boxes, ones, scores)  y = {ROWS}(table)",
        f"float[1,{CELLS},8] y",
        {"ones": np.ones((1, 1, CELLS), np.float32)},
    ),
    "YOLO-NAS apart": (
        "yolo-nas",
        f"a = {ROWS}(xyxy)  b = {ROWS}(scores)",
        f"float[1,{CELLS},4] a, float[1,{CELLS},3] b",
        {},
    ),
    "PP-YOLOE": ("yolo-nas", f"a = {ROWS}(xyxy)", f"float[1,3,{CELLS}] scores, float[1,{CELLS},4] a", {}),
    "YOLO-NAS flat": (
        "final",
        f"""{BEST}  rows = {ROWS}(xyxy)  kept = NonMaxSuppression(rows, best, most, overlap, least)
        picture = Sub(kind, kind)  table = Concat<axis=1>(picture, xyxy, best, kind)  listed = {ROWS}(table)
        places = Gather<axis=1>(kept, two)  all = Squeeze(listed, zero)  y = Gather(all, places)""",
        "float[n,7] y",
        NMS,
    ),
    "NMS in each class": (
        "final",
        f"""rows = {ROWS}(xyxy)  kept = NonMaxSuppression(rows, scores, most, overlap, least)  {PICK}
        labels = Gather<axis=1>(kept, one)  corners = Gather(all, places)  confidence = GatherND(scores, kept)""",
        "int64[n] labels, float[n] confidence, float[n,4] corners",
        NMS,
    ),
    "DeepStream": (
        "final",
        f"{BEST}  table = Concat<axis=1>(xyxy, best, kind)  y = {ROWS}(table)",
        f"float[1,{CELLS},6] y",
        {},
    ),
    "Caffe": (
        "final",
        f"""{BEST}  picture = Sub(kind, kind)  unit = Div(xyxy, units)
        table = Concat<axis=1>(picture, kind, best, unit)  rows = {ROWS}(table)  y = Unsqueeze(rows, zero)""",
        f"float[1,1,{CELLS},7] y",
        {"units": SIDES, "zero": [0]},
    ),
    "corners": ("yolo-nas", "y = Concat<axis=1>(xyxy, scores)", f"float[1,7,{CELLS}] y", {}),
    "maps beside the table": (
        "yolov8",
        "y = Concat<axis=1>(boxes, scores)  raw = Concat<axis=1>(b16, c16)",
        f"float[1,19,4,6] raw, float[1,7,{CELLS}] y",
        {},
    ),
}


def form(name, folder):
    _, end, outputs, constants = FORMS[name]
    return square_detector(folder / "m.onnx", end, outputs, **constants)


def with_metadata(path, **metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def family_of(result):
    return next(step.change for step in result.steps if step.name == "decoder").split()[3].rstrip(",")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_boxes_and_loses_its_head_below_fp32(tmp_path, out, name, precision):
    is_stretched = FORMS[name][0] == "rtdetr"
    result = onnxport.export(form(name, tmp_path), out=out, precision=precision, verify=False, **DETECT)
    assert (family_of(result), result.inputs[0].preprocess[0].op == "resize") == (FORMS[name][0], is_stretched)
    assert (result.postprocess[0].op == "yolov8_head") == (precision == "fp16")
    result = onnxport.export(form(name, tmp_path), out=out, precision=precision, resize="letterbox", **DETECT)
    assert result.verdict == "passed", result.reason
    assert_finds_the_squares(out)


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("top-k", (None, 8, False, False)),
        ("YOLO-NAS flat", (0.5, 50, False, True)),
        ("NMS in each class", (0.5, 300, True, False)),
    ],
)
def test_the_host_chooses_boxes_as_the_tail_that_was_cut_off_did(tmp_path, out, name, kept):
    path, samples = form(name, tmp_path), write_squares(tmp_path / "set", 4)["samples"]
    result = onnxport.export(path, to="ncnn", out=out, task="detection", samples=samples)
    nms = result.postprocess[-2]
    assert result.verdict == "passed", result.reason
    assert (nms.iou_threshold, nms.max_boxes, nms.every_class, nms.class_agnostic) == kept
    assert_finds_the_squares(out)
    assert onnxport.verify(path, out, samples=samples).verdict == "passed"


def test_a_generated_program_reads_a_table_as_onnxport_does(tmp_path, out):
    onnxport.export(form("PP-YOLOE", tmp_path), out=out, **DETECT)
    picture = write_squares(tmp_path / "set", 4)["samples"] / "3.png"
    expected = onnxport.load(out).run(picture).boxes
    (found,) = python_results(out, picture)
    np.testing.assert_allclose(found[:, :4], expected, atol=1e-3)


def test_a_bias_in_an_add_does_not_hide_the_head(tmp_path, out):
    model = onnx.load(form("top-k", tmp_path))
    for at, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type == "Conv" and len(node.input) == 3:
            name, node.output[0] = node.output[0], f"{node.output[0]}_plain"
            model.graph.node.insert(at + 1, onnx.helper.make_node("Add", [node.output[0], f"{name}_bias"], [name]))
            model.graph.node.insert(0, onnx.helper.make_node("Reshape", [node.input.pop(), "column"], [f"{name}_bias"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, -1, 1, 1]), "column"))
    onnx.save(model, tmp_path / "m.onnx")
    result = onnxport.export(tmp_path / "m.onnx", out=out, precision="fp16", **DETECT)
    assert [port.name for port in result.outputs] == ["b16", "c16", "b32", "c32"]
    assert_finds_the_squares(out)


def test_yolov7s_end_to_end_export_loses_its_head_with_the_anchors_measured(tmp_path, out):
    end = f"""box, found, classes = Split<axis=2>(rows, by_role)  xyxy = MatMul(box, to_corners)
        product = Mul(found, classes)  best = ReduceMax<axes=[2]>(product)  which = ArgMax<axis=2>(product)
        kind = Cast<to=1>(which)  turned = {ROWS}(best)  picture = Sub(kind, kind)
        kept = NonMaxSuppression(xyxy, turned, most, overlap, least)  places = Gather<axis=1>(kept, last)
        table = Concat<axis=2>(picture, xyxy, kind, best)  flat = Squeeze(table, zero)  y = Gather(flat, places)"""
    to_corners = np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    constants = NMS | {"two": np.float32(2), "last": 2, "by_role": [4, 1, 3], "to_corners": to_corners}
    path = anchor_detector(tmp_path / "m.onnx", end, "float[n,7] y", **constants)
    result = onnxport.export(path, out=out, precision="fp16", **DETECT)
    assert (result.verdict, result.postprocess[0].anchors) == ("passed", ANCHORS), result.reason
    assert_finds_the_squares(out)


SUMS = "".join(
    f"s{s} = Sigmoid(c{s})  t{s} = ReduceSum(s{s}, one)  u{s} = Clip(t{s}, , whole)  j{s} = Concat<axis=1>(b{s}, c{s}) "
    for s in (16, 32)
)


@pytest.mark.parametrize("names", ["bsu", "bs", "sb", "bc", "j"])
def test_a_yolov8_file_that_ends_at_its_maps(tmp_path, out, names):
    """Rockchip's have nine or six, after the sigmoid."""
    channels = {"b": 64, "s": 3, "c": 3, "u": 1, "j": 67}
    outputs = ", ".join(f"float[1,{channels[n]},{HEIGHT // s},{WIDTH // s}] {n}{s}" for s in (16, 32) for n in names)
    sixteen_bins = {
        "wb": np.random.default_rng(0).normal(0, 0.02, (64, 3, 1, 1)).astype(np.float32),
        "bb": np.float32(([4, 4] + [-8] * 14) * 4),
        "steps": np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1),
        "by_side": np.array([1, 4, 16, CELLS]),
    }
    path = square_detector(tmp_path / "m.onnx", SUMS, outputs, one=[1], whole=np.float32(1), **sixteen_bins)
    result = onnxport.export(path, out=out, precision="fp16", **DETECT)
    assert (result.verdict, len(result.outputs)) == ("passed", 2 * len(names)), result.reason
    assert_finds_the_squares(out)


@pytest.mark.parametrize("operator", ["Sigmoid", "Identity"])
def test_a_yolov5_file_that_ends_at_its_maps_is_inconclusive_without_its_anchors(tmp_path, out, operator):
    end = f"y = {operator}(m16)  z = {operator}(m32)"
    path = anchor_detector(tmp_path / "m.onnx", end, "float[1,24,4,6] y, float[1,24,2,3] z")
    assumed = cli("export", path, "--to", "onnx", "--task", "detection", "--save-samples", "-o", out)
    assert (assumed.returncode, "--anchors" in assumed.stdout) == (3, True), assumed.stdout + assumed.stderr
    assert onnxport.verify(out).verdict == onnxport.verify(out, out).verdict == "inconclusive"
    assert onnxport.export(path, to="onnx", out=out, anchors=ANCHORS).verdict == "passed"
    assert_finds_the_squares(out)
    for anchors, message in (("1,2,3,4,5", "has 5 numbers"), ("small", "not sizes")):
        with pytest.raises(OnnxportError, match=message):
            onnxport.export(path, to="onnx", out=out, anchors=anchors)


TAILS = {
    "known": "sure = Identity(scores)",
    "unknown": "sure = Mul(scores, scores)",
    "hidden": "sure = MatMul(scores, same)",
}
"""A head that onnxport knows, one that it can only run alone, and one behind a layer, where only values are left."""


def rearranged(folder, tail, box_form, unit, scores, order, is_transposed, is_wide=True):
    """Wide boxes are twice as wide as the squares, so that a width taken for a height shows."""
    first, second = {"corners": ("xyxy", "xyxy"), "center": ("boxes", "boxes"), "top-left": ("xyxy", "boxes")}[box_form]
    end = f"""{TAILS[tail]}  {BEST.replace("scores", "sure")}  p, p2 = Split<axis=1>({first})
        q2, q = Split<axis=1>({second})  box = Concat<axis=1>(p, q)  unit = Div(box, units)
        plain = Concat<axis=1>(unit, {"sure" if scores == "each class" else "best, kind"})
        table = Gather<axis=1>(plain, order)"""
    end += f" {TOP_K.replace(' y =', ' rows =')}" if scores == "top-k" else f" rows = {ROWS}(table)"
    end += f" y = {ROWS if is_transposed else 'Identity'}(rows)"
    wide = np.float32([[-4, 4, -4, -4], [4, 4, -4, -4]] * 2).ravel()
    constants = ({"bb": wide} if is_wide else {}) | {"order": np.array(order), "same": np.eye(CELLS, dtype=np.float32)}
    constants |= {"k": np.array([24]), "shape": np.array([1, 6, 24])}
    units = {"pixels": np.float32(1), "shares": SIDES, "percent": SIDES / 100}[unit]
    return square_detector(folder / "m.onnx", end, "float[a,b,c] y", units=units, **constants)


def is_read_right(path, out):
    """False if it is refused."""
    try:
        onnxport.export(path, out=out, resize="letterbox", verify=False, **DETECT)
    except OnnxportError as error:
        assert "--decoder" in str(error)  # noqa: PT017
        return False
    assert_finds_the_squares(out, wider=16)
    return True


@settings(max_examples=60, phases=[Phase.generate])
@given(
    data=st.data(),
    tail=st.sampled_from([*TAILS]),
    box_form=st.sampled_from(["corners", "center", "top-left"]),
    unit=st.sampled_from(["pixels", "shares", "percent"]),
    scores=st.sampled_from(["top-k", "best class", "each class"]),
    is_transposed=st.booleans(),
)
def test_any_columns_form_and_units_are_read_right_or_refused(
    tmp_path_factory, data, tail, box_form, unit, scores, is_transposed
):
    order = data.draw(st.permutations(range(6)))
    if scores == "each class":  # The order of the classes is their numbering.
        box, at = [column for column in order if column < 4], data.draw(st.integers(0, 3))
        order = [*range(4, 4 + at), *box, *range(4 + at, 7)]
    # What the docs say is assumed, where the tail cannot show it.
    x, y, width, height = map(order.index, range(4))
    if tail != "known" and (x < y) != (width < height):
        order[width], order[height] = order[height], order[width]
    if tail == "hidden":
        unit = "shares" if unit == "percent" else unit
        order = [column ^ 1 if column < 4 and scores == "top-k" and y < x else column for column in order]
    folder = tmp_path_factory.mktemp("order")
    is_read = is_read_right(rearranged(folder, tail, box_form, unit, scores, order, is_transposed), folder / "out")
    assert is_read or tail != "known" or scores == "each class"


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(
    "table",
    [
        ("corners", "pixels", "top-k", range(6), False),
        ("corners", "pixels", "best class", range(6), False),
        ("corners", "pixels", "each class", range(7), True),
        ("center", "shares", "top-k", range(6), False),
        ("center", "shares", "each class", range(7), True),
    ],
)
def test_the_usual_orders_are_read_behind_any_tail(tmp_path, out, tail, table):
    path = rearranged(tmp_path, tail, *table, is_wide=False)
    onnxport.export(path, out=out, resize="letterbox", verify=False, **DETECT)
    assert_finds_the_squares(out)


def test_two_readings_are_named_and_each_name_works(tmp_path, out):
    path = rearranged(tmp_path, "unknown", "top-left", "pixels", "best class", range(6), False)
    refused = cli("export", path, "--to", "onnx", "--task", "detection", "-o", out)
    choices = [line.split()[1] for line in refused.stderr.splitlines() if line.strip().startswith("--decoder")]
    assert (refused.returncode, choices) == (2, ["final:cx,cy,w,h,score,class", "final:x1,y1,w,h,score,class"])
    onnxport.export(path, to="onnx", out=out, decoder=choices[1])
    assert_finds_the_squares(out, wider=16)


def test_an_objectness_among_the_classes_is_refused(tmp_path, out):
    path = anchor_detector(tmp_path / "m.onnx", "y = Gather<axis=2>(rows, order)", order=[0, 1, 2, 3, 5, 4, 6, 7])
    with pytest.raises(OnnxportError, match="fit no --decoder"):
        onnxport.export(path, out=out, **DETECT)


def test_the_metadata_says_that_a_picture_is_stretched(tmp_path, out):
    path = rearranged(tmp_path, "hidden", "center", "shares", "each class", range(7), False)
    result = onnxport.export(with_metadata(path, task="detect", head="RTDETRDecoder"), out=out, **DETECT)
    assert (result.inputs[0].preprocess[0].op, result.postprocess[-2].iou_threshold) == ("resize", None)


def test_rows_that_fit_several_families_ask_for_the_decoder(tmp_path, out):
    end = f"one = Conv(scores, same)  s = Sigmoid(one)  z = Concat<axis=1>(fixed, s)  y = {ROWS}(z)"
    boxes = [[np.tile(np.arange(8, 96, 16), 5), np.repeat(np.arange(8, 64, 12), 6), [16] * 30, [16] * 30]]
    same = np.float32(20 * np.eye(3) - 3)[..., None]
    path = square_detector(tmp_path / "m.onnx", end, f"float[1,{CELLS},7] y", same=same, fixed=np.float32(boxes))
    with pytest.raises(OnnxportError, match=r"(?s)--decoder yolov8.*--decoder yolov5.*--decoder yolox"):
        onnxport.export(path, out=out, **DETECT)
    assert onnxport.export(path, to="onnx", out=out, decoder="YOLOv5").postprocess[0].classes == 2


def test_yolo26_names_both_of_its_heads(tmp_path, out):
    for path in (square_detector(tmp_path / "dense.onnx"), form("top-k", tmp_path)):
        onnxport.export(path, to="onnx", out=out, decoder="yolo26", verify=False)
        assert_finds_the_squares(out)


def test_a_head_that_stays_is_kept_out_of_int8(tmp_path, out):
    path = square_detector(tmp_path / "m.onnx", "fewer = Mul(scores, scores)  y = Concat<axis=1>(boxes, fewer)")
    samples = write_squares(tmp_path / "set")["samples"]
    for options in ({"to": "onnx", "precision": "int8"}, {"to": "kneron", "chip": "kl720"}):
        with pytest.raises(OnnxportError, match="share one scale"):
            onnxport.export(path, out=out, task="detection", samples=samples, **options)
    result = onnxport.export(path, out=out, precision="auto", samples=samples, **DETECT)
    assert (result.verdict, result.target.precision, result.outputs[0].name) == ("passed", "fp16", "y")
    assert not any(trial.precision == "int8" for trial in result.budget.trials)
    onnxport.export(path, out=out, precision="int8", samples=samples, outputs=["boxes", "fewer"], **DETECT)


@pytest.mark.parametrize(
    ("end", "outputs", "head"),
    [
        ("y = Concat<axis=1>(boxes, scores, xyxy)", f"float[1,11,{CELLS}] y", "a pose"),
        (
            "y = Concat<axis=1>(boxes, scores, bins)  masks = Relu(b16)",
            f"float[1,23,{CELLS}] y, float[1,16,4,6] masks",
            "a mask",
        ),
        ("s = Sin(scores)  c = Cos(s)  y = Concat<axis=1>(boxes, c)", f"float[1,7,{CELLS}] y", "an oriented-box"),
    ],
)
@pytest.mark.parametrize("options", [{"task": "detection"}, {"decoder": "yolov8"}])
def test_other_heads_are_named_and_refused(tmp_path, out, end, outputs, head, options):
    with pytest.raises(OnnxportError, match=f"has {head} head"):
        onnxport.export(square_detector(tmp_path / "m.onnx", end, outputs), to="onnx", out=out, **options)


def test_the_task_is_not_advised_for_a_head_that_it_refuses(tmp_path, out):
    end = "s = Sin(scores)  c = Cos(s)  y = Concat<axis=1>(boxes, c)"
    plain, oriented = (
        square_detector(tmp_path / "a.onnx"),
        square_detector(tmp_path / "b.onnx", end, f"float[1,7,{CELLS}] y"),
    )
    advice = [" ".join(onnxport.export(model, to="onnx", out=out).advice) for model in (plain, oriented)]
    assert ["--task detection" in each for each in advice] == [True, False]


def test_options_that_do_not_fit(tmp_path, out):
    model = square_detector(tmp_path / "m.onnx")
    for source, options, message in (
        (model, {"decoder": "ssd"}, r"(?s)does not fit.*--decoder yolov8"),
        (model, {"decoder": "x1,y1,x2,y2,scores"}, r"(?s)does not fit.*cx,cy,w,h,scores"),
        (model, {"decoder": "cx,cy,width"}, "no column called 'width'"),
        (model, {"decoder": "yolo8"}, "Did you mean yolov8"),
        (model, {"anchors": "yolov5"}, "is for a YOLOv5 file"),
        (model, {"task": "tensors", "score_threshold": 0.5}, "does not apply to the task tensors"),
        (EXAMPLE, {"task": "detection"}, "fit no --decoder"),
    ):
        with pytest.raises(OnnxportError, match=message):
            onnxport.export(source, to="onnx", out=out, **options)


def test_a_dynamic_dimension_gets_the_default_on_any_target_and_an_unfit_one_names_its_neighbours(tmp_path, out):
    text = """g (float[n,3,h,w] x) => (float[n,7,a,b] y) {
        fine = AveragePool<kernel_shape=[16,16], strides=[16,16]>(x)
        coarse = AveragePool<kernel_shape=[2,2], strides=[2,2]>(fine)  back = Resize(coarse, , twice)
        both = Add(fine, back)  raw = Conv(both, w)  a, b, c = Split<axis=1>(raw, parts)
        found = Sigmoid(a)  classes = Softmax<axis=1>(c)  y = Concat<axis=1>(found, b, classes) }"""
    weight = np.random.default_rng(0).normal(size=(7, 3, 1, 1)).astype(np.float32)
    path = save(tmp_path / "m.onnx", text, w=weight, twice=np.float32([1, 1, 2, 2]), parts=[1, 4, 2])
    result = onnxport.export(path, to="ncnn", out=out, task="detection", verify=False)
    assert result.inputs[0].shape == [1, 3, 640, 640]
    with pytest.raises(OnnxportError, match="--shape 224x288 and --shape 256x320"):
        onnxport.export(path, out=out, shape="240x304", **DETECT)


SHARED = ["rtdetr", "yolov6", "yolo_nas_flat", "deepstream_one_class", "rockchip_nine_outputs", "table_and_raw_maps"]
SHARED += ["top_k", "top_k_bias_apart", "nms_in_graph"]


@pytest.mark.parametrize(
    "to", ["onnx", *(pytest.param(to, marks=pytest.mark.sweep) for to in ("litert", "openvino", "ncnn", "rknn"))]
)
@pytest.mark.parametrize("name", SHARED)
def test_the_forms_that_people_met(data, out, name, to):
    folder, chip = data / "detector-forms", {"chip": "rk3588"} if to == "rknn" else {}
    result = onnxport.export(folder / f"{name}.onnx", to=to, out=out, task="detection", samples=folder / "pics", **chip)
    assert result.verdict == "passed", result.reason
    found = onnxport.load(out).run(folder / "pics/0.png")
    expected = [[32, 0, 64, 32, 0], [96, 64, 128, 96, 1], [0, 96, 32, 128, 2]][: 1 if "one_class" in name else 3]
    np.testing.assert_allclose(np.column_stack([found.boxes, found.labels])[found.labels.argsort()], expected, atol=0.5)
    np.testing.assert_allclose(found.scores, 0.88, atol=0.01)


def test_where_layers_follow_the_top_k_the_boxes_decide_in_fp16(tmp_path, out):
    end = (
        f"{BEST}  table = Concat<axis=1>(xyxy, best, kind)  {TOP_K.replace(' y =', ' rows =')}  y = MatMul(rows, same)"
    )
    path = square_detector(tmp_path / "m.onnx", end, "float[1,8,6] y", same=np.eye(6, dtype=np.float32), **EIGHT)
    samples = write_squares(tmp_path / "set")["samples"]
    result = onnxport.export(path, out=out, samples=samples, save_samples=True, **DETECT)
    assert [each.output for each in result.checks[0].outputs] == ["y", "the detections"]
    for halved in (
        onnxport.verify(out, precision="fp16"),
        onnxport.verify(path, out, precision="fp16", samples=samples),
    ):
        (boxes,) = halved.checks[0].outputs
        assert (halved.verdict, boxes.answers_decide, boxes.min_agreement) == ("passed", True, 0.85)


def with_a_stem(path, nodes, **constants):
    """`nodes` lead from the input `picture` to `x`."""
    model = onnx.load(path)
    stem = parse(f"g (float[1,3,{HEIGHT},{WIDTH}] picture) => (float[1,3,a,b] x) {{ {nodes} }}", **constants).graph
    model.graph.input[0].name = "picture"
    for node in reversed(stem.node):
        model.graph.node.insert(0, node)
    model.graph.initializer.extend(stem.initializer)
    onnx.save(model, path)
    return path


def test_what_the_graph_does_to_a_picture_is_not_done_twice(tmp_path, out):
    nodes = "bgr = Gather<axis=1>(picture, back)  x = Div(bgr, white)"
    path = with_a_stem(square_detector(tmp_path / "m.onnx"), nodes, back=[2, 1, 0], white=np.float32(255))
    onnxport.export(path, out=out, **DETECT)
    assert_finds_the_squares(out)


def test_a_detector_that_finds_nothing_is_inconclusive_if_another_preparation_finds_boxes(tmp_path, out):
    """Its first layer divides by 255, which the graph does not show."""
    weight = np.eye(3, dtype=np.float32)[..., None, None] / 255
    path = with_a_stem(square_detector(tmp_path / "m.onnx"), "x = Conv(picture, first)", first=weight)
    samples = write_squares(tmp_path / "set", 4)["samples"]
    result = onnxport.export(path, out=out, samples=samples, **DETECT)
    assert (result.verdict, "from 0 to 8 with: --mean 0 --std 1" in result.reason) == ("inconclusive", True)
    assert onnxport.export(path, out=out, samples=samples, mean=0, std=1, **DETECT).verdict == "passed"


@pytest.mark.parametrize(("squares", "verdict"), [(1, "passed"), (2, "inconclusive")])
def test_one_stray_box_does_not_blame_the_preprocessing(tmp_path, out, squares, verdict):
    weight = np.eye(3, dtype=np.float32)[..., None, None] / 255
    path = with_a_stem(square_detector(tmp_path / "m.onnx"), "x = Conv(picture, first)", first=weight)
    (samples := tmp_path / "set").mkdir()
    for number in range(4):
        pixels = np.full((64, 96, 3), number, np.uint8)
        pixels[16:32, 16:32, 0] = 255 * (number < squares)
        Image.fromarray(pixels).save(samples / f"{number}.png")
    assert onnxport.export(path, out=out, samples=samples, **DETECT).verdict == verdict


def test_a_table_that_shows_no_family_takes_the_pictures_of_any(tmp_path, out):
    path = rearranged(tmp_path, "unknown", "corners", "pixels", "top-k", range(6), False)
    assert onnxport.export(path, out=out, verify=False, **DETECT).inputs[0].preparation_assumed
    named = onnxport.export(path, to="onnx", out=out, decoder="yolox", verify=False)
    assert (named.inputs[0].preprocess[1].order, named.warnings) == ("bgr", [])


def test_maps_that_are_only_rearranged_are_named(tmp_path, out):
    path = anchor_detector(tmp_path / "m.onnx", "", "float[1,3,24,8] t16, float[1,3,6,8] t32")
    with pytest.raises(OnnxportError, match="End the graph at those: --outputs m16 --outputs m32"):
        onnxport.export(path, out=out, **DETECT)
