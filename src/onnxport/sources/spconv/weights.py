"""`--checkpoint` for a sparse module: its part of a whole detector's weights, from any version of spconv."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from spconv.pytorch.conv import SparseConvolution

from onnxport.formats.checkpoint import StoredTensor, read_checkpoint, state_dict_of
from onnxport.formats.sparse.network import LAYOUTS, shape_under
from onnxport.sources.lidar.weights import Weights, under
from onnxport.sources.pytorch.modules import load_weights


def load_checkpoint(module: Any, path: Path) -> Weights:
    """Returns all that the checkpoint holds around the module's part."""
    weights, own = state_dict_of(read_checkpoint(path)), module.state_dict()
    first = next(iter(own))
    prefixes = [key.removesuffix(first) for key in weights if f".{key}".endswith(f".{first}")]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + key in weights for key in own), default="")
    whole, weights = Weights(path, weights, prefix), under(prefix, weights)

    named = ((f"{name}.weight".lstrip("."), part) for name, part in module.named_modules())
    convs = {key: part for key, part in named if isinstance(part, SparseConvolution) and key in weights}
    for layout, axes in LAYOUTS.items():
        if all(shape_under(layout, weights[key].shape) == tuple(own[key].shape) for key in convs):
            weights |= {key: _converted(weights[key], axes, conv) for key, conv in convs.items()}
            break
    load_weights(module, weights, path, "Build the module with the settings it was trained with.")
    return whole


def _converted(stored: StoredTensor, axes: tuple[int, ...], conv: Any) -> StoredTensor:
    shape = tuple(stored.shape[axis] for axis in axes)
    if conv.conv1x1:  # Every version reads this weight's memory as (in, out), so the memory must stay as it is.
        return replace(stored, shape=shape, strides=(shape[-1], 0, 0, 0, 1))
    return replace(stored, shape=shape, strides=tuple(stored.strides[axis] for axis in axes))
