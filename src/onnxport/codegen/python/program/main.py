"""Runs the bundle on files, or on its stored samples for a check of this device."""

from __future__ import annotations

import argparse
import time
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from files import read_input
from model import ANSWER, CLASSES, INPUTS, RESULTS, STORED, Model


def class_name(label: float) -> str:
    return str(CLASSES[int(label)]) if 0 <= label < len(CLASSES) else f"#{int(label)}"


def answer_lines(results: list[Any]) -> list[str]:
    answer = results[0]
    if ANSWER == "text":
        return [str(answer.item())]
    if ANSWER == "boxes":
        return ["{} {:.2f}: ({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(class_name(r[5]), r[4], *r) for r in answer]
    if ANSWER == "cloud_boxes":
        form = "{} {:.2f}: at ({:.1f}, {:.1f}, {:.1f}), {:.1f} x {:.1f} x {:.1f} m, heading {:.2f}"
        return [form.format(class_name(row[-1]), row[-2], *row) for row in answer]
    if ANSWER == "mask":
        labels, counts = np.unique(answer, return_counts=True)
        return [f"{class_name(labels[at])} {counts[at] / answer.size:.1%}" for at in np.argsort(-counts, kind="stable")]
    if ANSWER == "classes" and answer.dtype.kind != "f":
        return [class_name(answer.flat[0])]
    if ANSWER == "label_set":
        logits = (answer[0] if answer.ndim > 1 else answer).ravel().astype(np.float64)
        present = [label for label in np.argsort(-logits, kind="stable") if logits[label] > 0]
        lines = [f"{class_name(label)} ({1 / (1 + np.exp(-logits[label])):.4g})" for label in present]
        return lines or ["no class above 0.5"]
    if ANSWER == "classes":
        scores = (answer[0] if answer.ndim > 1 else answer).ravel()
        return [f"{class_name(label)} ({scores[label]:.4g})" for label in np.argsort(-scores, kind="stable")[:5]]
    return [f"{RESULTS[at]}: {list(each.shape)} = {each.ravel()[:5].tolist()}" for at, each in enumerate(results)]


def run(model: Model, inputs: list[str], out: Path | None) -> None:
    for number, start in enumerate(range(0, len(inputs), len(INPUTS))):
        results = model.run(*(read_input(inputs[start + at], port) for at, port in enumerate(INPUTS)))
        print(inputs[start], *answer_lines(results), sep="\n  ")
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
