"""What holds for LiteRT, ncnn, OpenVINO and QNN alike, in their makers' runtimes."""

import json
import re
import shutil
from importlib.metadata import PackageNotFoundError

import numpy as np
import pytest

import onnxport
from converted import PICTURES, TARGETS, small_network
from detectors import square_detector, write_squares
from onnxport import OnnxportError
from onnxport.core.messages import install_extra
from onnxport.inspection import route_states
from onnxport.packing import write_pack
from onnxport.targets.ncnn.environment import ncnn_python
from onnxport.targets.shared import converting
from programs import new_program, run_python, saved_results
from support import cli, relative_l2, save, snapshot, sweep_except, weights

PACKAGES = {
    "litert": ["ai_edge_litert"],
    "ncnn": ["ncnn", "ncnn.libs"],
    "openvino": ["openvino", "openvino_telemetry"],
    "qnn": ["onnxruntime_qnn", "onnxruntime_qnn.libs"],
}
QUANTIZED = {"litert": "int8", "ncnn": "int8", "openvino": "int8", "qnn": "w8a16"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_network(tmp_path_factory.mktemp("small") / "small.onnx")


@pytest.fixture(scope="module", params=TARGETS)
def built(request, model):
    options = TARGETS[request.param] | PICTURES
    result = onnxport.export(model, to=request.param, out=model.with_name(request.param), save_samples=True, **options)
    assert result.verdict == "passed", result.reason
    return result


def test_a_pack_holds_what_the_device_loads_and_runs(built, out):
    pack = write_pack(built.path, out)
    assert sum(record.size for record in pack.files.values()) == built.target.size
    with onnxport.load(out) as bundle:
        assert bundle.file == built.target.file
        assert bundle.run(np.zeros((8, 8, 3), np.uint8)).outputs


def test_the_manifest_names_what_ran_and_what_it_costs(built):
    check = next(check for check in built.checks if check.file == built.target.file)
    assert built.target.name in check.runtime.lower()
    assert check.precision == built.target.precision
    cost = json.loads((built.path / "onnxport.json").read_text())["cost"]
    assert (cost["macs"], cost["file_size"]) == (8 * 27 * 64 + 512 * 12, built.target.size)
    assert not cost.keys() & {"cycles", "clock_mhz", "estimated_ms", "working_memory"}
    page = (built.path / "report.html").read_text()
    assert "Multiply-accumulates" in page
    assert "A bug in onnxport" not in page
    assert not [name for name, content in snapshot(built.path).items() if str(built.path.parent).encode() in content]


def test_the_program_gives_the_answers_of_run_and_sends_nothing(built, faces, tmp_path, monkeypatch):
    with onnxport.load(built.path) as bundle:
        expected = bundle.run(faces / "cat.webp").outputs["y"]
    folder, packages = new_program(built.path, "python"), PACKAGES[built.target.name]
    with monkeypatch.context() as patch:
        patch.setenv("HOME", str(tmp_path))
        assert "The self-test passed." in run_python(folder, "selftest.py").stdout
        run_python(folder, "main.py", built.path, faces / "cat.webp", "-o", "results", packages=packages)
        run_python(folder, "main.py", built.path, "--check", "device", packages=packages)
    assert not list(tmp_path.iterdir())
    assert relative_l2(saved_results(folder / "results")[0], expected) < 1e-5
    assert onnxport.verify(built.path, device_outputs=folder / "device").verdict == "passed"


def other_weights(path):
    """The signs of the last layer's weights, wherever the file keeps them."""
    content, dtype = path.read_bytes(), np.float16 if "qnn" in path.name else np.float32
    values = np.frombuffer(content[: len(content) // 4 * 4], dtype).copy()
    with np.errstate(invalid="ignore"):
        ordinary = np.flatnonzero((np.abs(values) > 0.02) & (np.abs(values) < 0.1))
    values[ordinary[len(ordinary) // 2 :][:200]] *= -1
    path.write_bytes(values.tobytes() + content[values.nbytes :])


def replacing(old, new):
    def plant(path):
        changed, count = re.subn(old, new, path.read_bytes())
        assert count
        path.write_bytes(changed)

    return plant


FAULTS = {
    "litert": {"model.tflite": other_weights},
    "ncnn": {"model.bin": other_weights, "model.param": replacing(rb" 9=1", b"")},
    "openvino": {"model.bin": other_weights, "model.xml": replacing(rb'type="ReLU"', b'type="Abs"')},
    "qnn": {
        "model_ctx_qnn.bin": other_weights,
        "model_ctx.onnx": replacing(rb"model_ctx_qnn", b"other_ctx_qnn"),
        "model.onnx": replacing(rb"Relu", b"Tanh"),
    },
}


def test_a_fault_in_any_written_file_is_caught(built, model, tmp_path):
    faults = FAULTS[built.target.name]
    assert faults.keys() == {name for name in built.files if name.startswith("model")}
    assert onnxport.verify(model, built.path).verdict == "passed"
    for name, plant in faults.items():
        copy = shutil.copytree(built.path, tmp_path / name)
        plant(copy / name)
        evidence = onnxport.verify(model, copy)
        assert evidence.verdict == "failed", name
        assert [check for check in evidence.checks if check.verdict == "failed"], "only the hash showed it"
        assert onnxport.verify(copy).verdict == "failed"


@pytest.mark.parametrize("target", sweep_except(TARGETS, "openvino"))
def test_a_detector_in_a_small_format_keeps_its_boxes_and_touches_nothing_else(target, tmp_path):
    home, work, labelled = tmp_path / "home", tmp_path / "work", write_squares(tmp_path / "squares", 24)
    home.mkdir()
    work.mkdir()
    options = [f"--{key}={value}" for key, value in (TARGETS[target] | labelled).items()]
    options += ["--task=detection", "--std=255", "--resize=letterbox", f"--precision={QUANTIZED[target]}"]
    # With CI set, OpenVINO's telemetry would switch itself off.
    places = {"HOME": home, "XDG_CACHE_HOME": home, "TMPDIR": home, "CI": "", "ONNXPORT_NCNN_PYTHON": ncnn_python()}
    source = square_detector(tmp_path / "detector.onnx")
    done = cli("export", source, "--to", target, *options, "-o", "out", "--json", cwd=work, **places)
    result = json.loads(done.stdout)
    assert (result["verdict"], result["target"]["precision"]) == ("passed", QUANTIZED[target]), result["reason"]
    assert (list(home.iterdir()), {path.name for path in work.iterdir()}) == ([], {"out", "out.private"})
    assert result["accuracy"]["bundle"] > 0.9
    evaluation = onnxport.evaluate(work / "out", **labelled)
    assert evaluation.value > 0.9
    assert (evaluation.runtime, evaluation.precision) == (result["accuracy"]["runtime"], QUANTIZED[target])


@pytest.mark.parametrize("target", sweep_except(TARGETS, "litert", "openvino"))
def test_check_names_the_node_that_cannot_be_built(target, model, tmp_path):
    clean = onnxport.check(model, to=target, **TARGETS[target])
    assert (clean.findings, clean.chips[0].cost.macs) == ([], 8 * 27 * 64 + 512 * 12)
    odd = "[det] e = Det(c)  u = Unsqueeze(e, axes)  m = Add(c, u)"
    (finding,) = onnxport.check(
        small_network(tmp_path / "m.onnx", odd, axes=[2, 3]), to=target, **TARGETS[target]
    ).findings
    assert finding.problem.startswith("The build fails at Det 'det'.")
    assert finding.remedy.endswith("--outputs c")


@pytest.mark.parametrize("target", TARGETS)
def test_a_source_that_takes_bytes(target, tmp_path, out, faces):
    text = "g (uint8[1,8,8,3] x) => (float[1,4,8,8] y) { f = Cast<to=1>(x)  t = Transpose<perm=[0,3,1,2]>(f)"
    model = save(tmp_path / "m.onnx", text + "  y = Conv(t, w) }", w=weights(4, 3, 1, 1))
    result = onnxport.export(model, to=target, out=out, samples=faces, **TARGETS[target])
    assert result.verdict == "passed", result.reason


def test_check_of_a_bundle_asks_for_the_model(built):
    with pytest.raises(OnnxportError, match="that it was made from"):
        onnxport.check(built.path, to=built.target.name, **TARGETS[built.target.name])


def test_doctor_and_export_give_the_command_that_installs_each(model, out, tmp_path, monkeypatch):
    def absent(package):
        raise PackageNotFoundError(package)

    monkeypatch.setattr(converting, "version", absent)
    monkeypatch.setattr("onnxport.targets.ncnn.environment.find_spec", lambda name: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("ONNXPORT_NCNN_PYTHON", raising=False)
    commands = {"ncnn": "onnxport setup ncnn"} | {to: install_extra(to) for to in ("litert", "openvino", "qnn")}
    routes = {route["target"]: route for route in route_states() if route["source"] == "onnx"}
    for target, command in commands.items():
        assert (routes[target]["ready"], routes[target]["missing"][0]["command"]) == (False, command)
        with pytest.raises(OnnxportError, match=re.escape(command)):
            onnxport.export(model, to=target, out=out, **TARGETS[target])


def test_a_misspelt_number_format_does_not_get_the_limits_of_a_quantised_one(built, model, tmp_path):
    with pytest.raises(OnnxportError, match=r"fp61: there is no such number format[\s\S]*w8a16"):
        onnxport.verify(model, built.path, precision="fp61")
    copy = shutil.copytree(built.path, tmp_path / "copy")
    manifest = json.loads((copy / "onnxport.json").read_text())
    manifest["target"]["precision"] = "fp61"
    (copy / "onnxport.json").write_text(json.dumps(manifest))
    with pytest.raises(OnnxportError, match=r"no valid target\.precision"):
        onnxport.verify(model, copy)


def test_a_recipe_prints_one_table_of_size_accuracy_and_verdict(tmp_path):
    square_detector(tmp_path / "detector.onnx")
    write_squares(tmp_path, 4)
    keys = {"source": "detector.onnx", "to": ["onnx", "ncnn", "openvino"], "out": "out", "task": "detection"}
    keys |= {"std": 255, "resize": "letterbox", "samples": "images", "labels": "labels"}
    (tmp_path / "onnxport.toml").write_text("[[export]]\n" + "".join(f"{k} = {v!r}\n" for k, v in keys.items()))
    for status in ("passed", "unchanged"):
        table, private = cli("build", cwd=tmp_path).stdout.split("Do not share")
        assert all(f"out/{target}.private" in private for target in keys["to"])
        heading, *rows = table.rstrip().splitlines()[-4:]
        assert heading.split()[:7] == ["Result", "Bundle", "Target", "Format", "Size", "Accuracy", "Agreement"]
        for target, row in zip(keys["to"], rows, strict=True):
            assert re.match(rf"{status} +out/{target} +{target} +fp32 +[\d.]+ kB +mAP 1\.0000 ", row), row
