"""Every gradient is held against finite differences."""

import numpy as np
import onnx_ir as ir
import pytest

from onnxport.passes.graph import values_by_name
from onnxport.passes.shapes import infer_shapes
from onnxport.processing import decoders, heads
from onnxport.quantization.gradients.network import BackwardPass
from onnxport.quantization.gradients.operators import BACKWARD
from onnxport.quantization.gradients.steps import NotTraceable, Traced, gradients
from support import parse, run_onnx, weights

CONSTANTS = {
    "dense": weights(6, 4, 3, 3),
    "depthwise": weights(4, 1, 3, 3),
    "doubling": weights(8, 1, 3, 3),
    "grouped": weights(4, 2, 2, 3),
    "line": weights(5, 4, 3),
    "matrix": weights(8, 5),
    "wide": weights(3, 192),
    "four": 1 + weights(4) ** 2,
    "eight": weights(8),
    "slopes": weights(4, 1, 1),
    "low": np.float32(-0.5),
    "two": np.float32(2),
    "twice": np.float32([1, 1, 2, 2]),
    "flat": np.int64([2, 4, 48]),
    "larger": np.int64([3, 2, 4, 6, 8]),
    "pads": np.int64([0, 0, 1, 2, 0, 0, 2, 0]),
    "one": np.int64([1]),
    "last": np.int64([-1]),
    "start": np.int64([-100]),
    "back": np.int64([-2]),
    "picks": np.int64([[1, 1], [0, 3]]),
}
NODES = [
    "y = Conv <pads = [1, 0, 2, 1], strides = [2, 1]> (x, dense)",
    'y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, dense)',
    'y = Conv <auto_pad = "SAME_LOWER", strides = [2, 2], group = 4> (x, depthwise)',
    "y = Conv <group = 4, dilations = [2, 3], pads = [2, 2, 2, 2]> (x, doubling)",
    "y = Conv <group = 2, strides = [3, 4]> (x, grouped)",
    "a = Reshape(x, flat) y = Conv <strides = [2]> (a, line)",
    "y = ConvTranspose <strides = [2, 2], pads = [1, 1, 0, 1], output_padding = [1, 0]> (x, grouped)",
    "y = ConvTranspose <group = 4> (x, depthwise)",
    "y = MatMul(x, matrix)",
    "y = MatMul(x, eight)",
    "a = Transpose <perm = [0, 1, 3, 2]> (x) b = MatMul(x, a) y = Softmax(b)",
    "a = Flatten(x) y = Gemm <transB = 1, alpha = 0.5> (a, wide)",
    "a = GlobalAveragePool(x) b = Sigmoid(a) y = Mul(x, b)",
    "a = Sigmoid(x) y = Mul(a, x)",
    "a = HardSigmoid <alpha = 0.16666667> (x) y = Mul(x, a)",
    "a = HardSwish(x) b = Tanh(a) y = Sub(a, b)",
    "a = LeakyRelu(x) b = Relu(x) y = Add(a, b)",
    "y = Clip(x, low, two)",
    "y = PRelu(x, slopes)",
    "a = Exp(x) b = Sqrt(a) c = Pow(b, two) d = Neg(x) y = Div(d, c)",
    "a = Erf(x) y = Softplus(a)",
    "a = Greater(eight, low) b = Exp(x) y = Where(a, x, b)",
    "y = Expand(x, larger)",
    "y = LogSoftmax <axis = 1> (x)",
    "y = BatchNormalization(x, four, four, four, four)",
    "y = InstanceNormalization(x, four, four)",
    "y = LayerNormalization(x, eight)",
    "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x)",
    "y = AveragePool <kernel_shape = [2, 3], strides = [2, 2]> (x)",
    "y = GlobalMaxPool(x)",
    "y = ReduceMean <axes = [1, -1], keepdims = 0> (x)",
    "y = ReduceSum <keepdims = 0> (x, one)",
    "y = ReduceMax <axes = [2]> (x)",
    "y = ReduceL2 <axes = [1]> (x)",
    "a, b = Split <axis = 1> (x) y = Concat <axis = -1> (b, b)",
    "y = Slice(x, last, start, last, back)",
    "y = Gather <axis = -2> (x, picks)",
    "y = Pad(x, pads)",
    'y = Resize <mode = "nearest"> (x, , twice)',
    "a = Unsqueeze(x, one) b = Identity(a) c = Cast <to = 1> (b) y = Squeeze(c, one)",
]


