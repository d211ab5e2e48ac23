"""OpenPCDet's config: SECOND, PointPillars and CenterPoint."""

from itertools import product
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from onnxport.processing.lidar_boxes import DecodeAnchors, DecodeCentres, Limits, RotatedNms
from onnxport.processing.points import GridStep, Pillarize
from onnxport.sources.lidar import parts
from onnxport.sources.lidar.backbones import EPSILON, PADDINGS, SparseSetup
from onnxport.sources.lidar.layers import DenseNetwork, Norm
from onnxport.sources.lidar.parts import ANCHOR_OUTPUTS, CENTRE_OUTPUTS, Detectors, Framework, Head
from onnxport.sources.lidar.settings import Count, Counts, Positive, Section, Share, Triple, Unsupported
from onnxport.sources.lidar.weights import Weights

_BACKBONES = ("VoxelBackBone8x", "VoxelResBackBone8x")
_PARTS = {
    "VFE": ("MeanVFE", "PillarVFE"),
    "BACKBONE_3D": _BACKBONES,
    "MAP_TO_BEV": ("HeightCompression", "PointPillarScatter"),
    "BACKBONE_2D": ("BaseBEVBackbone",),
    "DENSE_HEAD": ("AnchorHeadSingle", "CenterHead"),
    **dict.fromkeys(("PFE", "POINT_HEAD", "ROI_HEAD", "IMAGE_BACKBONE", "NECK", "VTRANSFORM", "FUSER"), ()),
}
_VOXELISER = "transform_points_to_voxels"
_BRANCHES = {"reg": "center", "height": "center_z", "dim": "dim", "rot": "rot", "vel": "vel"}
_XYZ = ["x", "y", "z"]
_Names = Annotated[list[str], Field(min_length=1)]


def _voxels(config: Section) -> dict[str, Any]:
    data = config.part("DATA_CONFIG")
    # The voxeliser drops the points outside the range itself, and a shuffle has no answer that could be followed.
    known = ("mask_points_and_boxes_outside_range", "shuffle_points", _VOXELISER)
    steps = [step for step in data.parts("DATA_PROCESSOR") if step.choice("NAME", *known) == _VOXELISER]
    if len(steps) != 1:
        raise data.error("DATA_PROCESSOR", f"has {len(steps)} steps named {_VOXELISER}, and must have one")
    (step,) = steps
    step.refuse("DOUBLE_FLIP")
    return {
        "range": data.get("POINT_CLOUD_RANGE", Limits),
        "voxel_size": step.get("VOXEL_SIZE", Triple),
        "max_points": step.get("MAX_POINTS_PER_VOXEL", Count),
        "max_voxels": step.part("MAX_NUMBER_OF_VOXELS").get("test", Count),
        "columns": _columns(data.part("POINT_FEATURE_ENCODING")),
    }


def _columns(encoding: Section) -> list[int]:
    encoding.choice("encoding_type", "absolute_coordinates_encoding")
    encoding.refuse("filter_sweeps")
    given, used = encoding.get("src_feature_list", _Names), encoding.get("used_feature_list", _Names)
    if given[:3] != _XYZ:
        raise encoding.error("src_feature_list", "does not start with x, y, z")
    if lacking := [name for name in used if name not in given]:
        raise encoding.error("used_feature_list", f"has {lacking[0]!r}, which src_feature_list lacks")
    return [0, 1, 2, *(given.index(name) for name in used if name not in _XYZ)]


def _sparse_setup(config: Section) -> SparseSetup:
    model = config.part("MODEL")
    backbone = model.part("BACKBONE_3D")
    name = backbone.choice("NAME", *_BACKBONES)
    model.part("VFE").choice("NAME", "MeanVFE")
    last = backbone.get("last_pad", NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt], 0)
    biases = backbone.get("USE_BIAS", bool, True) and name == "VoxelResBackBone8x"
    paddings = [*PADDINGS[:-1], (last,) * 3 if isinstance(last, int) else last]
    return SparseSetup("backbone_3d", name, paddings, block_biases=biases)


