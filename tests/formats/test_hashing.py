"""A hash that is taken while the file is written."""

import hashlib
import os

import numpy as np
import onnx_ir as ir

import onnxport
from onnxport.formats.files import hashed_writing, record_file
from support import save, weights


def test_a_buffer_may_be_reused_and_the_file_moved(tmp_path, monkeypatch):
    buffer = bytearray(1 << 20)
    with hashed_writing(tmp_path / "a") as file:
        for number in range(40):
            buffer[0] = number
            file.write(buffer)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    monkeypatch.delattr(hashlib, "file_digest")
    assert record_file(moved).sha256 == hashlib.sha256(moved.read_bytes()).hexdigest()


def test_a_file_that_changed_afterwards_is_read(tmp_path):
    with hashed_writing(path := tmp_path / "a") as file:
        file.write(b"first")
    path.write_bytes(b"other")
    os.utime(path, (1, 1))
    assert record_file(path).sha256 == hashlib.sha256(b"other").hexdigest()


def test_onnx_irs_own_tensors_cannot_pass_the_hash_by(tmp_path):
    (tmp_path / "w").write_bytes(data := np.arange(5000, dtype=np.float32).tobytes())
    tensor = ir.ExternalTensor("w", 0, None, ir.DataType.FLOAT, shape=ir.Shape([5000]), name="w", base_dir=tmp_path)
    with hashed_writing(tmp_path / "a") as file:
        tensor.tofile(file)
    assert record_file(tmp_path / "a").sha256 == hashlib.sha256(data).hexdigest()


def test_a_large_bundle_has_the_hash_of_its_bytes(tmp_path, out):
    path = save(
        tmp_path / "m.onnx", "g (float[1,3000] x) => (float[1,3000] y) { y = MatMul(x, w) }", w=weights(3000, 3000)
    )
    result = onnxport.export(path, to="onnx", out=out, verify=False)
    assert result.files["model.onnx"].sha256 == hashlib.sha256((out / "model.onnx").read_bytes()).hexdigest()
