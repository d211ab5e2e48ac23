"""Generated inputs are ones that the model could meet, and span what it could meet."""

import numpy as np
import onnx_ir as ir
import pytest

from onnxport.core.model import Model
from onnxport.data.generated import generate_samples
from onnxport.passes.domains import input_domains
from support import parse, weights


def generated(port, body, name="x", **constants):
    model = Model.of(ir.from_proto(parse(f"g ({port}) => (float y) {{ {body} }}", **constants)))
    return [sample.values[name] for sample in generate_samples(model.interface().inputs, input_domains(model))]


@pytest.mark.parametrize(
    ("port", "body", "rows"),
    [
        ("int64[1,8] x", "y = Gather(table, x)", range(50)),
        ("uint8[1,8] x", "i = Cast<to=7>(x)\n y = Gather(table, i)", range(50)),
        ("int64[1,8] x", "i = Sub(x, ten)\n y = Gather(table, i)", range(10, 60)),
        ("int64[1,8] x", "i = Add(x, ten)\n y = Gather(table, i)", range(40)),
        ("int64[1,8] x", "t = Neg(table)\n y = Gather(t, x)", range(50)),
        ("int64[1,8] x", "y = OneHot(x, ten, table)", range(10)),
        ("int64[8,1] x", "y = Equal(x, classes)", range(3, 30)),
    ],
)
def test_indices_span_their_table_and_stay_inside_it(port, body, rows):
    values = generated(port, body, table=weights(50, 2), ten=10, classes=np.arange(3, 30))
    assert set(np.ravel(values)) == set(rows)


@pytest.mark.parametrize(
    ("name", "kind", "body"),
    [
        ("attention_mask", "int64", "y = Identity(attention_mask)"),
        ("attention_mask", "float", "y = Identity(attention_mask)"),
        ("padding_mask", "bool", "y = Identity(padding_mask)"),
        ("x", "int64", "f = Cast<to=1>(x)\n y = Sub(one, f)"),
        ("x", "int32", "y = Cast<to=9>(x)"),
    ],
)
def test_no_row_of_a_mask_hides_everything(name, kind, body):
    rows = np.concatenate(generated(f"{kind}[2,5] {name}", body, name, one=np.float32(1))).astype(float)
    assert set(rows.ravel()) == {0, 1}
    assert rows[:, 0].all()
    assert (np.diff(rows) <= 0).all()
    assert rows.all(1).any() == (name == "attention_mask")


@pytest.mark.parametrize(
    ("kind", "body", "ends"),
    [
        ("int16", "y = Mul(f, f)", (-32768, 32767)),
        ("int32", "y = Div(f, full)", (-32768, 32767)),
        ("int32", "y = Mul(f, f)", (0, 255)),
    ],
)
def test_signals_get_their_real_range(kind, body, ends):
    values = generated(f"{kind}[1,64] x", f"f = Cast<to=1>(x)\n {body}", full=np.float32(32768))
    assert (np.min(values), np.max(values)) == ends
    assert np.std(values[0]) > ends[1] / 8


@pytest.mark.parametrize(("operator", "wanted"), [("Equal", {16000, 8000}), ("Greater", {15999, 16000, 16001})])
def test_a_setting_lies_on_each_side_of_its_comparison(operator, wanted):
    assert wanted <= set(np.ravel(generated("int64 x", f"y = {operator}(x, rate)", rate=16000)))


def test_a_length_is_never_zero_or_longer_than_its_sequence():
    values = np.ravel(generated("int64[4,1] x", "y = Less(steps, x)", steps=np.arange(20)))
    assert 1 < values.min() < values.max() <= 20
