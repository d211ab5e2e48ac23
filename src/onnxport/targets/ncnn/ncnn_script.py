"""Runs in ncnn's environment, as a worker that converts."""

import ctypes
import re
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_NETWORK = runpy.run_path(str(Path(__file__).with_name("ncnn_network.py")))


def convert(onnx: str, param: str, half: bool) -> dict[str, Any]:
    """Run pnnx. Returns the batch axis of each input and output, and what pnnx said that it left out."""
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
        "batch_axes": {name: None if int(axis) == _NETWORK["NO_BATCH"] else int(axis) for name, axis in axes},
        "complaints": list(dict.fromkeys(complaints)),
    }


def layer_sizes(param: str) -> list[int]:
    """Return how many bytes of the .bin belong to each layer. Only ncnn's layers know, so each is loaded alone."""
    ncnn = _NETWORK["ncnn"]
    address_of = ctypes.pythonapi.PyCapsule_GetPointer
    address_of.restype, address_of.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    magic, _, *lines = Path(param).read_text().splitlines()
    sizes = []
    with Path(param).with_suffix(".bin").open("rb") as weights:

        class Reader(ncnn.DataReader):  # type: ignore[name-defined,misc]
            def read(self, buffer: object, size: int) -> int:
                return weights.readinto((ctypes.c_char * size).from_address(address_of(buffer, None)))

        for line in lines:
            _, name, reads, writes, *blobs = line.split()
            inputs = f"Input inputs 0 {reads} {' '.join(blobs[: int(reads)])}"
            net, start = ncnn.Net(), weights.tell()
            alone = f"{magic}\n2 {int(reads) + int(writes)}\n{inputs}\n{line}\n"
            if net.load_param_mem(alone) or net.load_model(Reader()):
                raise RuntimeError(f"ncnn refused the layer {name}. The lines above hold the cause that it gives.")
            sizes.append(weights.tell() - start)
    return sizes


def mat_shapes(param: str, feeds: dict[str, Any], outputs: list[str], settings: dict[str, Any]) -> dict[str, list[int]]:
    """Run the model once, and return the shape of each input and output without its batch axis."""
    network = _NETWORK["Network"](Path(param), list(feeds), outputs, **settings)
    axes, arrays = settings["batch_axes"], feeds | network.extract(feeds)
    shapes = {name: [n for axis, n in enumerate(array.shape) if axis != axes[name]] for name, array in arrays.items()}
    return {name: shape or [1] for name, shape in shapes.items()}  # A scalar is a Mat of one value.