def backward(nodes, x):
    """The function `sum(y * seed)` of the graph, and its gradient at `x`."""
    proto = parse(f"g (float[2, 4, 6, 8] x) => (float[] y) {{ {nodes} }}", **CONSTANTS)
    model = ir.from_proto(proto)
    infer_shapes(model)
    inner = [value for node in model.graph for value in node.outputs]
    model.graph.outputs.extend(value for value in inner if value.name != "y")
    exposed = ir.to_proto(model)
    named = values_by_name(model.graph)
    values = {named["x"]: x, **dict(zip(model.graph.outputs, run_onnx(exposed, x), strict=True))}
    del model.graph.outputs[1:]
    seed = weights(*values[named["y"]].shape, seed=3)
    found = dict(BackwardPass(model.graph).run(values, {named["y"]: seed}))
    return lambda at: np.sum(run_onnx(exposed, at)[0] * seed, dtype=np.float64), found[named["x"]]


@pytest.mark.parametrize("nodes", NODES)
def test_an_operator(nodes):
    x = weights(2, 4, 6, 8, seed=1)
    function, gradient = backward(nodes, x)
    for direction in (np.sign(gradient) + (gradient == 0), weights(*x.shape, seed=2)):
        step = (direction / 2000).astype(np.float32)
        expected = (function(x + step) - function(x - step)) * 1000
        assert np.sum(gradient * direction) == pytest.approx(expected, abs=0.015 * float(np.abs(gradient).sum()))


def test_every_operator_has_a_case():
    assert [name for name in BACKWARD if not any(f"= {name}" in nodes for nodes in NODES)] == []


def test_an_unknown_operator_passes_on_a_gradient_of_the_right_size():
    x = weights(2, 4, 6, 8, seed=1)
    _, exact = backward("y = Mul(x, two)", x)
    _, guessed = backward("y = Sum(x, x)", x)
    assert 0.5 < np.linalg.norm(guessed) / np.linalg.norm(exact) < 2


GRID = {"size": (32, 48), "strides": [8, 16]}
FAMILIES = {
    "yolov8": (
        19,
        lambda *maps: decoders.decode_yolov8(
            heads.yolov8_head(*maps, **GRID, bins=4, rounded=[], logits=True, extras=0), False, [1, 1], []
        ),
    ),
    "yolov5": (
        16,
        lambda *maps: decoders.decode_yolov5(
            heads.yolov5_head(*maps, strides=[8, 16], anchors=[[(4, 5), (9, 7)]] * 2, logits=True), [1, 1]
        ),
    ),
    "yolox": (8, lambda *maps: decoders.decode_yolox(heads.yolox_head(*maps, logits=True), **GRID)),
    "nanodet": (19, lambda *maps: decoders.decode_nanodet(*heads.nanodet_head(*maps, classes=3), **GRID)),
    "fastestdet": (8, lambda first, _: decoders.decode_fastestdet(heads.fastestdet_head(first), (32, 48))),
    "yunet": (16, lambda *maps: decoders.decode_yunet(*heads.yunet_head(*maps), **GRID)),
    "ssd": (
        12,
        lambda *maps: decoders.decode_ssd(
            *heads.ssd_head(*maps, steps=[(0.1, 0.2)] * 2, priors=[[(0.1, 0.1), (0.3, 0.2)]] * 2, variances=(0.1, 0.2)),
            (32, 48),
        ),
    ),
    "detr": (2, lambda first, second: decoders.decode_detr(first.reshape(1, 3, -1), second.reshape(1, 3, 4), (32, 48))),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("part", [0, 1], ids=["boxes", "scores"])
def test_a_familys_decoding(family, part):
    channels, decode = FAMILIES[family]
    maps = [weights(1, channels, 4, 6), weights(1, channels, 2, 3, seed=1)]
    traced = [Traced(each) for each in maps]
    result = decode(*(heads.join_channels(each) for each in traced))[part]
    assert np.array_equal(result.value, decode(*maps)[part])
    seed = weights(*result.shape, seed=2)
    found = gradients([(result, seed)], traced)
    steps = [(np.sign(each) + (each == 0)) / 1000 for each in found]
    ahead, behind = (decode(*(a + sign * b for a, b in zip(maps, steps, strict=True)))[part] for sign in (1, -1))
    assert sum(np.abs(each).sum() for each in found) == pytest.approx(np.sum((ahead - behind) * seed) * 500, rel=0.01)


def test_a_step_that_selects_says_that_it_has_no_gradient():
    with pytest.raises(NotTraceable):
        decoders.decode_final(
            Traced(weights(1, 5, 6)),
            columns=range(6),
            form="corners",
            scale=[1, 1],
            batched=True,
            transposed=[],
            extras=[],
        )
