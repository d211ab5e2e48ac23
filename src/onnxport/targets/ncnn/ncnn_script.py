"""Runs in ncnn's environment, as a worker."""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ncnn

_NO_BATCH = 233
_loaded = SimpleNamespace()


def convert(onnx: str, param: str, half: bool) -> dict[str, Any]:
    """Returns the batch axis of each input and output, and what pnnx said that it left out."""
    spec = find_spec("pnnx")  # Importing it would import torch.
    assert spec is not None
    source = Path(onnx)
    command = [str(Path(str(spec.origin)).with_name("pnnx")), source.name, f"fp16={int(half)}"]
    done = subprocess.run(
        command, cwd=source.parent, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
    )
    print(done.stdout, done.stderr, file=sys.stderr)
    if done.returncode:
        how = f"was killed by signal {-done.returncode}" if done.returncode < 0 else f"exited with {done.returncode}"
        raise RuntimeError(f"pnnx {how} after printing: {done.stderr.strip().splitlines()[-1]}")
    shutil.move(source.with_suffix(".ncnn.param"), param)
    shutil.move(source.with_suffix(".ncnn.bin"), Path(param).with_suffix(".bin"))
    # The .param does not say which axis pnnx took for the batch. Only the example that it writes does.
    example = source.with_name(f"{source.stem}_ncnn.py").read_text()
    axes = re.findall(r"\b((?:in|out)\d+)\.numpy\(.*batch_index=(\d+)", example)
    complaints = re.findall(r"^(?:.*not supported.*|unsupported .*)$", done.stderr, re.MULTILINE)
    return {
        "batch_axes": {name: None if int(axis) == _NO_BATCH else int(axis) for name, axis in axes},
        "complaints": list(dict.fromkeys(complaints)),
    }


def load(path: str, batch_axes: dict[str, int | None], shapes: dict[str, list[int]], half: bool) -> None:
    net = ncnn.Net()
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = half
    if net.load_param(path) or net.load_model(str(Path(path).with_suffix(".bin"))):
        raise RuntimeError
    _loaded.net, _loaded.shapes = net, shapes
    _loaded.axes = {name: _NO_BATCH if axis is None else axis for name, axis in batch_axes.items()}


def mat_shapes(inputs: dict[str, Any], outputs: list[str]) -> dict[str, list[int]]:
    """Without the batch axis, from the outermost: c, d, h, w."""
    shapes = {}
    for name, array in (inputs | _extract(inputs, outputs)).items():
        shapes[name] = [size for axis, size in enumerate(array.shape) if axis != _loaded.axes[name]]
    return shapes


def run(inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    return [_as_declared(name, array) for name, array in _extract(inputs, outputs).items()]


def _extract(inputs: dict[str, Any], outputs: list[str]) -> dict[str, Any]:
    with _loaded.net.create_extractor() as extractor:
        for name, array in inputs.items():
            # ncnn checks no sizes, and a Mat does not own the array's memory.
            if list(array.shape) != _loaded.shapes[name]:
                raise ValueError(f"{name} has the shape {list(array.shape)} instead of {_loaded.shapes[name]}")
            if extractor.input(name, ncnn.Mat(array, batch_index=_loaded.axes[name]).clone()):
                raise RuntimeError
        results = {}
        for name in outputs:
            status, mat = extractor.extract(name)
            if status or mat.empty():
                raise RuntimeError(f"extract({name}) returned {status}" if status else f"{name} is empty")
            results[name] = mat.numpy(batch_index=_loaded.axes[name]).copy()
    return results


def _as_declared(name: str, array: Any) -> Any:
    """A Mat may lack axes of size 1, as after a global pool."""
    declared = _loaded.shapes.get(name, array.shape)
    if [size for size in declared if size != 1] != [size for size in array.shape if size != 1]:
        raise ValueError(f"{name} has the shape {list(array.shape)} instead of {declared}")
    return array.reshape(declared)
