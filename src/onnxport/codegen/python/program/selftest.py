"""Holds the steps against the results of onnxport. Stored outputs take the place of the runtime."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from model import SCORE_COLUMN, Model

FOLDER = Path(__file__).with_name("selftest")
MOST_VALUES, STRIDE = 1 << 20, 101
"""Of a larger array, only every 101st value is stored."""
failures: list[str] = []


def stored(stem: str) -> list[Any]:
    return [np.load(FOLDER / f"{stem}{at}.npy") for at in range(len(list(FOLDER.glob(f"{stem}*.npy"))))]


def agrees(found: Any, expected: Any, is_result: bool) -> bool:
    found = found.ravel()[::STRIDE] if found.size > MOST_VALUES else found
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":  # A label can differ where two scores are equal but for rounding.
        return bool(np.sum(found != expected) <= (expected.size // 10000 if is_result else 0))
    share = 1e-2 if expected.dtype == np.float16 else 1e-4
    least = share / 100 * float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    if is_result and SCORE_COLUMN is not None:  # For the same reason, two rows can change places.
        all_found = all(np.isclose(found, row, share, least).all(1).any() for row in expected)
        return all_found and bool(np.allclose(found[:, SCORE_COLUMN], expected[:, SCORE_COLUMN], share, share / 100))
    return bool(np.allclose(found, expected, share, least, equal_nan=True))


def compare(stem: str, arrays: list[Any]) -> None:
    for at, found in enumerate(arrays):
        is_same = agrees(found, np.load(FOLDER / f"{stem}{at}.npy"), stem == "result")
        print(f"{stem}{at} {list(found.shape)}: {'ok' if is_same else 'DIFFERS'}")
        if not is_same:
            failures.append(f"{stem}{at}")


class Replay:
    def __init__(self, stage: int) -> None:
        self.stage, self.has_run = stage, False

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        if not self.has_run:
            compare(f"stage{self.stage}.input", list(feeds.values()))
        self.has_run = True
        return stored(f"stage{self.stage}.output")


if __name__ == "__main__":
    stages = range(len(list(FOLDER.glob("stage*.output0.npy"))))
    compare("result", Model(FOLDER, lambda bundle: [Replay(stage) for stage in stages]).run(*stored("input")))
    if failures:
        raise SystemExit("The self-test failed: these steps do not compute what onnxport verified.")
    print("The self-test passed.")
