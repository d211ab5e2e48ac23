"""A detector of coloured squares with YOLOv8's head, at sizes, strides and a class count of its own."""

import numpy as np
from PIL import Image

import onnxport
from support import save, weights

HEIGHT, WIDTH, STRIDES, CELLS = 64, 96, (16, 32), 30
COLOURS = ["red", "green", "blue"]
ANCHORS = [[(7, 11), (16, 16), (25, 13)], [(21, 40), (32, 32), (50, 27)]]
USUAL_END = "y = Concat<axis=1>(boxes, scores)"


def square_detector(path, end=USUAL_END, outputs=f"float[1,7,{CELLS}] y", **more):
    """It finds squares of 16 pixels that fill a cell. `end` makes the outputs of `boxes`, `xyxy` and `scores`."""
    levels = "".join(
        f"""p{s} = AveragePool<kernel_shape=[{s},{s}], strides=[{s},{s}]>(x)
        b{s} = Conv(p{s}, wb, bb)  c{s} = Conv(p{s}, wc, bc)  fb{s} = Reshape(b{s}, flat)  fc{s} = Reshape(c{s}, flat)
        """
        for s in STRIDES
    )
    text = f"""g (float[1,3,{HEIGHT},{WIDTH}] x) => ({outputs}) {{ {levels}
        bins = Concat<axis=2>(fb16, fb32)  logits = Concat<axis=2>(fc16, fc32)  scores = Sigmoid(logits)
        sides = Reshape(bins, by_side)  turned = Transpose<perm=[0,2,1,3]>(sides)  shares = Softmax<axis=1>(turned)
        mean = Conv(shares, steps)  distances = Reshape(mean, four)  before, after = Split<axis=1>(distances)
        low = Sub(centers, before)  high = Add(centers, after)  both = Add(low, high)  middle = Mul(both, half)
        size = Sub(high, low)  in_cells = Concat<axis=1>(middle, size)  boxes = Mul(in_cells, strides)
        ends = Concat<axis=1>(low, high)  xyxy = Mul(ends, strides)  {end} }}"""
    cells = [(x + 0.5, y + 0.5, s) for s in STRIDES for y in range(HEIGHT // s) for x in range(WIDTH // s)]
    centers, strides = np.split(np.float32(cells).T[None], [2], 1)
    constants = {
        "wb": weights(16, 3, 1, 1, scale=0.02),
        "bb": np.float32([4, 4, -4, -4] * 4),
        "wc": np.float32(18 * np.eye(3) - 6)[..., None, None],
        "bc": np.float32([-7] * 3),
        "steps": np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1),
        "flat": np.array([0, 0, -1]),
        "by_side": np.array([1, 4, 4, CELLS]),
        "four": np.array([1, 4, CELLS]),
    }
    return save(path, text, centers=centers, strides=strides, half=np.float32(0.5), **constants | more)


def anchor_detector(path, end="y = Identity(rows)", outputs=f"float[1,{3 * CELLS},8] y", **more):
    """The same with YOLOv5's head. `end` makes the outputs of `rows`, or of the maps `m16` and `m32`."""
    levels = "".join(
        f"""p{s} = AveragePool<kernel_shape=[{s},{s}], strides=[{s},{s}]>(x)  m{s} = Conv(p{s}, w, b)
        f{s} = Reshape(m{s}, by_anchor)  t{s} = Transpose<perm=[0,1,3,2]>(f{s})  r{s} = Reshape(t{s}, by_row)
        """
        for s in STRIDES
    )
    text = f"""g (float[1,3,{HEIGHT},{WIDTH}] x) => ({outputs}) {{ {levels}
        joined = Concat<axis=1>(r16, r32)  all = Sigmoid(joined)  xy, wh, rest = Split<axis=2>(all, parts)
        a = Mul(xy, two)  c = Add(a, cells)  middle = Mul(c, strides)  d = Mul(wh, two)  e = Pow(d, two)
        size = Mul(e, anchors)  rows = Concat<axis=2>(middle, size, rest)  {end} }}"""
    grid = [
        (x - 0.5, y - 0.5, s, *anchor)
        for s, sizes in zip(STRIDES, ANCHORS, strict=True)
        for anchor in sizes
        for y in range(HEIGHT // s)
        for x in range(WIDTH // s)
    ]
    cells, strides, anchors = np.split(np.float32(grid), [2, 3], 1)
    w, b = weights(3, 8, 3, scale=0.01), np.tile(np.float32([0, 0, 0, 0, -9, -7, -7, -7]), (3, 1))
    w[1, 4], w[:, 5:] = 12, 18 * np.eye(3) - 6  # Only the second anchor finds anything.
    constants = {"by_anchor": np.array([1, 3, 8, -1]), "by_row": np.array([1, -1, 8]), "parts": np.array([2, 2, 4])}
    constants |= {"w": w.reshape(24, 3, 1, 1), "b": b.ravel(), "two": np.float32(2)}
    return save(path, text, cells=cells, strides=strides, anchors=anchors, **constants | more)


def squares(seed):
    """A picture of 64x192, which a letterbox halves and pads, and its boxes as x1, y1, x2, y2 and class."""
    random, picture, boxes = np.random.default_rng(seed), np.full((64, 192, 3), 20, np.uint8), []
    for column in random.permutation(3)[:2]:
        left, top, label = 64 * column + 32 * random.integers(2), 32 * random.integers(2), random.integers(3)
        picture[top : top + 32, left : left + 32, label] = random.integers(215, 256)
        boxes.append([left, top, left + 32, top + 32, label])
    return picture, np.array(boxes)


def assert_finds_the_squares(folder, wider=0):
    """`wider` is how far the detector's boxes reach beyond the squares, on the left and on the right."""
    picture, expected = squares(3)
    expected = (expected + np.array([-wider, 0, wider, 0, 0])).clip(0, 192)
    result = onnxport.load(folder).run(picture)
    order = np.argsort(result.boxes[:, 0])
    found = np.column_stack([result.boxes, result.labels])[order]
    np.testing.assert_allclose(found, expected[np.argsort(expected[:, 0])], atol=0.8)
    assert result.scores.tolist() == sorted(result.scores, reverse=True)


def write_squares(folder, count=16):
    """images/ and labels/, in YOLO's format."""
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for seed in range(count):
        picture, boxes = squares(seed)
        Image.fromarray(picture).save(folder / f"images/{seed}.png")
        lines = [f"{label} {(x + 16) / 192} {(y + 16) / 64} {32 / 192} 0.5\n" for x, y, _, _, label in boxes]
        (folder / f"labels/{seed}.txt").write_text("".join(lines))
    return {"samples": folder / "images", "labels": folder / "labels"}
