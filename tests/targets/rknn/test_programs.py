"""The programs for a board, against stand-in libraries that replay the simulator's outputs."""

import shutil

import numpy as np
import pytest
from PIL import Image

import onnxport
from detectors import HEIGHT, WIDTH, square_detector, write_squares
from onnxport.codegen.languages import generate_code
from onnxport.formats.bundle import read_manifest, write_manifest
from onnxport.program.ports import Input, Output
from onnxport.program.statements import feed_for
from onnxport.routes import find_target
from programs import new_program, run_c, run_python, saved_results
from support import ROOT
from tests.targets.rknn.stand_in.board import HERE, Form, build, form_of, write_replay

PIXELS = Form((1, 3, HEIGHT, WIDTH), "NHWC", spare_columns=8)


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """An int8 detector for the RV1106, a picture, its result, and replays of that picture and of the stored samples."""
    folder = tmp_path_factory.mktemp("rv1106")
    options = {"chip": "rv1106", "recipe": "int8-toolkit", "task": "detection", "save_samples": True}
    samples = write_squares(folder, 24)["samples"]
    made = onnxport.export(square_detector(folder / "m.onnx"), to="rknn", out=folder / "b", samples=samples, **options)
    assert "want_float" not in str(made.advice)
    assert "librknnmrt" in str(made.advice)
    Image.open(samples / "3.png").save(picture := folder / "picture.ppm")
    with onnxport.load(made.path) as bundle:
        assert "simulator" in bundle.runtime
        stored = [made.path / f"sample{number}.input0.npy" for number in range(12)]
        results = [bundle.run(picture), *(bundle.run(np.load(file)[0]) for file in stored)]
    runs = [[result.outputs[port.key] for port in made.outputs] for result in results]
    forms = [form_of(outputs) for outputs in zip(*runs, strict=True)]
    replays = [
        write_replay(folder / name, [PIXELS], forms, part) for name, part in (("one", runs[:1]), ("all", runs[1:]))
    ]
    return made.path, picture, results[0], replays


def for_chip(bundle, chip):
    """The stand-in reads nothing of the model file, so the manifest alone decides the chip."""
    copy = shutil.copytree(bundle, bundle.with_name(chip), dirs_exist_ok=True)
    manifest = read_manifest(copy)
    manifest.target.model_extra["chip"] = chip
    write_manifest(copy, manifest)
    return copy


@pytest.fixture(scope="module", params=["rv1106", "rk3588"])
def c_program(request, simulated):
    is_small = request.param == "rv1106"
    program = new_program(for_chip(simulated[0], request.param), "c")
    return build(program, "rknnmrt" if is_small else "rknnrt", small_chip=is_small, with_driver=True), is_small


def assert_fed_and_found(simulated, program, columns):
    bundle, picture, expected, (replay, _) = simulated
    ports = read_manifest(bundle).inputs
    (pixels,) = feed_for(ports, {ports[0].key: np.asarray(Image.open(picture))[None]}).values()
    np.testing.assert_array_equal(
        np.fromfile(replay / "run0.fed0", np.uint8).reshape(1, HEIGHT, columns, 3)[:, :, :WIDTH], pixels
    )
    assert len(expected.boxes) == 2
    rows = np.column_stack([expected.boxes, expected.scores, expected.labels])
    np.testing.assert_allclose(saved_results(program / "results")[0], rows, atol=1e-3)


def test_c_feeds_the_pixels_and_finds_the_simulators_boxes(simulated, c_program):
    (bundle, picture, _, (one, every)), (program, is_small) = simulated, c_program
    run_c(program, bundle, picture, "-o", "results", REPLAY=one)
    assert_fed_and_found(simulated, program, WIDTH + 8 * is_small)
    assert is_small or (one / "run0.form0").read_text() == "2 1 0"  # NHWC, uint8, and no pass_through.
    assert run_c(program, bundle, "--check", "device", REPLAY=every).stderr == ""
    assert onnxport.verify(bundle, device_outputs=program / "device").verdict == "passed"


def test_c_checks_every_return_code(simulated, c_program):
    (bundle, picture, _, (one, _)), (program, is_small) = simulated, c_program
    own = ["create_mem", "set_io_mem"] if is_small else ["inputs_set", "outputs_get", "outputs_release"]
    for call in ["init", "query", "run", *own]:
        done = run_c(program, bundle, picture, check=False, REPLAY=one, FAIL=f"rknn_{call}")
        cause = {"init": "cannot load", "create_mem": "no memory"}.get(call, f"rknn_{call} failed with code -1")
        assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True), call


def run_library(simulated, program, pool_size, core_mask, frames, **options):
    """Returns the process, and what the stand-in noted about its contexts."""
    bundle, picture, _, (replay, _) = simulated
    (replay / "calls").write_text("")
    (replay / "run0.fed0").unlink(missing_ok=True)
    arguments = [picture, pool_size, core_mask, frames, bundle / "model.rknn"]
    done = run_c(program, *arguments, program="./from_memory", REPLAY=replay, **options)
    return done, (replay / "calls").read_text().splitlines()


