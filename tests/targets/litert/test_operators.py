"""Each operator's answers in LiteRT, in float and in int8, with maps that lie channels last."""

import re

import numpy as np
import pytest

from lite import to_lite
from onnxport.errors import RunError
from support import relative_l2, run_onnx, save, weights

F = np.float32
CONSTANTS = {
    "k3": weights(6, 8, 3, 3, scale=0.2),
    "k2": weights(6, 8, 2, 2, scale=0.2),
    "grouped": weights(6, 4, 3, 3, scale=0.2),
    "depthwise": weights(16, 1, 3, 3, scale=0.3),
    "up": weights(8, 5, 3, 3, scale=0.2),
    "up2": weights(8, 3, 2, 2, scale=0.2),
    "k1d": weights(5, 8, 3, scale=0.2),
    "b5": weights(5),
    "b6": weights(6),
    "b8": weights(8),
    "positive": 1 + np.abs(weights(8, seed=3)),
    "channels": weights(8, 1, 1, seed=4),
    "dense": weights(8 * 9 * 10, 5, scale=0.05),
    "last": weights(10, 5, scale=0.3),
    "slope": np.full((8, 1, 1), 0.2, F),
    **{name: F(value) for value, name in enumerate(["zero", "one", "two", "three", "four", "five", "six"])},
    "half": F(0.5),
    "root": F(2**0.5),
    "minus": F(-0.7),
}
PLAIN = "c = Conv(x, w)"
ROWS = "s = Constant<value_ints=[1,8,90]>()  r = Reshape(c, s)"


def ints(**lists):
    return "".join(f"{name} = Constant<value_ints={list(values)}>()  " for name, values in lists.items())


def resize(size, **settings):
    words = ", ".join(f'{key}="{value}"' for key, value in settings.items())
    words = words.replace("coordinates", "coordinate_transformation_mode")
    return ints(s=[1, 8, *size]) + f"y = Resize<{words}>(c, , , s)"


