"""A generated street. Scattered points would have no neighbours, and would test only the centre of each kernel."""

import numpy as np

from onnxport.processing import Array
from onnxport.processing.points import GridStep

_PATCHES = 24
_PATCH_CELLS = 28


def generate_scene(step: GridStep, seed: int, patches: int = _PATCHES) -> Array:
    """Generate a street, as patches of sloping ground with a wall on each.

    Scattered points would have no neighbours, and would test only the centre of each kernel. Two patches lie in
    opposite corners, to try the borders of the grid.
    """
    random = np.random.default_rng(seed)
    low, high = np.array(step.range[:3]), np.array(step.range[3:])
    extent = high - low
    side = np.minimum(_PATCH_CELLS * np.array(step.voxel_size), extent)
    corners = random.random((patches, 3)) * (extent - side) * [1, 1, 0] + [0, 0, 0.25 * extent[2]]
    corners[:2] = [0, 0, 0], extent - side * [1, 1, 0.3]
    surfaces = []
    for corner in corners:
        u, v, w = random.random((3, 400))
        ground = np.stack([u, v, 0.15 * random.random() * (u + v)], 1)
        ends = random.random((2, 2))
        wall = np.column_stack([ends[0] + u[:, None] * (ends[1] - ends[0]), w * random.uniform(0.3, 1)])
        surfaces += [low + corner + side * surface for surface in (ground, wall)]
    xyz = np.concatenate(surfaces)
    xyz = xyz[(xyz < high).all(1)]
    features = random.random((len(xyz), step.width - 3))
    return random.permutation(np.hstack([xyz, features])).astype(np.float32)