def test_a_frame_reaches_the_npu_as_its_picture_does(simulated, c_program):
    """On the RV1106 it is written straight into rows with padding."""
    (bundle, picture, _, (one, _)), (program, is_small) = simulated, c_program
    expected = run_c(program, bundle, picture, REPLAY=one).stdout.splitlines()[1:]
    fed = (one / "run0.fed0").read_bytes()
    done, calls = run_library(simulated, program, 0, 0, 1)
    assert (done.stdout.splitlines(), (one / "run0.fed0").read_bytes()) == (expected, fed)
    assert calls == [f"init 0 {(bundle / 'model.rknn').stat().st_size}", "destroy 0 0"]
    done, calls = run_library(simulated, program, 0, 2 if is_small else 5, 1, check=False)
    assert (done.returncode, "cannot run with the core mask" in done.stderr, calls) == (1, True, [])


def test_a_pool_shares_the_weights_and_gives_each_context_a_core(simulated, c_program):
    program, is_small = c_program
    if is_small:  # It has one core, and no rknn_dup_context.
        assert [call.split()[0] for call in run_library(simulated, program, 1, 0, 1)[1]] == ["init", "destroy"]
        return
    assert run_library(simulated, program, 0, 7, 1)[1][1] == "cores 0 7"
    for mask, cores in ((0, [1, 2, 4, 1]), (6, [2, 4, 2, 4])):
        done, calls = run_library(simulated, program, 4, mask, 1)
        opening = [call for at, core in enumerate(cores) for call in (f"dup {at} 0", f"cores {at} {core}")]
        assert calls[1:] == [*opening[1:], *(f"destroy {at} 0" for at in (3, 2, 1, 0))]
        assert len(done.stdout.splitlines()) == 2
    for call in ("rknn_dup_context", "rknn_set_core_mask"):
        done, calls = run_library(simulated, program, 3, 0, 1, check=False, FAIL=call)
        assert (f"{call} failed" in done.stderr, calls[-1]) == (True, "destroy 0 0")


def test_python_feeds_the_pixels_and_finds_the_simulators_boxes(simulated, monkeypatch):
    bundle, picture, _, (one, _) = simulated
    program = new_program(for_chip(bundle, "rk3588"), "python")
    (program / "rknnlite").symlink_to(HERE / "rknnlite")
    monkeypatch.setenv("REPLAY", str(one))
    run_python(program, "-B", "main.py", bundle, picture, "-o", "results")
    assert_fed_and_found(simulated, program, WIDTH)
    monkeypatch.setenv("FAIL", "init_runtime")
    assert "The NPU cannot load" in run_python(program, "-B", "main.py", bundle, picture, check=False).stderr
    with pytest.raises(onnxport.OnnxportError, match=r"no Python runtime for the rv1106\.\n  Use --language c"):
        new_program(bundle, "python")


@pytest.mark.parametrize("chip", ["rv1106", "rk3588"])
def test_tensors_in_each_of_the_npus_forms(tmp_path, chip):
    inputs = [
        Form((2, 21, 3, 5), "NC1HWC2", scale=0.25, zero_point=3),
        Form((1, 3, 4, 5), "NHWC", "float16", spare_columns=3),
    ]
    inputs.append(Form((1, 7, 3), "UNDEFINED", scale=0.25))
    outputs = [
        Form((2, 19, 3, 5), "NC1HWC2", scale=0.25, zero_point=-9, spare_columns=3),
        Form((1, 37), "NC1HWC2", "float16"),
        Form((1, 5, 2, 3), "NHWC", "int16", scale=0.25),
        Form((1, 4, 9), "UNDEFINED", scale=0.25, zero_point=20),
    ]
    random = np.random.default_rng(0)
    fed, returned = (
        [np.float32(random.integers(-99, 99, each.shape) / 4) for each in side] for side in (inputs, outputs)
    )
    as_given = [each.transpose(0, 2, 3, 1).copy() if each.ndim == 4 else each for each in fed]
    manifest = read_manifest(bundle := ROOT / "tests/public/f870309/bundles/rknn")
    manifest.target.model_extra["chip"], manifest.task = chip, "tensors"
    manifest.inputs = [Input(name=f"x{at}", shape=each.shape, dtype="float32") for at, each in enumerate(as_given)]
    manifest.outputs = [Output(name=f"y{at}", shape=each.shape, dtype="float32") for at, each in enumerate(returned)]
    for name, text in generate_code(manifest, find_target("rknn"), "c").files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for at, each in enumerate(as_given):
        np.save(tmp_path / f"{at}.npy", each)
    is_small, replay = chip == "rv1106", write_replay(tmp_path / "replay", inputs, outputs, [returned])
    build(tmp_path, "rknnmrt" if is_small else "rknnrt", small_chip=is_small)
    run_c(tmp_path, bundle, "0.npy", "1.npy", "2.npy", "-o", "results", REPLAY=replay)
    for at, form in enumerate(inputs):
        expected = form.packed(form.codes(fed[at]), padding=0) if is_small else as_given[at]
        assert (replay / f"run0.fed{at}").read_bytes() == expected.tobytes()
    for found, expected in zip(saved_results(tmp_path / "results"), returned, strict=True):
        np.testing.assert_array_equal(found, expected)
    assert (
        "Axis 0 of the input 'x0' is 1"
        in run_c(tmp_path, bundle, "1.npy", "1.npy", "2.npy", check=False, REPLAY=replay).stderr
    )
