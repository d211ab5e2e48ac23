"""Inputs whose libraries are in an extra, where that is not installed."""

import sys

import pytest

from onnxport import OnnxportError
from onnxport.core.job import temporary_job
from onnxport.data import text
from onnxport.data.kinds import reader_for
from onnxport.inspection import input_states
from onnxport.options import Options
from onnxport.processing.text import Tokenize
from onnxport.program.ports import Input


def lacking():
    return {each["input"]: each["missing"][0]["command"] for each in input_states() if not each["ready"]}


@pytest.mark.parametrize(("suffix", "library"), [(".pcd", "pypcd4"), (".ply", "trimesh")])
def test_a_cloud_is_refused_before_any_file_is_read(suffix, library, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    first, second = tmp_path / "a.bin", tmp_path / f"b{suffix.upper()}"
    first.write_bytes(b"damaged")
    second.write_bytes(b"damaged")
    with temporary_job("", Options()) as job:
        reader = reader_for([Input(name="points", kind="points")], job)
        assert len(reader.entries([first])) == 1
        with pytest.raises(OnnxportError, match=f"{second.name} needs {library}") as refusal:
            reader.entries([tmp_path])
    assert list(lacking()) == [f"{suffix} clouds"]
    assert f"`clouds` extra with: {lacking()[f'{suffix} clouds']}" in refusal.value.hint


@pytest.mark.parametrize("installed", [None, "1.0.1"])
def test_text_is_refused_without_a_tokenizers_that_works(installed, monkeypatch):
    if installed:
        monkeypatch.setattr(text, "version", lambda package: installed)
    else:
        monkeypatch.setitem(sys.modules, "tokenizers", None)
    port = Input(name="input_ids", kind="text", preprocess=[Tokenize(part="ids", max_tokens=8)])
    with temporary_job("", Options()) as job, pytest.raises(OnnxportError, match="needs tokenizers") as refusal:
        reader_for([port], job)
    assert list(lacking()) == ["text"]
    assert f"`text` extra with: {lacking()['text']}" in refusal.value.hint
