"""The other forms of a long or strided Conv give the values of the Conv, in onnxruntime."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxport.passes.editor import Editor
from onnxport.passes.long_conv import along_rows, fold_strides
from support import parse, relative_l2, run_onnx, weights


def random_conv(random, flat):
    """With `flat`, only the last axis is longer than 1."""
    rank, group = int(random.integers(1, 3)), int(random.integers(1, 3))
    size, kernel = random.integers(25, 40, rank), random.integers(1, 13, rank)
    pads = random.integers(0, 6, (2, rank))
    if flat:
        size[:-1], kernel[:-1], pads[:, :-1] = 1, 1, 0
    settings = f"group={group}, strides={random.integers(1, 12, rank).tolist()}"
    if random.random() < 0.3:
        settings += f', auto_pad="{random.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}"'
        kernel = np.where(size > 1, 12, 1)  # No shorter than the stride, where SAME is not well defined.
    else:
        settings += f", pads={pads.ravel().tolist()}, dilations={random.integers(1, 3, rank).tolist()}"
    shape = [int(random.integers(1, 3)), 2 * group, *size.tolist()]
    dynamic_dimensions = ",".join("?" * len(shape))
    text = f"g (float{shape} x) => (float[{dynamic_dimensions}] y) {{ y = Conv<{settings}>(x, w, b) }}"
    model = parse(text, w=weights(4, 2, *kernel), b=weights(4))
    return onnx.shape_inference.infer_shapes(model), weights(*shape, seed=1)


@pytest.mark.parametrize("seed", range(40))
def test_a_stride_as_a_reshape(seed):
    model, x = random_conv(np.random.default_rng(seed), flat=False)
    rewritten = ir.from_proto(model)
    (conv,), axes = rewritten.graph, range(seed % 2 * (x.ndim - 3), x.ndim - 2)
    assert fold_strides(conv, axes, Editor(rewritten))
    assert {conv.attributes["strides"].value[axis] for axis in axes} == {1}
    assert relative_l2(run_onnx(ir.to_proto(rewritten), x)[0], run_onnx(model, x)[0]) < 1e-6


@pytest.mark.parametrize("seed", range(20))
def test_a_conv_along_the_rows(seed):
    model, x = random_conv(np.random.default_rng(seed), flat=True)
    rewritten = ir.from_proto(model)
    assert along_rows(rewritten.graph[0], Editor(rewritten))
    assert relative_l2(run_onnx(ir.to_proto(rewritten), x)[0], run_onnx(model, x)[0]) < 1e-6
