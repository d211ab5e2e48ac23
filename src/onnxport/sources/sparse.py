"""What every source of a sparse network shares: its options, the voxel grid, its ports and its passes."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from onnxport.core.job import Job
from onnxport.core.model import Model, ModelKind
from onnxport.core.running import Reference, Runner
from onnxport.core.source import ImportedModel
from onnxport.data.points import POINTS, PointsReader
from onnxport.errors import OnnxportError
from onnxport.formats.sparse import COORDS, FEATURES, Grid, Network, coords_of, to_graph
from onnxport.options.lidar import Order, SparseOptions, VoxelOptions
from onnxport.passes.sparse import FUSE, reorder_coordinates
from onnxport.processing.points import Pillarize, Voxelize
from onnxport.program.ports import Dimension, Input, Output
from onnxport.tasks.choice import only_task

_SETTINGS = ("range", "voxel_size", "max_points", "max_voxels")
PRESETS: dict[str, dict[str, Any]] = {
    "kitti": {
        "range": (0, -40, -3, 70.4, 40, 1),
        "voxel_size": (0.05, 0.05, 0.1),
        "max_points": 5,
        "max_voxels": 40_000,
    },
    "nuscenes": {
        "range": (-54, -54, -5, 54, 54, 3),
        "voxel_size": (0.075, 0.075, 0.2),
        "max_points": 10,
        "max_voxels": 160_000,
    },
    "waymo": {
        "range": (-75.2, -75.2, -2, 75.2, 75.2, 4),
        "voxel_size": (0.1, 0.1, 0.15),
        "max_points": 5,
        "max_voxels": 150_000,
    },
}
USUAL_LIMITS = {"max_points": 10, "max_voxels": 160_000}
SAY_GRID = f"Give --preset {', '.join(PRESETS)}, or --point-range and --voxel-size from the training config."


def choose_voxels(
    name: str,
    options: SparseOptions,
    job: Job,
    channels: int,
    grid: Grid | None = None,
    known: Mapping[str, Any] | None = None,
) -> Voxelize:
    """Return the step that turns points with `channels` columns into voxels. `name` is the source's, for messages.

    The options win over `known`, which the source has on record. Without either, the preset that has the source's
    `grid` is assumed.
    """
    given = {key.replace("point_range", "range"): value for key, value in options.select(VoxelOptions).given().items()}
    settings = {**(PRESETS[options.preset] if options.preset else known or {}), **given}
    if grid and not {"range", "voxel_size"} & settings.keys():
        for preset, values in PRESETS.items():
            usual = network_grid(Voxelize(**values, channels=channels))
            if grid in (usual, usual[::-1]):
                job.doubt_processing(
                    f"The {preset} preset is assumed, as it has the model's grid, but other ranges and voxel sizes "
                    f"have that grid too. Give --preset {preset}, or --point-range and --voxel-size from the "
                    "training config."
                )
                settings = values | settings
    if not {"range", "voxel_size"} <= settings.keys():
        raise OnnxportError(f"{name} does not say how its points become voxels.", SAY_GRID)
    for key in sorted(USUAL_LIMITS.keys() - settings.keys()):
        job.warn(f"{options.flag(key)} is assumed to be {USUAL_LIMITS[key]:,}.")
    try:
        return Voxelize.model_validate(USUAL_LIMITS | settings | {"channels": channels})
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise OnnxportError(f"The voxel grid for {name} is impossible: {cause}.", SAY_GRID) from None


def network_grid(step: Voxelize) -> Grid:
    """Return the network's grid. All the frameworks give it one more layer of cells than the voxels have."""
    grid = (step.grid[0] + 1, *step.grid[1:])
    return grid if step.order == "zyx" else grid[::-1]


def fitted(step: Voxelize, grid: Grid, name: str, orders: tuple[Order, ...]) -> Voxelize:
    """Return the step in the first of `orders` in which its voxels fill the source's `grid`. Raises if none does."""
    for order in orders:
        height, *plane = grid if order == "zyx" else grid[::-1]
        if tuple(plane) == step.grid[1:] and height - step.grid[0] in (0, 1):
            return step.model_copy(update={"order": order})
    raise OnnxportError(f"{name} has the grid {list(grid)}, and the voxels have {list(step.grid)} (z, y, x).", SAY_GRID)


def load_sparse(
    network: Network,
    step: Voxelize,
    reference: Runner,
    options: SparseOptions,
    job: Job,
    files: list[Path],
    metadata: Mapping[str, str],
) -> ImportedModel:
    """Set up a sparse network with its reference and passes. `reference` takes the features and the coordinates."""
    model = sparse_model(network, step, options, job, metadata)
    task = only_task("tensors", options)
    interface = model.interface()
    samples = cache(PointsReader(interface.inputs, job).samples)
    references = [Reference(samples, reference.through(interface), interface=interface)]
    return ImportedModel(model, task, references, files, [FUSE, reorder_coordinates(options.coordinate_order)])


def cloud_input(name: str, shape: list[Dimension], dtype: str, step: Voxelize | Pillarize, job: Job) -> Input:
    """Return an input that `step` makes from a point cloud."""
    if (columns := job.data.point_columns) and columns < step.width:
        raise OnnxportError(
            f"--point-columns is {columns}, and the model takes points with {step.width} columns.",
            "Give frames of the data set that the model was trained on.",
        )
    return Input(
        name=name, shape=shape, dtype=dtype, kind="points", source_name=POINTS, preprocess=[step], point_columns=columns
    )


def sparse_model(
    network: Network, step: Voxelize, options: SparseOptions, job: Job, metadata: Mapping[str, str]
) -> Model:
    """Wrap a sparse network as a model whose inputs `step` makes from a point cloud."""
    inputs = [
        cloud_input(FEATURES, ["N", step.channels], "float32", step, job),
        cloud_input(COORDS, ["N", 4], "int32", step.model_copy(update={"take": "coords"}), job),
    ]
    outputs = []
    for name in network.outputs:
        outputs.append(Output(name=name))
        if network.has_own_coords(name):
            outputs.append(Output(name=coords_of(name), shape=[f"{name}_sites", 4], dtype="int32"))
    described = {
        "dataset": options.preset or metadata.get("dataset", "custom"),
        "voxelize": step.model_dump_json(include={*_SETTINGS, "columns"}),
    }
    return Model.of(to_graph(network, {**metadata, **described}), inputs, outputs, ModelKind.SPARSE)


def describe_network(network: Network) -> dict[str, Any]:
    return {
        "input_channels": network.channels,
        "coordinate_order": network.order,
        "parameters": sum(weight.size for layer in network.layers for weight in layer.weights),
        "operators": dict(Counter(layer.op for layer in network.layers).most_common()),
        "convolutions": [
            {
                "layer": layer.name,
                "kind": layer.kind,
                "channels": f"{layer.weights[0].shape[-1]} to {len(layer.weights[0])}",
                **{key: "x".join(map(str, getattr(layer.window, key))) for key in ("kernel", "stride", "padding")},
            }
            for layer in network.convolutions()
        ],
    }
