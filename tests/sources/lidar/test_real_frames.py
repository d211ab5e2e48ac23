"""Checkpoints and answers that came from the frameworks' own classes, on real frames."""

import numpy as np
import pytest

import onnxport
from onnxport.data.clouds import read_bin
from onnxport.formats.libspconv import read_libspconv, read_tensor
from onnxport.processing.points import Voxelize
from onnxport.runners.sparse import Executor
from onnxport.sources.sparse import PRESETS
from support import relative_l2, run_onnx, sweep_except

CHECKPOINTS = ["openpcdet_voxel_kitti", "openpcdet_voxelres_nuscenes", "det3d_spconv1_nuscenes", "bevfusion_nuscenes"]


@pytest.mark.parametrize("name", sweep_except(CHECKPOINTS, "openpcdet_voxel_kitti"))
@pytest.mark.parametrize(("target", "limit"), [("onnx", 1e-4), ("libspconv", 1e-2)])
def test_checkpoint_gives_the_frameworks_map(data, out, name, target, limit):
    preset = name.rpartition("_")[2]
    result = onnxport.export(data / f"lidar/{name}.pth", to=target, out=out, preset=preset, verify=False)
    feeds = dict(np.load(data / f"lidar/{preset}_voxels.npz"))
    if name.startswith("bevfusion"):
        feeds["voxel_coords"] = feeds["voxel_coords"][:, [0, 3, 2, 1]].copy()
    if target == "onnx":
        (bev,) = run_onnx(out / "model.onnx", **feeds)
    else:
        assert not onnxport.check(out, to="libspconv").findings
        bev = Executor(read_libspconv(out / "model.onnx").network(tuple(result.target.grid)), half=True)(feeds)["bev"]
    (expected,) = np.load(data / f"lidar/{name}.expected.npz").values()
    error = relative_l2(bev[:, ::4], expected)
    print(f"relative L2 {error:.2g}")
    assert error <= limit


@pytest.mark.parametrize(("preset", "cloud"), [("kitti", "kitti_000008"), ("nuscenes", "nuscenes_1sweep_n015.pcd")])
def test_voxeliser_reproduces_spconv(data, preset, cloud):
    expected = np.load(data / f"lidar/{preset}_voxels.npz")
    channels = expected["voxel_features"].shape[1]
    points = read_bin(data / f"lidar/{cloud}.bin", channels)
    features, coords = (
        Voxelize(**PRESETS[preset], channels=channels, take=t).apply(points) for t in ("features", "coords")
    )
    np.testing.assert_array_equal(coords, expected["voxel_coords"])
    np.testing.assert_allclose(features, expected["voxel_features"], rtol=1e-6)


@pytest.mark.parametrize("expected_columns", [3, 4, 5, 6])
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("kitti_000008", (17_238, 4), "float32"),
        ("nuscenes_1sweep_n015.pcd", (34_688, 5), "float32"),
        ("nuscenes_10sweep_ff9eff43.fp16", (271_156, 5), "float16"),
    ],
)
def test_type_and_columns_come_from_the_content(data, name, shape, dtype, expected_columns):
    cloud = read_bin(data / f"lidar/{name}.bin", expected_columns)
    assert (cloud.shape, cloud.dtype) == (shape, dtype)


def test_nvidias_tensor_files_come_back_unchanged(data, out):
    sample = data / "lidar/infer.xyz.voxels"
    result = onnxport.export(
        data / "lidar/bevfusion_nuscenes.pth", to="libspconv", out=out, preset="nuscenes", samples=sample
    )
    assert result.verdict == "passed"
    for suffix in (".voxels", ".coors"):
        assert (result.private_path / f"model{suffix}").read_bytes() == sample.with_suffix(suffix).read_bytes()
    assert read_tensor(result.private_path / "model.info").values.tolist() == [1, 1440, 1440, 41]
