"""Small LiDAR detectors in the formats of OpenPCDet and mmdet3d, and a cloud for them.

`sources/lidar/framework_boxes.json` holds what each of `DETECTORS` finds in `cloud()` in its own framework: OpenPCDet
0.6 or mmdet3d 1.4 on the CPU, with the weights loaded strictly, spconv's voxeliser, and Shapely in place of the
compiled NMS. A row is the box with z at its centre, the score, and the class from 0.
"""

import pprint
from pathlib import Path

import numpy as np
import yaml

from examples.make_lidar import random_detector, save_checkpoint

EXAMPLE = Path(__file__).parents[1] / "examples/pointpillars.yaml"
RANGE = [0, -6.4, -3, 16, 6.4, 1]


def cloud(seed=0):
    """Clusters of points, with five columns."""
    random = np.random.default_rng(seed)
    centres = random.uniform([1, -5, -2, 0.5, 0.2], [15, 5, 0, 0.5, 0.2], (14, 1, 5))
    return (centres + random.uniform(-1, 1, (14, 300, 5)) * [0.6, 0.5, 0.6, 0.5, 0.2]).reshape(-1, 5).astype(np.float32)


def changed(config, changes):
    """`changes` has dotted paths. None removes a setting."""
    for path, value in changes.items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        section = config
        for key in parents:
            section = section[key]
        if value is None:
            del section[last]
        else:
            section[last] = value
    return config


def pointpillars():
    return changed(yaml.safe_load(EXAMPLE.read_text()), {"DATA_CONFIG.POINT_CLOUD_RANGE": RANGE})


def _with_stride(config, stride, **more):
    for kind in config["MODEL"]["DENSE_HEAD"]["ANCHOR_GENERATOR_CONFIG"]:
        kind.update(feature_map_stride=stride, **more)
    return config


def unusual_pointpillars():
    changes = {
        "DATA_CONFIG.POINT_FEATURE_ENCODING.src_feature_list": ["x", "y", "z", "intensity", "age"],
        "DATA_CONFIG.POINT_FEATURE_ENCODING.used_feature_list": ["x", "y", "z", "age", "intensity"],
        "MODEL.VFE.NUM_FILTERS": [24, 16],
        "MODEL.VFE.USE_NORM": False,
        "MODEL.VFE.USE_ABSLOTE_XYZ": False,
        "MODEL.VFE.WITH_DISTANCE": True,
        "MODEL.BACKBONE_2D.UPSAMPLE_STRIDES": [0.5, 1],
        "MODEL.BACKBONE_2D.USE_CONV_FOR_NO_STRIDE": True,
        "MODEL.DENSE_HEAD.USE_DIRECTION_CLASSIFIER": False,
        "MODEL.DENSE_HEAD.TARGET_ASSIGNER_CONFIG.BOX_CODER_CONFIG": {"code_size": 9, "encode_angle_by_sincos": True},
    }
    return _with_stride(changed(pointpillars(), changes), 4, align_center=True)


def second():
    changes = {
        "DATA_CONFIG.DATA_PROCESSOR.0.VOXEL_SIZE": [0.1, 0.1, 0.1],
        "MODEL.NAME": "SECONDNet",
        "MODEL.VFE": {"NAME": "MeanVFE"},
        "MODEL.BACKBONE_3D": {"NAME": "VoxelResBackBone8x", "last_pad": [1, 0, 0]},
        "MODEL.MAP_TO_BEV": {"NAME": "HeightCompression", "NUM_BEV_FEATURES": 384},
        "MODEL.BACKBONE_2D.LAYER_STRIDES": [1, 2],
        "MODEL.DENSE_HEAD.USE_DIRECTION_CLASSIFIER": None,
    }
    return _with_stride(changed(pointpillars(), changes), 8)


