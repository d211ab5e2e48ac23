import numpy as np
import pytest
from PIL import Image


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
