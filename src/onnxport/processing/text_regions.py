"""From a text detector's map of probabilities to quadrilaterals, as in DBNet and PaddleOCR.

The geometry is in whole numbers as far as it can be, so that C breaks every tie in the same way.
"""

from typing import Literal

import numpy as np
from pydantic import PositiveInt

from onnxport.processing.base import AnswerStep, Array, Call, Step
from onnxport.processing.image import PICTURE_SIZE, PLACEMENT, resize

TEXT_MAP = "text map"
"""[H, W]: for each pixel of the model's input, the probability that it is in the core of a line of text."""
REGIONS = "regions"
"""[K, 9]: x and y of the top left, top right, bottom right and bottom left corner, and then the score."""
MIN_CORE_SIDE = 3
"""In pixels of the map."""
MIN_REGION_SIDE = 4
"""In pixels of the picture."""


def resize_to_multiple(pixels: Array, shorter: int, longer: int, multiple: int) -> Array:
    """Enlarge the shorter side to `shorter`, keep the longer one within `longer`, and round both to a `multiple`."""
    sides = pixels.shape[1:3]
    factor = min(max(shorter / min(sides), 1), longer / max(sides))
    height, width = (max(round(side * factor / multiple), 1) * multiple for side in sides)
    return resize(pixels, height, width)


def text_map(output: Array, logits: bool) -> Array:
    """Return the map of the first picture in [N, 1, H, W]. `logits` go through a sigmoid."""
    scores: Array = output[0, 0].astype(np.float32)
    if logits:
        with np.errstate(over="ignore"):
            scores = 1 / (1 + np.exp(-scores))
    return scores


def whole_map(probabilities: Array) -> Array:
    """Return the placement of a picture that fills the map."""
    return np.array([0, 0, *probabilities.shape])


def runs_of(mask: Array) -> Array:
    """Return the row, the first column and the last column of each horizontal run of a mask, as [N, 3]."""
    rows, columns = np.nonzero(np.diff(mask, prepend=False, append=False))
    return np.column_stack([rows[::2], columns[::2], columns[1::2] - 1])


