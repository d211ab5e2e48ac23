"""What the frameworks' detectors have in common: how points are encoded, the neck, and the forms of a head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from onnxport.processing.lidar_boxes import DecodeAnchors, DecodeCentres, RotatedNms
from onnxport.processing.points import GridStep, Pillarize
from onnxport.sources.lidar.backbones import SparseSetup
from onnxport.sources.lidar.layers import DenseNetwork, Layer, Norm
from onnxport.sources.lidar.settings import Section
from onnxport.sources.lidar.weights import Weights

MAP = "bev"
PILLAR_FEATURES = "pillar_features"
ENCODED_PILLARS = "encoded_pillars"
ANCHOR_OUTPUTS = ("cls_preds", "box_preds", "dir_cls_preds")
CENTRE_OUTPUTS = {"reg": 2, "height": 1, "dim": 3, "rot": 2, "vel": 2}
"""With `hm` last, these are the names and the order that NVIDIA's CUDA-CenterPoint binds. `rot` is sine, cosine."""


@dataclass(frozen=True)
class Head:
    """What a config says of a detector's head: its postprocessing steps and its classes."""

    decode: DecodeAnchors | DecodeCentres
    nms: RotatedNms
    classes: list[str] | None
    class_count: int


@dataclass(frozen=True)
class Framework:
    """How one framework's config is read."""

    name: str
    voxels: Callable[[Section], dict[str, Any]]
    """The fields of a `GridStep` that it states."""
    sparse_setup: Callable[[Section], SparseSetup]
    detectors: "Detectors | None" = None
    """None where only its backbones are known."""


@dataclass(frozen=True)
class Detectors:
    """How one framework's whole detectors are read from its config."""

    uses_pillars: Callable[[Section], bool]
    """Whether the encoder takes pillars, and not voxels. It also raises for the parts that are not supported."""
    pillar_encoder: Callable[[Section, GridStep, Weights], tuple[Pillarize, DenseNetwork]]
    neck_and_head: Callable[[Section, GridStep, DenseNetwork], Head]
    unknown_settings: Callable[[Section], list[str]]
    """Lists the settings that nothing has read, or raises for them. It is called last."""
    caveat: str = ""


def pillar_network(
    step: Pillarize, weights: Weights, key: str, widths: Sequence[int], epsilon: float | None
) -> DenseNetwork:
    """Build the encoder of pillars, with a linear layer for each of `widths`. `epsilon` is None without BatchNorm.

    Each layer but the last hands on its points together with their maximum.
    """
    x = PILLAR_FEATURES
    network = DenseNetwork(weights, x, (step.feature_count, step.max_voxels, step.max_points))
    for index, width in enumerate(widths):
        x = network.linear(f"{key}.{index}.linear", x, width, Norm(f"{key}.{index}.norm", epsilon) if epsilon else None)
        if index == len(widths) - 1:
            x = network.add(Layer("max of a row", ENCODED_PILLARS, (x,)))
        else:
            x = network.add(Layer("append the max", f"{key}.{index}", (x,)))
    network.outputs = [x]
    return network


def halved(widths: Sequence[int]) -> list[int]:
    """Return the widths of the linear layers. A PFN layer's stated width includes the maximum that it appends."""
    return [*(width // 2 for width in widths[:-1]), widths[-1]]


def cell_centres(low: Sequence[float], size: Sequence[float]) -> dict[str, Any]:
    """Return the settings of `Pillarize` that place the centres of the cells, from the grid's corner and cell size."""
    return {"first_centre": [low[axis] + size[axis] / 2 for axis in range(3)], "centre_step": size}


def levels(
    network: DenseNetwork, key: str, first: int, blocks: Sequence[tuple[int, int, int]], epsilon: float, *, bias: bool
) -> list[str]:
    """Add SECOND's 2-D backbone, and return the output of each level.

    A block is its number of further layers, its stride and its width. In its keys, the layers count from `first`.
    """
    x, results = network.input, []
    for level, (layers, stride, width) in enumerate(blocks):
        for index in range(layers + 1):
            conv, norm = (f"{key}.{level}.{first + 3 * index + offset}" for offset in (0, 1))
            x = network.convolution(conv, x, width, Norm(norm, epsilon), stride=1 if index else stride, bias=bias)
        results.append(x)
    return results


def joined_levels(
    network: DenseNetwork, key: str, levels: Sequence[tuple[str, float, int]], epsilon: float, *, conv_at_1: bool
) -> str:
    """Bring each level to the head's resolution, and concatenate them.

    A level is its tensor, its stride and its width. A stride below 1 shrinks it. With `conv_at_1`, a stride of 1 is a
    convolution and not a deconvolution.
    """
    resampled = []
    for index, (x, stride, width) in enumerate(levels):
        name, norm = f"{key}.deblocks.{index}.0", Norm(f"{key}.deblocks.{index}.1", epsilon)
        if stride > 1 or (stride == 1 and not conv_at_1):
            resampled.append(network.deconvolution(name, x, width, norm, round(stride)))
        else:
            resampled.append(network.downsampling(name, x, width, norm, round(1 / stride)))
    return network.concat(key, resampled)


def side_by_side(section: Section, **lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Zip settings that go together, entry by entry. Raises if their lengths differ."""
    first = next(iter(lists))
    for key, values in lists.items():
        if len(values) != len(lists[first]):
            raise section.error(key, f"has {len(values)} entries, and {first} has {len(lists[first])}")
    return list(zip(*lists.values(), strict=True))


def anchor_grid(
    limits: Sequence[float], plane: Sequence[int], at: Literal["centres", "corners", "ends"]
) -> tuple[list[float], list[float]]:
    """Return x and y of the first anchor, and their steps.

    Anchors lie `at` the centres or the corners of the cells. At the `ends`, the first and the last lie on the range's
    edges.
    """
    cells = [max(size - 1 if at == "ends" else size, 1) for size in plane[::-1]]
    steps = [(limits[axis + 3] - limits[axis]) / cells[axis] for axis in (0, 1)]
    offset = 0.5 if at == "centres" else 0.0
    return [limits[axis] + steps[axis] * offset for axis in (0, 1)], steps


def require_stride(section: Section, key: str, stride: int, grid: GridStep, plane: Sequence[int]) -> None:
    """Raise unless the grid at this stride has the height and width `plane` that the neck gives."""
    cells = [size // stride for size in grid.grid[1:]]
    if cells != list(plane):
        raise section.error(key, f"is {stride}, which gives a map of {cells}, and the neck gives {list(plane)}")
