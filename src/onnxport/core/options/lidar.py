"""Options for LiDAR networks."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from onnxport.core.options.declare import AnyCase, Flag, Numbers, OptionGroup

Order = Literal["zyx", "xyz"]
"""The order of the coordinate columns that follow the batch index."""
VOXEL_OPTIONS = frozenset({"preset", "point_range", "voxel_size", "max_points", "max_voxels"})


def _box(values: list[float] | None) -> list[float] | None:
    if values is not None and (len(values) != 6 or any(values[i] >= values[i + 3] for i in range(3))):
        raise ValueError("give six numbers: the lowest x, y and z, then the highest")
    return values


def _cell(values: list[float] | None) -> list[float] | None:
    if values is not None and (len(values) != 3 or min(values) <= 0):
        raise ValueError("give three numbers above zero")
    return values


class LidarOptions(OptionGroup):
    """LiDAR"""

    preset: Annotated[
        Literal["kitti", "nuscenes", "waymo"] | None,
        AnyCase,
        Flag("The voxel grid that the model was trained on: kitti, nuscenes or waymo.", "NAME"),
    ] = None
    point_range: Annotated[
        Numbers | None, AfterValidator(_box), Flag("The grid's corners in metres, lowest first.", "X,Y,Z,X,Y,Z")
    ] = None
    voxel_size: Annotated[Numbers | None, AfterValidator(_cell), Flag("A voxel's edges in metres.", "X,Y,Z")] = None
    max_points: Annotated[int | None, Field(gt=0, lt=2**31), Flag("The most points averaged in a voxel.", "N")] = None
    max_voxels: Annotated[int | None, Field(gt=0, lt=2**31), Flag("The most voxels kept of a frame.", "N")] = None
    point_columns: Annotated[
        int | None,
        Field(ge=3, le=1024),
        Flag("The columns of a point in .bin files. Default: as in the export, or else guessed from the values.", "N"),
    ] = None
    coordinate_order: Annotated[
        Order | None,
        AnyCase,
        Flag("The order that the written file takes: zyx or xyz. Default: the source's.", "ORDER"),
    ] = None
    output_bound: Annotated[
        int | None,
        Field(gt=0, lt=2**31),
        Flag(
            "The most active voxels that libspconv keeps in a layer. Default: from the samples, at least 200000.", "N"
        ),
    ] = None
