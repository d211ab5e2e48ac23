"""mmdet3d's config from the bird's-eye map on: SECOND's neck, with the head of CenterPoint or of PointPillars."""

import math
from itertools import accumulate, product
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from onnxport.processing.lidar_boxes import DecodeAnchors, DecodeCentres, Limits, RotatedNms
from onnxport.processing.points import GridStep
from onnxport.sources.lidar import mmdet3d, parts
from onnxport.sources.lidar.layers import DenseNetwork, Norm
from onnxport.sources.lidar.mmdet3d import epsilon_of, key_of, part_of, type_of
from onnxport.sources.lidar.parts import ANCHOR_OUTPUTS, CENTRE_OUTPUTS, Detectors, Framework, Head
from onnxport.sources.lidar.settings import Count, Counts, Positive, Section, Share, Triple, Unsupported

_Overlap = Annotated[float, Field(ge=0)]
_CAVEAT = "mmdet3d gives z at the bottom of a box. This bundle gives the centre."


def _uses_pillars(config: Section) -> bool:
    model = config.part("model")
    type_of(model, "VoxelNet", "CenterPoint", "MVXFasterRCNN")
    model.refuse("img_backbone", "img_neck", "pts_fusion_layer")
    model.ignore("train_cfg")
    if "data_preprocessor" in model:
        preprocessor = model.part("data_preprocessor")
        type_of(preprocessor, "Det3DDataPreprocessor")
        preprocessor.choice("voxel_type", "hard", default="hard")
        preprocessor.ignore("voxel")
    mmdet3d.refuse_other_preparation(config)
    encoder = part_of(config, "voxel_encoder")
    pillars = type_of(encoder, "HardSimpleVFE", "PillarFeatureNet", "HardVFE") != "HardSimpleVFE"
    if not pillars:
        encoder.ignore("num_features")
    type_of(part_of(config, "middle_encoder"), "PointPillarsScatter" if pillars else "SparseEncoder")
    type_of(part_of(config, "backbone"), "SECOND")
    type_of(part_of(config, "neck"), "SECONDFPN")
    type_of(part_of(config, "bbox_head"), "CenterHead", "Anchor3DHead")
    return pillars


def _neck_and_head(config: Section, grid: GridStep, network: DenseNetwork) -> Head:
    x = _neck(config, network)
    head = part_of(config, "bbox_head")
    test = config.part("model").part("test_cfg")
    test = test.part("pts") if "pts" in test else test
    head.ignore("in_channels", "loss_bbox", "train_cfg", "test_cfg")
    names = config.part("metainfo", optional=True).get("classes", list[str], None)
    names = names or config.get("class_names", list[str], None)
    if type_of(head, "CenterHead", "Anchor3DHead") == "CenterHead":
        return _centre_head(head, test, names, grid, network, key_of(config, "bbox_head"), x)
    return _anchor_head(head, test, names, network, key_of(config, "bbox_head"), x)


def _has_bias(section: Section, key: str, kinds: tuple[str, ...]) -> bool:
    """Whether the layer under `key` has a bias. `kinds` are the types that it may have.

    Where the layer is stated without `bias`, it has torch's default.
    """
    if key not in section:
        return False
    type_of(section.part(key), *kinds)
    return bool(section.part(key).get("bias", bool, True))


def _neck(config: Section, network: DenseNetwork) -> str:
    backbone, neck = part_of(config, "backbone"), part_of(config, "neck")
    backbone.ignore("in_channels")
    neck.ignore("in_channels")
    blocks = parts.side_by_side(
        backbone,
        layer_nums=backbone.get("layer_nums", list[NonNegativeInt], [3, 5, 5]),
        layer_strides=backbone.get("layer_strides", Counts, [2, 2, 2]),
        out_channels=backbone.get("out_channels", Counts, [128, 128, 256]),
    )
    key = f"{key_of(config, 'backbone')}.blocks"
    bias = _has_bias(backbone, "conv_cfg", ("Conv2d", "Conv"))
    levels = parts.side_by_side(
        neck,
        layer_nums=parts.levels(network, key, 0, blocks, epsilon_of(backbone), bias=bias),
        upsample_strides=neck.get("upsample_strides", list[Positive], [1, 2, 4]),
        out_channels=neck.get("out_channels", Counts, [256, 256, 256]),
    )
    for layer, kinds in (("upsample_cfg", ("deconv",)), ("conv_cfg", ("Conv2d", "Conv"))):
        if _has_bias(neck, layer, kinds):
            raise neck.unsupported(layer, " It supports bias=False.")
    conv_at_1 = neck.get("use_conv_for_no_stride", bool, False)
    return parts.joined_levels(network, key_of(config, "neck"), levels, epsilon_of(neck), conv_at_1=conv_at_1)


