"""A pass must not rest on parts of a model that no input reached."""

import json

import numpy as np
import pytest

import onnxport
from support import cli, run_onnx, save, weights

LOOKUP = "g (int64[1,2] ids) => (float[1,2,4] y) { y = Gather(table, ids) }"
ONE_HOT = """g (int32[1,4] ids) => (float[1,4,4] y) {
    column = Unsqueeze(ids, axis)
    same = Equal(column, classes)
    hot = Cast<to=1>(same)
    y = MatMul(hot, table) }"""
RATES = """g (float[1,4] x, int64 rate) => (float[1,4] y) {
    wide = Equal(rate, usual)
    y = If(wide) <then_branch = t () => (float[1,4] a) { a = MatMul(x, first) },
                  else_branch = e () => (float[1,4] b) { b = MatMul(x, second) }> }"""
LOCKED = """g (float[1,4] x) => (float[1,4] y) {
    total = ReduceSum<keepdims=0>(x)
    open = Equal(total, key)
    y = If(open) <then_branch = t () => (float[1,4] a) { p = MatMul(x, first)
                                                         a = Add(p, bias) },
                  else_branch = e () => (float[1,4] b) { b = MatMul(x, second) }> }"""
CHOSEN = """g (float[1,4] x) => (float[1,4] y) {
    open = Equal(x, key)
    a = MatMul(x, first)
    b = MatMul(x, second)
    y = Where(open, a, b) }"""
LOOPED = """g (float[1,4] x, int64 rate) => (float[1,4] y, float[2,1,4] steps) {
    wide = Equal(rate, usual)
    y, steps = Loop(two, "", x) <body = l (int64 i, bool go, float[1,4] v) => (bool on, float[1,4] w, float[1,4] s) {
        on = Identity(go)
        w = If(wide) <then_branch = t () => (float[1,4] a) { a = MatMul(v, first) },
                      else_branch = e () => (float[1,4] b) { b = MatMul(v, second) }>
        s = Relu(w) }> }"""
BRANCHES = {"first": weights(4, 4), "second": weights(4, 4, seed=1), "bias": weights(4), "usual": 16000, "two": 2}
BRANCHES["key"] = np.float32(12.345)


def pair(folder, text, changes, other_text=None, **same):
    return save(folder / "a.onnx", text, **same), save(folder / "b.onnx", other_text or text, **same | changes)


def without_row(table, row):
    changed = table.copy()
    changed[row] = 0
    return changed


@pytest.mark.parametrize("row", [0, 2, 1234, 4999])
@pytest.mark.parametrize("given", [False, True])
def test_one_wrong_row_of_a_large_table_is_found(tmp_path, row, given):
    table = weights(5000, 4)
    np.save(tmp_path / "ids.npy", np.arange(10, 18).reshape(4, 1, 2))
    models = pair(tmp_path, LOOKUP, {"table": without_row(table, row)}, table=table)
    assert onnxport.verify(*models, samples=[tmp_path / "ids.npy"] * given).verdict == "failed"


def test_a_one_hot_product_is_a_table(tmp_path):
    table, rest = weights(300, 4), {"axis": [2], "classes": np.arange(300, dtype=np.int32)}
    good, bad = pair(tmp_path, ONE_HOT, {"table": without_row(table, 200)}, table=table, **rest)
    assert onnxport.verify(good, bad).verdict == "failed"
    same = onnxport.verify(good, good)
    assert (same.verdict, same.coverage.table_rows.reached, same.coverage.table_rows.total) == ("passed", 32, 300)


def test_unread_rows_that_are_unchanged_pass_in_every_way(tmp_path, out):
    source = save(tmp_path / "m.onnx", LOOKUP, table=weights(5000, 4))
    for precision in ("fp32", "fp16"):
        result = onnxport.export(source, to="onnx", out=out, precision=precision)
        assert (result.verdict, result.coverage.unchanged) == ("passed", ["the table 'table'"])
        assert onnxport.verify(source, out).verdict == onnxport.verify(out, out).verdict == "passed"


def test_positions_that_simplification_makes_constant_are_no_lost_table(tmp_path, out):
    text = """g (float[n,3,4] x) => (float[n,3,4] y) {
        shape = Shape(x)
        length = Gather(shape, one)
        steps = Range(zero, length, one)
        positions = Gather(table, steps)
        y = Add(x, positions) }"""
    source = save(tmp_path / "m.onnx", text, table=weights(50, 4), zero=0, one=1)
    assert onnxport.export(source, to="onnx", out=out).verdict == "passed"


