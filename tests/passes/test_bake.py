import numpy as np
import pytest

import onnxport
from onnxport import OnnxportError
from support import EXAMPLE, relative_l2, run_onnx, save, weights

MEAN, STD = np.float32([100, 120, 140]), np.float32([50, 60, 70])


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_graph_takes_pixels_and_is_exact_at_padded_borders(tmp_path, out, channels_last):
    shape, first = ("1,6,6,3", "Transpose<perm=[0,3,1,2]>(x)") if channels_last else ("1,3,6,6", "Identity(x)")
    text = f"g (float[{shape}] x) => (float[1,2,6,6] y) {{ t = {first} y = Conv<pads=[1,1,1,1]>(t, w) }}"
    path = save(tmp_path / "m.onnx", text, w=weights(2, 3, 3, 3))
    result = onnxport.export(path, to="onnx", out=out, mean=MEAN, std=STD, bake_normalization=True)
    assert result.verdict == "passed"
    assert "normalize" not in [step.op for step in result.inputs[0].preprocess]
    pixels = np.random.default_rng(0).integers(0, 256, (1, 6, 6, 3)).astype(np.float32)
    order = (0, 1, 2, 3) if channels_last else (0, 3, 1, 2)
    expected = run_onnx(path, ((pixels - MEAN) / STD).transpose(order))
    assert relative_l2(run_onnx(out / "model.onnx", pixels.transpose(order)), expected) < 1e-6


def test_there_must_be_something_to_bake(out):
    with pytest.raises(OnnxportError, match="Give --mean and --std"):
        onnxport.export(EXAMPLE, to="onnx", out=out, bake_normalization=True)
