"""Telling PyTorch's kinds of file apart, and what to do with those that hold no network. No torch is needed."""

import math
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import looks_like_checkpoint, read_checkpoint, state_dict_of
from onnxport.formats.files import head, require_content

_FACTORY = "Write a function that builds the module, and export that: onnxport export file.py:function"


def file_kind(path: Path) -> Literal["program", "torchscript", "weights", "python"] | None:
    start = head(path) if path.is_file() else b""
    if looks_like_checkpoint(path):
        return "weights"
    if not start.startswith(b"PK"):
        return "python" if start and path.suffix.lower() == ".py" else None
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return "program" if b"/data/" in start or b"/archive_format" in start else None  # Cut short.
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "program"
    return "torchscript" if "constants.pkl" in names else None


def refuse_unless_program(path: Path) -> None:
    """Raise, with the next step, for any PyTorch file but an exported program."""
    require_content(path)
    kind = file_kind(path)
    if kind == "python":
        raise OnnxportError(
            f"{path} is a Python file, and the function that builds the module is not named.",
            f"Name it after a colon: {path}:function",
        )
    if kind == "torchscript":
        raise OnnxportError(
            f"{path} is a TorchScript archive, and loading one runs the code inside it.",
            f"{_FACTORY}, where the function returns torch.jit.load({path.name!r}).",
        )
    if kind == "weights" and state_dict_of(read_checkpoint(path)):
        raise OnnxportError(f"{path} holds weights, but not the network.", f"{_FACTORY} --checkpoint {path}")
    if kind == "weights":
        raise no_weights(path)


def no_weights(path: Path) -> OnnxportError:
    return OnnxportError(
        f"{path} holds no state dict. It may be a whole pickled module, and loading one runs the code inside it.",
        "Save the weights alone, with torch.save(module.state_dict(), path), and give them with --checkpoint.",
    )


def describe_weights(path: Path) -> dict[str, Any]:
    weights = state_dict_of(read_checkpoint(path))
    if not weights:
        raise no_weights(path)
    return {
        "form": "weights without a network",
        "size": path.stat().st_size,
        "parameters": sum(math.prod(weight.shape) for weight in weights.values()),
        "tensors": dict(Counter(name.partition(".")[0] for name in weights).most_common(20)),
        "next_step": f"{_FACTORY} --checkpoint {path.name}",
    }
