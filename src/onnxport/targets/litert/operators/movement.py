"""Operators that only move values, by a rule that is known in advance. They keep the grid of their input."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from onnxport.processing import Array
from onnxport.targets.litert.graph import (
    MAX_RANK,
    Grid,
    Tensor,
    Unsupported,
    compute,
    constant,
    indices,
    made_by,
    on_grid,
    reshape,
)
from onnxport.targets.litert.operators.windows import pad, padded_shape
from onnxport.targets.litert.site import Converter, Site
from onnxport.targets.litert.views import View, aligned, channels_last


def take(view: View, parts: Mapping[int, range]) -> View:
    """Return these places along each of these axes."""
    tensor = view.tensor
    cuts = {view.place(axis): part for axis, part in parts.items() if part != range(view.shape[axis])}
    if len(tensor.shape) <= MAX_RANK:
        return view.holding(_slice(tensor, cuts))
    for axis, part in cuts.items():
        before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
        in_three_axes = reshape(tensor, (math.prod(before), tensor.shape[axis], math.prod(after)))
        tensor = reshape(_slice(in_three_axes, {1: part}), (*before, len(part), *after))
    return view.holding(tensor)


def _slice(tensor: Tensor, cuts: Mapping[int, range]) -> Tensor:
    if not cuts:
        return tensor
    parts = [cuts.get(axis, range(size)) for axis, size in enumerate(tensor.shape)]
    shape = [len(part) for part in parts]
    if tensor.data is not None or 0 in shape:
        values = np.zeros(shape, tensor.dtype) if tensor.data is None else tensor.data[np.ix_(*parts)]
        return constant(values, grid=tensor.grid)
    starts, steps = indices([part[0] for part in parts]), [part.step if len(part) > 1 else 1 for part in parts]
    if set(steps) == {1}:
        return compute("SLICE", [tensor, starts, indices(shape)], shape)
    ends = [part[-1] + (1 if step > 0 else -1) for part, step in zip(parts, steps, strict=True)]
    to_the_front = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    return compute("STRIDED_SLICE", [tensor, starts, indices(ends), indices(steps)], shape, endMask=to_the_front)


def gather(view: View, axis: int, places: Array) -> View:
    """Return these places along an axis. None of them is negative."""
    steps = set(np.diff(places).tolist()) or {1}
    if len(steps) == 1 and (step := steps.pop()) and len(places):
        return take(view, {axis: range(int(places[0]), int(places[-1]) + step, step)})
    return gather_computed(view, axis, indices(places))


def gather_computed(view: View, axis: int, places: Tensor) -> View:
    place, shape = view.place(axis), list(view.tensor.shape)
    (shape[place],) = places.shape
    return view.holding(compute("GATHER", [view.tensor, places], shape, axis=place))


def concatenate(views: Sequence[View], axis: int, grid: Grid | None) -> View:
    """Join the views. LiteRT's kernel only copies, so each must come to this grid first."""
    views = aligned([view for view in views if 0 not in view.shape] or views[:1])
    place, shape = views[0].place(axis), list(views[0].tensor.shape)
    shape[place] = sum(view.tensor.shape[place] for view in views)
    tensors = [on_grid(tensor, grid) for tensor in _with_slices_joined([view.tensor for view in views], place)]
    if len(tensors) == 1:
        return views[0].holding(tensors[0])
    return views[0].holding(compute("CONCATENATION", tensors, shape, axis=place))


def _with_slices_joined(tensors: list[Tensor], axis: int) -> list[Tensor]:
    """Take a whole tensor in place of its two halves. YOLO's blocks split a tensor, and join the halves to more."""
    for position, (first, second) in enumerate(pairwise(tensors)):
        halves = [made_by(first, "SLICE"), made_by(second, "SLICE")]
        if halves[0] is None or halves[1] is None or (whole := halves[0].inputs[0]) is not halves[1].inputs[0]:
            continue
        starts = [np.asarray(half.inputs[1].data)[axis] for half in halves if half]
        shape = (*first.shape[:axis], first.shape[axis] + second.shape[axis], *first.shape[axis + 1 :])
        if shape == whole.shape and starts == [0, first.shape[axis]]:
            return _with_slices_joined([*tensors[:position], whole, *tensors[position + 2 :]], axis)
    return tensors


def _concat(site: Site) -> View:
    views = [site.view(index) for index in range(len(site.node.inputs))]
    grids = {view.grid for view in views}
    grid = grids.pop() if len(grids) == 1 else site.grid
    return concatenate(views, site.attribute("axis"), grid)


def _split(site: Site) -> list[View]:
    view, axis, count = site.view(), site.attribute("axis", 0), len(site.node.outputs)
    size = view.shape[axis]
    ends = [0, *accumulate(site.integers(1, "sizes", [math.ceil(size / count)] * count))]
    return [take(view, {axis: range(size)[start:end]}) for start, end in pairwise(ends)]


