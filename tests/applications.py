"""A small application: a detector of red squares, and models that tell the squares apart by their pattern."""

from unittest import mock

import numpy as np
from PIL import Image

import detectors
from onnxport.recipes import run_recipe
from support import save, weights

ROWS, COLUMNS, SIDE = 10, 20, 16
"""The detector's cells, each of which can hold one square."""
PEOPLE = 12
_PATTERNS = np.random.default_rng(1).integers(0, 60, (300, 4, 4, 2))


def grid_detector(path):
    cells = ROWS * COLUMNS * 5 // 4
    with mock.patch.multiple(detectors, HEIGHT=ROWS * SIDE, WIDTH=COLUMNS * SIDE, CELLS=cells):
        # The coarse level is switched off, since four squares would fill one of its cells.
        keep = np.float32(np.arange(cells) < ROWS * COLUMNS)
        end = "fine = Mul(scores, keep)  y = Concat<axis=1>(boxes, fine)"
        return detectors.square_detector(path, end, f"float[1,7,{cells}] y", keep=keep)


def pattern_model(path, *, classes=False, outlier=0):
    """It gives an embedding of the pattern, or with `classes` a score for each person.

    `outlier` adds a feature that is that much larger than the others, and cancels out. One int8 scale cannot hold both.
    """
    features = np.zeros((32, 3, 4, 4), np.float32)
    features[:, 1:] = np.eye(32).reshape(32, 4, 4, 2).transpose(0, 3, 1, 2)
    known = _PATTERNS[:PEOPLE].reshape(PEOPLE, 32) - 30
    head = np.float32(known / np.linalg.norm(known, axis=1, keepdims=True)) if classes else weights(24, 32)
    text = f"""g (float[1,3,16,16] x) => (float[1,{len(head)}] y) {{
        pooled = AveragePool<kernel_shape=[4,4], strides=[4,4]>(x)  own = Conv(pooled, features)
        flat = Flatten(own)  moved = Add(flat, offset)  back = Sub(moved, offset)  y = Gemm<transB=1>(back, head) }}"""
    return save(path, text, features=features, head=head, offset=np.float32(outlier * (-1) ** np.arange(32)))


def picture_of(people, seed=0):
    """A picture with a square for each of the people, and the left and top of each square."""
    random = np.random.default_rng(seed)
    picture = np.full((ROWS * SIDE, COLUMNS * SIDE, 3), 20, np.uint8)
    corners = [(cell % COLUMNS * SIDE, cell // COLUMNS * SIDE) for cell in random.permutation(200)[: len(people)]]
    for person, (left, top) in zip(people, corners, strict=True):
        square = picture[top : top + SIDE, left : left + SIDE]
        square[..., 0] = random.integers(235, 256)
        square[..., 1:] = (_PATTERNS[person] + random.integers(0, 6, (4, 4, 2))).repeat(4, 0).repeat(4, 1)
    return picture, corners


def write_photos(folder, people=range(PEOPLE), each=6, seed=0):
    for person in people:
        (folder / f"secret{person:02}").mkdir(parents=True)
        for number in range(each):
            picture, _ = picture_of([person], [seed, person, number])
            Image.fromarray(picture).save(folder / f"secret{person:02}/hidden{number}.png")
    return folder


def write_recipe(folder, whole="", first="", last='task = "embedding"', data='samples = "photos"\nlabels = "photos"'):
    (folder / "onnxport.toml").write_text(
        f"""[[application]]
out = "door"
to = "onnx"
{data}
{whole}

[[application.stage]]
source = "detector.onnx"
task = "detection"
{first}

[[application.stage]]
source = "pattern.onnx"
mean = 32
std = 32
{last}
"""
    )
    return folder


def write_project(folder, **keys):
    folder.mkdir(exist_ok=True)
    grid_detector(folder / "detector.onnx")
    pattern_model(folder / "pattern.onnx")
    write_photos(folder / "photos")
    return write_recipe(folder, **keys)


def build(folder):
    (row,) = run_recipe(folder, force=False)
    return row
