import json

import numpy as np
import onnx
import pytest

import onnxport
from onnxport import OnnxportError
from onnxport.targets.kneron.chips import CHIPS, find_chip
from support import EXAMPLE, cli, parse, relative_l2, run_onnx, save, weights

CONSTANTS = {
    "channel": weights(4, 1, 1),
    "width": weights(6),
    "m": weights(5, 4),
    "k": np.float32(3),
    "low": np.float32(-1),
    "sizes": np.int64([1, 3]),
    "last": np.int64([2, 3]),
    "rows": np.int64([1, -1]),
    "zero": np.int64([0]),
    "wide": weights(4, 4, 13, 13),
    "twice": np.float32([1, 1, 2, 2]),
    "pair": np.int64([0, 1]),
    "far": np.int64([0, 0, 40, 0, 0, 0, 0, 0]),
    "four": np.int64([4]),
    "two": np.int64([2]),
    "one": np.int64([1]),
    "half": np.float32([1, 1, 0.5, 1]),
    "taller": np.float32([1, 1, 2, 1]),
}


def model_of(body, size="6,6", opset=17):
    used = {
        name: value for name, value in CONSTANTS.items() if name in body.replace(")", " ").replace(",", " ").split()
    }
    model = parse(f"g (float[1,4,{size}] x) => (float y) {{ {body} }}", opset, **used)
    model.graph.output[0].ClearField("type")
    return onnx.shape_inference.infer_shapes(model)


NORM, POOL = "BatchNormalization", "GlobalAveragePool"
CASES = [
    ("kl720", "6,6", "a = Mul(x, channel) b = Div(a, k) y = Sub(k, b)", NORM),
    ("kl720", "6,6", "y = Add(x, width)", "Add"),
    ("kl720", "6,6", "a = Relu(x) y = Sub(x, a)", f"Relu {NORM} Add"),
    ("kl720", "6,6", "a = Relu(x) b = Tanh(x) y = Sum(x, a, b)", "Relu Tanh Add Add"),
    ("kl520", "6,6", "y = ReduceMean<axes=[-1,-2]>(x)", POOL),
    ("kl720", "6,6", "a = ReduceMean<axes=[2,3], keepdims=0>(x) y = Gemm<transB=1>(a, m)", f"{POOL} Flatten Gemm"),
    (
        "kl720",
        "6,6",
        "a = ReduceMean<axes=[2], keepdims=0>(x) y = ReduceMean<axes=[2], keepdims=0>(a)",
        f"{POOL} Flatten",
    ),
    ("kl720", "6,6", "a = ReduceMean<axes=[3]>(x) y = ReduceMean<axes=[1]>(a)", "ReduceMean ReduceMean"),
    ("kl520", "6,6", "a = ReduceSum<keepdims=0>(x, one) b = Unsqueeze(a, one) y = Relu(b)", "ReduceSum Relu"),
    ("kl720", "6,6", "a = ReduceSum<keepdims=0>(x, one) y = Unsqueeze(a, one)", "ReduceSum"),
    ("kl720", "6,6", "a = ReduceSum<keepdims=0>(x, one) y = Unsqueeze(a, two)", "ReduceSum Reshape Reshape"),
    ("kl720", "6,6", "y = ReduceMax<axes=[-1,2], keepdims=0>(x)", "ReduceMax Flatten"),
    ("kl530", "6,6", "y = ReduceMean<axes=[1], keepdims=0>(x)", "ReduceMean Reshape"),
    ("kl720", "6,6", "y = ReduceSum(x)", "ReduceSum"),
    ("kl720", "6,6", "y = ReduceMean<keepdims=0>(x)", "ReduceMean Reshape"),
    (
        "kl720",
        "64,128",
        "y = AveragePool<kernel_shape=[49,49], strides=[16,20]>(x)",
        "Transpose MatMul Transpose MatMul",
    ),
    ("kl520", "6,6", "y = AveragePool<kernel_shape=[6,6]>(x)", POOL),
    ("kl720", "1,1", "y = Squeeze(x, last)", "Flatten"),
    ("kl720", "6,6", "y = Unsqueeze(x, zero)", "Reshape"),
    ("kl720", "6,6", "y = Reshape(x, rows)", "Flatten"),
    ("kl720", "6,6", "a, y = Split<axis=1>(x, sizes)", "Slice"),
    ("kl720", "6,6", "a, b = Split<axis=-1>(x) y = Mul(a, b)", "Slice Slice Mul"),
    ("kl720", "6,6", "y = HardSwish(x)", f"{NORM} Clip Mul"),
    ("kl730", "6,6", "y = HardSwish(x)", "HardSigmoid Mul"),
    ("kl520", "6,6", "y = Clip(x, low, k)", f"{NORM} Clip {NORM}"),
    ("kl520", "64,128", f"y = {POOL}(x)", f"AveragePool {POOL}"),
    ("kl520", "33,65", "y = ReduceMean<axes=[2,3]>(x)", f"Pad AveragePool {POOL} {NORM}"),
    ("kl720", "128,256", f"y = {POOL}(x)", f"AveragePool {POOL}"),
    ("kl720", "16,16", "y = AveragePool<kernel_shape=[4,4], strides=[4,4], count_include_pad=1>(x)", "AveragePool"),
    ("kl720", "18,17", "y = AveragePool<kernel_shape=[4,4], strides=[4,4], ceil_mode=1>(x)", "AveragePool"),
    ("kl520", "18,17", "y = MaxPool<kernel_shape=[5,5], strides=[2,2], ceil_mode=1>(x)", "MaxPool"),
    *(
        (
            "kl520",
            "16,19",
            f"y = AveragePool<kernel_shape=[{k},{k}], strides=[{s},{s}], pads={[s] * 4}, count_include_pad=1>(x)",
            ops,
        )
        for k, s, ops in ((5, 2, "Conv"), (9, 4, "Pad AveragePool"), (17, 8, "Pad AveragePool"))
    ),
]


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize(("chip", "size", "body", "expected"), CASES)
def test_a_rewrite_is_exact_and_within_the_chips_limits(rewritten, tmp_path, chip, size, body, expected, opset):
    assert rewritten(model_of(body, size), to="kneron", chip=chip, opset=opset) == expected.split()
    assert onnxport.check(tmp_path / "out", to="kneron", chip=chip).findings == []


