"""Calling a sparse backbone: on a CPU, with the arguments that its framework passes."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import torch
from spconv.core import ConvAlgo
from spconv.pytorch import SparseConvTensor
from spconv.pytorch.conv import SparseConvolution

from onnxport.errors import OnnxportError
from onnxport.formats.sparse import COORDS, FEATURES, Grid

Convolve = Callable[[Any, Any], Any]
_FORWARD = SparseConvolution.forward
Style = Literal["sparse tensor", "dict", "arguments", "arguments and grid"]
OPENPCDET_OUTPUT = "encoded_spconv_tensor"


def convolve(conv: Any, x: Any) -> Any:
    """Run the convolution without its fused activation.

    On a CPU, spconv refuses that, and adds a bias only in training mode.
    """
    with patch.multiple(conv, training=True, algo=ConvAlgo.Native, act_type=type(conv.act_type).None_):
        return _FORWARD(conv, x)


@contextmanager
def on_cpu(run_convolution: Convolve = convolve) -> Iterator[None]:
    """Make spconv give right answers on a CPU for the time of the block. `run_convolution` runs each convolution.

    It uses one thread, since spconv's scatter-add shares its row pointers between threads and loses sums.
    """

    def forward(conv: Any, input: Any, add_input: Any = None) -> Any:
        result = run_convolution(conv, input)
        features = result.features if add_input is None else result.features + add_input.features
        match conv.act_type.name:
            case "ReLU":
                features = torch.relu(features)
            case "Sigmoid":
                features = torch.sigmoid(features)
            case "LeakyReLU":
                features = torch.nn.functional.leaky_relu(features, conv.act_alpha)
        return result.replace_feature(features)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad(), warnings.catch_warnings(), patch.object(SparseConvolution, "forward", forward):
            warnings.simplefilter("ignore")  # spconv indexes in a way that torch has deprecated.
            yield
    finally:
        torch.set_num_threads(threads)


def likely_styles(module: Any) -> list[Style]:
    """Guess from the signature of `forward` how the module is called. The most likely style comes first."""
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
    """Return the grid that the module or one of its parts holds as an attribute, if any."""
    shapes = (getattr(part, name, None) for part in module.modules() for name in ("sparse_shape", "spatial_shape"))
    return next((tuple(map(int, shape)) for shape in shapes if shape is not None and np.shape(shape) == (3,)), None)


@dataclass(frozen=True)
class Call:
    """Calls a module in one style."""

    module: Any
    style: Style
    grid: Grid
    """It is used only by the styles in which the caller gives the grid."""

    def __call__(self, features: Any, coords: Any) -> dict[str, Any]:
        """Return the module's tensors and sparse tensors, under the names that the written file gives them."""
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
    """Pick the outputs from the dict that an OpenPCDet module returns.

    OpenPCDet hands the whole batch on. The next module reads the map, or makes it of the last sparse tensor.
    """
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