def _uses_pillars(config: Section) -> bool:
    model = config.part("MODEL")
    names = {key: model.part(key).get("NAME", str) for key in _PARTS if key in model}
    if others := [f"{model.name(key)} ({name})" for key, name in names.items() if name not in _PARTS[key]]:
        raise Unsupported(f"{config.origin} describes parts that onnxport does not support: {', '.join(others)}.")
    model.choice("NAME", "SECONDNet", "PointPillar", "CenterPoint")
    pillars = bool(model.part("VFE").get("NAME", str) == "PillarVFE")
    model.part("MAP_TO_BEV").choice("NAME", "PointPillarScatter" if pillars else "HeightCompression")
    if pillars:
        model.refuse("BACKBONE_3D")
    return pillars


def _pillar_encoder(config: Section, grid: GridStep, weights: Weights) -> tuple[Pillarize, DenseNetwork]:
    encoder = config.part("MODEL").part("VFE")
    features = ["xyz"] if encoder.get("USE_ABSLOTE_XYZ", bool) else []
    features += ["other columns", "xyz - mean", "xyz - centre"]
    if encoder.get("WITH_DISTANCE", bool):
        features.append("|xyz|")
    step = Pillarize(**dict(grid), features=features, **parts.cell_centres(grid.range, grid.voxel_size))
    widths = parts.halved(encoder.get("NUM_FILTERS", Counts))
    epsilon = EPSILON if encoder.get("USE_NORM", bool) else None
    return step, parts.pillar_network(step, weights, "vfe.pfn_layers", widths, epsilon)


def _neck_and_head(config: Section, grid: GridStep, network: DenseNetwork) -> Head:
    model, channels = config.part("MODEL"), network.shapes[network.input][0]
    if (stated := model.part("MAP_TO_BEV").get("NUM_BEV_FEATURES", Count)) != channels:
        raise model.part("MAP_TO_BEV").error("NUM_BEV_FEATURES", f"is {stated}, and the map has {channels} channels")
    x = _neck(model.part("BACKBONE_2D"), network)
    head = model.part("DENSE_HEAD")
    head.refuse("CLASS_AGNOSTIC", "USE_MULTIHEAD")
    head.ignore("LOSS_CONFIG")
    assigner, after = head.part("TARGET_ASSIGNER_CONFIG"), model.part("POST_PROCESSING", optional=True)
    assigner.ignore(*assigner.values)
    after.ignore("RECALL_THRESH_LIST", "EVAL_METRIC")
    classes = config.get("CLASS_NAMES", _Names)
    if head.get("NAME", str) == "CenterHead":
        after.ignore(*after.values)  # This head has its own.
        return _centre_head(head, classes, grid, network, x)
    return _anchor_head(head, after, classes, grid, network, x)


def _neck(neck: Section, network: DenseNetwork) -> str:
    blocks = parts.side_by_side(
        neck,
        LAYER_NUMS=neck.get("LAYER_NUMS", Annotated[list[NonNegativeInt], Field(min_length=1)]),
        LAYER_STRIDES=neck.get("LAYER_STRIDES", Counts),
        NUM_FILTERS=neck.get("NUM_FILTERS", Counts),
    )
    levels = parts.levels(network, "backbone_2d.blocks", 1, blocks, EPSILON, bias=False)
    conv_at_1 = neck.get("USE_CONV_FOR_NO_STRIDE", bool, False)
    if not (strides := neck.get("UPSAMPLE_STRIDES", list[Positive], [])):
        return network.concat("backbone_2d", levels)
    if len(strides) > len(levels):
        raise neck.unsupported("UPSAMPLE_STRIDES", " It has more entries than the neck has levels.")
    widths = neck.get("NUM_UPSAMPLE_FILTERS", Counts)
    resampled = parts.side_by_side(neck, LAYER_NUMS=levels, UPSAMPLE_STRIDES=strides, NUM_UPSAMPLE_FILTERS=widths)
    return parts.joined_levels(network, "backbone_2d", resampled, EPSILON, conv_at_1=conv_at_1)


