"""The C for LiteRT, ncnn and OpenVINO, against their real libraries."""

import os
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import onnxport
from converted import PICTURES, small_network
from programs import STRICT, cmake_application, make, make_with_driver, new_program, run_c, saved_results
from support import relative_l2, save, sweep_except, weights

FILES = {"litert": ["model.tflite"], "ncnn": ["model.param", "model.bin"], "openvino": ["model.xml", "model.bin"]}
# OpenVINO loads a library with RTLD_DEEPBIND, which the address sanitiser refuses.
FLAGS = {"litert": STRICT, "ncnn": STRICT, "openvino": STRICT.replace("address,", "")}
OPENING = """
#include "net.h"
#include <cstdio>
int main(int, char **arguments) {
    onnxport_settings settings = onnxport_settings_of(arguments[1]);
    onnxport_error error;
    net_context *context = net_create(&settings, &error);
    std::puts(context ? "open" : error.message);
    net_destroy(context);
}
"""


def with_runtime(target):
    """The argument for make, and after -D for CMake."""
    if target == "litert":
        return f"LITERT={Path(sysconfig.get_path('platlib'), 'ai_edge_litert')}"
    if target == "openvino":
        return f"OPENVINO={Path(sysconfig.get_path('platlib'), 'openvino')}"
    prefix = Path(os.environ.get("NCNN", Path(sys.prefix, "ncnn-c")))
    assert (prefix / "lib/libncnn.so").exists(), "Run: make ncnn-c"
    return f"NCNN={prefix}"


def built(bundle, target):
    folder = new_program(bundle, "c")
    assert "The self-test passed." in make(folder, "selftest", "run", with_runtime(target), flags=FLAGS[target])
    return folder


@pytest.fixture(scope="module", params=sweep_except(FILES, "litert", "openvino"))
def small(request, tmp_path_factory, faces):
    folder, target = tmp_path_factory.mktemp(request.param), request.param
    source = small_network(folder / "m.onnx")
    bundle = onnxport.export(source, to=target, out=folder / "bundle", save_samples=True, **PICTURES).path
    Image.open(faces / "cat.webp").convert("RGB").save(folder / "cat.ppm")
    program = make_with_driver(new_program(bundle, "c"), with_runtime(target), flags=FLAGS[target])
    return target, bundle, program, folder / "cat.ppm"


def test_it_gives_the_answers_of_run_and_writes_nothing_to_the_home_folder(small, tmp_path):
    _, bundle, program, picture = small
    run_c(program, bundle, picture, "-o", "results", HOME=tmp_path)
    assert not list(tmp_path.iterdir())
    with onnxport.load(bundle) as loaded:
        assert relative_l2(saved_results(program / "results")[0], loaded.run(picture).outputs["y"]) < 1e-5
    run_c(program, bundle, "--check", "device")
    assert onnxport.verify(bundle, device_outputs=program / "device").verdict == "passed"


def test_a_pool_from_memory_gives_the_same(small):
    target, bundle, program, picture = small
    found = run_c(program, picture, 2, 0, 5, *(bundle / name for name in FILES[target]), program="./from_memory")
    assert found.stdout.splitlines() == run_c(program, bundle, picture).stdout.splitlines()[1:] * 5


def test_missing_and_damaged_files_are_errors(small, tmp_path):
    target, bundle, program, picture = small
    *others, weights_file = (bundle / name for name in FILES[target])
    (damaged := tmp_path / weights_file.name).write_bytes(weights_file.read_bytes()[:999])
    for files, cause in ((others or [picture], f"is called {damaged.name}"), ([*others, damaged], target)):
        done = run_c(program, picture, 0, 0, 1, *files, program="./from_memory", check=False)
        assert (done.returncode, cause in done.stderr.lower()) == (1, True), done.stderr
    assert run_c(program, tmp_path, picture, check=False).returncode == 1


