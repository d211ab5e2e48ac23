"""The backbones that can be rebuilt from a checkpoint, as data. The widths come from the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxport.formats.sparse import Grid, Window
from onnxport.options.lidar import Order

EPSILON = 1e-3
FIRST_WEIGHT = "conv_input.0.weight"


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
        """One for each strided convolution."""
        left = iter(paddings)
        units = [replace(unit, window=unit.window and replace(unit.window, padding=next(left))) for unit in self.units]
        return replace(self, units=tuple(units))


def _plain(*names: str, window: Window | None = None) -> tuple[Unit, ...]:
    return tuple(Unit(f"{name}.0", f"{name}.1", window) for name in names)


def _blocks(*names: str) -> tuple[Unit, ...]:
    return tuple(Unit(f"{name}.conv{i}", f"{name}.bn{i}", ends_block=i == 2) for name in names for i in (1, 2))


_HALVE = Window((3, 3, 3), (2, 2, 2), (1, 1, 1))
_DOWN = {2: _HALVE, 3: _HALVE, 4: replace(_HALVE, padding=(0, 1, 1))}
"""The convolution that leads into each stage."""
_HALVE_HEIGHT = Window((3, 1, 1), (2, 1, 1))
PADDINGS = tuple(window.padding for window in (*_DOWN.values(), _HALVE_HEIGHT))
"""Of the strided convolutions in z, y, x, unless a config says otherwise."""
_INPUT, _OUTPUT = _plain("conv_input"), _plain("conv_out", window=_HALVE_HEIGHT)
_LAYER = "encoder_layers.encoder_layer"


def _second(stage: str) -> tuple[Unit, ...]:
    units = _INPUT + _plain(f"{stage}1.0")
    for i, down in _DOWN.items():
        units += _plain(f"{stage}{i}.0", window=down) + _plain(f"{stage}{i}.1", f"{stage}{i}.2")
    return units + _OUTPUT


def _residual(stage: str, down: str, blocks: tuple[int, int], output: tuple[Unit, ...] = _OUTPUT) -> tuple[Unit, ...]:
    """`down` names the convolution into stage `i`, which follows stage `before`."""
    units = _INPUT + _blocks(f"{stage}1.0", f"{stage}1.1")
    for i, window in _DOWN.items():
        units += _plain(down.format(i=i, before=i - 1), window=window) + _blocks(*(f"{stage}{i}.{j}" for j in blocks))
    return units + output


_ENCODER = _residual(_LAYER, _LAYER + "{before}.2", (0, 1))
_ENCODER_XYZ = tuple(replace(unit, window=unit.window and unit.window.reversed()) for unit in _ENCODER)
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
