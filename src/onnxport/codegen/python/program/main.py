"""Runs the bundle on files, or on its stored samples for a check of this device."""

from __future__ import annotations

import argparse
import sys
import time
from itertools import count
from pathlib import Path

import numpy as np

from files import read_input
from model import CLASSES, INPUTS, RESULTS, STORED, Model, answer_lines


def run(model: Model, inputs: list[str], out: Path | None) -> None:
    for number, start in enumerate(range(0, len(inputs), len(INPUTS))):
        results = model.run(*(read_input(inputs[start + at], port) for at, port in enumerate(INPUTS)))
        lines = answer_lines(results, RESULTS, CLASSES)
        print(inputs[start], *lines, sep="\n  ", flush=True)
        if not lines:  # Not on stdout, where a script takes each line for a box.
            print(f"{inputs[start]}: nothing was found", file=sys.stderr)
        if out:
            out.mkdir(parents=True, exist_ok=True)
            for at, result in enumerate(results):
                np.save(out / f"input{number}.result{at}.npy", result)


def check(model: Model, bundle: Path, out: Path) -> None:
    lines = []
    for number in count():
        stem = f"{STORED['prefix']}sample{number}"
        files = [bundle / f"{stem}.{STORED['role']}{at}.npy" for at in range(STORED["inputs"])]
        if not files[0].exists():
            break
        inputs = [np.load(file) for file in files]
        start = time.perf_counter()
        outputs = model.check(*inputs)
        lines.append(f"{stem} {1000 * (time.perf_counter() - start):.2f} ms")
        print(lines[-1])
        out.mkdir(parents=True, exist_ok=True)
        for at, output in enumerate(outputs):
            np.save(out / f"{stem}.output{at}.npy", output.astype(str) if output.dtype == object else output)
    if not lines:
        raise ValueError(f"{bundle} holds no stored samples. Export it with --save-samples.")
    (out / "times.txt").write_text("\n".join(lines) + "\n")
    print(f"Now run on the PC: onnxport verify BUNDLE --device-outputs {out}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="the folder with the model's files")
    parser.add_argument("inputs", nargs="*", help="one for each of the model's inputs, and so on for each further run")
    parser.add_argument("-o", "--out", type=Path, metavar="DIR", help="also save the results as .npy files")
    parser.add_argument("--check", type=Path, metavar="DIR", help="run the stored samples, and save their outputs")
    given = parser.parse_intermixed_args()
    if bool(given.check) == bool(given.inputs) or len(given.inputs) % max(len(INPUTS), 1):
        parser.error(f"Give --check DIR, or {len(INPUTS)} input(s) for each run.")
    try:
        model = Model(given.bundle)
        try:
            if given.check:
                check(model, given.bundle, given.check)
            else:
                run(model, given.inputs, given.out)
        finally:
            model.close()
    except (OSError, ValueError, RuntimeError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
