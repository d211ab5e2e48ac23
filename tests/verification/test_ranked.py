"""Rows behind a TopK or an NMS are compared as sets: ties may go either way, and nothing else may."""

import json

import numpy as np
import onnx
import pytest

import onnxport
from support import run_onnx, save, weights

CELLS, K = 60, 20
START = """boxes = Slice(x, zero, four, two)  exact = Slice(x, four, five, two)  kinds = Slice(x, five, six, two)
    scores = Add(exact, change)"""
TOP_K = """flat = Squeeze(scores, two)  top, wide = TopK(flat, k)  places = Squeeze(wide, zero)"""
NMS = """turned = Transpose<perm=[0,2,1]>(scores)  kept = NonMaxSuppression(boxes, turned, k, iou, least)
    column = Slice(kept, two, three, one)  places = Squeeze(column, one)"""
PICK = """b = Gather<axis=1>(boxes, rows_b)  s = Gather<axis=1>(scores, rows_s)  c = Gather<axis=1>(kinds, rows_b)"""
FORMS = {
    "table": ("float[1,?,6] y", "y = Concat<axis=2>(b, s, c)"),
    "columns first": ("float[1,6,?] y", "t = Concat<axis=2>(b, s, c)  y = Transpose<perm=[0,2,1]>(t)"),
    "apart": ("float[1,?,4] b, float[1,?,1] s, int64[1,?,1] labels", "labels = Cast<to=7>(c)"),
}
NUMBERS = {name: np.array([value]) for value, name in enumerate(["zero", "one", "two", "three", "four", "five", "six"])}
TIPPED = np.float32(2e-7) * np.arange(CELLS, dtype=np.float32).reshape(1, -1, 1) / 8
"""Later cells win each tie, where onnxruntime prefers the earlier ones."""


def cells(seed):
    """Rows 4 to 7 of the ranking tie, and so do rows 17 to 24, across the cut-off. No two boxes overlap."""
    random = np.random.default_rng(seed)
    scores = np.linspace(0.95, 0.05, CELLS) + random.uniform(0, 0.004, CELLS)
    scores[4:8], scores[17:25] = scores[4], scores[17]
    corners = np.column_stack([np.arange(CELLS) * 10, random.uniform(0, 600, CELLS)])
    rows = np.column_stack([corners, corners + random.uniform(5, 9, (CELLS, 2)), scores, random.integers(0, 9, CELLS)])
    return np.float32(random.permutation(rows))[None]


@pytest.fixture
def samples(tmp_path):
    np.save(tmp_path / "x.npy", [cells(seed) for seed in range(4)])
    return tmp_path / "x.npy"


def ranker(path, form="table", tail=TOP_K, change=0.0, boxes=None, scores=None, k=K, least=0.1):
    """`boxes` and `scores` are the ranks from which the rows take those, in place of 0, 1, 2 and so on."""
    outputs, end = FORMS[form]
    picks = {"b": boxes, "s": boxes if scores is None else scores}
    rows = " ".join(
        f"rows_{n} = " + ("Identity(places)" if pick is None else f"Gather(places, pick_{n})")
        for n, pick in picks.items()
    )
    constants = {f"pick_{name}": np.array(pick) for name, pick in picks.items() if pick is not None}
    constants |= {"k": np.array([k]), "iou": np.float32([0.45]), "least": np.float32([least])}
    text = f"g (float[1,{CELLS},6] x) => ({outputs}) {{ {START} {tail} {rows} {PICK} {end} }}"
    return save(path, text, change=np.float32(change), **NUMBERS, **constants)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("tail", [TOP_K, NMS], ids=["TopK", "NMS"])
@pytest.mark.parametrize("form", FORMS)
def test_tied_rows_may_change_places_and_cross_the_cut_off(tmp_path, samples, form, tail, precision):
    pair = ranker(tmp_path / "a.onnx", form, tail), ranker(tmp_path / "b.onnx", form, tail, TIPPED)
    assert not np.allclose(*(run_onnx(path, cells(0))[0] for path in pair), atol=1)
    if precision == "int8":  # A threshold needs more of them.
        np.save(samples, [cells(seed) for seed in range(20)])
    result = onnxport.verify(*pair, samples=samples, precision=precision)
    assert result.verdict == "passed", result.reason
    assert result.checks[0].outputs[0].relative_l2 < 1e-5


def ranks(**changes):
    return [changes.get(f"at{rank}", rank) for rank in range(K)]