def _anchor_head(
    head: Section, after: Section, classes: list[str], grid: GridStep, network: DenseNetwork, x: str
) -> Head:
    anchors = [each for kind in head.parts("ANCHOR_GENERATOR_CONFIG") for each in _anchors(kind, grid, network, x)]
    assigner = head.part("TARGET_ASSIGNER_CONFIG")
    assigner.choice("BOX_CODER", "ResidualCoder")
    coder = assigner.part("BOX_CODER_CONFIG", optional=True)
    count = len(anchors)
    sincos = coder.get("encode_angle_by_sincos", bool, False)
    fields = coder.get("code_size", Annotated[int, Field(ge=7)], 7)
    if sincos:
        fields += 1
    why = f"{count} anchors in a cell, times the {len(classes)} of CLASS_NAMES"
    network.output(ANCHOR_OUTPUTS[0], "dense_head.conv_cls", x, count * len(classes), 1, why)
    network.output(
        ANCHOR_OUTPUTS[1], "dense_head.conv_box", x, count * fields, 1, f"{count} anchors of {fields} fields"
    )
    direction = {}
    if "USE_DIRECTION_CLASSIFIER" in head:  # OpenPCDet only asks whether it is set, so False counts too.
        bins = head.get("NUM_DIR_BINS", Count)
        network.output(ANCHOR_OUTPUTS[2], "dense_head.conv_dir_cls", x, count * bins, 1, f"NUM_DIR_BINS is {bins}")
        direction["direction_offset"] = head.get("DIR_OFFSET", float)
        direction["direction_limit"] = head.get("DIR_LIMIT_OFFSET", float)
    head.ignore("USE_DIRECTION_CLASSIFIER", "NUM_DIR_BINS", "DIR_OFFSET", "DIR_LIMIT_OFFSET")
    after.refuse("OUTPUT_RAW_SCORE")
    nms = _nms(after.part("NMS_CONFIG"), [list(range(len(classes)))])
    decode = DecodeAnchors(
        outputs=network.outputs,
        score_threshold=after.get("SCORE_THRESH", Share),
        anchors=anchors,
        max_candidates=nms.group_candidates,
        sincos=sincos,
        **direction,
    )
    return Head(decode, nms, classes, len(classes))


def _anchors(kind: Section, grid: GridStep, network: DenseNetwork, x: str) -> list[tuple[float, ...]]:
    kind.ignore("class_name", "matched_threshold", "unmatched_threshold")
    plane, centred = network.shapes[x][1:], kind.get("align_center", bool, False)
    parts.require_stride(kind, "feature_map_stride", kind.get("feature_map_stride", Count), grid, plane)
    bottom, *others = kind.get("anchor_bottom_heights", Annotated[list[float], Field(min_length=1)])
    if others:
        raise kind.unsupported("anchor_bottom_heights", " It supports one height.")
    first, steps = parts.anchor_grid(grid.range, plane, "centres" if centred else "ends")
    sizes, turns = kind.get("anchor_sizes", list[Triple]), kind.get("anchor_rotations", list[float])
    return [(*first, *steps, bottom + size[2] / 2, *size, turn) for size, turn in product(sizes, turns)]


