from types import SimpleNamespace

import numpy as np
import pytest

from onnxport.core.gallery import measured_threshold
from onnxport.tasks.embedding.accept_rates import accept_rates


def threshold_from(people, each):
    """Random identities in 128 dimensions. One pair of two in 100,000 has a cosine above 0.365."""
    random = np.random.default_rng(0)
    vectors = random.normal(size=(people, 128)).repeat(each, 0) + random.normal(0, 0.6, (people * each, 128))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    rates = accept_rates(vectors, np.arange(people).repeat(each).astype(str))
    return measured_threshold(SimpleNamespace(accuracy=SimpleNamespace(metrics=SimpleNamespace(accept_rates=rates))))


@pytest.mark.parametrize(("people", "each", "highest"), [(10, 3, 0.65), (30, 10, 0.45), (600, 2, 0.39)])
def test_the_threshold_is_near_the_true_one_and_errs_towards_unknown(people, each, highest):
    assert 0.345 < threshold_from(people, each) < highest


def test_a_few_pairs_give_no_threshold():
    assert threshold_from(4, 3) is None
