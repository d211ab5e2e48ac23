import ncnn
import numpy as np
import pytest

import onnxport
from converted import PICTURES, overflowing, small_network
from onnxport.packing import write_pack
from programs import new_program, run_python, saved_results
from support import relative_l2, save, weights

EVERY_KIND = """g (float[1,3,16,16] x) => (float[1,5] y) {
    [stem] a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, stem_w, stem_b)  r = Relu(a)
    [depthwise] d = Conv<group=8, pads=[1,1,1,1]>(r, depthwise_w, stem_b)
    [grouped] g = Conv<group=2>(d, grouped_w)
    [first] s = Conv(g, shared_w)  q = Mul(s, ten)  [second] t = Conv(q, shared_w)
    [up] u = ConvTranspose<strides=[2,2]>(t, up_w)  v = Reshape(u, rows)
    [rows] m = MatMul(v, rows_w)  n = Add(m, rows_b)  f = Flatten(n)  [last] y = MatMul(f, last_w) }"""


def int8(model, out, samples, **options):
    options = options if "recipe" in options else {"precision": "int8"} | options
    return onnxport.export(model, to="ncnn", out=out, samples=samples, **PICTURES | options)


def int8_lines(bundle):
    lines = (bundle / "model.param").read_text().splitlines()
    return [line.split() for line in lines if {"8=1", "8=2"} & set(line.split())]


@pytest.fixture(scope="module")
def built(tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("int8")
    shapes = {"stem_w": (8, 3, 3, 3), "stem_b": (8,), "depthwise_w": (8, 1, 3, 3), "grouped_w": (6, 4, 1, 1)}
    shapes |= {"shared_w": (6, 6, 1, 1), "up_w": (6, 3, 2, 2), "rows_w": (256, 7), "rows_b": (7,), "last_w": (21, 5)}
    tensors = {name: weights(*shape, seed=seed, scale=0.3) for seed, (name, shape) in enumerate(shapes.items())}
    model = save(folder / "m.onnx", EVERY_KIND, **tensors, ten=np.float32(10), rows=[1, 3, 256])
    result = int8(model, folder / "out", photos, save_samples=True)
    assert result.verdict == "passed", result.reason
    return result


def test_each_kind_of_layer_is_int8_and_the_manifest_names_the_others(built):
    kinds = [words[0] for words in int8_lines(built.path)]
    assert kinds == ["Convolution", *["ConvolutionDepthWise"] * 2, *["Convolution"] * 2, *["InnerProduct"] * 2]
    assert (built.target.precision, built.target.float_layers) == ("int8", ["up"])
    assert "These layers stay in float: up." in built.advice
    assert built.files["model.bin"].size < 0.35 * built.path.with_name("m.onnx").stat().st_size


def test_the_program_the_pack_and_verify_take_an_int8_bundle(built, faces, out):
    write_pack(built.path, out)
    with onnxport.load(out) as bundle:
        expected = bundle.run(faces / "cat.webp").outputs["y"]
    folder = new_program(built.path, "python")
    run_python(folder, "main.py", built.path, faces / "cat.webp", "-o", "results", packages=["ncnn", "ncnn.libs"])
    assert relative_l2(saved_results(folder / "results")[0], expected) < 1e-5
    assert onnxport.verify(built.path).verdict == "passed"


def test_a_mixed_build_names_its_wide_layer(tmp_path, out, photos):
    result = int8(small_network(tmp_path / "m.onnx"), out, photos, recipe="int8-keep-1")
    assert result.verdict == "passed", result.reason
    assert len(int8_lines(out)) == 1
    assert result.target.float_layers == result.budget.quantization.wide_layers


def test_int8_fails_where_arm_would_overflow_between_its_layers(tmp_path, out, photos):
    result = int8(overflowing(tmp_path / "m.onnx"), out, photos)
    checks = [(check.file, check.verdict) for check in result.checks]
    assert checks == [("model.param", "passed"), ("the graph in int8 and fp16", "failed")]
    assert result.verdict == "failed"


def test_a_build_whose_weights_stay_in_float_is_not_int8(tmp_path, out, photos):
    text = "g (float[1,3,4,4] x) => (float[1,128] y) { [up] u = ConvTranspose(x, w)  y = Flatten(u) }"
    model = save(tmp_path / "m.onnx", text, w=weights(3, 8, 1, 1))
    result = int8(model, out, photos)
    assert result.verdict == "failed"
    assert result.reason.startswith("The build would not be int8: 100% of the weights stay in float, in up.")
    result = int8(model, out, photos, precision="auto")
    assert (result.verdict, result.target.precision) == ("passed", "fp16"), result.reason


def test_large_sums_and_tiny_inputs_do_not_overflow_under_the_default_options(tmp_path, out):
    text = "g (float[1,64,6,6] x) => (float[1,16,4,4] y) { y = Conv(x, w) }"
    model = save(tmp_path / "m.onnx", text, w=1 + weights(16, 64, 3, 3, scale=0.02))
    (tmp_path / "samples").mkdir()
    for seed in range(16):
        x = 1e-3 + weights(1, 64, 6, 6, seed=seed, scale=1e-4)
        np.save(tmp_path / f"samples/{seed}.npy", x)
    result = onnxport.export(model, to="ncnn", out=out, precision="int8", samples=tmp_path / "samples")
    assert result.verdict == "passed", result.reason
    assert int8_lines(out)[0][-1] == "31=65"

    def answer(param):
        net = ncnn.Net()
        assert net.load_param_mem(param) == net.load_model(str(out / "model.bin")) == 0
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x[0]).clone())
            return np.array(extractor.extract("out0")[1])

    param = (out / "model.param").read_text()
    assert relative_l2(answer(param.replace(" 31=65", "")), answer(param)) > 0.5, "ncnn's Winograd no longer overflows"


def test_check_builds_in_int8(tmp_path):
    model = small_network(tmp_path / "m.onnx")
    found = onnxport.check(model, to="ncnn", precision="int8")
    assert (found.findings, found.chips[0].precision) == ([], "int8")
    assert found.chips[0].cost.file_size < model.stat().st_size / 3
