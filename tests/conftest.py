import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["rewriting"]
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A background job inherits an ignored SIGINT, and would hand that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