def connected_runs(runs: Array) -> list[list[list[int]]]:
    """Group the runs that touch, also at a corner. The groups are in the order of their first runs."""
    listed = runs.tolist()
    parents = list(range(len(listed)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    above = 0
    for index, (row, first, last) in enumerate(listed):
        while (listed[above][0], listed[above][2]) < (row - 1, first - 1):
            above += 1
        other = above
        while listed[other][0] == row - 1 and listed[other][1] <= last + 1:
            earlier, later = sorted((root(other), root(index)))
            parents[later] = earlier
            other += 1
    groups: dict[int, list[list[int]]] = {}
    for index, run in enumerate(listed):
        groups.setdefault(root(index), []).append(run)
    return list(groups.values())


def convex_hull(points: list[tuple[int, int]]) -> Array:
    """Return the corners of the hull of points (x, y) that are sorted by y and then by x. It is Andrew's algorithm."""
    hull = []
    for ordered in (points, points[::-1]):
        chain: list[tuple[int, int]] = []
        for x, y in ordered:
            while len(chain) > 1:
                (x0, y0), (x1, y1) = chain[-2:]
                if (x1 - x0) * (y - y0) > (y1 - y0) * (x - x0):
                    break
                chain.pop()
            chain.append((x, y))
        hull += chain[:-1]
    return np.array(hull, np.int64)


def smallest_rectangle(hull: Array) -> tuple[Array, Array, Array]:
    """Return the rectangle of the least area around a hull. One of its sides lies on an edge of the hull.

    It is given as two axes of the same length, [2, 2], and the lowest and the highest dot product with each. The first
    axis points right, along the side that covers more columns, and the second points down from that.
    """
    edges = np.roll(hull, -1, 0) - hull
    normals = edges[:, ::-1] * (-1, 1)
    lengths, heights = (np.ptp(hull @ each.T, axis=0) for each in (edges, normals))
    best = np.argmin(lengths.astype(np.float64) * heights / np.square(edges).sum(1))
    is_along_edge = lengths[best] * abs(edges[best, 0]) >= heights[best] * abs(normals[best, 0])
    x, y = edges[best] if is_along_edge else normals[best]
    axes = np.array([[x, y], [-y, x]]) * np.sign(x)
    products = hull @ axes.T
    return axes, products.min(0), products.max(0)


def corners_of(axes: Array, low: Array, high: Array) -> Array:
    """Return the corners of a rectangle as [4, 2], clockwise from the top left."""
    along = np.array([low[0], high[0], high[0], low[0]])
    across = np.array([low[1], low[1], high[1], high[1]])
    return np.asarray((along[:, None] * axes[0] + across[:, None] * axes[1]) / np.square(axes[0]).sum())


def mean_inside(probabilities: Array, corners: Array) -> float:
    """Return the mean of the pixels in a quadrilateral of whole corners, with those that its outline is drawn on."""
    (left, top), (right, bottom) = corners.min(0).clip(0), corners.max(0)
    patch = probabilities[top : bottom + 1, left : right + 1]
    rows, columns = top + np.arange(patch.shape[0])[:, None], left + np.arange(patch.shape[1])
    inside = np.ones(patch.shape, bool)
    for (x, y), (dx, dy) in np.stack([corners, np.roll(corners, -1, 0) - corners], 1).tolist():
        inside &= 2 * (dx * (rows - y) - dy * (columns - x)) + max(abs(dx), abs(dy)) >= 0
    return float(patch[inside].mean(dtype=np.float64))


def unclipped(corners: Array, distance: float) -> Array:
    """Move a quadrilateral's outline out by `distance`, to whole pixels. Return the smallest rectangle around that."""
    edges = np.roll(corners, -1, 0) - corners
    after = edges[:, ::-1] * (1, -1) / np.sqrt(np.square(edges).sum(1, keepdims=True))
    before = np.roll(after, 1, 0)
    steps = np.rint(distance * np.stack([before, (before + after) * np.sqrt(0.5), after])).astype(np.int64)
    points = sorted((y, x) for x, y in (corners + steps).reshape(-1, 2).tolist())
    return corners_of(*smallest_rectangle(convex_hull([(x, y) for y, x in points])))


def find_regions(probabilities: Array, pixel_threshold: float, region_threshold: float, unclip_ratio: float) -> Array:
    """Return a row of `REGIONS` for each patch above `pixel_threshold` whose rectangle reaches `region_threshold`.

    The network marks only the core of a line, so the rectangle grows on each side by `unclip_ratio * area / perimeter`.
    """
    mask = probabilities > np.float32(pixel_threshold)
    # A dilation by 2x2 closes gaps of one pixel, and puts a point on each corner of a marked pixel.
    mask[1:] |= mask[:-1].copy()
    mask[:, 1:] |= mask[:, :-1].copy()
    regions = []
    for runs in connected_runs(runs_of(mask)):
        points = [(x, row) for row, first, last in runs for x in (first, last)]
        if runs[-1][0] - runs[0][0] < MIN_CORE_SIDE or len(hull := convex_hull(points)) < 3:
            continue
        axes, low, high = smallest_rectangle(hull)
        length, height = (high - low).tolist()
        unit = np.sqrt(np.square(axes[0]).sum())
        if min(length, height) < MIN_CORE_SIDE * unit:
            continue
        # PaddleOCR rounds down here. Its thresholds assume the lower scores that follow, and its recognisers the crops.
        corners = np.floor(corners_of(axes, low, high)).astype(np.int64)
        score = mean_inside(probabilities, corners)
        if np.isfinite(score) and score >= region_threshold:
            distance = unclip_ratio * length * height / (2 * (length + height)) / unit
            regions.append([*unclipped(corners, distance).ravel(), score])
    return np.array(regions, np.float32).reshape(-1, 9)


def restore_regions(regions: Array, placement: Array, picture_size: tuple[int, int]) -> Array:
    """Move regions from the map to whole pixels inside the picture. Those that become too small are dropped."""
    top, left, height, width = placement
    size = np.array(picture_size[::-1])
    corners = regions[:, :8].astype(np.float64).reshape(-1, 4, 2)
    corners = np.rint((corners - (left, top)) * size / (width, height)).clip(0, size - 1)
    squared_sides = np.square(corners - np.roll(corners, 1, 1)).sum(2)
    # Clipping can shorten one side of a slanted region, and leave the opposite one whole.
    is_large = (np.maximum(squared_sides[:, :2], squared_sides[:, 2:]) >= MIN_REGION_SIDE**2).all(1)
    return np.asarray(np.column_stack([corners.reshape(-1, 8), regions[:, 8]])[is_large], np.float32)


def in_reading_order(regions: Array) -> Array:
    """Sort regions into lines from the top down, and each line from left to right. The page may be askew.

    A region joins a line if its centre is less than half a height below that of the line's first region.
    """
    corners = regions[:, :8].astype(np.float64).reshape(-1, 4, 2)
    tops, lefts = corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 0]
    x, y = tops[np.square(tops).sum(1) >= np.square(lefts).sum(1)].sum(0)
    if x <= 0:
        x, y = 1, 0
    along, down = (corners.mean(1) @ np.array(axis, np.float64) for axis in ((x, y), (-y, x)))
    heights = np.abs(lefts[:, 1] * x - lefts[:, 0] * y)
    lines: list[list[int]] = []
    for index in np.argsort(down, kind="stable").tolist():
        if lines and 2 * (down[index] - down[lines[-1][0]]) < min(heights[index], heights[lines[-1][0]]):
            lines[-1].append(index)
        else:
            lines.append([index])
    order = [index for line in lines for index in sorted(line, key=lambda each: along[each])]
    return np.asarray(regions[order])


class ResizeToMultiple(Step):
    """A resize for a text detector whose height and width are dynamic."""

    function, keeps_pixels = resize_to_multiple, True
    op: Literal["resize_to_multiple"] = "resize_to_multiple"
    shorter: PositiveInt
    longer: PositiveInt
    multiple: PositiveInt

    def describe(self) -> str:
        return (
            f"resize (bilinear) so that the shorter side is at least {self.shorter}, unless the longer one would "
            f"exceed {self.longer}, and round both to multiples of {self.multiple}"
        )


class FindRegions(AnswerStep):
    op: Literal["find_regions"] = "find_regions"
    output: str
    """The key of the output that holds the map."""
    logits: bool
    pixel_threshold: float
    region_threshold: float
    unclip_ratio: float

    def answer_calls(self) -> list[Call]:
        settings = self.model_dump(exclude={"op", "output", "logits"})
        return [
            Call(text_map, (self.output,), (TEXT_MAP,), {"logits": self.logits}),
            Call(find_regions, (TEXT_MAP,), (REGIONS,), settings),
        ]

    def describe(self) -> str:
        values = "sigmoids" if self.logits else "values"
        return (
            f"fit the smallest rectangle around each patch of {values} above {self.pixel_threshold:g}, keep it if its "
            f"mean is at least {self.region_threshold:g}, and grow it by {self.unclip_ratio:g} * area / perimeter"
        )


class RestoreRegions(AnswerStep):
    op: Literal["restore_regions"] = "restore_regions"
    fills_map: bool
    """True for a model of dynamic size, whose input has no placement of its own."""

    def answer_calls(self) -> list[Call]:
        placing = [Call(whole_map, (TEXT_MAP,), (PLACEMENT,))] if self.fills_map else []
        return [
            *placing,
            Call(restore_regions, (REGIONS, PLACEMENT, PICTURE_SIZE), (REGIONS,)),
            Call(in_reading_order, (REGIONS,), (REGIONS,)),
        ]

    def describe(self) -> str:
        return "undo the resize and any padding, clip the corners to the picture, and sort the regions in reading order"
