"""How each framework calls its backbone, and what comes back."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from spconv.pytorch import SparseConvTensor

from onnxport.errors import OnnxportError
from onnxport.formats.sparse import COORDS, FEATURES, Grid

Style = Literal["sparse tensor", "dict", "arguments", "arguments and grid"]
OPENPCDET_OUTPUT = "encoded_spconv_tensor"


def likely_styles(module: Any) -> list[Style]:
    parameters = inspect.signature(module.forward).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    required = [each for each in positional if each.default is each.empty]
    if len(required) <= 1:
        says_dict = any("dict" in str(each).lower() for each in required)
        return ["dict", "sparse tensor"] if says_dict else ["sparse tensor", "dict"]
    if len(required) > 4:
        raise OnnxportError(
            f"{type(module).__name__}.forward takes {', '.join(each.name for each in required)}.",
            "Wrap it in a module whose forward takes (features, coords, batch_size), or a SparseConvTensor.",
        )
    return ["arguments and grid" if len(required) == 4 else "arguments"]


def stated_grid(module: Any) -> Grid | None:
    shapes = (getattr(part, name, None) for part in module.modules() for name in ("sparse_shape", "spatial_shape"))
    return next((tuple(map(int, shape)) for shape in shapes if shape is not None and np.shape(shape) == (3,)), None)


@dataclass(frozen=True)
class Call:
    module: Any
    style: Style
    grid: Grid
    """For the styles in which the caller gives it."""

    def __call__(self, features: Any, coords: Any) -> dict[str, Any]:
        """Tensors and sparse tensors, under the names that the written file gives them."""
        if self.style == "sparse tensor":
            result = self.module(SparseConvTensor(features, coords, list(self.grid), 1))
        elif self.style == "dict":
            result = _from_batch(self.module({FEATURES: features, COORDS: coords, "batch_size": 1}))
        elif self.style == "arguments":
            takes = len(inspect.signature(self.module.forward).parameters)
            result = self.module(*(features, coords, 1)[:takes])
        else:  # det3d takes x, y, z, adds the extra layer itself, and also returns its stages for a second stage.
            result = self.module(features, coords, 1, np.array(self.grid[::-1]) - [0, 0, 1])
            result = result[0] if isinstance(result, tuple) and isinstance(result[-1], Mapping) else result
        outputs = dict(_leaves(result, ""))
        if "" in outputs:
            return {"bev" if getattr(outputs[""], "ndim", 2) > 2 else "features": outputs[""]}
        return outputs


def _from_batch(batch: Any) -> Any:
    """OpenPCDet hands the whole batch on. The next module reads the map, or makes it of the last sparse tensor."""
    if not isinstance(batch, Mapping):
        return batch
    points = {key: batch[key] for key in ("point_features",) if key in batch}
    if "spatial_features" in batch:
        return {"bev": batch["spatial_features"], **points}
    if OPENPCDET_OUTPUT in batch:
        return {OPENPCDET_OUTPUT: batch[OPENPCDET_OUTPUT], **points}
    return {key: value for key, value in batch.items() if key not in (FEATURES, COORDS)}


def _leaves(result: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(result, torch.Tensor | SparseConvTensor):
        yield name, result
    elif isinstance(result, Mapping):
        for key, value in result.items():
            yield from _leaves(value, f"{name}_{key}" if name else str(key))
    elif isinstance(result, list | tuple):
        for index, value in enumerate(result):
            yield from _leaves(value, f"{name or 'output'}_{index}")
