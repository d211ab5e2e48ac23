"""Finding a sparse backbone in a checkpoint, and rebuilding it.

The architectures that can be rebuilt are data. Their widths come from the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from onnxport.errors import OnnxportError, RunError
from onnxport.formats.checkpoint import StoredTensor
from onnxport.formats.sparse import FEATURES, Grid, Network, Window, convolution
from onnxport.formats.sparse.network import LAYOUTS, shape_under
from onnxport.options.lidar import Order
from onnxport.processing import Array
from onnxport.sources.lidar.settings import CHECK_CONFIG
from onnxport.sources.lidar.weights import NORM, prefixes_of, read_finite, tensors_in, under

EPSILON = 1e-3
FIRST_WEIGHT = "conv_input.0.weight"
_USE_FACTORY = "For any other backbone, export the module itself: file.py:factory --checkpoint FILE."


@dataclass(frozen=True)
class Unit:
    """A convolution, BatchNorm and ReLU. With no window it is submanifold and 3x3x3."""

    conv: str
    norm: str
    window: Window | None = None
    ends_block: bool = False
    """The input of the unit before is added ahead of the ReLU."""

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.window.kernel if self.window else (3, 3, 3)


@dataclass(frozen=True)
class Architecture:
    name: str
    framework: str
    units: tuple[Unit, ...]
    order: Order = "zyx"

    def with_paddings(self, paddings: Sequence[Grid]) -> Self:
        """Return a copy with these paddings, one for each strided convolution."""
        left = iter(paddings)
        units = [
            replace(unit, window=replace(unit.window, padding=next(left))) if unit.window else unit
            for unit in self.units
        ]
        return replace(self, units=tuple(units))


@dataclass(frozen=True)
class SparseSetup:
    """What a config says of a sparse backbone, and its weights do not."""

    key: str | None = None
    """The backbone's name in the detector."""
    architecture: str | None = None
    paddings: Sequence[Grid] | None = None
    """The paddings of the strided convolutions, in order."""
    epsilon: float = EPSILON
    block_biases: bool | None = None
    grid: Grid | None = None


def _plain(*names: str, window: Window | None = None) -> tuple[Unit, ...]:
    return tuple(Unit(f"{name}.0", f"{name}.1", window) for name in names)


def _blocks(*names: str) -> tuple[Unit, ...]:
    return tuple(Unit(f"{name}.conv{i}", f"{name}.bn{i}", ends_block=i == 2) for name in names for i in (1, 2))


_HALVE = Window((3, 3, 3), (2, 2, 2), (1, 1, 1))
_DOWN = {2: _HALVE, 3: _HALVE, 4: replace(_HALVE, padding=(0, 1, 1))}
"""The convolution that leads into each stage."""
_HALVE_HEIGHT = Window((3, 1, 1), (2, 1, 1))
PADDINGS = tuple(window.padding for window in (*_DOWN.values(), _HALVE_HEIGHT))
"""The paddings of the strided convolutions in z, y, x, unless a config says otherwise."""
_INPUT = _plain("conv_input")
_OUTPUT = _plain("conv_out", window=_HALVE_HEIGHT)
_LAYER = "encoder_layers.encoder_layer"


def _second(stage: str) -> tuple[Unit, ...]:
    """Return the units of SECOND's backbone, whose stages' names start with `stage`."""
    units = _INPUT + _plain(f"{stage}1.0")
    for i, down in _DOWN.items():
        units += _plain(f"{stage}{i}.0", window=down) + _plain(f"{stage}{i}.1", f"{stage}{i}.2")
    return units + _OUTPUT


def _residual(stage: str, down: str, blocks: tuple[int, int], output: tuple[Unit, ...] = _OUTPUT) -> tuple[Unit, ...]:
    """Return the units of a residual backbone. `blocks` are the indices of the two blocks in a stage.

    `down` is a format string that names the convolution into stage `i`, which follows stage `before`.
    """
    units = _INPUT + _blocks(f"{stage}1.0", f"{stage}1.1")
    for i, window in _DOWN.items():
        units += _plain(down.format(i=i, before=i - 1), window=window) + _blocks(*(f"{stage}{i}.{j}" for j in blocks))
    return units + output


_ENCODER = _residual(_LAYER, _LAYER + "{before}.2", (0, 1))
_ENCODER_XYZ = tuple(replace(unit, window=unit.window.reversed()) if unit.window else unit for unit in _ENCODER)
ARCHITECTURES = (
    Architecture("VoxelBackBone8x", "OpenPCDet", _second("conv")),
    Architecture("VoxelResBackBone8x", "OpenPCDet", _residual("conv", "conv{i}.0", (1, 2))),
    Architecture(
        "SpMiddleResNetFHD", "det3d", _residual("conv", "conv{i}", (3, 4), _plain("extra_conv", window=_HALVE_HEIGHT))
    ),
    Architecture("SparseEncoder (SECOND)", "mmdet3d", _second(_LAYER)),
    Architecture("SparseEncoder (residual)", "mmdet3d", _ENCODER),
    Architecture("SparseEncoder (BEVFusion)", "BEVFusion", _ENCODER_XYZ, "xyz"),
)


def backbones_in(tensors: dict[str, StoredTensor]) -> list[str]:
    """The prefixes under which a sparse backbone starts."""
    return [prefix for prefix in prefixes_of(FIRST_WEIGHT, tensors) if len(tensors[prefix + FIRST_WEIGHT].shape) == 5]


@dataclass(frozen=True)
class Backbone:
    """The weights of a sparse backbone in a checkpoint, with the architecture and the layout that they fit."""

    path: Path
    prefix: str
    tensors: dict[str, StoredTensor]
    architecture: Architecture
    layout: str
    doubts: list[str]
    """Choices that the checkpoint left open."""
    epsilon: float = EPSILON

    def configured(self, setup: SparseSetup, origin: str) -> Self:
        """Return a copy with what the config in `origin` states. Raises if that does not fit the weights."""
        name = self.architecture.name
        biases = any(key.endswith(".conv1.bias") for key in self.tensors)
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
        """Build the network as the framework runs it, with nothing fused."""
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
    """Find the sparse backbone in a checkpoint, and tell its architecture from its keys and shapes."""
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
        lacking = [f"lacks {key}" for key in sorted(needed - tensors.keys())]
        return lacking + [f"also has {key}" for key in sorted(extra)]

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
