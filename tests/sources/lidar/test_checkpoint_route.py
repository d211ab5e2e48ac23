"""From checkpoints to both targets, and `verify` on what comes out."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxport
from examples.make_lidar import random_backbone, save_checkpoint
from onnxport import OnnxportError
from onnxport.errors import RunError
from onnxport.formats.bundle import private_folder
from onnxport.formats.libspconv import read_libspconv, read_tensor
from onnxport.runners.sparse import Executor
from onnxport.sources.lidar.backbones import ARCHITECTURES
from support import environment, operators, relative_l2, run_onnx

NARROW = (6, 10, 12, 7, 9)
GRID = (41, 48, 64)


def attributes(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


@pytest.fixture(scope="module")
def standard(checkpoint, voxels):
    result = onnxport.export(checkpoint, to="onnx", out=checkpoint.with_name("standard"), **voxels)
    assert result.verdict == "passed", result.reason
    return result.path


@pytest.mark.parametrize("name", [each.name for each in ARCHITECTURES])
def test_every_architecture_in_every_layout_gives_one_file(tmp_path, voxels, name):
    state, files = random_backbone(name, 7, NARROW), []
    for prefix, axes in (("", (0, 1, 2, 3, 4)), ("module.a.b.", (1, 2, 3, 4, 0)), ("backbone.", (1, 2, 3, 0, 4))):
        stored = {prefix + key: value.transpose(axes) if value.ndim == 5 else value for key, value in state.items()}
        path = save_checkpoint(tmp_path / "net.pth", stored | ({"head.weight": np.ones(3)} if prefix else {}))
        result = onnxport.export(path, to="libspconv", out=tmp_path / "out", verify=not files, **voxels)
        assert (result.source.backbone, result.verdict) == (name, "unchecked" if files else "passed")
        files.append(result.files["model.onnx"])
    assert files[0] == files[1] == files[2]
    assert any("no known kernel for 7x6" in warning for warning in result.warnings)
    assert any("assume" in warning and "paddings" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"conv5.0.0.weight": np.ones((4, 3, 3, 3, 4))}, "also has conv5.0.0.weight"),
        ({"conv2.0.2.weight": np.ones(10)}, "also has conv2.0.2.weight"),
        ({"conv3.1.1.running_var": None}, "lacks conv3.1.1.running_var"),
        ({"conv_out.0.weight": np.ones((9, 3, 3, 3, 7))}, "not its kernels or widths"),
        ({"conv1.0.1.bias": np.full(6, np.nan)}, "conv1.0.1.bias is not finite"),
        ({"conv1.0.1.bias": np.ones(5)}, "does not have the 6 channels"),
    ],
)
def test_a_backbone_that_differs_is_refused(tmp_path, out, voxels, change, words):
    state = {key: value for key, value in (random_backbone(widths=NARROW) | change).items() if value is not None}
    with pytest.raises(OnnxportError, match=words):
        onnxport.export(save_checkpoint(tmp_path / "net.pth", state), to="onnx", out=out, **voxels)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "--preset kitti, nuscenes, waymo"),
        ({"preset": "kitti", "voxel_size": "1,1,1"}, "turns the grid"),
        ({"preset": "kitti", "voxel_size": "1e-9,1,1"}, "impossible"),
        ({"preset": "kitti", "point_range": "1,2,3"}, "six numbers"),
        ({"preset": "kitti", "output_bound": 5}, "--output-bound does not apply"),
    ],
)
def test_bad_options(checkpoint, out, options, words):
    with pytest.raises(OnnxportError, match=words):
        onnxport.export(checkpoint, to="onnx", out=out, **options)


@pytest.mark.parametrize(
    ("preset", "grid"), [("kitti", [41, 1600, 1408]), ("nuscenes", [41, 1440, 1440]), ("waymo", [41, 1504, 1504])]
)
def test_presets(checkpoint, out, preset, grid):
    result = onnxport.export(checkpoint, to="libspconv", out=out, preset=preset, max_points=3, verify=False)
    assert (result.target.grid, result.inputs[0].preprocess[0].max_points) == (grid, 3)
    assert onnxport.inspect(out / "model.onnx")["metadata"]["dataset"] == preset


def test_fp16_overflow_is_refused(tmp_path, out, voxels):
    state = random_backbone(widths=NARROW)
    state["conv2.1.1.weight"][0] = 1e7
    result = onnxport.export(save_checkpoint(tmp_path / "net.pth", state), to="libspconv", out=out, **voxels)
    assert result.verdict == "failed"
    assert "'conv2.1.0'" in result.reason
    assert "overflows fp16" in result.reason


def test_activations_that_overflow_fp16_fail(tmp_path, out, voxels):
    state = random_backbone(widths=NARROW)
    for key in ("conv2.1.1.weight", "conv2.2.1.weight"):
        state[key] *= 3000
    result = onnxport.export(save_checkpoint(tmp_path / "net.pth", state), to="libspconv", out=out, **voxels)
    assert result.verdict == "failed"
    assert "NaN or infinity" in result.reason
    assert any("'conv2.2.0' overflow fp16" in warning for warning in result.warnings)


def test_the_libspconv_file(bundle):
    model = onnx.load(bundle / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert set(operators(bundle / "model.onnx")) == {"SparseConvolution", "Add", "Relu", "ScatterDense", "Reshape"}
    convs = [attributes(node) for node in model.graph.node if node.op_type == "SparseConvolution"]
    assert [len(convs), len({each["rulebook"] for each in convs})] == [21, 8]
    assert sum(each["activation"] == b"ReLU" for each in convs) == 13
    assert {each["output_bound"] for each in convs} == {200_000}
    assert attributes(model.graph.node[-1]) == {"dims": [1, 64, 6, 8]}
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert {"backbone": "VoxelResBackBone8x", "grid": "41,48,64", "input_channels": "4"}.items() <= metadata.items()
    assert "libspconv itself did not run" in (bundle / "onnxport.json").read_text()


def test_the_standard_file_takes_any_number_of_voxels(bundle, standard):
    model = onnx.load(standard / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert "unk__" not in str(model.graph.value_info)  # With such names, onnxruntime takes twice the memory.
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == [
        "voxel_features",
        "voxel_coords",
        "bev",
    ]
    executor = Executor(read_libspconv(bundle / "model.onnx").network(GRID))
    for count in (0, 1, 2):
        features, coords = np.ones((count, 4), np.float32), np.array([[0, 0, 0, 0], [0, 40, 47, 63]], np.int32)[:count]
        (bev,) = run_onnx(standard / "model.onnx", features, coords)
        assert bev.any() == bool(count)
        np.testing.assert_allclose(
            bev, executor({"voxel_features": features, "voxel_coords": coords})["bev"], atol=0.02
        )


def test_bound_follows_the_samples_and_the_demo_files_agree(tmp_path, out):
    # Far apart and on odd cells, each voxel makes eight sites at the first stride.
    cells = np.argwhere(np.ones((8, 50, 50))) * 4 + 1
    features = np.random.default_rng(0).random((len(cells), 4), np.float32)
    np.savez(tmp_path / "frame.npz", voxel_features=features, voxel_coords=np.pad(cells, ((0, 0), (1, 0))))
    path = save_checkpoint(tmp_path / "net.pth", random_backbone(widths=(4,) * 5))
    options = {"preset": "kitti", "point_range": "0,0,-3,10,10,1", "samples": tmp_path / "frame.npz"}
    result = onnxport.export(path, to="libspconv", out=out, verify=False, **options)
    assert (result.target.most_sites, result.target.output_bound) == (160_000, 240_000)

    private = private_folder(out)
    files = {suffix: read_tensor(private / f"model.{suffix}") for suffix in ("voxels", "coors", "output", "info")}
    assert [each.values.dtype.name for each in files.values()] == ["float16", "int32", "float16", "int32"]
    assert not any(each.has_old_code for each in files.values())
    onnxport.export(out / "model.onnx", to="onnx", out=tmp_path / "standard", verify=False)
    (bev,) = run_onnx(tmp_path / "standard/model.onnx", features, files["coors"].values)
    assert relative_l2(files["output"].values, bev) < 1e-2


def test_truncation_is_reported_and_fails(checkpoint, out, voxels):
    result = onnxport.export(checkpoint, to="libspconv", out=out, output_bound=3000, **voxels)
    assert result.verdict == "failed"
    assert any("output_bound of 3,000 truncates" in warning for warning in result.warnings)


@pytest.mark.parametrize("to", ["onnx", "libspconv"])
@pytest.mark.parametrize(
    ("name", "order"),
    [("VoxelBackBone8x", "xyz"), pytest.param("SparseEncoder (BEVFusion)", "zyx", marks=pytest.mark.sweep)],
)
def test_the_other_coordinate_order(tmp_path, out, voxels, name, order, to):
    path = save_checkpoint(tmp_path / "net.pth", random_backbone(name, widths=NARROW))
    result = onnxport.export(path, to=to, out=out, coordinate_order=order, **voxels)
    assert (result.verdict, result.inputs[1].preprocess[0].order) == ("passed", order)
    assert len(result.outputs[0].postprocess) == (to == "libspconv" and order == "xyz")
    assert onnxport.verify(path, out).verdict == "passed"


def test_verify_takes_checkpoints_bundles_and_bare_files(checkpoint, bundle, standard):
    file = bundle / "model.onnx"
    for pair in ((checkpoint, bundle), (standard, bundle), (standard, file), (standard, standard / "model.onnx")):
        assert onnxport.verify(*pair).verdict == "passed", pair
    assert onnxport.verify(file, bundle).verdict == "passed"


def test_verify_catches_a_dropped_add(tmp_path, checkpoint, bundle, standard):
    broken = shutil.copytree(bundle, tmp_path / "broken")
    model = onnx.load(broken / "model.onnx")
    add = next(node for node in model.graph.node if node.op_type == "Add")
    add.op_type, add.input[:] = "Relu", add.input[:1]
    onnx.save(model, broken / "model.onnx")
    assert onnxport.verify(checkpoint, broken).verdict == "failed"
    assert onnxport.verify(standard, broken / "model.onnx").verdict == "failed"


def test_somebody_elses_file_becomes_standard_onnx(tmp_path, checkpoint, out):
    onnxport.export(checkpoint, to="libspconv", out=out, preset="kitti", verify=False)
    model = onnx.load(out / "model.onnx")
    del model.metadata_props[:], model.opset_import[1:]
    numbers = {name: str(i) for i, name in enumerate(["voxel_features", *(n.output[0] for n in model.graph.node)])}
    for node in model.graph.node:
        node.domain, node.output[0], node.input[:] = (
            "",
            numbers[node.output[0]],
            [numbers.get(n, n) for n in node.input],
        )
    model.graph.input[0].name, model.graph.output[0].name = "0", numbers["bev"]
    onnx.save(model, tmp_path / "theirs.onnx")
    result = onnxport.export(tmp_path / "theirs.onnx", to="onnx", out=tmp_path / "standard")
    assert (result.verdict, result.outputs[0].name) == ("inconclusive", "bev")
    assert "Give --preset kitti" in result.reason
    assert onnxport.export(tmp_path / "theirs.onnx", to="onnx", out=result.path, preset="kitti").verdict == "passed"
    assert onnxport.verify(tmp_path / "theirs.onnx", out / "model.onnx").verdict == "passed"
    with pytest.raises(OnnxportError, match="has the grid"):
        onnxport.export(tmp_path / "theirs.onnx", to="onnx", out=tmp_path / "standard", preset="waymo")


def test_hooks_see_and_alter_each_layer_and_bad_voxels_are_refused(bundle):
    network, seen = read_libspconv(bundle / "model.onnx").network(GRID), []
    frame = {"voxel_features": np.ones((2, 4), np.float32), "voxel_coords": np.array([[0, 1, 1, 1], [0, 1, 1, 2]])}

    def without_last_weights(layer, tensors):
        return [tensors[0], 0 * tensors[1], 0 * tensors[2]] if layer.name == "conv_out.0" else tensors

    executor = Executor(network, before=without_last_weights, after=lambda layer, result: seen.append(layer) or result)
    assert Executor(network)(frame)["bev"].any()
    assert not executor(frame)["bev"].any()
    assert seen == network.layers
    for second, words in (([0, 1, 1, 1], "duplicate"), ([0, 41, 0, 0], "off the grid"), ([1, 0, 0, 0], "batch")):
        with pytest.raises(RunError, match=words):
            executor(frame | {"voxel_coords": np.array([[0, 1, 1, 1], second])})


def test_inspect_and_export_import_no_torch(checkpoint, out):
    code = (
        "import sys, onnxport; found = onnxport.inspect(sys.argv[1]);"
        "onnxport.export(sys.argv[1], to='libspconv', out=sys.argv[2], preset='kitti', verify=False);"
        "print(found['backbone'], len(found['convolutions']), found['input_channels'],"
        "{'torch', 'spconv'} & {*sys.modules})"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, checkpoint, out], env=environment(), capture_output=True, text=True
    )
    assert done.stdout.split() == ["VoxelResBackBone8x", "21", "4", "set()"], done.stderr