def _anchor_head(
    head: Section, test: Section, names: list[str] | None, network: DenseNetwork, key: str, x: str
) -> Head:
    head.ignore("feat_channels", "assigner_per_size", "assign_per_class", "diff_rad_by_sin", "loss_dir")
    head.choice("use_direction_classifier", True, default=True)
    loss, coder = head.part("loss_cls", optional=True), head.part("bbox_coder", optional=True)
    loss.choice("use_sigmoid", True, default=not loss.values)
    loss.ignore(*loss.values)
    type_of(coder, "DeltaXYZWLHRBBoxCoder", default="DeltaXYZWLHRBBoxCoder")
    anchors = _anchors(head.part("anchor_generator"), network.shapes[x][1:])
    classes = head.get("num_classes", Count)
    count = len(anchors)
    fields = coder.get("code_size", Annotated[int, Field(ge=7)], 7)
    why = f"{count} anchors in a cell, times the {classes} of num_classes"
    network.output(ANCHOR_OUTPUTS[0], f"{key}.conv_cls", x, count * classes, 1, why)
    network.output(ANCHOR_OUTPUTS[1], f"{key}.conv_reg", x, count * fields, 1, f"{count} anchors of {fields} fields")
    network.output(ANCHOR_OUTPUTS[2], f"{key}.conv_dir_cls", x, count * 2, 1)

    test.choice("use_rotate_nms", True)
    test.ignore("nms_across_levels", "min_bbox_size")  # This head reads neither.
    max_candidates = test.get("nms_pre", int, -1)
    decode = DecodeAnchors(
        outputs=network.outputs,
        score_threshold=test.get("score_thr", Share, 0),
        anchors=anchors,
        max_candidates=max_candidates if max_candidates > 0 else None,
        every_class=True,
        direction_offset=head.get("dir_offset", float, -math.pi / 2),
        direction_limit=head.get("dir_limit_offset", float, 0),
    )
    groups, overlap = [[label] for label in range(classes)], test.get("nms_thr", _Overlap)
    nms = RotatedNms(groups=groups, thresholds=[overlap] * classes, max_boxes=test.get("max_num", Count))
    return Head(decode, nms, names if names and len(names) == classes else None, classes)


def _anchors(generator: Section, plane: tuple[int, ...]) -> list[tuple[float, ...]]:
    aligned = type_of(generator, "Anchor3DRangeGenerator", "AlignedAnchor3DRangeGenerator").startswith("Aligned")
    centred = aligned and not generator.get("align_corner", bool, False)
    generator.ignore("reshape_out", "size_per_range", "custom_values")  # Only the count of the last is read, for zeros.
    scale, *others = generator.get("scales", Annotated[list[Positive], Field(min_length=1)], [1])
    if others:
        raise generator.unsupported("scales", " It supports one.")
    sizes = generator.get_or_assume("sizes", list[Triple], [(3.9, 1.6, 1.56)])
    turns = generator.get_or_assume("rotations", list[float], [0, 1.5707963])
    ranges = generator.get("ranges", list[Limits])
    kinds = parts.side_by_side(generator, sizes=sizes, ranges=ranges * len(sizes) if len(ranges) == 1 else ranges)
    placement: Literal["centres", "corners", "ends"] = "ends"
    if aligned:
        placement = "centres" if centred else "corners"
    anchors = []
    for (size, limits), turn in product(kinds, turns):
        first, steps = parts.anchor_grid(limits, plane, placement)
        bottom = (limits[2] + limits[5]) / 2 if centred else limits[2]
        anchors.append((*first, *steps, bottom + scale * size[2] / 2, *(scale * side for side in size), turn))
    return anchors


