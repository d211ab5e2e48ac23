"""Many samples on several threads."""

import threading

import pytest

from onnxport.core import parallel
from onnxport.core.parallel import parallel_map


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 4)


def test_items_overlap_and_keep_their_order():
    second_is_done = threading.Event()

    def square(number):
        if number == 1:
            assert second_is_done.wait(30)
        elif number == 2:
            second_is_done.set()
        return number**2

    assert list(parallel_map(square, range(100))) == [number**2 for number in range(100)]


def test_an_error_arrives_in_its_turn_and_ends_the_work():
    started, results = [], []

    def invert(number):
        started.append(number)
        return 1 / (number - 5)

    with pytest.raises(ZeroDivisionError):
        results.extend(parallel_map(invert, range(1000)))
    assert len(results) == 5
    assert len(started) < 20


def test_what_is_not_concurrent_stays_on_this_thread():
    assert set(parallel_map(lambda _: threading.current_thread(), range(50), concurrent=False)) == {
        threading.current_thread()
    }
