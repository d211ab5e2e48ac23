"""The options that the sources of LiDAR networks share."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from onnxport.options.declare import EXPORT_ONLY, AnyCase, Numbers, Options
from onnxport.options.dense import BoxOptions, Classes, SourceOptions
from onnxport.options.general import LIDAR, PointColumns
from onnxport.options.pytorch import TrainingConfigFile

Order = Literal["zyx", "xyz"]
"""The order of the coordinate columns that follow the batch index."""


def _box(values: list[float] | None) -> list[float] | None:
    if values is not None and (len(values) != 6 or any(values[i] >= values[i + 3] for i in range(3))):
        raise ValueError("give six numbers: the lowest x, y and z, then the highest")
    return values


def _cell(values: list[float] | None) -> list[float] | None:
    if values is not None and (len(values) != 3 or min(values) <= 0):
        raise ValueError("give three numbers above zero")
    return values


class VoxelOptions(Options):
    preset: Annotated[
        Literal["kitti", "nuscenes", "waymo"] | None,
        AnyCase,
        LIDAR.flag("The voxel grid that the model was trained on: kitti, nuscenes or waymo.", "NAME"),
    ] = None
    point_range: Annotated[
        Numbers | None, AfterValidator(_box), LIDAR.flag("The grid's corners in metres, lowest first.", "X,Y,Z,X,Y,Z")
    ] = None
    voxel_size: Annotated[Numbers | None, AfterValidator(_cell), LIDAR.flag("A voxel's edges in metres.", "X,Y,Z")] = (
        None
    )
    max_points: Annotated[
        int | None, Field(gt=0, lt=2**31), LIDAR.flag("The most points averaged in a voxel.", "N")
    ] = None
    max_voxels: Annotated[int | None, Field(gt=0, lt=2**31), LIDAR.flag("The most voxels kept of a frame.", "N")] = None

    @property
    def gives_grid(self) -> bool:
        """Whether the user has stated both the range and the voxel size."""
        return bool(self.preset or (self.point_range and self.voxel_size))


class CloudOptions(SourceOptions, VoxelOptions):
    point_columns: PointColumns = None


class SparseOptions(CloudOptions):
    coordinate_order: Annotated[
        Order | None,
        AnyCase,
        LIDAR.flag("The order that the written file takes: zyx or xyz. Default: the source's.", "ORDER"),
        EXPORT_ONLY,
    ] = None


class DetectorOptions(BoxOptions):
    """What only a whole LiDAR detector takes."""

    config: TrainingConfigFile = None
    classes: Classes = None