def _centre_head(
    head: Section, test: Section, names: list[str] | None, grid: GridStep, network: DenseNetwork, key: str, x: str
) -> Head:
    tasks = head.parts("tasks")
    groups = [task.get("class_names", Annotated[list[str], Field(min_length=1)]) for task in tasks]
    for task in tasks:
        task.ignore("num_class")
    ends = list(accumulate(map(len, groups)))
    labels = [list(range(end - len(group), end)) for group, end in zip(groups, ends, strict=True)]
    coder = head.part("bbox_coder")
    type_of(coder, "CenterPointBBoxCoder")
    coder.ignore("code_size")
    stride = coder.get("out_size_factor", Count)
    parts.require_stride(coder, "out_size_factor", stride, grid, network.shapes[x][1:])
    _centre_branches(head, labels, network, key, x)

    test.ignore("max_per_img", "max_pool_nms", "out_size_factor", "voxel_size", "pc_range")  # This head reads none.
    threshold = coder.get("score_threshold", Share, 0)
    max_boxes = test.get("post_max_size", Count)
    if test.choice("nms_type", "rotate", "circle") == "circle":
        radii = test.get("min_radius", Annotated[list[_Overlap], Field(min_length=len(labels))])[: len(labels)]
        nms = RotatedNms(groups=labels, by="squared distance", thresholds=radii, group_boxes=max_boxes)
    else:
        threshold = max(threshold, test.get("score_threshold", Share))
        nms = RotatedNms(
            groups=labels,
            thresholds=[test.get("nms_thr", _Overlap)] * len(labels),
            group_candidates=test.get("pre_max_size", Count),
            group_boxes=max_boxes,
            limits=test.get("post_center_limit_range", Limits),
        )
    test.ignore("min_radius", "score_threshold", "nms_thr", "pre_max_size", "post_center_limit_range")
    at_least_xy = Annotated[list[float], Field(min_length=2)]
    decode = DecodeCentres(
        outputs=network.outputs,
        score_threshold=threshold,
        labels=labels,
        origin=coder.get("pc_range", at_least_xy)[:2],
        cell_size=[stride * size for size in coder.get("voxel_size", at_least_xy)[:2]],
        log_sizes=head.get("norm_bbox", bool, True),
        max_candidates=coder.get("max_num", Count, 100),
        limits=coder.get("post_center_range", Limits),
    )
    # Training numbers the classes as the data set lists them, and only counts those of the tasks.
    names = names if names and len(names) == ends[-1] else [name for group in groups for name in group]
    return Head(decode, nms, names, ends[-1])


def _centre_branches(head: Section, labels: list[list[int]], network: DenseNetwork, key: str, x: str) -> None:
    head.ignore("loss_cls")
    separate, stated = head.part("separate_head", optional=True), head.part("common_heads")
    type_of(separate, "SeparateHead", default="SeparateHead")
    separate.ignore("init_bias", "in_channels", "heads", "num_cls")
    kernel = separate.choice("final_kernel", 1, 3, 5, default=1 if separate.values else 3)
    branches = {}
    for name in CENTRE_OUTPUTS:
        if name == "vel" and name not in stated:
            continue
        branches[name] = stated.get(name, tuple[Count, Count])
        if branches[name][0] != CENTRE_OUTPUTS[name]:
            raise stated.unsupported(name, f" It must have {CENTRE_OUTPUTS[name]} channels.")

    def unit(section: Section, name: str, x: str, width: int, kernel: int) -> str:
        type_of(section.part("conv_cfg", optional=True), "Conv2d", default="Conv2d")
        norm = Norm(f"{name}.bn", epsilon_of(section, 1e-5))
        bias = section.choice("bias", "auto", True, False, default="auto")
        return network.convolution(f"{name}.conv", x, width, norm, kernel=kernel, bias=bias is True)

    shared = unit(head, f"{key}.shared_conv", x, head.get("share_conv_channel", Count, 64), 3)
    for number, group in enumerate(labels):
        heat_map = {"hm": (len(group), head.get("num_heatmap_convs", Count, 2))}
        for name, (width, depth) in (branches | heat_map).items():
            x, branch = shared, f"{key}.task_heads.{number}.{'heatmap' if name == 'hm' else name}"
            for index in range(depth - 1):
                x = unit(separate, f"{branch}.{index}", x, separate.get("head_conv", Count, 64), kernel)
            why = "the class_names of this task" if name == "hm" else ""
            network.output(f"{name}_{number}", f"{branch}.{depth - 1}", x, width, kernel, why)
    separate.ignore("head_conv", "conv_cfg", "norm_cfg", "bias")


def _unknown_settings(config: Section) -> list[str]:
    """Raise for settings that nothing has read.

    They become keyword arguments, so a detector that was trained with them has code that reads them.
    """
    if unknown := list(config.part("model").unread()):
        raise Unsupported(f"{config.origin} has settings that onnxport does not know: {', '.join(unknown)}.")
    return []


MMDET3D = Framework(
    "mmdet3d",
    mmdet3d.voxels,
    mmdet3d.sparse_setup,
    Detectors(_uses_pillars, mmdet3d.pillar_encoder, _neck_and_head, _unknown_settings, _CAVEAT),
)
