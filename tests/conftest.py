import gc
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from PIL import Image

import onnxport
from examples.make_lidar import random_backbone, save_checkpoint

pytest_plugins = ["rewriting", "boards", "bundles", "trained"]
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A background job inherits an ignored SIGINT, and would hand that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    # As the command line does. With torch and transformers imported, each full collection walks a million objects.
    gc.set_threshold(200_000)
    if config.getoption("numprocesses", None):
        # The workers fill the cores, so the idle threads of torch and BLAS would only spin in each other's way.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def data():
    """The folder of outside models and recordings. Tests that use it are marked `acceptance`."""
    folder = os.environ.get("ONNXPORT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("ONNXPORT_TEST_DATA does not name the folder of test models")
    return Path(folder)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "data" in item.fixturenames:
            item.add_marker(pytest.mark.acceptance)
        if "damaged" in item.name:
            item.add_marker(pytest.mark.fuzz)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    """A folder of faces and photos from scikit-image, in several sizes and formats."""
    import skimage.data
    from PIL import Image

    folder = tmp_path_factory.mktemp("faces")
    astronaut = skimage.data.astronaut()
    Image.fromarray(astronaut[40:200, 150:300]).save(folder / "astronaut.png")
    Image.fromarray(astronaut[60:180, 165:285][:, ::-1]).save(folder / "mirrored.jpg")
    Image.fromarray(skimage.data.chelsea()).save(folder / "cat.webp")
    for index, face in enumerate(skimage.data.lfw_subset()[:3]):
        Image.fromarray((face * 255).astype("uint8")).save(folder / f"grey{index}.bmp")
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Forty crops of scikit-image's photos."""
    import skimage.data

    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    pictures = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket()]
    for index in range(40):
        top, left = random.integers(0, 150, 2)
        Image.fromarray(pictures[index // 10][top : top + 128, left : left + 128]).save(folder / f"{index:02}.png")
    return folder


@pytest.fixture(scope="session")
def face_sets(tmp_path_factory):
    """A folder of faces to export with, and other faces as pixels that the export never sees."""
    import skimage.data

    folder = tmp_path_factory.mktemp("lfw")
    faces = [
        Image.fromarray((face * 255).astype(np.uint8)).resize((112, 112)) for face in skimage.data.lfw_subset()[:100]
    ]
    for index, face in enumerate(faces[:40]):
        face.save(folder / f"{index:02}.png")
    return folder, np.stack([np.asarray(face.convert("RGB")) for face in faces[40:]])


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
