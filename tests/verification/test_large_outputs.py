"""Outputs that are together too large to keep in memory, so that the later ones wait in files."""

import numpy as np
import pytest

import onnxport
from onnxport.core.arrays import distance, rms
from onnxport.data.cache import TensorCache
from onnxport.verification.reference import OneOutput
from support import save, sweep_except, weights

SIGNATURE = "(float[1,4] x) => (float[1048576,4] y)"  # 16 MiB


def spread(path, first="r = Identity(x)"):
    return save(path, f"g {SIGNATURE} {{ {first} y = Expand(r, shape) }}", shape=np.array([1 << 20, 4]))


@pytest.mark.parametrize(("last", "verdict"), sweep_except([(1, "passed"), (-1, "failed")], (-1, "failed")))
def test_the_last_answer_counts_like_the_first(tmp_path, last, verdict):
    samples = np.abs(weights(6, 1, 4))
    samples[-1, 0, 0] *= last
    np.save(tmp_path / "x.npy", samples)
    models = spread(tmp_path / "a.onnx"), spread(tmp_path / "b.onnx", "r = Relu(x)")
    assert onnxport.verify(*models, samples=tmp_path / "x.npy").verdict == verdict


def test_answers_come_back_as_they_went_in(tmp_path):
    maps = [np.full((1 << 20, 6), number, np.float32).T for number in range(4)]
    cache = TensorCache(tmp_path)
    answers = [cache.keep({"map": each, "words": np.array("one", object)}) for each in maps]
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [4 * maps[0].nbytes]
    for found, kept in zip(OneOutput(answers, "map"), maps, strict=True):
        assert found.dtype == kept.dtype
        assert np.array_equal(found, kept)
    assert answers[-1]["words"].item() == "one"


def test_a_difference_beyond_float64_is_infinite():
    with np.errstate(over="ignore"):
        assert rms(distance(np.array([1e308, 1.0]), np.array([-1e308, 1.0]))) == np.inf
