import numpy as np
import pytest

import onnxport
from onnxport import OnnxportError
from support import EXAMPLE, save, weights


@pytest.fixture
def compare(tmp_path):
    def run(first, second, signature="(float[4,8] x) => (float[4,8] y)", options=None, **constants):
        constants = {name: np.float32(v) if isinstance(v, float) else v for name, v in constants.items()}
        bodies = {"a": first, "b": second}
        paths = [save(tmp_path / f"{n}.onnx", f"g {signature} {{ {b} }}", **constants) for n, b in bodies.items()]
        return onnxport.verify(*paths, **options or {})

    return run


def test_two_spellings_of_one_function_pass(compare):
    assert compare("y = Add(x, x)", "y = Mul(x, two)", two=2.0).verdict == "passed"


def test_a_dropped_relu_fails(compare):
    assert compare("y = Relu(x)", "y = Identity(x)").verdict == "failed"


def test_a_clip_that_only_large_values_reach_fails(compare):
    assert compare("y = Clip(x, low, high)", "y = Relu(x)", low=0.0, high=6.0).verdict == "failed"


@pytest.mark.parametrize("size", [1e-6, 1e-12, 1e-30])
@pytest.mark.parametrize("operator", ["Identity", "Sigmoid"])
def test_a_flipped_sign_on_tiny_outputs_fails(compare, size, operator):
    start = f"s = {operator}(x)"
    assert compare(f"{start} y = Mul(s, p)", f"{start} y = Mul(s, n)", p=size, n=-size).verdict == "failed"


@pytest.mark.parametrize(
    ("before", "after"),
    [("n = ReduceL2<axes=[1]>(x)", "y = Div(x, {})"), ("n = Mul(x, x)", "y = Log({})")],
    ids=["norm", "log"],
)
def test_a_dropped_epsilon_fails(compare, before, after):
    result = compare(f"{before} m = Add(n, eps) {after.format('m')}", f"{before} {after.format('n')}", eps=1e-10)
    assert result.verdict == "failed"


def test_a_dropped_epsilon_fails_behind_image_steps(compare):
    norm, image = "n = ReduceL2<axes=[1]>(x)", "(float[1,3,8,8] x) => (float[1,3,8,8] y)"
    options = {"mean": "123.675,116.28,103.53", "std": 58}
    result = compare(f"{norm} m = Add(n, eps) y = Div(x, m)", f"{norm} y = Div(x, n)", image, options, eps=1e-12)
    assert "NaN or infinity" in result.reason


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize(("spread", "score"), [(100.0, 1.0), (100.0, 1e-3), (1.0, 1e-2)])
@pytest.mark.parametrize("axis", [1, 2])
def test_small_scores_lost_beside_large_boxes_fail(compare, precision, rows, spread, score, axis):
    last = "y = Identity(c)" if axis == 2 else "y = Transpose<perm=[0,2,1]>(c)"
    body = (
        "m = MatMul(x, w) b = Add(m, centre) l = MatMul(x, v) p = Sigmoid(l) s = Mul(p, {}) c = Concat<axis=2>(b, s) "
    )
    result = compare(
        body.format("score") + last,
        body.format("zero") + last,
        f"(float[1,{rows},8] x) => (float[1,?,?] y)",
        {"precision": precision},
        w=weights(8, 4, scale=spread / 3),
        v=weights(8, 1),
        centre=400.0,
        score=score,
        zero=0.0,
    )
    assert result.verdict == "failed"


def test_one_wrong_element_among_many_fails(compare):
    bump = np.zeros((1, 300, 300), np.float32)
    bump[0, 7, 7] = 0.005
    shapes = "(float[1,300,300] x) => (float[1,300,300] y)"
    result = compare("y = Sigmoid(x)", "s = Sigmoid(x) y = Add(s, bump)", shapes, bump=bump)
    assert "largest relative error of one value" in result.reason


def test_a_changed_winner_under_a_large_offset_fails(compare):
    result = compare("s = Tanh(x) y = Add(s, k)", "s = Tanh(x) y = Sub(k, s)", options={"precision": "fp16"}, k=400.0)
    assert "top-1 agreement" in result.reason


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("y = Sub(x, x)", "all zero"),
        ("z = Sub(x, x) y = Div(z, z)", "never finite"),
        ("z = Sub(x, x) y = Exp(z)", "the same for every input"),
        ("s = Shape(x) y = ConstantOfShape<value = float[1] {3}>(s)", "the same for every input"),
    ],
)
@pytest.mark.parametrize("with_one_sample", [False, True])
def test_outputs_that_say_nothing_are_inconclusive(compare, tmp_path, body, why, with_one_sample):
    np.save(tmp_path / "x.npy", weights(4, 8))
    result = compare(body, body, options={"samples": tmp_path / "x.npy"} if with_one_sample else None)
    assert result.verdict == "inconclusive"
    assert why in result.reason


def test_a_constant_is_inconclusive_whatever_its_shape(compare):
    body = "z = Sub(x, x) y = Exp(z)"
    assert compare(body, body, "(float[N,T] x) => (float[N,T] y)").verdict == "inconclusive"