def _slice_node(site: Site) -> View:
    view = site.view()
    starts, ends = site.integers(1, "bounds"), site.integers(2, "bounds")
    axes, steps = site.integers(3, "axes", range(len(starts))), site.integers(4, "steps", [1] * len(starts))
    parts = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = view.shape[axis]
        parts[axis] = range(size)[max(start, -size) : end : step]
    return take(view, parts)


def _reshape(site: Site) -> View:
    view, sizes = site.view(), site.integers(1, "shape")
    if not site.attribute("allowzero"):
        sizes = [size or view.shape[axis] for axis, size in enumerate(sizes)]
    return view.reshaped(np.broadcast_to(False, view.shape).reshape(sizes).shape)


def _flatten(site: Site) -> View:
    view, axis = site.view(), site.attribute("axis", 1)
    return view.reshaped((math.prod(view.shape[:axis]), math.prod(view.shape[axis:])))


def _squeeze(site: Site) -> View:
    view, axes = site.view(), tuple(site.integers(1, "axes")) or None
    return view.reshaped(np.broadcast_to(False, view.shape).squeeze(axes).shape)


def _unsqueeze(site: Site) -> View:
    view = site.view()
    return view.reshaped(np.expand_dims(np.broadcast_to(False, view.shape), site.integers(1, "axes")).shape)


def _transpose(site: Site) -> View:
    return site.view().transposed(site.attribute("perm") or range(site.view().rank)[::-1])


def _tile(view: View, repeats: Sequence[int]) -> View:
    if set(repeats) <= {1}:
        return view
    counts = [repeats[axis] for axis in view.order]
    return view.holding(
        compute("TILE", [view.tensor, indices(counts)], np.multiply(view.tensor.shape, counts).tolist())
    )


def _expand(site: Site) -> View:
    shape = np.broadcast_shapes(site.view().shape, site.integers(1, "shape"))
    view = site.view().with_rank(len(shape))
    return _tile(view, [wanted if size == 1 else 1 for size, wanted in zip(view.shape, shape, strict=True)])


def _pad(site: Site) -> View:
    view, given, mode = site.view(), site.integers(1, "pads"), site.attribute("mode", "constant")
    axes = [axis % view.rank for axis in site.integers(3, "axes", range(view.rank))]
    pads = dict.fromkeys(range(view.rank), (0, 0)) | {a: (given[i], given[len(axes) + i]) for i, a in enumerate(axes)}
    if any(view.shape[axis] + min(low, 0) + min(high, 0) <= 0 for axis, (low, high) in pads.items()):
        raise Unsupported("it cuts off all of its input")
    view = take(view, {a: range(max(-low, 0), view.shape[a] + min(high, 0)) for a, (low, high) in pads.items()})
    widths = [(max(pads[axis][0], 0), max(pads[axis][1], 0)) for axis in view.order]
    if mode == "constant":
        filling = site.array(2, "value").item() if site.has(2) else 0
        view = view.on_grid(site.grid) if filling else view  # Only that grid is sure to hold the value.
        return view.holding(pad(view.tensor, widths, filling))
    if mode == "reflect" and all(max(both) < size for both, size in zip(widths, view.tensor.shape, strict=True)):
        shape = padded_shape(view.tensor, widths)
        return view.holding(compute("MIRROR_PAD", [view.tensor, indices(widths)], shape, mode=0))
    for axis, both in zip(view.order, widths, strict=True):
        view = gather(view, axis, np.pad(np.arange(view.shape[axis]), both, mode))
    return view


def _depth_to_space(site: Site) -> View:
    view, block = site.view(), site.attribute("blocksize")
    batch, channels, height, width = view.shape
    depth = channels // block**2
    if site.attribute("mode", "DCR") == "DCR":
        blocks = view.reshaped((batch, block, block, depth, height, width)).transposed((0, 3, 4, 1, 5, 2))
    else:
        blocks = view.reshaped((batch, depth, block, block, height, width)).transposed((0, 1, 4, 2, 5, 3))
    merged = blocks.arranged((0, 2, 3, 4, 5, 1)).reshaped((batch, depth, height * block, width * block))
    return merged.arranged(channels_last(4))


def _space_to_depth(site: Site) -> View:
    view, block = site.view(), site.attribute("blocksize")
    batch, channels, height, width = view.shape
    height, width = height // block, width // block
    blocks = view.reshaped((batch, channels, height, block, width, block)).transposed((0, 3, 5, 1, 2, 4))
    return blocks.arranged((0, 4, 5, 1, 2, 3)).reshaped((batch, channels * block**2, height, width))


def _identity(site: Site) -> View:
    site.require_one_output()
    if site.has(2) and site.array(2, "training mode").any():
        raise Unsupported("it is in training mode")
    return site.view()


CONVERTERS: dict[str, Converter] = {
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Dropout": _identity,
    "Expand": _expand,
    "Flatten": _flatten,
    "Identity": _identity,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice_node,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda site: _tile(site.view(), site.integers(1, "repeats")),
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
