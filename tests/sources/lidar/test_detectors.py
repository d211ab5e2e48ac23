"""Whole detectors, from points to boxes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import lidar_configs
import numpy as np
import onnx
import pytest
from lidar_configs import DETECTORS, cloud, write_detector
from onnx import numpy_helper
from PIL import Image

import onnxport
from onnxport.tasks.detection.agreement import cloud_agreement
from programs import make, new_program, python_results, run_c, saved_results, with_onnxruntime
from support import cli, environment, sweep_except

FRAMEWORK_BOXES = json.loads(Path(__file__).with_name("framework_boxes.json").read_text())


def rows_of(result):
    return np.column_stack([result.boxes, result.scores, result.labels])


def share_found(expected, found, tolerance):
    """Rounding can swap two neighbours in NMS, so boxes are matched by their values."""
    return (np.abs(np.array(expected)[:, None] - found).max(2).min(1) < tolerance).mean()


@pytest.fixture(scope="module")
def clouds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clouds")
    for seed in range(4):
        np.save(folder / f"{seed}.npy", cloud(seed))
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory, clouds):
    made = {}

    def export(name, to, **options):
        if (key := (name, to, *options.values())) not in made:
            folder = tmp_path_factory.mktemp(name)
            checkpoint, needed = write_detector(folder, DETECTORS[name]())
            options |= needed | {"samples": clouds, "save_samples": True}
            made[key] = onnxport.export(checkpoint, to=to, out=folder / "out", **options)
            assert made[key].verdict == "passed", made[key].reason
        return made[key]

    return export


@pytest.mark.parametrize("name", DETECTORS)
def test_the_boxes_are_those_of_the_framework(exported, name):
    bundle = exported(name, "onnx")
    assert (bundle.task, bundle.stages) == ("detection", [])
    assert {node.domain for node in onnx.load(bundle.path / "model.onnx").graph.node} == {""}
    np.testing.assert_allclose(rows_of(onnxport.load(bundle.path).run(cloud())), FRAMEWORK_BOXES[name], atol=1e-3)
    figures = bundle.checks[0].outputs
    assert [each.output for each in figures] == [*(port.name for port in bundle.outputs), "the detections"]
    assert figures[-1].agreement > 0.999


@pytest.mark.parametrize("to", ["onnx", "libspconv", "rknn"])
@pytest.mark.parametrize("name", sweep_except(["second_a", "second_b", "center_a", "pillar_a"], "second_a"))
def test_openpcdets_own_boxes_on_real_frames(data, out, name, to):
    stem = data / "lidar/detectors" / name
    options = {"config": stem.with_suffix(".yaml"), "task": "detection", "verify": False}
    options |= {"chip": "rk3588", "verify": True} if to == "rknn" else {}
    if to == ("libspconv" if "pillar" in name else "rknn"):
        with pytest.raises(onnxport.OnnxportError, match="There is no route"):
            onnxport.export(stem.with_suffix(".pth"), to=to, out=out, **options)
        return
    expected = np.load(stem.with_suffix(".expected.npz"))
    result = onnxport.export(stem.with_suffix(".pth"), to=to, out=out, **options)
    assert result.verdict == ("passed" if to == "rknn" else "unchecked")
    assert not [warning for warning in result.warnings if "REGTASK" in warning or "CPU, not" in warning]
    found = rows_of(onnxport.load(out).run(data / "lidar" / str(expected["cloud"])))
    rows = np.column_stack([expected["boxes"], expected["scores"], expected["labels"] - 1])
    assert len(found) == len(rows)
    assert share_found(rows, found, 0.05 if to == "libspconv" else 1e-3) == 1
    assert (np.diff(found[:, -2]) <= 0).all()


def test_libspconv_gets_a_chain_with_the_bindings_of_cuda_centerpoint(exported):
    bundle = exported("mmdet3d_centerpoint", "libspconv")
    assert bundle.stages == ["model.onnx", "model.head.onnx"]
    graph = onnx.load(bundle.path / "model.head.onnx").graph
    assert [value.name for value in graph.output] == [
        f"{name}_{head}" for head in (0, 1) for name in ("reg", "height", "dim", "rot", "vel", "hm")
    ]
    assert {node.op_type for node in graph.node} == {"Conv", "ConvTranspose", "Relu", "Concat"}
    assert not onnxport.check(bundle.path, to="libspconv").findings
    found = rows_of(onnxport.load(bundle.path).run(cloud()))
    assert share_found(FRAMEWORK_BOXES["mmdet3d_centerpoint"], found, 0.02) == 1


def test_the_map_is_swapped_between_the_stages_for_the_other_coordinate_order(exported):
    bundle = exported("second", "libspconv", coordinate_order="xyz")
    assert share_found(FRAMEWORK_BOXES["second"], rows_of(onnxport.load(bundle.path).run(cloud())), 0.05) > 0.9


def test_pillars_on_rknn_have_their_scatter_on_the_host(exported):
    bundle = exported("mmdet3d_hard_vfe", "rknn", chip="rk3588")
    assert bundle.stages == ["model.encoder.rknn", "model.rknn"]
    assert [step.op for step in bundle.inputs[0].preprocess] == ["scatter_pillars"]
    assert "simulator" in bundle.checks[-1].runtime
    assert bundle.checks[-1].outputs[-1].agreement > 0.95
    found = rows_of(onnxport.load(bundle.path).run(cloud()))
    np.testing.assert_allclose(found, FRAMEWORK_BOXES["mmdet3d_hard_vfe"], atol=1e-3)


def test_verify_fails_when_a_stage_that_cannot_run_here_has_changed(exported, tmp_path):
    good = exported("mmdet3d_hard_vfe", "rknn", chip="rk3588").path
    bundle = shutil.copytree(good, tmp_path / "bundle")
    (bundle / "model.encoder.rknn").write_bytes(b"another file")
    result = onnxport.verify(good.with_name("model.pth"), bundle)
    assert result.verdict == "failed"
    assert result.reason.startswith("model.encoder.rknn cannot be run here")


@pytest.mark.sweep
def test_an_int8_chain_is_built_again_for_run(exported):
    bundle = exported("centerpoint", "rknn", chip="rk3588", recipe="int8", min_agreement=0.1)
    assert bundle.budget.trials[0].agreement > 0.5
    assert "model.encoder.rknn stays in fp16." in bundle.advice
    with onnxport.load(bundle.path) as loaded:
        assert "simulator" in loaded.runtime
        found = rows_of(loaded.run(cloud()))
        assert not [warning for warning in loaded.warnings if "not quite" in warning]
    assert 0.5 < cloud_agreement(np.array(FRAMEWORK_BOXES["centerpoint"]), found, 0.1).value < 0.9999


ROUTES = [
    ("pointpillars", "onnx", {}),
    ("second", "onnx", {}),
    ("mmdet3d_centerpoint", "libspconv", {}),
    ("mmdet3d_hard_vfe", "rknn", {"chip": "rk3588"}),
]


@pytest.mark.parametrize(("name", "to", "options"), ROUTES)
def test_verify_takes_the_stored_samples_and_a_devices_outputs(exported, tmp_path, name, to, options):
    bundle = exported(name, to, **options).path
    assert onnxport.verify(bundle).verdict == "passed"
    for file in bundle.glob("sample*.expected*.npy"):
        shutil.copy(file, tmp_path / file.name.replace("expected", "output"))
    assert onnxport.verify(bundle, device_outputs=tmp_path).verdict == "passed"
    for file in tmp_path.glob("*.output0.npy"):
        np.save(file, np.roll(np.load(file), 1, -1))
    assert onnxport.verify(bundle, device_outputs=tmp_path).verdict == "failed"


@pytest.mark.parametrize(
    ("route", "file", "layer"),
    [
        (ROUTES[0], "model.onnx", "vfe."),
        pytest.param(ROUTES[1], "model.onnx", "backbone_2d.deblocks.1", marks=pytest.mark.sweep),
        (ROUTES[2], "model.onnx", "encoder_layers.encoder_layer2"),
        (ROUTES[2], "model.head.onnx", "vel_1"),
    ],
)
def test_verify_against_the_checkpoint_catches_a_fault_in_any_stage(exported, tmp_path, route, file, layer):
    good = exported(*route[:2]).path
    options = {"config": good.with_name("config.yaml")} if good.with_name("config.yaml").exists() else {}
    assert onnxport.verify(good.with_name("model.pth"), good, **options).verdict == "passed"
    bundle = shutil.copytree(good, tmp_path / "bundle")
    model = onnx.load(bundle / file)
    weight = next(each for each in model.graph.initializer if each.name.startswith(layer) and len(each.dims) > 3)
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * 0.8, weight.name))
    onnx.save(model, bundle / file)
    assert onnxport.verify(good.with_name("model.pth"), bundle, **options).verdict == "failed"


@pytest.mark.parametrize(("name", "to", "options"), ROUTES[:2])
def test_the_program_gives_the_boxes_without_onnxport(exported, tmp_path, name, to, options):
    bundle = exported(name, to, **options)
    cloud()[:, : bundle.program.interface.inputs[0].preprocess[0].width].tofile(tmp_path / "cloud.bin")
    assert share_found(FRAMEWORK_BOXES[name], python_results(bundle.path, tmp_path / "cloud.bin")[0], 0.02) == 1


@pytest.mark.parametrize(
    ("name", "to", "options"), [ROUTES[0], pytest.param(*ROUTES[1], marks=pytest.mark.sweep), *ROUTES[2:]]
)
def test_the_c_program_passes_its_selftest_and_gives_the_boxes(exported, tmp_path, name, to, options):
    bundle = exported(name, to, **options)
    program = new_program(bundle.path, "c")
    assert "The self-test passed." in make(program, "selftest", flags="-Werror -pedantic")
    assert len(np.load(program / "selftest/result0.npy")) >= 5
    if to == "onnx":
        make(program, "run", with_onnxruntime(), flags="")
        np.save(tmp_path / "cloud.npy", np.ascontiguousarray(cloud()))
        run_c(program, bundle.path, tmp_path / "cloud.npy", "-o", "results")
        assert share_found(FRAMEWORK_BOXES[name], saved_results(program / "results")[0], 0.02) == 1
        run_c(program, bundle.path, "--check", "device")
        assert onnxport.verify(bundle.path, device_outputs=program / "device").verdict == "passed"


@pytest.mark.parametrize("route", [("pointpillars", "onnx"), ("second", "libspconv")])
def test_in_int8_the_boxes_decide(tmp_path, out, clouds, route):
    checkpoint, options = write_detector(tmp_path, DETECTORS[route[0]]())
    options |= {"to": route[1], "out": out, "samples": clouds, "recipe": "int8"}
    strict = onnxport.export(checkpoint, min_agreement=0.999, **options)
    (figures,) = strict.checks[0].outputs
    assert (strict.verdict, figures.measure) == ("failed", "box agreement")
    assert "Boxes from above" in (strict.private_path / "report.html").read_text()
    assert onnxport.export(checkpoint, min_agreement=figures.agreement_interval[0], **options).verdict == "passed"
    assert onnxport.export(checkpoint, score_threshold=0.9999999, **options).verdict == "inconclusive"


def test_int8_leaves_the_pillar_encoder_in_float(exported):
    result = exported("pointpillars", "onnx", recipe="int8", min_agreement=0.1)  # Two clouds give a wide interval.
    assert result.budget.trials[0].agreement > 0.3
    graph = onnx.load(result.path / "model.onnx").graph
    dequantised = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    in_float = [node.name for node in graph.node if node.op_type == "Conv" and node.input[1] not in dequantised]
    assert [name.split("/")[0] for name in in_float] == ["vfe.pfn_layers.0.linear"]


def test_agreement_sees_place_height_class_direction_and_speed():
    car = np.array([[10, 5, -1, 4, 2, 1.5, 0.3, 3, 0, 0.9, 0]])

    def agreement(column, change):
        return cloud_agreement(car, car + change * np.eye(11)[column], 0.1).value

    assert agreement(0, 0.01) == agreement(6, 2 * np.pi) == 1
    assert 0.2 < agreement(1, 0.5) < 0.7
    assert agreement(2, 1.2) == agreement(10, 1) == agreement(6, np.pi) == agreement(7, -3) == 0
    assert cloud_agreement(car, car[:0], 0.1).value == 0


def test_run_prints_the_boxes_and_draws_them(exported, clouds, tmp_path):
    bundle = exported("centerpoint", "onnx").path
    done = cli("run", bundle, clouds / "0.npy", "-o", tmp_path)
    assert "8 Pedestrian, 8 Cyclist" in done.stdout or "8 Cyclist, 8 Pedestrian" in done.stdout
    first, best = json.loads((tmp_path / "0.boxes.json").read_text())["boxes"][0], FRAMEWORK_BOXES["centerpoint"][0]
    assert first["box"] == pytest.approx(best[:9], abs=1e-3)
    assert f"{best[-2]:.2f}: at ({best[0]:.1f}, {best[1]:.1f}, {best[2]:.1f})" in done.stdout
    pixels = np.asarray(Image.open(tmp_path / "0.overlay.png")).astype(int)
    row, column = int((6.4 - best[1]) * 75), int(best[0] * 75)
    assert pixels.shape == (960, 1200, 3)
    assert np.ptp(pixels[row - 2 : row + 3, column - 2 : column + 3], axis=2).max() > 100  # The line from its centre.


def test_a_cloud_with_no_point_in_range_has_no_boxes(exported):
    for name in ("pointpillars", "second"):
        result = onnxport.load(exported(name, "onnx").path).run(np.full((3, 5), 99, np.float32))
        assert len(result.boxes) == len(result.scores) == len(result.labels) == 0


def test_options_override_the_thresholds_and_the_names(tmp_path, out):
    checkpoint, options = write_detector(tmp_path, lidar_configs.pointpillars())
    (tmp_path / "names.txt").write_text("van\nwalker\n")
    options |= {"score_threshold": 0.8, "iou_threshold": 0.9, "classes": tmp_path / "names.txt", "verify": False}
    assert onnxport.export(checkpoint, to="onnx", out=out, **options).outputs[0].classes == ["van", "walker"]
    scores = onnxport.load(out).run(cloud()).scores
    assert scores.min() > 0.8
    assert len(scores) > sum(row[-2] > 0.8 for row in FRAMEWORK_BOXES["pointpillars"])


def test_labels_and_crops_are_refused_with_a_reason(exported, clouds, tmp_path):
    bundle = exported("pointpillars", "onnx").path
    assert "no metric for detection on points" in cli("eval", bundle, "--samples", clouds, "--labels", clouds).stderr
    assert "takes clouds" in cli("run", bundle, clouds, "--crops", "-o", tmp_path).stderr


def test_the_export_imports_no_torch(tmp_path, out):
    checkpoint, options = write_detector(tmp_path, lidar_configs.second())
    arguments = f"{str(checkpoint)!r}, to='onnx', out={str(out)!r}, config={str(options['config'])!r}, task='detection'"
    code = f"import sys; sys.modules['torch'] = None; import onnxport; print(onnxport.export({arguments}).verdict)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True) == "passed\n"