IN_INT8 = {
    "same padding": "y = Conv<pads=[1,1,1,1]>(c, k3, b6)",
    "torch's stride": "d = Conv<pads=[1,1,1,1], strides=[2,2]>(c, k3, b6)  y = Relu(d)",
    "uneven pads": "d = Conv<pads=[0,2,1,0], strides=[1,3], dilations=[2,1]>(c, k3)  y = Clip(d, zero, six)",
    "same lower": 'd = Conv<auto_pad="SAME_LOWER">(c, k2)  y = Clip(d, minus, half)',
    "groups": "y = Conv<group=2>(c, grouped, b6)",
    "depthwise": "y = Conv<group=8, pads=[2,2,2,2], dilations=[2,2]>(c, depthwise)",
    "one axis": ROWS + "  d = Conv<strides=[2], pads=[1,1]>(r, k1d, b5)  y = Relu(d)",
    "transposed": "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(c, up, b5)",
    "transposed and wider": "y = ConvTranspose<strides=[3,2], output_padding=[2,1], dilations=[1,2]>(c, up, b5)",
    "transposed groups": "y = ConvTranspose<strides=[2,2], group=2>(c, up2, b6)",
    "flatten": "f = Flatten(c)  y = Gemm(f, dense, b5)",
    "linear": "m = MatMul(c, last)  a = Add(m, b5)  y = Relu(a)",
    "attention": ROWS
    + "  t = Transpose<perm=[0,2,1]>(r)  m = MatMul(t, r)  d = Div(m, six)  p = Softmax(d)  y = MatMul(p, t)",
    "einsum": ROWS + '  y = Einsum<equation="bci,bcj->bji">(r, r)',
    "max pool": "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)",
    "max pool of a relu": "r = Relu(c)  y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(r)",
    "average": "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)",
    "average with pads": "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(c)",
    "excitation": "r = Relu(c)  g = GlobalAveragePool(r)  h = HardSigmoid(g)  y = Mul(c, h)",
    "silu": "s = Sigmoid(c)  y = Mul(c, s)",
    "paddle's hard swish": "a = Add(c, three)  k = Clip(a, zero, six)  m = Mul(c, k)  y = Div(m, six)",
    "gelu": "d = Div(c, root)  e = Erf(d)  a = Add(e, one)  m = Mul(c, a)  y = Mul(m, half)",
    "activations": "l = LeakyRelu<alpha=0.1>(c)  p = PRelu(l, slope)  e = Elu(p)  y = Tanh(e)",
    "residual": "t = Tanh(c)  a = Add(c, t)  y = Relu(a)",
    "batch norm": "r = Tanh(c)  y = BatchNormalization(r, b8, b8, b8, positive)",
    "constants": "t = Tanh(c)  m = Mul(t, channels)  s = Sub(one, m)  n = Neg(s)  y = Max(n, minus)",
    "concat": "t = Sigmoid(c)  y = Concat<axis=1>(t, c)",
    "split and join": "a, b = Split<axis=1>(c)  t = Tanh(b)  y = Concat<axis=1>(a, b, t)",
    "slices": ints(s=[-1, 1], e=[-99, 99], a=[3, 2], p=[-2, 3]) + "y = Slice(c, s, e, a, p)",
    "shuffle": ints(s=[1, 2, 4, 9, 10], e=[1, 8, 9, 10])
    + "r = Reshape(c, s)  t = Transpose<perm=[0,2,1,3,4]>(r)  u = Reshape(t, e)  y = Conv(u, k3)",
    "pixel shuffle": 'y = DepthToSpace<blocksize=2, mode="CRD">(c)',
    "reflection": ints(p=[0, 0, 1, 2, 0, 0, 2, 1]) + 'y = Pad<mode="reflect">(c, p)',
    "edge": ints(p=[0, 0, 1, 2, 0, 0, 2, 1]) + 'y = Pad<mode="edge">(c, p)',
    "filling": ints(p=[0, 1, 0, 2, 0, 0, -2, 1]) + "y = Pad(c, p, six)",
    "nearest": resize((18, 20), mode="nearest", coordinates="asymmetric", nearest_mode="floor"),
    "nearest by ONNX's default": resize((13, 7), mode="nearest"),
    "bilinear": resize((18, 25), mode="linear"),
    "corners": resize((17, 4), mode="linear", coordinates="align_corners"),
    "cubic": resize((18, 20), mode="cubic"),
    "mean": "r = Relu(c)  y = ReduceMean<axes=[1], keepdims=0>(r)",
    "largest": "y = ReduceMax<axes=[2,3], keepdims=0>(c)",
    "softmax of classes": "y = Softmax<axis=1>(c)",
    "gather": ints(i=[5, -1, 0]) + "y = Gather<axis=1>(c, i)",
    "expand": ints(s=[2, 8, 9, 10]) + "y = Expand(c, s)",
    "five axes": ints(s=[1, 2, 4, 9, 10]) + "r = Reshape(c, s)  m = ReduceMax<axes=[2]>(r)  y = Sub(r, m)",
}
IN_FLOAT = {
    "layer norm": "t = Transpose<perm=[0,2,3,1]>(c)  y = LayerNormalization(t, positive, b8)",
    "instance norm": "y = InstanceNormalization(c, positive, b8)",
    "mish": "s = Softplus(c)  t = Tanh(s)  y = Mul(c, t)",
    "erf": "y = Erf(c)",
    "almost a gelu": "d = Div(c, two)  e = Erf(d)  a = Add(e, one)  m = Mul(c, a)  y = Mul(m, half)",
    "l2 norm": "n = ReduceL2<axes=[1]>(c)  y = Div(c, n)",
}
ONLY_FLOAT = {
    "top k": ints(k=[3]) + "v, i = TopK<axis=1>(c, k)  g = GatherElements<axis=1>(c, i)  y = Add(v, g)",
    "argmax": "i = ArgMax<axis=1, keepdims=0>(c)  y = Cast<to=1>(i)",
    "where": "g = Greater(c, channels)  y = Where(g, c, half)",
    "grid sample": ints(s=[1, 36, 10, 2]) + "t = Tanh(c)  m = Mul(t, root)  g = Reshape(m, s)  y = GridSample(c, g)",
}


def after_a_conv(path, body):
    text = f"g (float[1,3,9,10] x) => (y) {{ {PLAIN}  {body} }}"
    used = {name: CONSTANTS[name] for name in CONSTANTS.keys() & re.findall(r"\w+", text)}
    return save(path, text, w=weights(8, 3, 1, 1, seed=9, scale=0.7), **used)


def pictures(count):
    return [[weights(1, 3, 9, 10, seed=seed)] for seed in range(count)]


@pytest.mark.parametrize("name", IN_INT8 | IN_FLOAT | ONLY_FLOAT)
def test_float_gives_the_answers_of_onnxruntime(name, tmp_path):
    source = after_a_conv(tmp_path / "m.onnx", (IN_INT8 | IN_FLOAT | ONLY_FLOAT)[name])
    lite, (x,) = to_lite(source), pictures(1)[0]
    for xnnpack in (False, True):
        assert relative_l2(lite.run(x, xnnpack=xnnpack)[0], run_onnx(source, x)[0]) < 2e-6