def test_a_rewritten_table_with_too_many_rows_to_read_asks_for_samples(tmp_path):
    text, table = LOOKUP.replace("1,2", "1,n"), weights(5000, 4)
    halved = text.replace("y = Gather(table, ids)", "half = Gather(table, ids)\n y = Add(half, half)")
    models = pair(tmp_path, text, {"table": table / 2}, halved, table=table)
    result = onnxport.verify(*models)
    assert (result.verdict, "--samples" in result.reason) == ("inconclusive", True)
    np.save(tmp_path / "ids.npy", np.arange(5000).reshape(4, 1, -1))
    assert onnxport.verify(*models, samples=tmp_path / "ids.npy").verdict == "passed"


@pytest.mark.parametrize("text", [RATES, LOOPED], ids=["if", "if in a loop"])
@pytest.mark.parametrize("weight", ["first", "second"])
@pytest.mark.parametrize("rate", [None, 8000, 16000])
def test_each_branch_of_a_setting_runs(tmp_path, text, weight, rate):
    np.savez(tmp_path / "x.npz", x=weights(1, 4), rate=rate or 0)
    good, bad = pair(tmp_path, text, {weight: -BRANCHES[weight]}, **BRANCHES)
    samples = [tmp_path / "x.npz"] if rate else []
    assert onnxport.verify(good, bad, samples=samples).verdict == "failed"
    same = onnxport.verify(good, good, samples=samples)
    assert (same.verdict, same.coverage.branches.reached) == ("passed", same.coverage.branches.total)


@pytest.mark.parametrize("text", [LOCKED, CHOSEN], ids=["if", "where"])
def test_a_branch_that_never_ran_must_be_unchanged(tmp_path, text):
    good, bad = pair(tmp_path, text, {"first": -BRANCHES["first"]}, **BRANCHES)
    result = onnxport.verify(good, bad)
    assert (result.verdict, result.coverage.branches.reached) == ("inconclusive", 1)
    np.save(tmp_path / "key.npy", np.array([[12.345, 0, 0, 0]], np.float32))
    assert "--samples" in result.reason
    assert onnxport.verify(good, bad, samples=tmp_path / "key.npy").verdict == "failed"

    renamed = save(tmp_path / "c.onnx", text.replace("first", "other"), other=BRANCHES["first"], **BRANCHES)
    assert onnxport.verify(good, renamed).verdict == "passed"
    other_key = save(tmp_path / "d.onnx", text, **BRANCHES | {"key": np.float32(7.7)})
    assert onnxport.verify(good, other_key).verdict == "inconclusive"


@pytest.mark.parametrize("options", [{}, {"opset": 19}, {"precision": "fp16"}])
@pytest.mark.parametrize("text", [LOCKED, CHOSEN], ids=["if", "where"])
def test_simplifying_a_branch_that_never_ran_is_no_change(tmp_path, out, text, options):
    source = save(tmp_path / "m.onnx", text, **BRANCHES)
    result = onnxport.export(source, to="onnx", out=out, **options)
    assert (result.verdict, len(result.coverage.unchanged)) == ("passed", 1)
    assert onnxport.verify(source, out).verdict == "passed"


def test_a_branch_that_does_not_fit_the_fixed_sizes_stays_an_error(tmp_path, out):
    text = RATES.replace("float[1,4] x", "float[1,n] x")
    good, bad = pair(tmp_path, text, {"second": weights(2, 4, seed=5)}, **BRANCHES | {"second": weights(2, 4)})
    result = onnxport.export(good, to="onnx", out=out, shape="x=1x4")
    assert [check.verdict for check in result.checks] == ["passed", "passed"]
    assert onnxport.verify(good, out).verdict == "passed"
    with pytest.raises(Exception, match="does not fit the sizes"):
        run_onnx(out / "model.onnx", weights(1, 4), np.array(8000))

    result = onnxport.verify(good, bad, shape="x=1x4")
    assert (result.verdict, "--shape" in result.reason) == ("inconclusive", True)
    assert onnxport.verify(good, bad, shape="x=1x2").verdict == "failed"


def _bright(activation):
    """Only a picture that is bright all over drives the activation past 6."""
    return f"""g (float[1,1,16,16] x) => (float[1,1] y) {{
        unit = Tanh(x)
        mean = GlobalAveragePool(unit)
        scaled = Mul(mean, gain)
        row = Flatten(scaled)
        y = {activation} }}"""


