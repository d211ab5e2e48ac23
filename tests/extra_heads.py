"""The detector of squares with a third map for each level: keypoints, the weights of a mask, or an angle."""

import numpy as np

from detectors import CELLS, square_detector, squares
from support import weights

POINTS = np.float32([[-5, -4], [5, -4], [-3, 6], [3, 6]])
"""From the middle of a square, in the pixels of the model's input."""
ANGLE = 0.4
_MAPS = """e16 = Conv(p16, we, be)  e32 = Conv(p32, we, be)  fe16 = Reshape(e16, flat)  fe32 = Reshape(e32, flat)
    raw = Concat<axis=2>(fe16, fe32)"""


def _detector(path, end, bias, outputs="", **more):
    table = f"float[1,{7 + len(bias)},{CELLS}] y"
    own = {"we": weights(len(bias), 3, 1, 1, scale=0.003), "be": np.float32(bias)}
    return square_detector(path, f"{_MAPS} {end}", table + outputs, **own | more)


def pose_detector(path, points=POINTS, values=3, visibility=3, end="y = Identity(table)", **more):
    """`end` makes the output of `table`."""
    bias = np.column_stack([(points / 16 + 0.5) / 2, np.broadcast_to(visibility, len(points))])[:, :values]
    joined = "seen = Sigmoid(rest)  each = Concat<axis=2>(xy, seen)" if values == 3 else "each = Identity(xy)"
    decoding = f"""by_point = Reshape(raw, of_points)  near, rest = Split<axis=2>(by_point, parts)
        far = Add(near, near)  corner = Sub(centers, half)  moved = Add(far, corner)  xy = Mul(moved, strides)  {joined}
        points = Reshape(each, of_columns)  table = Concat<axis=1>(boxes, scores, points)  {end}"""
    shapes = {"of_points": [1, len(points), values, CELLS], "parts": [2, values - 2], "of_columns": [1, -1, CELLS]}
    return _detector(path, decoding, bias.ravel(), **shapes | more)


def mask_detector(path, own_weights=(1, 8), is_nhwc=False):
    """Its masks are the upper halves of the squares. The prototypes are the brightness, and stripes."""
    stripes = np.zeros((1, 2, 16, 24), np.float32)
    stripes[:, 1] = np.resize([1, 1, -1, -1], 16)[:, None]
    last = "Transpose<perm=[0,2,3,1]>" if is_nhwc else "Identity"
    end = f"""y = Concat<axis=1>(boxes, scores, raw)  p4 = AveragePool<kernel_shape=[4,4], strides=[4,4]>(x)
        bright = Conv(p4, wp)  planes = Add(bright, stripes)  prototypes = {last}(planes)"""
    output = f", float[1,{'16,24,2' if is_nhwc else '2,16,24'}] prototypes"
    return _detector(path, end, own_weights, output, stripes=stripes, wp=weights(2, 3, 1, 1, scale=0.01))


def oriented_detector(path, angle=ANGLE, turn="x1 = Sub(xc, ys)  y1 = Add(xs, yc)"):
    """Its boxes are turned about the middles of their cells, as `turn` says."""
    end = f"""gap = Sub(middle, centers)  x0, y0 = Split<axis=1>(gap)  cos = Cos(raw)  sin = Sin(raw)
        xc = Mul(x0, cos)  xs = Mul(x0, sin)  yc = Mul(y0, cos)  ys = Mul(y0, sin)  {turn}
        around = Concat<axis=1>(x1, y1)  centre = Add(around, centers)  box = Concat<axis=1>(centre, size)
        scaled = Mul(box, strides)  y = Concat<axis=1>(scaled, scores, raw)"""
    return _detector(path, end, [angle])


DETECTORS = {"pose": pose_detector, "instance-segmentation": mask_detector, "oriented-detection": oriented_detector}


def true_points(task, box):
    """For a square of `squares`: its keypoints, the outline of its mask, or its corners."""
    middle = (box[:2] + box[2:4]) / 2
    if task == "pose":
        return middle + 2 * POINTS
    if task == "instance-segmentation":
        return middle + np.array([[-16, -16], [16, -16], [16, 0], [-16, 0]])
    corners = 16 * np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) * np.exp(1j * ANGLE)
    return middle + np.column_stack([corners.real, corners.imag])


def write_labels(task, folder, count):
    """Replace the YOLO boxes that `write_squares` has left in `folder` with the task's own lines."""
    for seed in range(count):
        lines = []
        for box in squares(seed)[1]:
            numbers = true_points(task, box) / (192, 64)
            if task == "pose":
                own_box = [(box[0] + 16) / 192, (box[1] + 16) / 64, 32 / 192, 0.5]
                numbers = np.concatenate([own_box, np.column_stack([numbers, [2] * len(numbers)]).ravel()])
            lines.append(" ".join([str(box[4]), *(f"{value:.6g}" for value in numbers.ravel())]))
        (folder / f"{seed}.txt").write_text("\n".join(lines))
