"""mmdet3d's config up to the bird's-eye map: the points, their voxels, and the encoders. Defaults are those of 1.4."""

from collections.abc import Iterator
from typing import Any

from pydantic import NonNegativeInt

from onnxport.processing.lidar_boxes import Limits
from onnxport.processing.points import GridStep, Pillarize
from onnxport.sources.lidar import parts
from onnxport.sources.lidar.backbones import EPSILON, PADDINGS, SparseSetup
from onnxport.sources.lidar.layers import DenseNetwork
from onnxport.sources.lidar.settings import Count, Counts, Positive, Section, Triple
from onnxport.sources.lidar.weights import Weights

_BATCH_NORMS = ("BN", "BN1d", "BN2d", "SyncBN", "naiveSyncBN1d", "naiveSyncBN2d")
_SIDE_EFFECT_FREE = (
    *("Pack3DDetInputs", "DefaultFormatBundle3D", "Collect3D", "LoadAnnotations3D", "PointShuffle"),
    *("GlobalRotScaleTrans", "RandomFlip3D"),  # MultiScaleFlipAug3D tells these two what to do.
)
_Padding = NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]


def key_of(config: Section, part: str) -> str:
    """Return the config's key for a part of the detector.

    Detectors that can also take pictures put pts_ before the names of their LiDAR parts.
    """
    return f"pts_{part}" if f"pts_{part}" in config.part("model") else part


def part_of(config: Section, part: str) -> Section:
    return config.part("model").part(key_of(config, part))


def type_of(section: Section, *supported: str, default: str | None = None) -> str:
    """Return the section's type without the registry's name before it. Raises unless it is one of `supported`."""
    name: str = section.get("type", str) if default is None else section.get("type", str, default)
    if name.rpartition(".")[2] not in supported:
        raise section.unsupported("type", f" It supports {', '.join(supported)}.")
    section.ignore("init_cfg", "pretrained")
    return name.rpartition(".")[2]


def epsilon_of(section: Section, default: float = EPSILON) -> float:
    """Return the epsilon of the section's BatchNorm.

    A norm_cfg without eps has torch's, and not that of the layer's default norm_cfg.
    """
    if "norm_cfg" not in section:
        return default
    norm = section.part("norm_cfg")
    type_of(norm, *_BATCH_NORMS)
    norm.ignore("momentum", "requires_grad")
    return float(norm.get("eps", Positive, 1e-5))


def _voxel_layer(config: Section) -> Section:
    model = config.part("model")
    if "encoders" in model:  # BEVFusion's own repository.
        return model.part("encoders").part("lidar").part("voxelize")
    if "data_preprocessor" not in model:  # Before 1.1.
        return part_of(config, "voxel_layer")
    preprocessor = model.part("data_preprocessor")
    return preprocessor.part("voxelize_cfg" if "voxelize_cfg" in preprocessor else "voxel_layer")


def voxels(config: Section) -> dict[str, Any]:
    """Return the fields of a `GridStep` that the config states."""
    layer = _voxel_layer(config)
    layer.ignore("deterministic", "voxelize_reduce")
    max_voxels = layer.get("max_voxels", int | tuple[int, int], -1)
    limits = {
        "max_points": layer.get("max_num_points", int, -1),
        "max_voxels": max_voxels if isinstance(max_voxels, int) else max_voxels[1],
    }
    stated = {"range": layer.get("point_cloud_range", Limits), "voxel_size": layer.get("voxel_size", Triple)}
    if "max_voxels" not in layer:
        stated["default_limits"] = {"max_voxels": 20_000}
    columns = _columns(config)
    encoder = config.part("model").part(key_of(config, "voxel_encoder"), optional=True)
    if columns and encoder.values.get("type") == "HardSimpleVFE":
        columns = columns[: encoder.get("num_features", Count, 4)]
    stated |= {key: limit for key, limit in limits.items() if limit > 0}  # Dynamic voxelisation has limits of -1.
    if columns:
        stated["columns"] = columns
    return stated


def _test_steps(config: Section) -> Iterator[Section]:
    """Yield the steps of the test pipeline, and the steps inside those."""
    holder = config.part("test_dataloader", optional=True).part("dataset", optional=True)
    if "pipeline" not in holder:
        holder = config.part("data", optional=True).part("test", optional=True)
    key = "pipeline"
    if key not in holder:
        holder, key = config, "test_pipeline"
    if key not in holder:
        return
    for step in holder.parts(key):
        yield step
        if "transforms" in step:
            yield from step.parts("transforms")


def _columns(config: Section) -> list[int] | None:
    """Return the columns that the test pipeline takes from a point in the data set's files, if it says."""
    columns = None
    for step in _test_steps(config):
        name = step.values.get("type")
        if name in ("LoadPointsFromFile", "LoadPointsFromMultiSweeps"):
            used = step.get("use_dim", Count | list[NonNegativeInt], [0, 1, 2] if "File" in name else [0, 1, 2, 4])
            used = range(used) if isinstance(used, int) else used
            if columns and max(used, default=0) >= len(columns):
                raise step.error("use_dim", f"asks for more than the {len(columns)} columns that were loaded")
            columns = [columns[index] if columns else index for index in used]
    return columns