def _centre_head(head: Section, classes: list[str], grid: GridStep, network: DenseNetwork, x: str) -> Head:
    groups = head.get("CLASS_NAMES_EACH_HEAD", list[list[str]])
    labels = [[classes.index(name) for name in group if name in classes] for group in groups]
    if not all(labels) or sorted(label for group in labels for label in group) != list(range(len(classes))):
        raise head.error("CLASS_NAMES_EACH_HEAD", f"does not share out the {len(classes)} classes of CLASS_NAMES")
    stride = head.part("TARGET_ASSIGNER_CONFIG").get("FEATURE_MAP_STRIDE", Count)
    parts.require_stride(head.part("TARGET_ASSIGNER_CONFIG"), "FEATURE_MAP_STRIDE", stride, grid, network.shapes[x][1:])
    _centre_branches(head, labels, network, x)
    after = head.part("POST_PROCESSING")
    after.refuse("USE_IOU_TO_RECTIFY_SCORE")
    after.ignore("IOU_RECTIFIER")
    decode = DecodeCentres(
        outputs=network.outputs,
        score_threshold=after.get("SCORE_THRESH", Share, 0),
        labels=labels,
        origin=grid.range[:2],
        cell_size=(stride * grid.voxel_size[0], stride * grid.voxel_size[1]),
        max_candidates=after.get("MAX_OBJ_PER_SAMPLE", Count),
        limits=after.get("POST_CENTER_LIMIT_RANGE", Limits),
    )
    return Head(decode, _nms(after.part("NMS_CONFIG"), labels), classes, len(classes))


def _centre_branches(head: Section, labels: list[list[int]], network: DenseNetwork, x: str) -> None:
    width, bias = head.get("SHARED_CONV_CHANNEL", Count), head.get("USE_BIAS_BEFORE_NORM", bool, False)
    epsilon, separate = head.get("BN_EPS", Positive, 1e-5), head.part("SEPARATE_HEAD_CFG")
    head.ignore("BN_MOM", "IOU_REG_LOSS")
    stated, order = separate.part("HEAD_DICT"), separate.get("HEAD_ORDER", _Names)
    if order[:4] != list(_BRANCHES.values())[:4]:  # Training fills the branches in this order, whatever their names.
        raise separate.unsupported("HEAD_ORDER", " It must start with center, center_z, dim, rot.")
    used = {name: key for name, key in _BRANCHES.items() if key in order}
    depths = {key: stated.part(key).get("num_conv", Count) for key in used.values()}
    for name, key in used.items():
        stated.part(key).choice("out_channels", CENTRE_OUTPUTS[name])
    idle = [key for key in stated.values if key not in depths]
    stated.ignore(*idle)
    depths["hm"] = head.get("NUM_HM_CONV", Count)

    shared = network.convolution(
        "dense_head.shared_conv.0", x, width, Norm("dense_head.shared_conv.1", epsilon), bias=bias
    )
    for number, group in enumerate(labels):
        for name, key in (used | {"hm": "hm"}).items():
            x, branch = shared, f"dense_head.heads_list.{number}.{key}"
            for layer in (f"{branch}.{index}" for index in range(depths[key] - 1)):
                x = network.convolution(f"{layer}.0", x, width, Norm(f"{layer}.1", epsilon), bias=bias)
            last = f"{branch}.{depths[key] - 1}"
            why = "the classes of this head in CLASS_NAMES_EACH_HEAD" if key == "hm" else ""
            # OpenPCDet has the cosine first.
            network.output(
                f"{name}_{number}", last, x, CENTRE_OUTPUTS.get(name, len(group)), 3, why, flip=name == "rot"
            )
        for key in idle:
            network.weights.leave_out(f"dense_head.heads_list.{number}.{key}")


def _nms(nms: Section, groups: list[list[int]]) -> RotatedNms:
    nms.refuse("MULTI_CLASSES_NMS")
    nms.choice("NMS_TYPE", "nms_gpu")
    return RotatedNms(
        groups=groups,
        thresholds=[nms.get("NMS_THRESH", Annotated[float, Field(ge=0)])] * len(groups),
        group_candidates=nms.get("NMS_PRE_MAXSIZE", Count),
        group_boxes=nms.get("NMS_POST_MAXSIZE", Count),
    )


def _unknown_settings(config: Section) -> list[str]:
    """List the settings that nothing has read.

    OpenPCDet passes over what it does not know, so only a fork of it can have read these.
    """
    return list(config.part("MODEL").unread())


OPENPCDET = Framework(
    "OpenPCDet", _voxels, _sparse_setup, Detectors(_uses_pillars, _pillar_encoder, _neck_and_head, _unknown_settings)
)
