"""What rounding explains and what it does not: overflow in fp16, ties, sensitive models and faint outputs."""

import numpy as np
import pytest

import onnxport
from onnxport.precision import Precision
from onnxport.verification.criteria import Tolerances
from onnxport.verification.errors import Errors
from support import save, weights


@pytest.fixture
def compare(tmp_path):
    def run(signature, first, second, samples=None, options=None, **constants):
        constants = {name: np.float32(v) if isinstance(v, float) else v for name, v in constants.items()}
        bodies = {"a": first, "b": second}
        paths = [save(tmp_path / f"{n}.onnx", f"g {signature} {{ {b} }}", **constants) for n, b in bodies.items()]
        if samples is not None:
            np.save(tmp_path / "x.npy", samples)
            options = {"samples": tmp_path / "x.npy"} | (options or {})
        return onnxport.verify(*paths, **options or {})

    return run


ROW, FP16 = "(float[1,4,16] x) => (float[1,4,16] y)", {"precision": "fp16"}
IN_A_BRANCH = """z = If(yes) <then_branch = t () => (float16[1,4,16] r) { q = Mul(h, h) r = Sqrt(q) },
    else_branch = e () => (float16[1,4,16] s) { s = Abs(h) }>"""


@pytest.mark.parametrize("body", ["q = Mul(h, h) z = Sqrt(q)", IN_A_BRANCH], ids=["plain", "in a branch"])
@pytest.mark.parametrize(("scale", "verdict"), [(1, "passed"), (3000, "failed"), (1e-4, "failed")])
def test_a_square_that_leaves_the_range_of_fp16_fails(compare, body, scale, verdict):
    half = f"h = Cast<to=10>(x) {body} y = Cast<to=1>(z)"
    result = compare(ROW, "y = Abs(x)", half, weights(4, 1, 4, 16, scale=scale), FP16, yes=np.array(True))
    assert result.verdict == verdict, result.reason


def test_digits_that_fp16_drops_between_two_nodes_are_missed(compare):
    half = "h = Cast<to=10>(x) a = Add(h, k) z = Sub(a, k) y = Cast<to=1>(z)"
    result = compare(ROW, "y = Identity(x)", half, options=FP16, k=np.float16(1000))
    assert (result.verdict, result.checks[-1].verdict) == ("failed", "failed")


def test_an_fp16_bundle_fails_on_samples_that_overflow_and_is_built_for_them_when_given_them(tmp_path, out):
    text = "g (float[1,1,64] x) => (float[1,8,49] y) { a = Conv(x, w) y = Mul(a, a) }"
    path, loud = save(tmp_path / "m.onnx", text, w=weights(8, 1, 16)), tmp_path / "loud.npy"
    np.save(loud, weights(4, 1, 1, 64, scale=300))
    assert onnxport.export(path, to="onnx", out=out, precision="fp16").verdict == "passed"
    assert "NaN or infinity" in onnxport.verify(path, out, samples=loud).reason
    assert onnxport.export(path, to="onnx", out=out, precision="fp16", samples=loud).verdict == "passed"


HEAD = "(float[1,2000,3] x) => (float[1,2000,?] y)"
DECISIONS = {
    "ArgMax": "i = ArgMax<axis=2>(v) y = Cast<to=1>(i)",
    "ArgMin": "n = Neg(v) i = ArgMin<axis=-1>(n) y = Cast<to=1>(i)",
    "TopK": "t, i = TopK(v, two) y = Cast<to=1>(i)",
    "Floor": "f = Floor(v) y = Sub(v, f)",
    "Round": "s = Add(v, half) y = Round(s)",
    "Cast": "i = Cast<to=7>(v) y = Cast<to=1>(i)",
    "Greater": "g = Greater(v, one) y = Cast<to=1>(g)",
    "Mod": "y = Mod<fmod=1>(v, one)",
}


def decide(compare, first, second, change):
    """One row of the first sample is just short of a tie, and `change` is added to the candidate's middle column."""
    samples = weights(4, 1, 2000, 3)
    samples[0, 0, 7] = [1, 1 - 2e-7, -3.3]
    constants = {"one": 1.0, "half": 0.5, "two": np.array([2]), "change": np.float32([0, change, 0])}
    return compare(HEAD, f"v = Identity(x) {first}", f"v = Add(x, change) {second}", samples, **constants)


@pytest.mark.parametrize("body", DECISIONS.values(), ids=DECISIONS)
def test_a_tie_may_tip_but_a_larger_change_before_the_decision_fails(compare, body):
    result = decide(compare, body, body, 5e-7)
    assert result.verdict == "passed", result.reason
    assert "has a tie" in result.warnings[0]
    assert decide(compare, body, body, 3e-3).verdict == "failed"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("y = Floor(v)", "y = Round(v)"),
        (DECISIONS["ArgMax"], DECISIONS["ArgMax"].replace("ArgMax", "ArgMin")),
        ("r = Relu(v) i = ArgMax<axis=2>(r)", "r = Relu(v) i = ArgMax<axis=2, select_last_index=1>(r)"),
        ("r = Max(v, one) i = Greater(r, one)", "r = Max(v, one) i = GreaterOrEqual(r, one)"),
    ],
)
def test_another_way_to_decide_fails_even_if_only_exact_ties_show_it(compare, first, second):
    end = "" if "y =" in first else " y = Cast<to=1>(i)"
    assert decide(compare, first + end, second + end, 0).verdict == "failed"


