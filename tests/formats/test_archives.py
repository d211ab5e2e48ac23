"""Zip and NumPy headers, one byte at a time: random damage seldom lands on the few bytes that matter."""

import io
import zipfile

import numpy as np
import pytest

from onnxport import OnnxportError
from onnxport.formats.bundle import read_array
from onnxport.formats.checkpoint import read_checkpoint
from onnxport.formats.npy import read_arrays
from onnxport.sources.pytorch.files import file_kind

BYTES = (0, 1, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, ord("("), 255)


def refusals(path, whole, places, read):
    refused = 0
    for place in places:
        for byte in BYTES:
            path.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
            try:
                read(path)
            except OnnxportError:
                refused += 1
    return refused


@pytest.mark.parametrize(
    ("write", "read"),
    [(np.save, read_array), (np.save, read_arrays), (np.savez, read_arrays), (np.savez_compressed, read_arrays)],
)
def test_a_damaged_numpy_file_gives_arrays_or_our_error(tmp_path, write, read):
    write(buffer := io.BytesIO(), np.arange(6.0))
    whole = buffer.getvalue()
    assert refusals(tmp_path / "a.npz", whole, range(len(whole)), read) > len(whole)


def test_a_damaged_directory_in_a_checkpoint_gives_weights_or_our_error(tmp_path):
    import torch

    torch.save({"w": torch.ones(9)}, buffer := io.BytesIO())
    whole = buffer.getvalue()
    directory = range(whole.index(b"PK\x01\x02"), len(whole))
    assert refusals(tmp_path / "m.pth", whole, directory, lambda path: (file_kind(path), read_checkpoint(path))) > 100
