"""Resizes and pools that a chip refuses, held against onnxruntime."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import onnxport
from support import FUZZ, operators, parse, run_onnx, weights

SHIFTED, PRODUCTS = "Slice Concat Resize Conv", "MatMul Transpose MatMul Transpose"
LINEAR, CORNERS = 'mode="linear"', 'coordinate_transformation_mode="align_corners"'
FROM_ZERO = 'coordinate_transformation_mode="asymmetric"'
TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
SIDES = st.integers(1, 24)


def one_node(node, size, opset=17, **constants):
    model = parse(f"g (float[1,3,{size[0]},{size[1]}] x) => (float y) {{ y = {node} }}", opset, **constants)
    model.graph.output[0].ClearField("type")
    return onnx.shape_inference.infer_shapes(model)


def resize(attributes, size, to):
    """`to` holds sizes as integers, or scales as floats."""
    if isinstance(to[0], float):
        return one_node(f"Resize<{attributes}>(x, , to)", size, to=np.float32([1, 1, *to]))
    return one_node(f"Resize<{attributes}>(x, , , to)", size, to=np.int64([1, 3, *to]))


def exported(model, chip, **options):
    """The operators and the findings, once the answers have been compared."""
    with TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder) / "m.onnx")
        bundle = onnxport.export(source, to="kneron", chip=chip, out=Path(folder) / "out", verify=False, **options)
        assert bundle.verdict == ("inconclusive" if bundle.target.findings else "unchecked"), bundle.reason
        x = weights(*(size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim))
        (actual,), (expected,) = run_onnx(bundle.path / "model.onnx", x), run_onnx(model, x)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5, strict=True)
        return " ".join(operators(bundle.path / "model.onnx")), bundle.target.findings


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize(
    ("chip", "attributes", "to", "expected"),
    [
        ("kl720", f"{LINEAR}, {CORNERS}", (13, 29), "Resize Resize"),
        ("kl720", f"{LINEAR}, {FROM_ZERO}", (1.7, 2.5), "Resize Resize"),
        ("kl720", 'mode="nearest"', (2.0, 4.0), "Resize Resize"),
        ("kl720", LINEAR, (2.0, 2.0), f"{SHIFTED} {SHIFTED}"),
        ("kl720", LINEAR, (15, 6), SHIFTED),
        ("kl720", LINEAR, (160, 7), f"MatMul {SHIFTED}"),
        ("kl720", LINEAR, (3, 2), PRODUCTS),
        ("kl520", LINEAR, (8.0, 1.0), "Gather Concat Resize Conv"),
        ("kl730", 'mode="cubic"', (2.0, 2.0), PRODUCTS),
        ("kl730", LINEAR, (2.0, 2.0), "Resize"),
    ],
)
def test_the_cheapest_exact_form_is_taken(chip, attributes, to, expected, opset):
    assert exported(resize(attributes, (5, 6), to), chip, opset=opset) == (expected, [])


def test_a_pooled_value_is_only_repeated():
    assert exported(resize(LINEAR, (1, 1), (7, 9)), "kl720") == ("Resize Resize", [])


def test_some_axes_and_antialiasing():
    model = one_node(f"Resize<{LINEAR}, antialias=1, axes=[-1,2]>(x, , to)", (12, 9), 18, to=np.float32([0.5, 0.3]))
    assert exported(model, "kl720", opset=18) == ("Transpose MatMul Transpose MatMul", [])


@pytest.mark.parametrize(
    ("chip", "model"),
    [
        ("kl520", resize(LINEAR, (5, 6), (10, 7))),
        ("kl520", resize(LINEAR, (5, 6), (12.0, 12.0))),
        # The rows keep their number but move, which a Resize of the rows alone would not do.
        ("kl720", resize(LINEAR, (5, 6), (1.1, 2.0))),
        ("kl720", one_node("Resize(x, , to)", (5, 6), to=np.float32([1, 2, 2, 2]))),
    ],
)
def test_without_an_exact_form_it_stays_and_is_named(chip, model):
    left, (finding,) = exported(model, chip)
    assert left == finding["operator"] == "Resize"


def size_is_in_doubt(model):
    """ONNX's inference and onnxruntime round some sizes differently, such as 10 x 2.3. Such a node is left alone."""
    before, after = (
        [size.dim_value for size in v.type.tensor_type.shape.dim] for v in (*model.graph.input, *model.graph.output)
    )
    return list(run_onnx(model, weights(*before))[0].shape) != after


@st.composite
def resizes(draw):
    size, mode = draw(st.tuples(SIDES, SIDES)), draw(st.sampled_from(["linear", "nearest", "cubic"]))
    rounding = draw(st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]))
    transform = draw(st.sampled_from(TRANSFORMS))
    to = draw(
        st.tuples(*(SIDES | st.integers(1, 9).map(side.__mul__) for side in size))
        | st.tuples(*[st.sampled_from([1.0, 2.0, 2.3, 3.0, 4.5, 8.0])] * 2)
    )
    return f'mode="{mode}", nearest_mode="{rounding}", coordinate_transformation_mode="{transform}"', size, to


@settings(max_examples=60 * FUZZ)
@given(resizes(), st.sampled_from(["kl720", "kl520"]), st.sampled_from([11, 13]))
@example((LINEAR, (2, 1), (6, 1)), "kl720", 13)
def test_any_resize_keeps_its_values_and_fits_the_kl720(case, chip, opset):
    left, findings = exported(model := resize(*case), chip, opset=opset)
    assert not findings or chip == "kl520" or left == "Identity" or size_is_in_doubt(model)


@settings(max_examples=30 * FUZZ)
@given(st.data())
def test_any_average_pool_keeps_its_values_and_fits_the_kl720(data):
    size = data.draw(st.tuples(SIDES, SIDES))
    kernel = [data.draw(st.integers(1, side)) for side in size]
    pads = [data.draw(st.integers(0, side // 2)) for side in kernel] * 2
    strides = [data.draw(st.integers(1, side)) for side in kernel]
    flags = f"ceil_mode={data.draw(st.integers(0, 1))}, count_include_pad={data.draw(st.integers(0, 1))}"
    model = one_node(f"AveragePool<kernel_shape={kernel}, strides={strides}, pads={pads}, {flags}>(x)", size)
    left, findings = exported(model, "kl720")
    assert not findings or left == "Identity" or size_is_in_doubt(model)