def centerpoint():
    widths = {"center": 2, "center_z": 1, "dim": 3, "rot": 2, "vel": 2}
    head = {
        "NAME": "CenterHead",
        "CLASS_NAMES_EACH_HEAD": [["Cyclist", "Unused"], ["Pedestrian", "Car"]],
        "SHARED_CONV_CHANNEL": 16,
        "NUM_HM_CONV": 3,
        "BN_EPS": 0.05,
        "SEPARATE_HEAD_CFG": {
            "HEAD_ORDER": list(widths),
            "HEAD_DICT": {name: {"out_channels": width, "num_conv": 1 + width % 2} for name, width in widths.items()},
        },
        "TARGET_ASSIGNER_CONFIG": {"FEATURE_MAP_STRIDE": 2},
        "POST_PROCESSING": {
            "SCORE_THRESH": 0.1,
            "POST_CENTER_LIMIT_RANGE": [0, -4, -9, 14, 9, 9],
            "MAX_OBJ_PER_SAMPLE": 40,
            "NMS_CONFIG": {"NMS_TYPE": "nms_gpu", "NMS_THRESH": 0.2, "NMS_PRE_MAXSIZE": 30, "NMS_POST_MAXSIZE": 8},
        },
    }
    changes = {"CLASS_NAMES": ["Car", "Pedestrian", "Cyclist"], "MODEL.NAME": "CenterPoint", "MODEL.DENSE_HEAD": head}
    return changed(pointpillars(), changes)


def _mmdet3d(prefix, voxel_size, pipeline, test_cfg, **parts):
    layer = {"max_num_points": 12, "point_cloud_range": RANGE, "voxel_size": voxel_size, "max_voxels": (100, 12000)}
    model = {
        "type": "CenterPoint" if prefix else "VoxelNet",
        "data_preprocessor": {"type": "Det3DDataPreprocessor", "voxel": True, "voxel_layer": layer},
        **{f"{prefix}{name}": part for name, part in parts.items()},
        "test_cfg": {"pts": test_cfg} if prefix else test_cfg,
    }
    return {"model": model, "test_dataloader": {"dataset": {"pipeline": pipeline}}}


def _second_fpn(channels, strides):
    levels = {"out_channels": [16, 32], "layer_nums": [1, 1], "layer_strides": strides}
    return {
        "backbone": {"type": "SECOND", "in_channels": channels, **levels},
        "neck": {"type": "SECONDFPN", "in_channels": [16, 32], "out_channels": [16, 16], "upsample_strides": [1, 2]},
    }


def mmdet3d_pointpillars():
    """With the legacy encoder, and centres on another grid than the pillars."""
    encoder = {"type": "PillarFeatureNet", "feat_channels": [16], "with_distance": True, "voxel_size": [0.2, 0.2, 4]}
    ranges = [[0, -6.4, z, 16, 6.4, z] for z in (-1.7, -0.6)]
    anchors = {"type": "AlignedAnchor3DRangeGenerator", "ranges": ranges, "sizes": [[4.2, 1.8, 1.5], [0.7, 0.7, 1.8]]}
    anchors["rotations"] = [0, 1.5707963]
    head = {"type": "Anchor3DHead", "num_classes": 2, "in_channels": 32, "feat_channels": 32}
    return {"class_names": ["Car", "Pedestrian"]} | _mmdet3d(
        "",
        [0.2, 0.2, 4],
        [{"type": "LoadPointsFromFile", "load_dim": 5, "use_dim": 4}],
        {"use_rotate_nms": True, "nms_thr": 0.05, "score_thr": 0.2, "nms_pre": 60, "max_num": 16},
        voxel_encoder=encoder | {"point_cloud_range": [1, -8, -3, 17, 8, 1]},
        middle_encoder={"type": "PointPillarsScatter", "in_channels": 16, "output_shape": [64, 80]},
        **_second_fpn(16, [2, 2]),
        bbox_head=head | {"anchor_generator": anchors},
    )