def test_the_file_has_names_shapes_and_an_old_ir_version(out):
    result = onnxport.export(EXAMPLE, to="kneron", chip="KL720", out=out, cut_l2_norm=True)
    assert (result.verdict, result.warnings) == ("passed", [])
    assert "compiler did not run" in result.advice[0]
    model = onnx.load(out / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (model.opset_import[0].version, model.ir_version) == (13, 7)
    assert len({node.name for node in model.graph.node} - {""}) == len(model.graph.node)
    shapes = {v.name: v.type.tensor_type.shape.dim for v in (*model.graph.value_info, *model.graph.output)}
    assert all(size.dim_value for node in model.graph.node for size in shapes[node.output[0]])


def test_the_baked_model_takes_pixels_minus_128_and_both_are_verified(out):
    mean, std = np.float32([104, 117, 123]), np.float32([57, 58, 59])
    options = {"mean": mean, "std": std, "channel_order": "bgr", "bake_normalization": True}
    result = onnxport.export(EXAMPLE, to="kneron", chip="kl730", out=out, **options)
    assert [(c.file, c.verdict) for c in result.checks] == [("model.onnx", "passed"), ("model.unbaked.onnx", "passed")]
    assert (result.target.pixel_offset, result.target.channel_order) == (128, "bgr")
    pixels = np.random.default_rng(0).integers(0, 256, (1, 3, 32, 32)).astype(np.float32)
    normalized = (pixels - mean[:, None, None]) / std[:, None, None]
    baked = onnx.load(out / "model.onnx")
    baked.graph.output.append(onnx.ValueInfoProto(name=baked.graph.node[0].output[0]))
    embedding, first = run_onnx(baked, pixels - 128)
    assert relative_l2(first, normalized) < 3e-7  # Forgetting BatchNormalization's epsilon would give 5e-6.
    assert relative_l2(embedding, run_onnx(EXAMPLE, normalized)[0]) < 1e-5
    assert relative_l2(run_onnx(out / "model.unbaked.onnx", normalized)[0], embedding) < 1e-5


@pytest.mark.parametrize(
    ("chip", "size", "body", "problem", "fine_on"),
    [
        ("kl520", "6,6", "y = Sigmoid(x)", "does not support Sigmoid", "kl720"),
        ("kl520", "16,16", "y = Conv(x, wide)", "13x13 kernel", "kl720"),
        ("kl720", "20,20", "y = Conv<strides=[5,5]>(x, wide)", "5x5 stride", "kl630"),
        ("kl720", "6,6", "y = ConvTranspose<strides=[4,4]>(x, wide)", "takes 2x2", "kl530"),
        ("kl520", "20,20", f"y = {POOL}(x)", "20x20 values", "kl720"),
        ("kl720", "2,2,2", "y = Add(x, x)", "5 axes", "kl730"),
        ("kl720", "6,6", "y = Resize(x, , twice)", "rows and columns", "kl630"),
        ("kl720", "6,6", "y = Resize(x, , taller)", "enlarges with coordinate_transformation_mode=half_pixel", "kl630"),
        ("kl720", "6,6", "y = Resize(x, , half)", "shrinks axis 2", "kl630"),
        ("kl520", "6,6", "y = Resize(x, , twice)", "half_pixel", "kl730"),
        ("kl720", "6,6", "y = Transpose<perm=[0,2,3,1]>(x)", "perm", "kl530"),
        ("kl520", "6,6", "y = MaxPool<kernel_shape=[3,1]>(x)", "3x1 kernel", "kl730"),
        ("kl520", "6,6", "y = ReduceSum(x, last)", "axis 2", "kl720"),
        ("kl730", "6,6", "y = Pow(x, k)", "exponent", None),
        ("kl730", "6,6", "y = Pad(x, far)", "Pad by 40", None),
        ("kl730", "6,6", "y = Gather<axis=1>(x, pair)", "one constant index", None),
        ("kl730", "6,6", "y = Slice(x, zero, four, two, two)", "step", None),
    ],
)
def test_check_names_the_documented_condition(tmp_path, chip, size, body, problem, fine_on):
    onnx.save(model_of(body, size), tmp_path / "m.onnx")
    (finding,) = onnxport.check(tmp_path / "m.onnx", to="kneron", chip=chip).findings
    assert problem in finding.problem
    assert finding.remedy
    if fine_on:
        assert onnxport.check(tmp_path / "m.onnx", to="kneron", chip=fine_on).findings == []


def test_check_exits_1_and_export_warns(tmp_path, out):
    onnx.save(model_of("a = HardSwish(x) y = Softmax<axis=1>(a)"), tmp_path / "m.onnx")
    done = cli("check", tmp_path / "m.onnx", "--to", "kneron", "--chip", "kl720", "--json")
    assert done.returncode == 1
    remedies = {each["operator"]: each["remedy"] for each in json.loads(done.stdout)["findings"]}
    assert "rewrites it" in remedies["HardSwish"]
    assert "These chips support it: KL530" in remedies["Softmax"]
    result = onnxport.export(tmp_path / "m.onnx", to="kneron", chip="kl720", out=out)
    assert (result.verdict, [warning.split()[0] for warning in result.warnings]) == ("passed", ["Softmax"])
    assert cli("check", out, "--to", "kneron", "--chip", "kl730").returncode == 0


def test_a_model_too_large_for_the_chips_memory(tmp_path):
    text = "g (float[N,6000] x) => (float[N,6000] y) { y = Gemm(x, w) }"
    path = save(tmp_path / "m.onnx", text, w=np.zeros((6000, 6000), np.float32))
    problems = [each.problem for each in onnxport.check(path, to="kneron", chip="kl520").findings]
    assert [problem.split()[-1] for problem in problems] == ["6000].", "models."]
    assert onnxport.check(path, to="kneron", chip="kl720", shape="1x6000").findings == []


@pytest.mark.parametrize(("options", "message"), [({}, "needs --chip"), ({"chip": "kl720", "opset": 19}, "up to 18")])
def test_wrong_options(out, options, message):
    with pytest.raises(OnnxportError, match=message):
        onnxport.export(EXAMPLE, to="kneron", out=out, **options)


def test_the_limits_name_the_operators_of_the_reference_table(data):
    path = data.parent / "reference/kneron-operators.json"
    if not path.exists():
        pytest.skip("the reference table is not beside the test data")
    table = json.loads(path.read_text())
    for chip in CHIPS:
        assert set(find_chip(chip).operators) == {name for name, chips in table.items() if chips[chip]}
