import io
import os
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxport import OnnxportError
from onnxport.formats.checkpoint import Inert, looks_like_checkpoint, read_checkpoint, state_dict_of
from onnxport.formats.onnx import FileTensor
from support import FUZZ


@pytest.fixture(scope="module")
def tensors():
    import torch

    base = torch.arange(24.0).reshape(2, 3, 4)
    views = {"plain": base, "turned": base.permute(2, 0, 1), "part": base[1, 1:], "scalar": base[1, 1, 1]}
    return views | {"half": base.half(), "brain": base.bfloat16(), "long": base.long(), "none": base[:0]}


def saved(content, zipped=True):
    import torch

    torch.save(content, buffer := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return buffer.getvalue()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("padding", [0, 1000])
def test_tensors_read_as_torch_saved_them(tmp_path, tensors, zipped, padding):
    content = saved({"epoch": 3, "state_dict": {f"module.{name}": t for name, t in tensors.items()}}, zipped)
    (tmp_path / "m.pth").write_bytes(bytes(padding) + content + bytes(padding))
    assert looks_like_checkpoint(tmp_path / "m.pth") == (not padding)
    weights = state_dict_of(read_checkpoint(tmp_path / "m.pth", padding, len(content)))
    assert weights.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(weights[name].float32().numpy(), tensor.float())
    assert isinstance(weights["part"].float32(), FileTensor)


def test_pickled_code_does_not_run(tmp_path, tensors):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "m.pth").write_bytes(saved({"trap": Trap(), "array": np.ones(3), "w": tensors["plain"]}))
    content = read_checkpoint(tmp_path / "m.pth")
    assert isinstance(content["trap"], Inert)
    assert list(state_dict_of(content)) == ["w"]
    assert not (tmp_path / "ran").exists()


def test_an_archive_that_expands_without_bound_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("m/data.pkl", bytes(1 << 24))
    with pytest.raises(OnnxportError, match="expands"):
        read_checkpoint(tmp_path / "m.pth")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_truncated_checkpoint_is_named(tmp_path, tensors, zipped):
    (tmp_path / "m.pth").write_bytes(saved(tensors, zipped)[:-30])
    assert looks_like_checkpoint(tmp_path / "m.pth")
    with pytest.raises(OnnxportError, match="truncated"):
        read_checkpoint(tmp_path / "m.pth")


@settings(max_examples=300 * FUZZ)
@given(zipped=st.booleans(), changes=st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 255)), max_size=3))
def test_a_damaged_checkpoint_gives_weights_or_our_error(tmp_path, tensors, zipped, changes):
    content = bytearray(saved(tensors, zipped))
    for position, byte in changes:
        content[position % len(content)] = byte
    (tmp_path / "m.pth").write_bytes(content)
    try:
        weights = state_dict_of(read_checkpoint(tmp_path / "m.pth"))
    except OnnxportError:
        return
    assert all(weight.numpy().shape == weight.shape for weight in weights.values())