@pytest.mark.parametrize("io_type", sweep_except(["int8", "uint8"], "int8"))
def test_litert_rounds_the_inputs_of_a_file_that_takes_integers(io_type, tmp_path, out):
    """The names of its outputs are not in alphabetical order, which LiteRT gives them."""
    text = "g (float[1,3,5,7] x) => (float[1,4,5,7] z, float[1,4,5,7] a) { z = Conv(x, w)  a = Tanh(z) }"
    np.save(tmp_path / "all.npy", weights(16, 3, 5, 7))
    np.save(tmp_path / "x.npy", x := weights(1, 3, 5, 7, seed=1))
    options = {"precision": "int8", "io_type": io_type, "samples": tmp_path / "all.npy", "verify": False}
    onnxport.export(save(tmp_path / "m.onnx", text, w=weights(4, 3, 1, 1)), to="litert", out=out, **options)
    program = built(out, "litert")
    run_c(program, out, tmp_path / "x.npy", "-o", "results")
    with onnxport.load(out) as bundle:
        expected = bundle.run(x).outputs
    for found, name in zip(saved_results(program / "results"), "za", strict=True):
        np.testing.assert_array_equal(found, expected[name])


@pytest.mark.sweep
def test_cmake_finds_the_runtime(small, tmp_path):
    target, bundle, _, _ = small
    (tmp_path / "main.cpp").write_text(OPENING)
    libraries = {"net": new_program(bundle, "c", prefix="net")}
    program = cmake_application(tmp_path, "main.cpp", libraries, f"-D{with_runtime(target)}")
    assert run_c(tmp_path, bundle, program=program).stdout == "open\n"


@pytest.mark.sweep
@pytest.mark.parametrize("target", FILES)
def test_batches_odd_sizes_and_several_ports(tmp_path, out, target):
    """ncnn keeps the batch apart, and leaves a gap after a channel that is no multiple of 16 bytes."""
    text = """g (float[2,3,5,7] a, float[3,5] b) => (float[2,4,5,7] y, float[2,4,1,1] p, float[3,5] z) {
        y = Conv(a, w)  p = GlobalAveragePool(y)  z = Sigmoid(b) }"""
    onnxport.export(save(tmp_path / "m.onnx", text, w=weights(4, 3, 1, 1)), to=target, out=out, task="tensors")
    a, b = weights(2, 3, 5, 7, seed=1), weights(3, 5, seed=2)
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    program = built(out, target)
    run_c(program, out, *[tmp_path / "a.npy", tmp_path / "b.npy"] * 2, "-o", "results")
    y = np.einsum("nchw,oc->nohw", a, weights(4, 3))
    for at, expected in enumerate([y, y.mean((2, 3), keepdims=True), 1 / (1 + np.exp(-b))]):
        assert relative_l2(np.load(program / f"results/input1.result{at}.npy"), expected) < 1e-5


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("target", FILES)
def test_yolov8_gives_the_boxes_of_run(data, tmp_path, out, target, precision):
    options = {"task": "detection", "precision": precision, "verify": False}
    onnxport.export(data / "models/yolov8n.onnx", to=target, out=out, **options)
    Image.open(data / "coco/images/000000001000.jpg").save(picture := tmp_path / "photo.ppm")
    program = built(out, target)
    run_c(program, out, picture, "-o", "results")
    with onnxport.load(out) as bundle:
        (found,), expected = saved_results(program / "results"), bundle.run(picture)
    assert len(found) > 5
    np.testing.assert_allclose(found[:, :4], expected.boxes, atol=0.02)
    np.testing.assert_allclose(found[:, 4:], np.column_stack([expected.scores, expected.labels]), atol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("target", FILES)
def test_mobilefacenet_in_int8_passes_the_check_of_the_device(data, face_sets, out, target):
    options = {"samples": face_sets[0], "precision": "int8", "save_samples": True}
    onnxport.export(data / "models/mobilefacenet.onnx", to=target, out=out, **PICTURES, **options)
    program = built(out, target)
    run_c(program, out, "--check", "device")
    assert onnxport.verify(out, device_outputs=program / "device").verdict == "passed"
