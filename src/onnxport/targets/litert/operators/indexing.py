"""Operators that pick values by indices."""

import math
from functools import partial
from functools import reduce as fold
from itertools import product

import numpy as np

from onnxport.targets.litert.graph import Operator, Tensor, Unsupported, cast, constant, in_half, indices, reshape
from onnxport.targets.litert.operators.arithmetic import apply
from onnxport.targets.litert.operators.movement import concatenate, gather, gather_computed, take
from onnxport.targets.litert.operators.reductions import reduce
from onnxport.targets.litert.site import Converter, Site
from onnxport.targets.litert.views import View, elementwise, number

_INT32 = 2
"""In the schema's `TensorType`."""
_MIN_HALF_TABLE = 1 << 14


def _places(site: Site, sizes: int | tuple[int, ...]) -> View:
    """Return the node's indices in int32, counted from the start. LiteRT takes no negative ones."""
    places, limits = site.view(1).cast(np.int32), View.plain(indices(sizes))
    is_negative = elementwise("LESS", [places, number(0, places)], dtype=bool)
    return elementwise("SELECT_V2", [is_negative, elementwise("ADD", [places, limits]), places])


def _flat(view: View) -> Tensor:
    return reshape(view.arranged().tensor, [math.prod(view.shape)])


def _data(site: Site) -> View:
    """Return the first input. A table of constants is stored in the build's number format."""
    view = site.view()
    table = view.tensor.data
    if table is None or table.dtype != np.float32:
        return view
    if site.half_weights and table.size >= _MIN_HALF_TABLE and (halved := in_half(view.tensor)):
        return view.holding(halved)
    return view.on_grid(site.grid)


def _gather(site: Site) -> View:
    view = _data(site)
    axis = site.attribute("axis", 0) % view.rank
    if site.is_constant(1):
        picked = gather(view, axis, site.array(1, "indices").ravel() % view.shape[axis])
    else:
        picked = gather_computed(view, axis, _flat(_places(site, view.shape[axis])))
    return picked.reshaped((*view.shape[:axis], *site.view(1).shape, *view.shape[axis + 1 :]))


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _gather_elements(site: Site) -> View:
    view, shape = _data(site), site.view(1).shape
    axis, strides = site.attribute("axis", 0) % view.rank, _strides(view.shape)
    others = sum(along * strides[other] for other, along in enumerate(np.indices(shape, sparse=True)) if other != axis)
    places = _places(site, view.shape[axis])
    places = elementwise("MUL", [places, number(strides[axis], places)])
    places = elementwise("ADD", [places, View.plain(indices(others))])
    return gather_computed(View.plain(_flat(view)), 0, _flat(places)).reshaped(shape)


def _gather_nd(site: Site) -> View:
    view, (*shape, depth), batch = _data(site), site.view(1).shape, site.attribute("batch_dims", 0)
    indexed, rest = view.shape[batch : batch + depth], view.shape[batch + depth :]
    places = elementwise("MUL", [_places(site, indexed), View.plain(indices(_strides(indexed)))])
    places = reduce("SUM", places, [-1]).reshaped((math.prod(shape[:batch]), math.prod(shape[batch:])))
    starts = np.arange(places.shape[0])[:, None] * math.prod(indexed)
    places = elementwise("ADD", [places, View.plain(indices(starts))])
    rows = view.reshaped((math.prod(view.shape[: batch + depth]), *rest))
    return gather_computed(rows, 0, _flat(places)).reshaped((*shape, *rest))


