"""A name is suggested only where it is near to what was typed."""

import pytest

import onnxport
from onnxport.errors import nearest_names
from support import EXAMPLE


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"to": "tflite"}, "The targets are"),
        ({"to": "onnx", "task": "depth"}, "The tasks are"),
        ({"to": "onnx", "zzz": 1}, "lists the options"),
        ({"to": "rknn", "chip": "rk3328"}, "It knows"),
        ({"to": "kneron", "chip": "hailo8"}, "It has"),
        *(({"to": "rknn", "chip": chip}, "older rknn-toolkit") for chip in ("rv1126", "rv1109", "rk1808", "rk3399pro")),
    ],
)
def test_a_far_name_gets_no_guess(out, options, words):
    with pytest.raises(onnxport.OnnxportError, match=words) as raised:
        onnxport.export(EXAMPLE, out=out, **options)
    assert "Did you mean" not in raised.value.hint


def test_without_a_near_name_the_first_ones_are_listed():
    names = [f"layer{number}" for number in range(12)]
    assert nearest_names("scores", names).endswith("layer8, layer9 and 2 more")
    assert nearest_names("layr11", names, 1) == "The nearest names are: layer11"