def mmdet3d_hard_vfe():
    encoder = {"type": "HardVFE", "feat_channels": [8, 16], "with_cluster_center": True, "with_voxel_center": True}
    encoder["voxel_size"] = [0.2, 0.2, 4]
    pipeline = [{"type": "LoadPointsFromFile", "load_dim": 5, "use_dim": 5}, {"type": "LoadPointsFromMultiSweeps"}]
    changes = {
        "test_dataloader.dataset.pipeline": pipeline,
        "model.voxel_encoder": encoder | {"point_cloud_range": RANGE, "norm_cfg": {"type": "BN1d", "eps": 0.05}},
        "model.bbox_head.anchor_generator.type": "Anchor3DRangeGenerator",
        "model.bbox_head.anchor_generator.custom_values": [0, 0],
        "model.bbox_head.bbox_coder": {"type": "DeltaXYZWLHRBBoxCoder", "code_size": 9},
        "model.bbox_head.dir_offset": 0.7854,
    }
    return changed(mmdet3d_pointpillars(), changes)


def mmdet3d_centerpoint(nms="rotate"):
    coder = {"type": "CenterPointBBoxCoder", "pc_range": RANGE[:2], "voxel_size": [0.1, 0.1], "out_size_factor": 8}
    head = {
        "type": "CenterHead",
        "in_channels": 32,
        "tasks": [{"class_names": ["Car"]}, {"class_names": ["Pedestrian", "Cyclist"]}],
        "common_heads": {"reg": (2, 2), "height": (1, 2), "dim": (3, 2), "rot": (2, 2), "vel": (2, 2)},
        "share_conv_channel": 16,
        "separate_head": {"type": "SeparateHead", "final_kernel": 3, "head_conv": 8},
        "bbox_coder": coder | {"post_center_range": [-9, -9, -9, 20, 9, 9], "max_num": 30, "score_threshold": 0.05},
    }
    encoder = {
        "type": "SparseEncoder",
        "in_channels": 5,
        "sparse_shape": [41, 128, 160],
        "norm_cfg": {"type": "BN1d", "eps": 0.05},
        "block_type": "basicblock",
        "encoder_channels": ((16, 16, 32), (32, 32, 64), (64, 64, 128), (128, 128)),
        "encoder_paddings": ((0, 0, 1), (0, 0, 1), (0, 0, 1), (0, 0)),
    }
    test_cfg = {"nms_type": nms, "min_radius": [4, 1], "nms_thr": 0.2, "pre_max_size": 20, "post_max_size": 8}
    return _mmdet3d(
        "pts_",
        [0.1, 0.1, 0.1],
        [{"type": "LoadPointsFromFile", "load_dim": 5, "use_dim": 5}],
        test_cfg | {"score_threshold": 0.06, "post_center_limit_range": [0, -4, -9, 14, 9, 9]},
        voxel_encoder={"type": "HardSimpleVFE", "num_features": 5},
        middle_encoder=encoder,
        **_second_fpn(256, [1, 2]),
        bbox_head=head,
    )


DETECTORS = {
    "pointpillars": pointpillars,
    "unusual_pointpillars": unusual_pointpillars,
    "second": second,
    "centerpoint": centerpoint,
    "mmdet3d_pointpillars": mmdet3d_pointpillars,
    "mmdet3d_hard_vfe": mmdet3d_hard_vfe,
    "mmdet3d_centerpoint": mmdet3d_centerpoint,
    "mmdet3d_circle_nms": lambda: mmdet3d_centerpoint("circle"),
}


def as_python(config):
    return "".join(f"{name} = {pprint.pformat(value)}\n" for name, value in config.items())


def write_config(folder, config):
    path = folder / ("config.yaml" if "MODEL" in config else "config.py")
    path.write_text(yaml.safe_dump(config) if "MODEL" in config else as_python(config))
    return path


def write_detector(folder, config):
    """The checkpoint and the options that export it. mmdet3d's holds its config."""
    path = write_config(folder, config)
    if "MODEL" in config:
        return save_checkpoint(folder / "model.pth", random_detector(path)), {"task": "detection", "config": path}
    state = random_detector(path, "SparseEncoder (residual)")
    return save_checkpoint(folder / "model.pth", state, {"cfg": path.read_text()}), {"task": "detection"}