@pytest.mark.parametrize("name", IN_INT8 | IN_FLOAT)
def test_int8_is_as_close_to_the_source_as_the_quantisers_own_graph(name, tmp_path):
    source, samples = after_a_conv(tmp_path / "m.onnx", (IN_INT8 | IN_FLOAT)[name]), pictures(3)
    lite, (x,) = to_lite(source, samples), samples[0]
    assert bool(lite.in_float) == (name in IN_FLOAT)
    (expected,) = run_onnx(source, x)
    planned = relative_l2(run_onnx(source.with_suffix(".qdq.onnx"), x)[0], expected)
    for xnnpack in (False, True):
        assert relative_l2(lite.run(x, xnnpack=xnnpack)[0], expected) < min(1.5 * planned, 0.1)


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("same padding", {"CONV_2D": 2}),
        ("torch's stride", {"CONV_2D": 2, "PAD": 1}),
        ("flatten", {"CONV_2D": 1, "RESHAPE": 1, "FULLY_CONNECTED": 1}),
        ("residual", {"CONV_2D": 1, "TANH": 1, "ADD": 1}),
        ("paddle's hard swish", {"CONV_2D": 1, "HARD_SWISH": 1}),
        ("gelu", {"CONV_2D": 1, "GELU": 1}),
        ("max pool of a relu", {"CONV_2D": 1, "PAD": 1, "MAX_POOL_2D": 1}),
        ("split and join", {"CONV_2D": 1, "SLICE": 1, "TANH": 1, "CONCATENATION": 1}),
        ("shuffle", {"CONV_2D": 2, "RESHAPE": 2, "TRANSPOSE": 1}),
        ("nearest", {"CONV_2D": 1, "RESIZE_NEAREST_NEIGHBOR": 1}),
        ("bilinear", {"CONV_2D": 1, "RESIZE_BILINEAR": 1}),
        ("softmax of classes", {"CONV_2D": 1, "SOFTMAX": 1}),
    ],
)
def test_the_file_has_no_operator_to_spare(name, operators, tmp_path):
    assert to_lite(after_a_conv(tmp_path / "m.onnx", IN_INT8[name])).operators == operators


@pytest.mark.parametrize(
    ("layer", "gates"),
    [("LSTM<hidden_size=4,", 4), ("GRU<hidden_size=4,", 3), ("GRU<hidden_size=4, linear_before_reset=1,", 3)],
)
def test_a_recurrent_layer_in_both_directions_with_a_state(layer, gates, tmp_path):
    text = f"""g (float[6,2,3] x, float[2,2,4] h) => (y, last) {{
        y, last = {layer} direction="bidirectional">(x, w, r, b, , h) }}"""
    shapes = {"w": (2, 4 * gates, 3), "r": (2, 4 * gates, 4), "b": (2, 8 * gates)}
    source = save(tmp_path / "m.onnx", text, **{name: weights(*shape, scale=0.5) for name, shape in shapes.items()})
    inputs = weights(6, 2, 3, seed=1), weights(2, 2, 4, seed=2)
    for actual, expected in zip(to_lite(source).run(*inputs, xnnpack=True), run_onnx(source, *inputs), strict=True):
        assert relative_l2(actual, expected) < 2e-6


def test_a_sequence_that_is_too_long_to_write_out_is_refused(tmp_path):
    text = "g (float[513,1,3] x) => (y) { y = RNN<hidden_size=4>(x, w, r) }"
    with pytest.raises(RunError, match="513 steps"):
        to_lite(save(tmp_path / "m.onnx", text, w=weights(1, 4, 3), r=weights(1, 4, 4)))


def test_any_chain_of_reshapes_and_transposes_keeps_its_values(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(40):
        body, name, tensors = "", "x", {}
        for step in range(3):
            shape = [1] * random.integers(1, 7)
            for factor in (2, 2, 2, 3, 3, 5):
                shape[random.integers(len(shape))] *= factor
            order = random.permutation(len(shape)).tolist()
            tensors |= {f"s{step}": np.array(shape), f"k{step}": weights(shape[order[-1]], seed=step)}
            body += f"r{step} = Reshape({name}, s{step})  t{step} = Transpose<perm={order}>(r{step})"
            body += f"  a{step} = Sub(t{step}, k{step})  "
            name = f"a{step}"
        source = save(tmp_path / "m.onnx", f"g (float[2,3,6,10] x) => ({name}) {{ {body} }}", **tensors)
        x = weights(2, 3, 6, 10)
        np.testing.assert_allclose(
            to_lite(source).run(x, xnnpack=True)[0], run_onnx(source, x)[0], atol=1e-6, err_msg=body
        )


def test_an_int8_input_that_is_also_an_output(tmp_path):
    text = "g (float[2,3] x) => (a, b) { a = Identity(x)  b = Tanh(x) }"
    x = weights(2, 3)
    lite = to_lite(save(tmp_path / "m.onnx", text), [[x]], io_type="int8")
    np.testing.assert_allclose(lite.run(x, xnnpack=True), [x, np.tanh(x)], atol=0.02)


def test_outputs_that_are_an_input_a_constant_or_each_other(tmp_path):
    text = "g (float[2,3] x) => (a, b, c, d) { a = Identity(x)  b = Relu(x)  c = Identity(b)  d = Identity(k) }"
    source, x = save(tmp_path / "m.onnx", text, k=weights(4)), weights(2, 3)
    for xnnpack in (False, True):
        for actual, expected in zip(to_lite(source).run(x, xnnpack=xnnpack), run_onnx(source, x), strict=True):
            np.testing.assert_array_equal(actual, expected)
