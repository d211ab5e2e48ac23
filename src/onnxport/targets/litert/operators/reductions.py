"""Reductions, and the normalisations that are made of them. Those stay in float: int8 loses a variance."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from onnxport.targets.litert.graph import Grid, Unsupported, compute, indices
from onnxport.targets.litert.operators.arithmetic import apply
from onnxport.targets.litert.site import Converter, Site
from onnxport.targets.litert.views import View, channels_last

Reduction = Callable[[Site, Sequence[int]], View]
_SMALLEST_NORM = 1e-30


def reduce(code: str, view: View, axes: Iterable[int], grid: Grid | None = None) -> View:
    """Reduce along these axes, and keep them with a size of 1."""
    places = sorted({view.place(axis) for axis in axes})
    shape = [1 if place in places else size for place, size in enumerate(view.tensor.shape)]
    if tuple(shape) == view.tensor.shape:
        return view
    if 0 in view.shape:
        raise Unsupported("its input is empty")
    if view.tensor.dtype == bool:
        code = "REDUCE_ANY" if code == "REDUCE_MAX" else "REDUCE_ALL"
    return view.holding(compute(code, [view.tensor, indices(places)], shape, grid, keepDims=True))


def _sum_of_squares(view: View, axes: Sequence[int]) -> View:
    return reduce("SUM", apply("MUL", view, view), axes)


def _log_sum_exp(site: Site, axes: Sequence[int]) -> View:
    view = site.floats()
    largest = reduce("REDUCE_MAX", view, axes)
    return apply("ADD", apply("LOG", reduce("SUM", apply("EXP", apply("SUB", view, largest)), axes)), largest)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda site, axes: reduce("SUM", apply("ABS", site.floats()), axes),
    "ReduceL2": lambda site, axes: apply("SQRT", _sum_of_squares(site.floats(), axes)),
    "ReduceLogSum": lambda site, axes: apply("LOG", reduce("SUM", site.floats(), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda site, axes: reduce("REDUCE_MAX", site.view(), axes),
    "ReduceMean": lambda site, axes: reduce("MEAN", site.operand(), axes, site.grid),
    "ReduceMin": lambda site, axes: reduce("REDUCE_MIN", site.view(), axes),
    "ReduceProd": lambda site, axes: reduce("REDUCE_PROD", site.floats(), axes),
    "ReduceSum": lambda site, axes: reduce("SUM", site.operand(), axes, site.grid),
    "ReduceSumSquare": lambda site, axes: _sum_of_squares(site.floats(), axes),
}


def _reduce_node(reduction: Reduction, site: Site) -> View:
    rank = site.view().rank
    axes = [axis % rank for axis in site.integers(1, "axes")]
    if not axes and not site.attribute("noop_with_empty_axes"):
        axes = list(range(rank))
    result = reduction(site, axes)
    if site.attribute("keepdims", 1):
        return result
    return result.reshaped([size for axis, size in enumerate(result.shape) if axis not in axes])


def _global_pool(reduction: Reduction, site: Site) -> View:
    return reduction(site, range(2, site.view().rank))


def _standardized(view: View, axes: Sequence[int], epsilon: float) -> View:
    centred = apply("SUB", view, reduce("MEAN", view, axes))
    variance = reduce("MEAN", apply("MUL", centred, centred), axes)
    return apply("MUL", centred, apply("RSQRT", apply("ADD", variance, epsilon)))


def _layer_norm(site: Site) -> View:
    site.require_one_output()
    view = site.floats()
    axes = range(site.attribute("axis", -1) % view.rank, view.rank)
    scaled = apply("MUL", _standardized(view, axes, site.attribute("epsilon", 1e-5)), site.floats(1))
    return apply("ADD", scaled, site.floats(2)) if site.has(2) else scaled


def _instance_norm(site: Site) -> View:
    view = site.floats()
    scale, bias = (site.floats(index).reshaped((view.shape[1], *[1] * (view.rank - 2))) for index in (1, 2))
    unit = _standardized(view, range(2, view.rank), site.attribute("epsilon", 1e-5))
    return apply("ADD", apply("MUL", unit, scale), bias)


def _lp_norm(site: Site) -> View:
    view, axes = site.floats(), [site.attribute("axis", -1)]
    if site.attribute("p", 2) == 1:
        norm = reduce("SUM", apply("ABS", view), axes)
    else:
        norm = apply("SQRT", _sum_of_squares(view, axes))
    return apply("DIV", view, apply("MAXIMUM", norm, _SMALLEST_NORM))


def _local_response_norm(site: Site) -> View:
    size = site.attribute("size")
    if size % 2 == 0 or site.view().rank != 4:
        raise Unsupported("it needs an odd size, and two spatial axes")
    view = site.floats().arranged(channels_last(4))
    options = {"alpha": site.attribute("alpha", 1e-4) / size, "beta": site.attribute("beta", 0.75)}
    options |= {"bias": site.attribute("bias", 1), "radius": size // 2}
    return view.holding(compute("LOCAL_RESPONSE_NORMALIZATION", [view.tensor], view.tensor.shape, **options))


def _cumulative_sum(site: Site) -> View:
    view, (axis,) = site.floats(), site.integers(1, "axis")
    options = {name: bool(site.attribute(name)) for name in ("exclusive", "reverse")}
    return view.holding(compute("CUMSUM", [view.tensor, indices(view.place(axis))], view.tensor.shape, **options))


CONVERTERS: dict[str, Converter] = {
    **{name: partial(_reduce_node, reduction) for name, reduction in _REDUCTIONS.items()},
    "CumSum": _cumulative_sum,
    "GlobalAveragePool": partial(_global_pool, _REDUCTIONS["ReduceMean"]),
    "GlobalMaxPool": partial(_global_pool, _REDUCTIONS["ReduceMax"]),
    "InstanceNormalization": _instance_norm,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
}
