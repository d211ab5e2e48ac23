"""Finding a sparse backbone in a checkpoint, and rebuilding it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.errors import OnnxportError, RunError
from onnxport.formats.checkpoint import Inert, StoredTensor, read_checkpoint
from onnxport.formats.sparse import FEATURES, Grid, Network, convolution
from onnxport.formats.sparse.layouts import LAYOUTS, shape_under
from onnxport.processing import Array
from onnxport.sources.lidar.architectures import ARCHITECTURES, EPSILON, FIRST_WEIGHT, Architecture, Unit

_NORM = ("weight", "bias", "running_mean", "running_var")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_USE_FACTORY = "For any other backbone, export the module itself: file.py:factory --checkpoint FILE."


def _tensors(content: Any, prefix: str, seen: set[int], depth: int = 16) -> Iterator[tuple[str, StoredTensor]]:
    """Every tensor under its dotted path, through dictionaries, lists and pickled modules."""
    if isinstance(content, StoredTensor):
        yield prefix.removesuffix("."), content
    elif isinstance(content, Mapping | list | tuple) and depth and id(content) not in seen:
        seen.add(id(content))
        if not isinstance(content, Mapping):
            content = {str(index): item for index, item in enumerate(content)}
        state = content.state if isinstance(content, Inert) and isinstance(content.state, Mapping) else {}
        for part in (content, *(state.get(name) for name in _MODULE_PARTS)):
            for key, value in part.items() if isinstance(part, Mapping) else ():
                if isinstance(key, str):
                    yield from _tensors(value, f"{prefix}{key}.", seen, depth - 1)


def backbones_in(path: Path) -> dict[str, dict[str, StoredTensor]]:
    """The tensors under each prefix that starts like a sparse backbone. Moving averages come last."""
    tensors = dict(_tensors(read_checkpoint(path), "", set()))
    firsts = [
        key for key, tensor in tensors.items() if f".{key}".endswith(f".{FIRST_WEIGHT}") and len(tensor.shape) == 5
    ]
    return {
        prefix: {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        for prefix in sorted((key.removesuffix(FIRST_WEIGHT) for key in firsts), key=lambda key: "ema" in key.lower())
    }


@dataclass(frozen=True)
class Backbone:
    path: Path
    prefix: str
    tensors: dict[str, StoredTensor]
    architecture: Architecture
    layout: str
    notes: list[str]
    """Choices that the checkpoint left open."""

    @property
    def channels(self) -> int:
        return shape_under(self.layout, self.tensors[FIRST_WEIGHT].shape)[-1]

    def network(self, grid: Grid) -> Network:
        """As the framework runs it, with nothing fused."""
        try:
            network = Network(grid, self.architecture.order, self.channels)
            x = before = FEATURES
            for unit in self.architecture.units:
                x, before = self._add_unit(network, unit, x, before), x
            network.outputs = [network.compress_height(x, "bev")]
        except RunError as error:
            raise OnnxportError(f"{self.path}: {error.message}", "Check --point-range and --voxel-size.") from None
        return network

    def _add_unit(self, network: Network, unit: Unit, x: str, before: str) -> str:
        weight = self._read(f"{unit.conv}.weight").transpose(LAYOUTS[self.layout])
        bias = self._read(f"{unit.conv}.bias") if f"{unit.conv}.bias" in self.tensors else None
        if window := unit.window:
            network.add(
                convolution(unit.conv, x, weight, bias, "strided", stride=window.stride, padding=window.padding)
            )
        else:
            network.add(convolution(unit.conv, x, weight, bias))
        statistics = tuple(self._read(f"{unit.norm}.{part}") for part in _NORM)
        x = network.new("BatchNormalization", unit.norm, unit.conv, weights=statistics, epsilon=EPSILON)
        if unit.ends_block:
            x = network.new("Add", f"{unit.conv}.add", x, before)
        return network.new("Relu", f"{unit.conv}.relu", x)

    def _read(self, key: str) -> Array:
        values = self.tensors[key].numpy().astype(np.float32)
        if not np.isfinite(values).all():
            raise OnnxportError(f"{self.path}: {key} is not finite.", "Training diverged: take an earlier checkpoint.")
        return values


def read_backbone(path: Path) -> Backbone:
    (prefix, tensors), *others = backbones_in(path).items()
    notes = [f"The backbone under {prefix!r} was taken, and not the one under {other!r}." for other, _ in others]
    weights = {key for key, tensor in tensors.items() if len(tensor.shape) == 5}

    def differences(architecture: Architecture) -> list[str]:
        units = architecture.units
        needed = {f"{unit.conv}.weight" for unit in units} | {f"{unit.norm}.{part}" for unit in units for part in _NORM}
        optional = {key for unit in units for key in (f"{unit.conv}.bias", f"{unit.norm}.num_batches_tracked")}
        # A layer that we do not know of would be left out of both sides of the comparison, which would then pass.
        extra = [key for key in tensors.keys() - needed - optional if key in weights or "." in key]
        return [f"lacks {key}" for key in sorted(needed - tensors.keys())] + [
            f"also has {key}" for key in sorted(extra)
        ]

    nearest = min(ARCHITECTURES, key=lambda architecture: len(differences(architecture)))
    if found := differences(nearest):
        more = f" ({len(found)} differences in all)" if len(found) > 1 else ""
        raise OnnxportError(
            f"{path} holds no backbone that onnxport knows. The nearest is {nearest.name}, but it {found[0]}{more}.",
            _USE_FACTORY,
        )
    fits = [
        (architecture, layout)
        for architecture in ARCHITECTURES
        for layout in LAYOUTS
        if not differences(architecture) and _has_shapes(tensors, architecture, layout)
    ]
    if not fits:
        raise OnnxportError(f"{path} has the keys of {nearest.name}, but not its kernels or widths.", _USE_FACTORY)
    if len(fits) > 1:
        notes.append(f"The weights fit more than one layout, and {fits[0][1]} was taken.")
    return Backbone(path, prefix, tensors, *fits[0], notes)


def _has_shapes(tensors: dict[str, StoredTensor], architecture: Architecture, layout: str) -> bool:
    width = shape_under(layout, tensors[FIRST_WEIGHT].shape)[-1]
    for unit in architecture.units:
        outputs = tensors[f"{unit.norm}.weight"].shape
        shape = shape_under(layout, tensors[f"{unit.conv}.weight"].shape)
        if shape != (*outputs, *unit.kernel, width) or not all(0 < size <= 4096 for size in shape):
            return False
        width = shape[0]
    return True