@pytest.mark.parametrize("order", [1, -1], ids=["lost", "gained"])
@pytest.mark.parametrize(("gain", "verdict"), [(8, "failed"), (5, "inconclusive")])
def test_a_ceiling_that_only_one_model_has(tmp_path, order, gain, verdict):
    bounds = {"zero": np.float32(0), "six": np.float32(6), "gain": np.float32(gain)}
    models = pair(tmp_path, _bright("Clip(row, zero, six)"), {}, _bright("Relu(row)"), **bounds)
    assert onnxport.verify(*models[::order]).verdict == verdict


def test_a_bound_that_was_only_passed_while_the_output_saturated_is_unproven(tmp_path):
    bounds = {"zero": np.float32(0), "five": np.float32(5), "six": np.float32(6), "gain": np.float32(8)}
    texts = [
        _bright("Sign(shifted)").replace("y = ", f"on = {activation}\n shifted = Sub(on, five)\n z = ")[:-1]
        + "\n y = Add(z, row) }"
        for activation in ("Clip(row, zero, six)", "Relu(row)")
    ]
    assert onnxport.verify(*pair(tmp_path, texts[0], {}, texts[1], **bounds)).verdict == "inconclusive"


def test_with_samples_a_bound_beyond_their_range_is_a_warning(tmp_path):
    bounds = {"zero": np.float32(0), "six": np.float32(6), "gain": np.float32(8)}
    models = pair(tmp_path, _bright("Clip(row, zero, six)"), {}, _bright("Relu(row)"), **bounds)
    for scale, verdict in ((0.1, "passed"), (2, "failed")):
        np.save(tmp_path / "x.npy", weights(6, 1, 1, 16, 16, scale=scale))
        result = onnxport.verify(*models, samples=tmp_path / "x.npy")
        assert (result.verdict, "bound 6" in str([result.reason, result.warnings])) == (verdict, True)


def test_a_clip_that_is_written_out_is_the_same_clip(tmp_path):
    bounds = {"zero": np.float32(0), "six": np.float32(6), "gain": np.float32(5)}
    written_out = _bright("Min(positive, six)").replace("y = ", "positive = Relu(row)\n y = ")
    result = onnxport.verify(*pair(tmp_path, _bright("Clip(row, zero, six)"), {}, written_out, **bounds))
    assert (result.verdict, result.coverage.activations.reached, result.coverage.activations.total) == ("passed", 1, 2)


@pytest.mark.parametrize(("threshold", "verdict"), [(0.8, "failed"), (2, "inconclusive")])
def test_weights_behind_a_channel_that_is_rarely_on(tmp_path, threshold, verdict):
    text = _bright("MatMul(on, last)").replace("y = ", "shifted = Sub(row, limits)\n on = Relu(shifted)\n y = ")
    same = {"gain": np.float32(1), "limits": np.float32([-1, -2, threshold]), "last": weights(3, 1)}
    assert onnxport.verify(*pair(tmp_path, text, {"last": without_row(same["last"], 2)}, **same)).verdict == verdict


def test_the_figure_is_in_the_manifest_the_terminal_and_the_report(tmp_path, out):
    done = cli("export", save(tmp_path / "m.onnx", LOCKED, **BRANCHES), "--to", "onnx", "-o", out, "--verbose")
    assert json.loads((out / "onnxport.json").read_text())["coverage"]["branches"] == {"reached": 1, "total": 2}
    assert "ran 1 of 2 branches" in done.stdout
    assert "ran 1 of 2 branches" in (out / "report.html").read_text()


def test_a_model_with_nothing_to_cover_has_no_figure(tmp_path, out):
    source = save(tmp_path / "m.onnx", "g (float[1,4] x) => (float[1,4] y) { y = MatMul(x, w) }", w=weights(4, 4))
    assert onnxport.export(source, to="onnx", out=out).coverage is None


def test_weights_that_meet_only_padding_at_the_given_size_are_unproven(tmp_path):
    text = "g (float[1,4,n] x) => (float[1,4,n] y) { c = Conv<pads=[1,1]>(x, v)  y = Conv<pads=[1,1]>(c, w) }"
    v, w = weights(4, 4, 3), weights(4, 4, 3, seed=1)
    good, bad = (
        save(tmp_path / "a.onnx", text, v=v, w=w),
        save(tmp_path / "b.onnx", text, v=v[..., ::-1], w=w[..., ::-1]),
    )
    result = onnxport.verify(good, bad, shape="1x4x1")
    assert (result.verdict, "--shape" in result.reason) == ("inconclusive", True)
    assert onnxport.verify(good, bad, shape="1x4x5").verdict == "failed"
