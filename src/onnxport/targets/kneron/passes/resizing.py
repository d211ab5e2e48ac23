"""A Resize that the chip refuses, as steps along one axis each.

Two smaller linear resizes do not make a larger one, so an axis is never resized twice. It takes the first of these
forms that has its matrix, and that the chip runs: a Resize, a Resize that is shifted by half a pixel, or a product.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxport.passes.axis_products import multiply_along
from onnxport.passes.constants import array_of, attribute, input_of, operand, static_shape
from onnxport.passes.editor import Editor, Rule, attributes_of
from onnxport.passes.observe import evaluate_operator
from onnxport.passes.simplify.merging import slice_operands
from onnxport.processing import Array
from onnxport.processing.image import interpolate
from onnxport.targets.kneron.chips import Chip
from onnxport.targets.kneron.limits import problem_of

ROWS, COLUMNS = 2, 3
AlongAxes = Callable[[Array, Sequence[int]], Array | None]
"""Runs a node on one channel, along the given axes only."""
AxisStep = Callable[[Editor, ir.Value], ir.Value]
_FROM_THE_FIRST_PIXEL = {"coordinate_transformation_mode": "asymmetric"}


def axis_matrices(node: ir.Node, run: AlongAxes) -> dict[int, Array] | None:
    """Return a matrix [size before, size after] for each axis that the node changes.

    Resizes and average pools work on rows and on columns independently, so each is one matrix for either axis. The
    result is None if the node is not their product. The matrices are measured in onnxruntime, so they hold its rounding
    and its treatment of the edges.
    """
    before, after = static_shape(operand(node)), static_shape(node.outputs[0])
    if not before or not after or len(before) != 4 or before[:2] != after[:2] or 0 in (*before, *after):
        return None
    if operand(node).dtype != ir.DataType.FLOAT:
        return None
    rows, columns = (matrix_along(run, axis, before[axis]) for axis in (ROWS, COLUMNS))
    x = np.random.default_rng(0).random((1, 1, *before[2:]), np.float32)
    whole = run(x, (ROWS, COLUMNS))
    if rows is None or columns is None or whole is None:
        return None
    product = rows.T @ x @ columns
    if not (product.shape == whole.shape == (1, 1, *after[2:]) and np.allclose(product, whole, rtol=1e-5, atol=1e-5)):
        return None
    # The axis that leaves the smaller tensor comes first.
    matrices = sorted({COLUMNS: columns, ROWS: rows}.items(), key=lambda each: each[1].shape[1] / len(each[1]))
    return {axis: matrix for axis, matrix in matrices if not np.array_equal(matrix, np.eye(len(matrix)))}


def matrix_along(run: AlongAxes, axis: int, length: int) -> Array | None:
    """Measure the matrix of one axis, by running the node on an identity matrix."""
    result = run(np.eye(length, dtype=np.float32)[None, None], (axis,))
    if result is None:
        return None
    return np.ascontiguousarray(result[0, 0].T if axis == ROWS else result[0, 0])


@dataclass(frozen=True)
class _Sampling:
    """A way to resize, which can be applied to some axes alone."""

    attributes: Mapping[str, object]
    sizes: Sequence[int]
    scales: Sequence[float] | None = None
    """Where they are given, they place the samples, and not the ratio of the sizes."""

    def operands(self, shape: Sequence[int], axes: Sequence[int], opset: int) -> list[Array | None]:
        unused = np.zeros(0, np.float32) if opset < 13 else None
        if self.scales:
            return [unused, np.array([self.scales[axis] if axis in axes else 1 for axis in range(4)], np.float32)]
        sizes = [self.sizes[axis] if axis in axes else size for axis, size in enumerate(shape)]
        return [unused, unused, np.array(sizes, np.int64)]

    def run(self, x: Array, axes: Sequence[int], opset: int) -> Array | None:
        return evaluate_operator("Resize", [x, *self.operands(x.shape, axes, opset)], self.attributes, opset)

    def add(self, node: ir.Node, axis: int, editor: Editor, x: ir.Value) -> ir.Value:
        operands = self.operands(static_shape(x) or [], [axis], editor.opset)
        return editor.add(node, "Resize", x, *operands, **self.attributes)


def _sampling_of(node: ir.Node) -> _Sampling | None:
    sizes, given = static_shape(node.outputs[0]), array_of(input_of(node, 2))
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if not sizes or len(sizes) != 4 or crops or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    # Only a crop reaches beyond the map.
    attributes = attributes_of(node, without=["axes", "extrapolation_value"])
    if given is None or not given.size:
        return _Sampling(attributes, sizes) if input_of(node, 3) else None
    scales = np.ones(4)
    scales[attribute(node, "axes", [0, 1, 2, 3])] = given
    return _Sampling(attributes, sizes, scales.tolist()) if (scales[:2] == 1).all() else None


def _shifted_resize(node: ir.Node, axis: int, factor: int, chip: Chip, editor: Editor, x: ir.Value) -> ir.Value:
    """Linear half-pixel sampling by a whole factor, from a Resize that starts on the first pixel.

    With that pixel repeated in front, output j lies at (j + 0.5) / factor + 0.5. That is a sample of the plain Resize
    if the factor is odd, and otherwise the mean of two that lie between the same pixels. A depthwise Conv takes it.
    """
    if "Slice" in chip.operators:
        first = editor.add(node, "Slice", x, *slice_operands({axis: slice(0, 1, 1)}))
    else:
        first = editor.add(node, "Gather", x, np.zeros(1, np.int64), axis=axis)
    padded = editor.add(node, "Concat", first, x, axis=axis)
    sizes = static_shape(padded) or []
    sizes[axis] *= factor
    resized = _Sampling({"mode": "linear", **_FROM_THE_FIRST_PIXEL}, sizes).add(node, axis, editor, padded)
    taps = np.zeros(factor + 1, np.float32)
    taps[(factor + 1) // 2] += 0.5
    taps[(factor + 2) // 2] += 0.5
    kernel = [factor + 1, 1] if axis == ROWS else [1, factor + 1]
    weight = np.tile(taps.reshape(kernel), (sizes[1], 1, 1, 1))
    return editor.add(node, "Conv", resized, weight, group=sizes[1], kernel_shape=kernel)


def _step_for(node: ir.Node, own: _Sampling, axis: int, matrix: Array, chip: Chip, opset: int) -> AxisStep | None:
    """Return a step that the chip runs and that resizes `axis` as `matrix` does, or None."""
    length, size = matrix.shape
    if size > length or not chip.operators["Resize"].get("never_shrinks"):
        if problem_of(node, chip, ignoring=("enlarged_axes", "never_shrinks")) is None:
            return partial(own.add, node, axis)
        repeating = _Sampling({"mode": "nearest", "nearest_mode": "floor", **_FROM_THE_FIRST_PIXEL}, own.sizes)
        if _same_weights(matrix, matrix_along(partial(repeating.run, opset=opset), axis, length)):
            return partial(repeating.add, node, axis)
    factor, rest = divmod(size, length)
    kernel_fits = factor < chip.operators["Conv"].get("kernel", np.inf)
    if not rest and kernel_fits and _same_weights(matrix, interpolate(np.eye(length, dtype=np.float32), 1, size)):
        return partial(_shifted_resize, node, axis, factor, chip)
    if "MatMul" in chip.operators:
        return lambda editor, x: multiply_along(node, editor, x, axis, 4, matrix)
    return None


def _same_weights(matrix: Array, other: Array | None) -> bool:
    """Whether two matrices are equal but for the rounding of a position in float32, which grows along the axis."""
    rounding = 2 * len(matrix) * float(np.finfo(np.float32).eps)
    return other is not None and other.shape == matrix.shape and np.allclose(matrix, other, rtol=0, atol=rounding)


def steps_within_limits(node: ir.Node, chip: Chip, opset: int) -> list[AxisStep]:
    """Return the steps that replace this Resize, or none if the chip has no exact form for it."""
    own = _sampling_of(node)
    if own is None:
        return []
    matrices = axis_matrices(node, partial(own.run, opset=opset))
    if not matrices:
        return []
    steps = [step for axis, matrix in matrices.items() if (step := _step_for(node, own, axis, matrix, chip, opset))]
    return steps if len(steps) == len(matrices) else []


def _split(node: ir.Node, editor: Editor, chip: Chip) -> bool:
    if problem_of(node, chip) is None or not (steps := steps_within_limits(node, chip, editor.opset)):
        return False
    x = operand(node)
    for step in steps:
        x = step(editor, x)
    return editor.replace_with_producer(node, x)


def rules(chip: Chip) -> list[Rule]:
    return [Rule("resizes-within-limits", ("Resize",), partial(_split, chip=chip), "split {} by axis")]
