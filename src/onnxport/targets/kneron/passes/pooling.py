"""Means and pools in the forms and sizes that the chip takes."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.passes.axis_products import multiply_along
from onnxport.passes.constants import attribute, integers, operand, static_shape
from onnxport.passes.editor import Editor, Rule, attributes_of, sole_producer
from onnxport.passes.observe import evaluate_operator
from onnxport.processing import Array
from onnxport.targets.kneron.chips import Chip
from onnxport.targets.kneron.limits import Pool, problem_of
from onnxport.targets.kneron.passes.arithmetic import channels_of, norm_operands
from onnxport.targets.kneron.passes.resizing import COLUMNS, ROWS, axis_matrices

_MAX_STAGE_KERNEL = 32


def _nchw_shape(value: ir.Value | None) -> list[int] | None:
    shape = static_shape(value)
    return shape if shape and len(shape) == 4 else None


def _mean_axes(node: ir.Node) -> set[int]:
    rank = len(operand(node).shape or [0])
    return {axis % rank for axis in integers(node, "axes", 1) or []}


def _to_global_pool(node: ir.Node, editor: Editor) -> bool:
    source = node
    if node.op_type == "AveragePool":
        whole = (_nchw_shape(node.inputs[0]) or [])[2:] == attribute(node, "kernel_shape")
        if not whole or any(attribute(node, "pads", [])) or attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
            return False
    elif _mean_axes(node) != {2, 3}:  # Perhaps rows and columns are averaged one after the other.
        source = sole_producer(node, 0, "ReduceMean") or node
        second = {3} if _mean_axes(source) == {2} and attribute(source, "keepdims", 1) else {2}
        if source is node or _mean_axes(source) not in ({2}, {3}) or _mean_axes(node) != second:
            return False
    x, shape = source.inputs[0], static_shape(node.outputs[0])
    if not _nchw_shape(x) or not shape:
        return False
    if len(shape) == 4:
        return editor.replace_op(node, "GlobalAveragePool", x)
    pooled = editor.add(node, "GlobalAveragePool", x)
    if len(shape) == 2:
        return editor.replace_op(node, "Flatten", pooled, axis=1)
    return editor.replace_op(node, "Reshape", pooled, np.array(shape, np.int64))


def _in_stages(node: ir.Node, editor: Editor, chip: Chip) -> bool:
    """Put square pools before a global pool whose input is too large.

    Where no side divides, zeros fill the last tiles and a scale makes up for them.
    """
    x, max_area = operand(node), chip.operators["GlobalAveragePool"]["area"]
    shape, channels = _nchw_shape(x), channels_of(x)
    if not shape or not channels or math.prod(shape[2:]) <= max_area:
        return False
    sizes, scale = shape[2:], 1.0
    while math.prod(sizes) > max_area:
        sides = [
            side for side in range(2, _MAX_STAGE_KERNEL + 1) if math.prod(-(-n // side) for n in sizes) <= max_area
        ]
        # Best is a side that needs no padding, then one that is at most 3 or a power of two, then a small one.
        side = min(
            sides or [_MAX_STAGE_KERNEL], key=lambda s: (any(n % s for n in sizes), s > 3 and s.bit_count() > 1, s)
        )
        extra = [-size % side for size in sizes]
        if any(extra):
            x = editor.add(node, "Pad", x, np.array([0] * 6 + extra, np.int64))
        x = editor.add(node, "AveragePool", x, kernel_shape=[side] * 2, strides=[side] * 2)
        scale *= math.prod((size + more) / size for size, more in zip(sizes, extra, strict=True))
        sizes = [-(-size // side) for size in sizes]
    if scale == 1:
        return editor.replace_op(node, "GlobalAveragePool", x)
    pooled = editor.add(node, "GlobalAveragePool", x)
    return editor.replace_op(node, "BatchNormalization", pooled, *norm_operands(channels, scale, 0))


def _within_limits(node: ir.Node, editor: Editor, chip: Chip) -> bool:
    """Rewrite a pool that the chip refuses, with other padding or as a depthwise Conv."""
    before, after, pool = _nchw_shape(node.inputs[0]), _nchw_shape(node.outputs[0]), Pool.of(node)
    plain = attribute(node, "auto_pad", "NOTSET") == "NOTSET" and not pool.dilated and len(node.outputs) == 1
    if not before or not after or not plain or problem_of(node, chip) is None:
        return False
    pads = attribute(node, "pads", [0] * 4)
    # How far the last window reaches beyond the padding, which only ceil_mode lets it do.
    beyond = [
        max(0, (after[2 + i] - 1) * pool.strides[i] + pool.kernel[i] - before[2 + i] - pads[i] - pads[2 + i])
        for i in range(2)
    ]
    others = attributes_of(node, without=["pads", "ceil_mode", "count_include_pad"])
    form, x = Pool(pool.kernel, pool.strides), operand(node)
    shapes = next(iter(chip.operators[node.op_type].values()))
    wider = [*pads[:2], pads[2] + beyond[0], pads[3] + beyond[1]]
    padding_counts = pool.counts_padding and any(pads)
    if node.op_type == "MaxPool":
        return form.fits_as_max(shapes) and editor.replace_op(node, "MaxPool", x, pads=wider, **others)
    if form.fits_as_average(shapes) and not padding_counts:
        return editor.replace_op(node, "AveragePool", x, pads=wider, **others)
    if any(beyond) or (any(pads) and not padding_counts):
        return False
    if form.fits_as_average(shapes) and max(pads) <= chip.operators["Pad"]["zero_padding"]["most"]:
        padded = editor.add(node, "Pad", x, np.array([0, 0, *pads[:2], 0, 0, *pads[2:]], np.int64))
        return editor.replace_op(node, "AveragePool", padded, **others)
    return _as_convolution(node, editor, chip, pool, pads)


def _as_convolution(node: ir.Node, editor: Editor, chip: Chip, pool: Pool, pads: list[int]) -> bool:
    limits, channels = chip.operators["Conv"], channels_of(operand(node))
    strides_fit = all(a <= b for a, b in zip(pool.strides, limits.get("strides", pool.strides), strict=True))
    if not channels or not strides_fit or max(pool.kernel) > limits.get("kernel", math.inf):
        return False
    weight = np.full((channels, 1, *pool.kernel), 1 / math.prod(pool.kernel), np.float32)
    geometry = {"kernel_shape": pool.kernel, "strides": pool.strides, "pads": pads}
    return editor.replace_op(node, "Conv", node.inputs[0], weight, group=channels, **geometry)


def _as_products(node: ir.Node, editor: Editor, chip: Chip) -> bool:
    """Rewrite an AveragePool that the chip refuses as one MatMul for each axis."""

    def pool_along(x: Array, axes: Sequence[int]) -> Array | None:
        attributes: dict[str, object] = dict(node.attributes)
        for name, neutral in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 0)):
            if values := attribute(node, name):
                per_axis = zip(values, (ROWS, COLUMNS, ROWS, COLUMNS), strict=False)
                attributes[name] = [value if axis in axes else neutral for value, axis in per_axis]
        return evaluate_operator("AveragePool", [x], attributes, editor.opset)

    if "MatMul" not in chip.operators or not problem_of(node, chip):
        return False
    matrices = axis_matrices(node, pool_along)
    if not matrices:
        return False
    x = operand(node)
    for axis, matrix in matrices.items():
        x = multiply_along(node, editor, x, axis, 4, matrix)
    return editor.replace_with_producer(node, x)


def rules(chip: Chip) -> list[Rule]:
    return [
        Rule("means-to-global-pool", ("ReduceMean", "AveragePool"), _to_global_pool, "made {} into GlobalAveragePool"),
        Rule("pool-in-stages", ("GlobalAveragePool",), partial(_in_stages, chip=chip), "split {} large pool(s)"),
        Rule("pools-within-limits", ("AveragePool", "MaxPool"), partial(_within_limits, chip=chip), "rewrote {}"),
        Rule("pools-to-products", ("AveragePool",), partial(_as_products, chip=chip), "made {} into MatMul"),
    ]