@pytest.mark.parametrize(("second", "verdict"), [("z = Sub(x, x)", "inconclusive"), ("z = Identity(k)", "passed")])
def test_only_an_output_that_is_constant_by_construction_is_excused(compare, second, verdict):
    body, two = f"y = Relu(x) {second}", "(float[4] x) => (float[4] y, float[4] z)"
    assert compare(body, body, two, k=weights(4)).verdict == verdict


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("head", ["Identity", "Relu", "Sigmoid", "Softmax"])
@pytest.mark.parametrize("bias", [0.0, 20.0])
def test_honest_fp16_rounding_passes(compare, seed, head, bias):
    w, b = weights(64, 512, seed=seed, scale=1 / 8), weights(512, seed=9, scale=bias / 8)
    result = compare(
        f"g = Gemm(x, w, b) y = {head}(g)",
        f"h = Cast<to=10>(x) f = Cast<to=1>(h) g = Gemm(f, half, b) y = {head}(g)",
        "(float[1,64] x) => (float[1,512] y)",
        {"precision": "fp16"},
        w=w,
        half=w.astype(np.float16).astype(np.float32),
        b=b,
    )
    assert result.verdict == "passed", result.reason


def test_the_user_can_set_the_limit(compare):
    models = ("y = Identity(x)", "y = Mul(x, k)")
    assert compare(*models, k=1.001).verdict == "failed"
    assert compare(*models, k=1.001, options={"tolerance": 0.01}).verdict == "passed"


def test_integers_must_be_equal(compare):
    integers = "(int64[64] x) => (int64[64] y)"
    result = compare("y = Add(x, a)", "y = Add(x, b)", integers, a=np.int64(2**60), b=np.int64(2**60 + 1))
    assert "values differ" in result.reason


def test_another_shape_or_a_missing_output_fails(tmp_path):
    both = save(tmp_path / "a.onnx", "g (float[1,4] x) => (float[1,4] y, float[1,4] z) { y = Abs(x) z = Sin(x) }")
    one = save(tmp_path / "b.onnx", "g (float[1,4] x) => (float[1,4] y) { y = Abs(x) }")
    turned = save(tmp_path / "c.onnx", "g (float[1,4] x) => (float[4,1] y) { a = Abs(x) y = Transpose(a) }")
    assert "no such output" in onnxport.verify(both, one).reason
    assert onnxport.verify(both, one, outputs="y").verdict == "passed"
    assert "the shape is [4, 1]" in onnxport.verify(one, turned).reason


def test_renamed_tensors_are_matched_by_position_and_reordered_ones_by_name(tmp_path):
    a = save(tmp_path / "a.onnx", "g (float[4] x) => (float[4] y, float[4] z) { y = Abs(x) z = Sin(x) }")
    b = save(tmp_path / "b.onnx", "g (float[4] u) => (float[4] z, float[4] v) { v = Abs(u) z = Sin(u) }")
    result = onnxport.verify(a, b)
    assert result.verdict == "passed"
    assert len(result.warnings) == 2


def test_a_model_that_generated_inputs_cannot_drive_asks_for_samples(compare, tmp_path):
    body, signature = "y = Reshape(x, s)", "(float[6] x, int64[2] s) => (float[?,?] y)"
    with pytest.raises(OnnxportError, match="--samples"):
        compare(body, body, signature)
    np.savez(tmp_path / "s.npz", x=weights(6), s=[2, 3])
    assert compare(body, body, signature, {"samples": tmp_path / "s.npz"}).verdict == "passed"


def test_a_bundle_is_compared_through_its_processing_steps(tmp_path):
    options = {"to": "onnx", "mean": 127.5, "std": 128, "channel_order": "bgr"}
    cut = onnxport.export(EXAMPLE, out=tmp_path / "cut", cut_l2_norm=True, **options).path
    whole = onnxport.export(EXAMPLE, out=tmp_path / "whole", **options).path
    for pair in ((EXAMPLE, cut), (cut, EXAMPLE), (whole, cut)):
        assert onnxport.verify(*pair).verdict == "passed"
    assert onnxport.verify(EXAMPLE, cut / "model.onnx").verdict == "failed"
    manifest = cut / "onnxport.json"
    manifest.write_text(manifest.read_text().replace('"order": "bgr"', '"order": "rgb"'))
    assert onnxport.verify(EXAMPLE, cut).verdict == "failed"


@pytest.mark.parametrize(("factor", "verdict"), [(1.0015, "passed"), (1.01, "failed")])
def test_small_probabilities_get_the_rounding_of_their_logits_in_fp16(compare, factor, verdict):
    start, options = "t = Tanh(x) l = Sub(t, ten)", {"precision": "fp16"}
    result = compare(
        f"{start} y = Sigmoid(l)", f"{start} m = Mul(l, k) y = Sigmoid(m)", options=options, ten=10.0, k=factor
    )
    assert result.verdict == verdict