def _scatter_nd(site: Site) -> View:
    """PyTorch writes an assignment to a slice like this. Each row of the result is an old row or a new one."""
    if site.attribute("reduction", "none") != "none":
        raise Unsupported("it must replace values, and not combine them")
    places, shape = site.array(1, "indices"), site.view().shape
    depth = places.shape[-1]
    count, width = math.prod(shape[:depth]), math.prod(shape[depth:])
    sources = np.arange(count).reshape(shape[:depth])
    sources[tuple(places.reshape(-1, depth).T)] = count + np.arange(places.size // depth)
    old, new = site.view().reshaped((count, width)), site.view(2).reshaped((places.size // depth, width))
    return gather(concatenate([old, new], 0, site.grid), 0, sources.ravel()).reshaped(shape)


def _grid_sample(site: Site) -> View:
    """Add up the four pixels around each place, each with its weight."""
    padding = site.attribute("padding_mode", "zeros")
    if site.view().rank != 4 or site.attribute("mode", "linear") != "linear" or padding == "reflection":
        raise Unsupported("it must be bilinear, on two spatial axes, and without reflection")
    (batch, channels, height, width), sizes = site.view().shape, site.view(1).shape[1:3]
    pixels = site.floats().transposed((0, 2, 3, 1)).reshaped((batch * height * width, channels)).arranged()
    columns, rows = (_neighbours(site, axis, size, padding) for axis, size in enumerate((width, height)))
    starts = View.plain(indices(np.arange(batch).reshape(-1, 1, 1, 1) * height * width))
    parts = []
    for (row, row_weight), (column, column_weight) in product(rows, columns):
        places = apply("ADD", apply("ADD", apply("MUL", row, width), column), starts)
        found = gather_computed(pixels, 0, _flat(places)).reshaped((batch, *sizes, channels))
        parts.append(apply("MUL", found, apply("MUL", row_weight, column_weight)))
    return fold(partial(apply, "ADD"), parts).transposed((0, 3, 1, 2))


def _neighbours(site: Site, axis: int, size: int, padding: str) -> list[tuple[View, View]]:
    """Return the pixel before each place along one axis and the pixel after it, with their weights."""
    half = (size - site.attribute("align_corners", 0)) / 2
    place = apply("ADD", apply("MUL", take(site.floats(1), {3: range(axis, axis + 1)}), half), (size - 1) / 2)
    before = apply("FLOOR", place)
    share = apply("SUB", place, before)
    found = []
    for pixel, weight in ((before, apply("SUB", 1, share)), (apply("ADD", before, 1), share)):
        inside = apply("MINIMUM", apply("MAXIMUM", pixel, 0), size - 1)
        if padding == "zeros":
            is_inside = elementwise("EQUAL", [pixel, inside], dtype=bool)
            weight = elementwise("SELECT_V2", [is_inside, weight, number(0, weight)])
        found.append((inside.cast(np.int32), weight))
    return found


def _top_k(site: Site) -> list[View]:
    (count,) = site.integers(1, "k")
    is_largest = site.attribute("largest", 1)
    view = site.view() if is_largest else elementwise("NEG", [site.floats()])
    view = view.with_last(site.attribute("axis", -1))
    operator, shape = Operator("TOPK_V2", [view.tensor, indices(count)], {}), (*view.tensor.shape[:-1], count)
    values = view.holding(operator.output(shape, view.tensor.dtype, view.grid))
    places = view.holding(cast(operator.output(shape, np.int32), np.int64))
    return [values if is_largest else elementwise("NEG", [values]), places]


def _arg(code: str) -> Converter:
    def convert(site: Site) -> View:
        view, axis = site.view(), site.attribute("axis", 0) % site.view().rank
        if site.attribute("select_last_index"):
            raise Unsupported("of equal values, it must take the first")
        if view.tensor.dtype == np.int64:
            view = view.cast(np.int32)
        place, shape = view.place(axis), view.tensor.shape
        operator = Operator(code, [view.tensor, indices([place])], {"outputType": _INT32})
        found = cast(operator.output(shape[:place] + shape[place + 1 :], np.int32), np.int64)
        kept = view.holding(reshape(found, (*shape[:place], 1, *shape[place + 1 :])))
        return kept if site.attribute("keepdims", 1) else kept.reshaped(view.shape[:axis] + view.shape[axis + 1 :])

    return convert


def _where(site: Site) -> View:
    choices = [site.view(index).on_grid(site.grid) for index in (1, 2)]
    return elementwise("SELECT_V2", [site.view(), *choices], site.grid)


def _triangle(site: Site) -> View:
    view, (diagonal,) = site.floats(), site.integers(1, "diagonal", [0])
    kept = (np.triu if site.attribute("upper", 1) else np.tril)(np.ones(view.shape[-2:], bool), diagonal)
    return elementwise("SELECT_V2", [View.plain(constant(kept)), view, number(0, view)])


CONVERTERS: dict[str, Converter] = {
    "ArgMax": _arg("ARG_MAX"),
    "ArgMin": _arg("ARG_MIN"),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "GridSample": _grid_sample,
    "ScatterND": _scatter_nd,
    "TopK": _top_k,
    "Trilu": _triangle,
    "Where": _where,
}