@pytest.mark.parametrize(("change", "verdict"), [([0, 5e-7, 0], "passed"), ([0, 0, 9], "failed")])
def test_a_single_answer_at_a_tie_must_be_one_of_the_two(compare, change, verdict):
    samples = np.float32([[[1, 1 - 2e-7, -3]], [[0, 1, 2]], [[0, 20, 2]], [[20, 1, 2]]])
    bodies = [f"v = {start} y = ArgMax<axis=1>(v)" for start in ("Identity(x)", "Add(x, change)")]
    assert compare("(float[1,3] x) => (int64[1,1] y)", *bodies, samples, change=np.float32(change)).verdict == verdict


@pytest.fixture
def sensitive(tmp_path):
    """Its weights cancel a large offset of the input, as a first layer that ignores brightness does."""

    def make(offset, name="m.onnx", gain=1.0):
        w = weights(64, 128)
        np.save(tmp_path / "x.npy", weights(8, 1, 64, seed=1) + np.float32(offset))
        text = "g (float[1,64] x) => (float[1,128] y) { y = MatMul(x, w) }"
        return save(tmp_path / name, text, w=np.float32(gain) * (w - w.mean(0))), tmp_path / "x.npy"

    return make


def test_the_fp16_limit_follows_what_rounding_the_weights_does_to_the_source(sensitive, out):
    path, samples = sensitive(50)
    options = {"precision": "fp16", "samples": samples}
    result = onnxport.export(path, to="onnx", out=out, save_samples=True, **options)
    assert result.verdict == "passed", result.reason
    assert 0.01 < result.checks[-1].outputs[0].relative_l2 < result.checks[-1].limits.relative_l2 < 0.05
    assert any(warning.endswith("give --tolerance 0.01.") for warning in result.warnings)
    assert onnxport.verify(out).verdict == "passed"
    assert onnxport.verify(path, out, samples=samples, tolerance=0.01).verdict == "failed"
    assert onnxport.verify(path, sensitive(50, "wrong.onnx", 1.045)[0], **options).verdict == "failed"


def test_a_model_that_is_not_sensitive_keeps_the_usual_limit(sensitive):
    (path, samples), (wrong, _) = sensitive(0), sensitive(0, "wrong.onnx", 1.0103)
    result = onnxport.verify(path, wrong, precision="fp16", samples=samples)
    assert "is 0.0103, over the limit of 0.01," in result.reason


def test_a_model_that_fp16_ruins_fails_however_honest_the_rounding(sensitive, out):
    path, samples = sensitive(1000)
    assert onnxport.export(path, to="onnx", out=out, precision="fp16", samples=samples).verdict == "failed"


@pytest.mark.parametrize(("error", "text"), [(0.0104, "0.0104"), (0.01000002, "0.01000002"), (0.5678, "0.57")])
def test_a_figure_never_reads_as_the_limit_that_it_exceeds(error, text):
    assert f"is {text}, over" in Errors(error, 0, 0, "", 0).excess(Tolerances(Precision.FP16).limits)


def test_mobilefacenet_passes_in_fp16_on_faces(data, face_sets, out):
    options = {"precision": "fp16", "mean": 127.5, "std": 128, "samples": sorted(face_sets[0].iterdir())[:8]}
    result = onnxport.export(data / "models/mobilefacenet.onnx", to="onnx", out=out, **options)
    assert result.verdict == "passed", result.reason


@pytest.mark.parametrize(
    ("offset", "second", "verdict"),
    [
        (-16.0, "Identity(p)", "inconclusive"),
        (-17.0, "Sub(p, p)", "inconclusive"),
        (-16.0, "Sqrt(p)", "failed"),
        (16.0, "Identity(p)", "inconclusive"),
        (-9.0, "Identity(p)", "passed"),
    ],
)
def test_probabilities_within_rounding_of_0_or_1_prove_nothing(compare, offset, second, verdict):
    start = "t = Tanh(x) l = Add(t, k) p = Sigmoid(l)"
    result = compare(ROW, f"{start} y = Identity(p)", f"{start} y = {second}", options=FP16, k=offset)
    assert result.verdict == verdict, result.reason
    assert verdict != "inconclusive" or "--samples" in result.reason


@pytest.mark.parametrize("order", [1, -1])
def test_the_steps_of_onnxruntimes_sigmoid_are_forgiven_on_either_side(compare, order):
    start = "t = Tanh(x) l = Add(t, k)"
    stepped, exact = f"{start} y = Sigmoid(l)", f"{start} e = Exp(l) d = Add(e, one) y = Div(e, d)"
    result = compare(ROW, *[stepped, exact][::order], k=-11.0, one=1.0)
    assert result.verdict == "passed", result.reason


def test_tiny_outputs_that_keep_their_digits_pass(compare):
    assert compare(ROW, "y = Mul(x, k)", "y = Mul(k, x)", k=1e-12).verdict == "passed"


@pytest.mark.parametrize("shape", [(64, 5), (1, 5), (1, 6), (8, 64), (1, 64), (5, 64), (5,), (1, 64, 5)], ids=str)
@pytest.mark.parametrize(("last", "verdict"), [("Identity(s)", "passed"), ("Sub(s, s)", "failed")])
def test_no_shape_lets_int8_lose_scores_beside_boxes(compare, shape, last, verdict):
    axis = 0 if shape[0] == 5 else len(shape) - 1
    is_score = (np.indices(shape)[axis] == 4).astype(np.float32)
    body = "p = Sigmoid(x) b = Mul(p, boxes) s = Mul(p, scores) t = {} y = Add(b, t)"
    result = compare(
        f"(float{list(shape)} x) => (float{list(shape)} y)",
        body.format("Identity(s)"),
        body.format(last),
        weights(12 if np.prod(shape) > 6 else 120, *shape),
        {"precision": "int8"},
        boxes=600 * (1 - is_score),
        scores=is_score / 2,
    )
    assert result.verdict == verdict, result.reason
