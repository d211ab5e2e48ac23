import pytest

import onnxport
from examples.make_lidar import random_backbone, save_checkpoint


@pytest.fixture(scope="session")
def voxels():
    """Options for a small grid: 40 x 48 x 64 cells."""
    return {"point_range": "0,-2.4,-3,6.4,2.4,1", "voxel_size": "0.1,0.1,0.1", "max_points": 5, "max_voxels": 40_000}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    state = random_backbone("VoxelResBackBone8x", widths=(16, 16, 32, 32, 32))
    return save_checkpoint(tmp_path_factory.mktemp("lidar") / "residual.pth", state)


@pytest.fixture(scope="session")
def bundle(checkpoint, voxels):
    result = onnxport.export(checkpoint, to="libspconv", out=checkpoint.with_name("bundle"), **voxels)
    assert result.verdict == "passed", result.reason
    return result.path
