import numpy as np
import onnx
import pytest

import onnxport
from support import parse, save, weights

CONSTANTS = {
    "up": np.float32([1, 1, 2.5, 2]),
    "down": np.float32([1, 1, 0.6, 0.6]),
    "two": np.float32([1.5, 2]),
    "sizes": np.int64([2, 3, 7, 9]),
    "axes": np.int64([2, 3]),
    "first": np.int64([0]),
    "pads": np.int64([1, 0, 2, 1]),
    "gain": weights(5),
    "c": weights(3) ** 2,
    "flat": np.int64([2, -1]),
    "offset": np.float32(1000),
}
CASES = [
    (13, "Softmax<axis=1>(x)"),
    (13, "LogSoftmax(x)"),
    (11, "Softmax(x)"),
    (11, "Hardmax<axis=2>(x)"),
    (9, 'Upsample<mode="linear">(x, up)'),
    (10, "Resize(x, up)"),
    (10, "Resize(x, down)"),
    (10, 'Resize<mode="linear">(x, up)'),
    (13, 'Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , sizes)'),
    (18, 'Resize<axes=[2,3], antialias=0, keep_aspect_ratio_policy="stretch">(x, , two)'),
    (18, "ReduceMean<noop_with_empty_axes=0>(x, axes)"),
    (11, "ReduceSum<axes=[1]>(x)"),
    (11, "ReduceL2(x)"),
    (13, "Unsqueeze(x, first) y = Squeeze(t, first) z = Identity(y)"),
    (18, "Pad(x, pads, , axes)"),
    (10, "Pad<pads=[0,0,1,0,0,0,2,1], value=3.0>(x)"),
    (9, "Slice<starts=[1], ends=[3], axes=[2]>(x)"),
    (10, "Clip<min=-0.5>(x)"),
    (17, "LayerNormalization(x, gain, gain)"),
    (17, "LayerNormalization<axis=2, epsilon=0.1>(x, gain)"),
    (14, "HardSwish(x)"),
    (18, "Mish(x)"),
    (20, "Gelu(x)"),
    (20, 'Gelu<approximate="tanh">(x)'),
    (15, "BatchNormalization<training_mode=0>(x, c, c, c, c)"),
    (16, "Identity(x)"),
    (14, "Reshape<allowzero=1>(x, flat)"),
    (19, "AveragePool<kernel_shape=[2,2], dilations=[1,1]>(x)"),
    (15, "Shape<start=1, end=-1>(x)"),
    (18, "Split<axis=3, num_outputs=2>(x)"),
    (11, "Split<axis=2>(x)"),
    (11, "Split<axis=1, split=[1,2]>(x)"),
]


@pytest.mark.parametrize("wanted", [11, 13, 18, 21])
@pytest.mark.parametrize(("opset", "call"), CASES)
def test_an_operator_keeps_its_meaning(rewritten, opset, call, wanted):
    outputs = "t, u" if call.startswith("Split") else "t"
    model = parse(
        f"g (float[N,3,4,5] x) => (float t) {{ {outputs} = {call} }}".replace("N", "2", 1), opset, **CONSTANTS
    )
    model.graph.output[0].ClearField("type")
    rewritten(onnx.shape_inference.infer_shapes(model), opset=wanted, simplify=False)


@pytest.mark.parametrize(
    ("opset", "call", "why"),
    [
        (14, "Trilu(x)", "no such operator"),
        (18, 'Resize<antialias=1, mode="linear">(x, , down)', "antialias"),
        (19, 'Pad<mode="wrap">(x, pads, , axes)', "wrap"),
    ],
)
def test_the_node_in_the_way_is_named(tmp_path, out, opset, call, why):
    path = save(tmp_path / "m.onnx", f"g (float[2,3,4,5] x) => (float[?,?,?,?] y) {{ y = {call} }}", opset, **CONSTANTS)
    result = onnxport.export(path, to="onnx", out=out, opset=11)
    assert result.verdict == "failed"
    assert f"{call.partition('(')[0].partition('<')[0]} 'y' cannot go from opset {opset} to 11" in result.reason
    assert why in result.reason
    assert not out.exists()


@pytest.mark.parametrize("wanted", [11, 21])
@pytest.mark.parametrize("name", ["mnist", "ultraface_rfb_320", "fastestdet", "yunet_n_dynamic"])
def test_trained_models_change_opset(data, out, name, wanted):
    result = onnxport.export(data / f"models/{name}.onnx", to="onnx", out=out, opset=wanted)
    assert (result.verdict, result.target.opset) == ("passed", wanted)
    onnx.checker.check_model(out / "model.onnx", full_check=True)
