"""Finding a sparse backbone in a checkpoint, and rebuilding it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from onnxport.errors import OnnxportError, RunError
from onnxport.formats.checkpoint import StoredTensor
from onnxport.formats.sparse import FEATURES, Grid, Network, convolution
from onnxport.formats.sparse.network import LAYOUTS, shape_under
from onnxport.processing import Array
from onnxport.sources.lidar.architectures import ARCHITECTURES, EPSILON, FIRST_WEIGHT, Architecture, Unit
from onnxport.sources.lidar.parts import SparseSetup
from onnxport.sources.lidar.settings import CHECK_CONFIG
from onnxport.sources.lidar.weights import NORM, prefixes_of, read_finite, tensors_in, under

_USE_FACTORY = "For any other backbone, export the module itself: file.py:factory --checkpoint FILE."


def backbones_in(tensors: dict[str, StoredTensor]) -> list[str]:
    """The prefixes under which a sparse backbone starts."""
    return [prefix for prefix in prefixes_of(FIRST_WEIGHT, tensors) if len(tensors[prefix + FIRST_WEIGHT].shape) == 5]


@dataclass(frozen=True)
class Backbone:
    path: Path
    prefix: str
    tensors: dict[str, StoredTensor]
    architecture: Architecture
    layout: str
    doubts: list[str]
    """Choices that the checkpoint left open."""
    epsilon: float = EPSILON

    def configured(self, setup: SparseSetup, origin: str) -> Self:
        """With what the config in `origin` states."""
        name, biases = self.architecture.name, any(key.endswith(".conv1.bias") for key in self.tensors)
        if setup.architecture not in (None, name):
            cause = f"its backbone is {name}, and the config names {setup.architecture}"
            raise OnnxportError(f"{self.path} does not fit {origin}: {cause}.", CHECK_CONFIG)
        if setup.block_biases not in (None, biases):
            cause = f"its residual blocks have {'' if biases else 'no '}biases, against the config's USE_BIAS"
            raise OnnxportError(f"{self.path} does not fit {origin}: {cause}.", CHECK_CONFIG)
        architecture = self.architecture.with_paddings(setup.paddings) if setup.paddings else self.architecture
        return replace(self, architecture=architecture, epsilon=setup.epsilon)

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
        statistics = tuple(self._read(f"{unit.norm}.{part}") for part in NORM)
        x = network.new("BatchNormalization", unit.norm, unit.conv, weights=statistics, epsilon=self.epsilon)
        if unit.ends_block:
            x = network.new("Add", f"{unit.conv}.add", x, before)
        return network.new("Relu", f"{unit.conv}.relu", x)

    def _read(self, key: str) -> Array:
        return read_finite(self.tensors[key], key, self.path)


def read_backbone(path: Path) -> Backbone:
    everything = tensors_in(path)
    prefix = backbones_in(everything)[0]
    tensors = under(prefix, everything)
    weights = {key for key, tensor in tensors.items() if len(tensor.shape) == 5}

    def differences(architecture: Architecture) -> list[str]:
        units = architecture.units
        needed = {f"{unit.conv}.weight" for unit in units} | {f"{unit.norm}.{part}" for unit in units for part in NORM}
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
    doubts = []
    if len(fits) > 1:
        doubts.append(f"The weights fit more than one layout, and {fits[0][1]} was taken. {_USE_FACTORY}")
    return Backbone(path, prefix, tensors, *fits[0], doubts)


def _has_shapes(tensors: dict[str, StoredTensor], architecture: Architecture, layout: str) -> bool:
    width = shape_under(layout, tensors[FIRST_WEIGHT].shape)[-1]
    for unit in architecture.units:
        outputs = tensors[f"{unit.norm}.weight"].shape
        shape = shape_under(layout, tensors[f"{unit.conv}.weight"].shape)
        if shape != (*outputs, *unit.kernel, width) or not all(0 < size <= 4096 for size in shape):
            return False
        width = shape[0]
    return True