def refuse_other_preparation(config: Section) -> None:
    """Raise if the test pipeline changes the points in a way that our preprocessing does not."""
    grid = _voxel_layer(config).get("point_cloud_range", Limits)
    loading = ("LoadPointsFromFile", "LoadPointsFromMultiSweeps")
    for step in _test_steps(config):
        name = type_of(step, *loading, "MultiScaleFlipAug3D", "PointsRangeFilter", *_SIDE_EFFECT_FREE)
        step.refuse(
            "norm_intensity", "norm_elongation", "shift_height", "flip", "pcd_horizontal_flip", "pcd_vertical_flip"
        )
        step.choice("pts_scale_ratio", 1, [1], default=1)
        if name == "PointsRangeFilter":
            limits = step.get("point_cloud_range", Limits)
            if any(limits[axis] > grid[axis] or limits[axis + 3] < grid[axis + 3] for axis in range(3)):
                raise step.unsupported("point_cloud_range", " It must cover the range of the voxels.")


def sparse_setup(config: Section) -> SparseSetup:
    model = config.part("model")
    is_bevfusion = "encoders" in model
    holder = model.part("encoders").part("lidar") if is_bevfusion else model
    encoder = holder.part("backbone" if is_bevfusion else key_of(config, "middle_encoder"), optional=True)
    encoder.choice("order", ("conv", "norm", "act"), ["conv", "norm", "act"], default=("conv", "norm", "act"))
    encoder.ignore("in_channels", "base_channels", "output_channels", "encoder_channels")
    residual = encoder.choice("block_type", "conv_module", "basicblock", default="conv_module") == "basicblock"
    paddings = None
    if stages := encoder.get("encoder_paddings", list[list[_Padding]], None):
        if len(stages) != 4 or not all(stages):
            raise encoder.unsupported("encoder_paddings", " It supports four stages.")
        stated = [stage[-1] for stage in stages[:-1]] if residual else [stage[0] for stage in stages[1:]]
        paddings = [*((each,) * 3 if isinstance(each, int) else each for each in stated), PADDINGS[-1]]
    return SparseSetup(
        None if is_bevfusion else key_of(config, "middle_encoder"),
        paddings=paddings,
        epsilon=epsilon_of(encoder),
        grid=encoder.get("sparse_shape", tuple[Count, Count, Count], None),
    )


def pillar_encoder(config: Section, grid: GridStep, weights: Weights) -> tuple[Pillarize, DenseNetwork]:
    """Return the step that makes pillars, and the network that encodes them."""
    encoder, key = part_of(config, "voxel_encoder"), key_of(config, "voxel_encoder")
    is_pfn = type_of(encoder, "PillarFeatureNet", "HardVFE") == "PillarFeatureNet"
    encoder.choice("mode", "max", default="max")
    encoder.refuse("fusion_layer", "return_point_feats")
    if (stated := encoder.get("in_channels", Count, 4)) != grid.channels:
        raise encoder.error("in_channels", f"is {stated}, and the test pipeline loads {grid.channels} columns")
    from_centre = encoder.get("with_voxel_center", bool, is_pfn)
    # The legacy form subtracts the centre in place, so the absolute position is lost.
    xyz = "xyz - centre" if is_pfn and encoder.get("legacy", bool, True) and from_centre else "xyz"
    features = [xyz, "other columns"]
    if encoder.get("with_cluster_center", bool, is_pfn):
        features.append("xyz - mean")
    if from_centre:
        features.append("xyz - centre")
    if encoder.get("with_distance", bool, False):
        features.append(f"|{xyz}|")
    read = encoder.get_or_assume if from_centre else encoder.get  # Only the centres depend on these two.
    low = read("point_cloud_range", Limits, (0, -40, -3, 70.4, 40, 1))
    centres = parts.cell_centres(low, read("voxel_size", Triple, (0.2, 0.2, 4)))
    step = Pillarize(**dict(grid), features=features, **centres)

    scatter = part_of(config, "middle_encoder")
    scatter.ignore("in_channels")
    if (plane := scatter.get("output_shape", tuple[Count, Count])) != grid.grid[1:]:
        raise scatter.error("output_shape", f"is {list(plane)}, and the pillars have {list(grid.grid[1:])} cells")
    widths = encoder.get("feat_channels", Counts, [64])
    layers, widths = (f"{key}.pfn_layers", parts.halved(widths)) if is_pfn else (f"{key}.vfe_layers", widths)
    return step, parts.pillar_network(step, weights, layers, widths, epsilon_of(encoder))