FAULTS = {
    "mis-ordered": {"boxes": ranks(at1=12, at12=1)},
    "reversed": {"boxes": ranks()[::-1]},
    "duplicated": {"boxes": ranks(at2=1)},
    "duplicated in a tie": {"boxes": ranks(at5=4)},
    "duplicated at the cut-off": {"boxes": ranks(at19=18)},
    "missing": {"boxes": [0, *range(2, K + 1)], "k": K + 1},
    "one row fewer": {"k": K - 1},
    "one row more": {"k": K + 1},
    "a low row at the cut-off": {"boxes": ranks(at19=50), "k": CELLS},
    "a wrong box with the score of the cut-off": {"boxes": ranks(at19=50), "scores": ranks(), "k": CELLS},
    "boxes in reverse": {"boxes": ranks()[::-1], "scores": ranks()},
    "boxes with each other's scores": {"boxes": ranks(at0=12, at12=0), "scores": ranks()},
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize(
    ("form", "tail", "precision"),
    [
        ("table", TOP_K, "fp32"),
        pytest.param("apart", NMS, "fp32", marks=pytest.mark.sweep),
        pytest.param("apart", TOP_K, "fp16", marks=pytest.mark.sweep),
        ("columns first", NMS, "fp16"),
    ],
    ids=["table", "apart", "apart in fp16", "columns first in fp16"],
)
def test_what_no_tie_explains_fails(tmp_path, samples, form, tail, precision, fault):
    pair = ranker(tmp_path / "a.onnx", form, tail), ranker(tmp_path / "b.onnx", form, tail, TIPPED, **fault)
    result = onnxport.verify(*pair, samples=samples, precision=precision)
    assert (result.verdict, bool(result.checks[0].outputs)) == ("failed", True), result.reason


@pytest.mark.parametrize("fault", ["reversed", "mis-ordered", "duplicated", "boxes in reverse"])
def test_wrong_rows_fail_under_a_threshold(tmp_path, samples, fault):
    pair = ranker(tmp_path / "a.onnx"), ranker(tmp_path / "b.onnx", change=TIPPED, **FAULTS[fault])
    assert onnxport.verify(*pair, samples=samples, precision="int8").verdict == "failed"


def test_neighbours_in_the_wrong_order_are_named(tmp_path, samples):
    pair = ranker(tmp_path / "a.onnx"), ranker(tmp_path / "b.onnx", boxes=ranks(at1=2, at2=1))
    assert "rows 1 and 2 are in the wrong order" in onnxport.verify(*pair, samples=samples).reason


@pytest.mark.parametrize("form", ["table", "apart"])
@pytest.mark.parametrize(("least", "verdict"), [(0.5, "passed"), (0.47, "failed"), (0.53, "failed")])
def test_only_rows_at_the_score_threshold_may_come_and_go(tmp_path, form, least, verdict):
    inputs = np.array([cells(seed) for seed in range(4)])
    inputs[0, 0, np.argsort(inputs[0, 0, :, 4])[:3], 4] = 0.5
    np.save(tmp_path / "x.npy", inputs)
    source = ranker(tmp_path / "a.onnx", form, NMS, k=CELLS, least=0.5)
    build = ranker(tmp_path / "b.onnx", form, NMS, 2e-7, k=CELLS, least=least)
    assert run_onnx(source, inputs[0])[0].shape != run_onnx(build, inputs[0])[0].shape
    assert onnxport.verify(source, build, samples=tmp_path / "x.npy").verdict == verdict


def test_either_of_two_overlapping_boxes_with_one_score_may_survive(tmp_path):
    inputs = np.array([cells(seed) for seed in range(4)])
    inputs[:, 0, 0, 4] = 0.99
    inputs[:, 0, -1] = inputs[:, 0, 0] + np.float32([0, 1, 0, 1, 0, 0])
    np.save(tmp_path / "x.npy", inputs)
    pair = ranker(tmp_path / "a.onnx", tail=NMS), ranker(tmp_path / "b.onnx", tail=NMS, change=TIPPED)
    assert onnxport.verify(*pair, samples=tmp_path / "x.npy").verdict == "passed"


def test_rows_that_pass_through_layers_after_the_ranking(tmp_path, samples):
    """As RT-DETR's queries do. The scores that rank them are not in the output."""

    def model(name, change=0.0, rows="Identity(places)"):
        text = f"""g (float[1,{CELLS},6] x) => (float[1,10,4] y) {{ {START} {TOP_K}  rows = {rows}
            b = Gather<axis=1>(boxes, rows)  q = MatMul(b, w)  t = Transpose<perm=[0,2,1]>(q)  a = MatMul(q, t)
            p = Softmax(a)  m = MatMul(p, q)  y = Add(q, m) }}"""
        constants = {"k": np.array([10]), "w": weights(4, 4, scale=0.002), "twice": np.array([0, 0, *range(2, 10)])}
        return save(tmp_path / name, text, change=np.float32(change), **NUMBERS, **constants)

    source = model("a.onnx")
    assert onnxport.verify(source, model("b.onnx", TIPPED), samples=samples).verdict == "passed"
    for rows in ("Gather(places, twice)", "Add(places, one)"):
        assert onnxport.verify(source, model("c.onnx", TIPPED, rows), samples=samples).verdict == "failed"


@pytest.mark.parametrize(("precision", "verdict"), [("fp16", "passed"), ("fp32", "failed")])
def test_low_scores_tie_where_the_limits_cannot_tell_them_apart(tmp_path, precision, verdict):
    inputs = np.array([cells(seed) for seed in range(4)])
    inputs[..., 4] = [[np.random.default_rng(seed).permutation(np.geomspace(1e-3, 1e-5, CELLS))] for seed in range(4)]
    inputs[:, 0, 0, 4] = 0.9
    np.save(tmp_path / "x.npy", inputs)
    change = np.random.default_rng(0).uniform(0, 2.5e-4, (1, CELLS, 1))
    pair = ranker(tmp_path / "a.onnx"), ranker(tmp_path / "b.onnx", change=change)
    assert onnxport.verify(*pair, samples=tmp_path / "x.npy", precision=precision).verdict == verdict


def test_indices_that_are_sorted_only_because_all_scores_tie(tmp_path):
    text = "g (float[30] x) => (int64[12] i) { s = Add(x, c)  v, i = TopK(s, k) }"
    np.save(tmp_path / "x.npy", np.concatenate([np.ones((1, 30), np.float32), weights(3, 30)]))
    pair = [save(tmp_path / f"{n}.onnx", text, k=np.array([12]), c=n * weights(30, scale=1e-6)) for n in (0, 1)]
    assert onnxport.verify(*pair, samples=tmp_path / "x.npy").verdict == "passed"


def test_a_tie_of_too_many_rows_proves_nothing(tmp_path):
    count = 5000
    text = (
        f"g (float[{count}] x) => (float[4] y) {{ s = Mul(x, zero) t = Add(s, c) v, i = TopK(t, k) y = Gather(x, i) }}"
    )
    np.save(tmp_path / "x.npy", weights(4, count))
    pair = [
        save(tmp_path / f"{step}.onnx", text, zero=np.float32(0), k=np.array([4]), c=np.float32(0.5 + step * tip))
        for step, tip in enumerate([np.zeros(count), np.linspace(0, 1e-6, count)])
    ]
    result = onnxport.verify(*pair, samples=tmp_path / "x.npy")
    assert (result.verdict, "so many rows" in result.reason) == ("inconclusive", True), result.reason


def test_a_device_and_a_bundle_as_the_reference_get_the_same_rules(tmp_path, samples, out):
    onnxport.export(ranker(tmp_path / "a.onnx", "apart"), to="onnx", out=out, samples=samples, save_samples=True)

    def on_device(**build):
        model = ranker(tmp_path / "b.onnx", "apart", change=TIPPED, **build)
        for path in out.glob("sample*.input0.npy"):
            for position, output in enumerate(run_onnx(model, np.load(path))):
                np.save(tmp_path / path.name.replace("input0", f"output{position}"), output)
        verdicts = {onnxport.verify(out, device_outputs=tmp_path, precision=each).verdict for each in ("fp32", "fp16")}
        return verdicts | {onnxport.verify(out, model, samples=samples).verdict}

    assert on_device() == {"passed"}
    for fault in ("mis-ordered", "duplicated at the cut-off", "a wrong box with the score of the cut-off"):
        assert on_device(**FAULTS[fault]) == {"failed"}, fault
    assert json.loads((out / "samples.json").read_text())["sets"][0]["rankings"] == [["b", "s", "labels"]]


def test_an_old_opset_and_an_output_beside_the_ranking(tmp_path):
    text = "g (float[8] x) => (int64[3] i, float[8] s) { s = Add(x, c)  v, i = TopK<k=3>(s) }"
    np.save(tmp_path / "x.npy", np.float32([np.roll([5, 5, 4, 4, 3, 2, 1, 0], shift) for shift in range(4)]))
    pair = [save(tmp_path / f"{n}.onnx", text, 9, c=np.float32(n * 1e-6 * np.arange(8))) for n in (0, 1)]
    assert onnx.load(pair[0]).opset_import[0].version == 9
    assert onnxport.verify(*pair, samples=tmp_path / "x.npy").verdict == "passed"


@pytest.mark.acceptance
@pytest.mark.parametrize("name", ["top_k", "top_k_bias_apart"])
@pytest.mark.sweep
def test_a_top_k_of_equal_scores_goes_to_openvino(data, out, name):
    result = onnxport.export(data / f"detector-forms/{name}.onnx", to="openvino", out=out, std=255, save_samples=True)
    assert result.verdict == "passed", result.reason
    assert onnxport.verify(out).verdict == "passed"
