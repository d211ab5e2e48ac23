"""`onnxport run`: each result in a few figures, and as files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from onnxport.core.errors import OnnxportError
from onnxport.core.interface import Output
from onnxport.core.progress import log
from onnxport.core.steps import Array
from onnxport.formats.npy import write_npy
from onnxport.usage.bundle import Bundle, Result
from onnxport.usage.pictures import colours

_MOST_VALUES, _TOP = 4096, 5
Json = dict[str, Any]


def run_inputs(folder: Path, inputs: Sequence[Path], out: Path | None) -> Json:
    if out and out.exists() and not out.is_dir():
        raise OnnxportError(f"{out} is a file.", "-o takes a folder.")
    for path in inputs:
        if out and out.resolve().is_relative_to(path.resolve()):
            raise OnnxportError(f"Results in {out} would be among the inputs in {path}.", "Choose another folder.")
    results: list[Json] = []
    with Bundle(folder) as bundle:
        ports = {port.key: port for port in bundle.manifest.outputs}
        writer = _Writer(out, inputs) if out else None
        first_embeddings: dict[str, Array] = {}
        for result in bundle.run_all(*inputs):
            log.info("Running %s in %s", bundle.file, bundle.runtime, extra={"count": str(len(results) + 1)})
            summary: Json = {"input": result.name, "outputs": {}}
            if result.text is not None:
                summary["text"] = result.text
            for key, value in result.outputs.items():
                figures = summary["outputs"][key] = _figures(value)
                if result.mask is not None:
                    summary["mask"] = _shares(result.mask, ports[key])
                elif _is_embedding(value, ports[key]):
                    figures |= _embedding(value, first_embeddings.setdefault(key, value))
                elif value.ndim == 2 and value.dtype.kind == "f" and value.size > len(value):
                    figures["top"] = _top(value[0], ports[key])
            results.append(summary | {"files": writer.write(result, ports) if writer else []})
    return {"file": bundle.file, "runtime": bundle.runtime, "results": results, "warnings": bundle.warnings}


def _number(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if np.isfinite(value) else None


def _figures(value: Array) -> Json:
    figures: Json = {"dtype": value.dtype.name, "shape": list(value.shape)}
    if value.size and value.dtype.kind in "fiub":
        figures |= {"min": _number(value.min()), "max": _number(value.max())}
        if value.size <= _MOST_VALUES:
            figures["values"] = [_number(v) if isinstance(v, float) else v for v in value.ravel().tolist()]
    return figures


def _is_embedding(value: Array, port: Output) -> bool:
    """A model that keeps its L2 norm does not say what it is, but its rows have length 1."""
    if port.task or value.ndim != 2 or value.dtype.kind != "f" or value.size <= len(value):
        return port.task == "embedding" and value.size > 0
    is_distribution = value.min() >= 0 and np.allclose(value.sum(1), 1, atol=0.1)
    return bool(np.allclose(np.linalg.norm(value, axis=1), 1, atol=1e-3) and not is_distribution)


def _embedding(value: Array, first: Array) -> Json:
    ours, theirs = (np.atleast_2d(each)[0].astype(np.float64).ravel() for each in (value, first))
    figures = {"length": _number(np.linalg.norm(ours))}
    if value is not first and ours.shape == theirs.shape:
        with np.errstate(all="ignore"):
            figures["similarity_to_first"] = _number(ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs))
    return figures


def _class(label: int, port: Output) -> Json:
    names = port.classes or []
    return {"label": int(label), "name": names[label] if label < len(names) else None}


def _top(scores: Array, port: Output) -> list[Json]:
    return [_class(i, port) | {"score": _number(scores[i])} for i in np.argsort(-scores, kind="stable")[:_TOP]]


def _shares(mask: Array, port: Output) -> Json:
    counts = np.bincount(mask.ravel())
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    return {"shape": list(mask.shape), "classes": [_class(i, port) | {"share": counts[i] / mask.size} for i in order]}


class _Writer:
    """Names each file after its input and its output. No two get one name, and none gets that of an input."""

    def __init__(self, folder: Path, inputs: Sequence[Path]) -> None:
        self._folder = folder
        self._taken = {str(path.resolve()).casefold() for path in inputs}

    def write(self, result: Result, ports: dict[str, Output]) -> list[str]:
        self._folder.mkdir(parents=True, exist_ok=True)
        stem = re.sub(r"\.\w+(?=\[\d+]$|$)", "", result.name)
        written = []

        def path(part: str, suffix: str) -> Path:
            name, number = ".".join(re.sub(r"[^\w.+-]+", "_", text).strip("._")[:100] for text in (stem, part)), 1
            file = self._folder / f"{name}{suffix}"
            while (key := str(file.resolve()).casefold()) in self._taken:
                file = self._folder / f"{name}.{(number := number + 1)}{suffix}"
            self._taken.add(key)
            written.append(os.fspath(file))
            return file

        for key, value in result.outputs.items():
            write_npy(path(key, ".npy"), value.astype(str) if value.dtype == object else value)
        if result.text is not None:
            path("transcript", ".txt").write_text(result.text + "\n", encoding="utf-8")
        if result.mask is not None:
            _mask_image(result.mask, ports[next(iter(result.outputs))]).save(path("mask", ".png"))
        if result.picture is not None:
            Image.fromarray(result.picture).save(path("map" if result.mask is None else "overlay", ".png"))
        return written


def _mask_image(mask: Array, port: Output) -> Image.Image:
    """Its values are the labels, and its palette makes them visible."""
    if mask.max() > 255:
        return Image.fromarray(mask.astype(np.uint16))
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(colours(port.palette, 256).tobytes())
    return image
