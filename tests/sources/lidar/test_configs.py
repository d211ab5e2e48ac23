"""Training configs: finding them, refusing what is not followed, and holding them against weights and options."""

import re

import pytest
import yaml
from lidar_configs import (
    RANGE,
    as_python,
    centerpoint,
    changed,
    mmdet3d_centerpoint,
    mmdet3d_pointpillars,
    pointpillars,
    second,
    write_config,
    write_detector,
)

import onnxport
from examples.make_lidar import random_backbone, random_detector, save_checkpoint
from support import sweep_except

HEAD, ANCHORS = "MODEL.DENSE_HEAD", "MODEL.DENSE_HEAD.ANCHOR_GENERATOR_CONFIG"
VOXEL_LAYER = {"point_cloud_range": RANGE, "voxel_size": [0.1, 0.1, 0.1], "max_num_points": 5}
GRID = {"point_range": RANGE, "voxel_size": [0.1, 0.1, 0.1]}


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    made = {}

    def checkpoint(make):
        if make not in made:
            made[make] = write_detector(tmp_path_factory.mktemp("weights"), make())[0]
        return made[make]

    return checkpoint


def export(checkpoint, out, **options):
    return onnxport.export(checkpoint, to="onnx", out=out, verify=False, **options)


def refusal(checkpoint, out, **options):
    with pytest.raises(onnxport.OnnxportError) as caught:
        export(checkpoint, out, **options)
    assert not out.exists()
    return f"{caught.value.message} {caught.value.hint}"


@pytest.mark.parametrize(
    ("make", "changes", "words"),
    [
        (second, {"MODEL.NAME": "PVRCNN", "MODEL.ROI_HEAD": {"NAME": "PVRCNNHead"}}, r"MODEL.ROI_HEAD \(PVRCNNHead\)"),
        (second, {"MODEL.BACKBONE_3D.NAME": "VoxelResBackBone8xVoxelNeXt"}, r"BACKBONE_3D \(\w+VoxelNeXt\)"),
        (second, {"MODEL.BACKBONE_3D.NAME": "VoxelBackBone8x"}, "backbone is VoxelResBackBone8x, and the config"),
        (second, {"MODEL.BACKBONE_3D.USE_BIAS": False}, "USE_BIAS"),
        (second, {"MODEL.BACKBONE_3D.last_pad": None}, "NUM_BEV_FEATURES is 384, and the map has 256"),
        (second, {"DATA_CONFIG.POINT_FEATURE_ENCODING.used_feature_list": ["x", "y", "z"]}, "4 columns.*gives them 3"),
        (pointpillars, {"MODEL.VFE.NAME": "DynPillarVFE"}, r"MODEL.VFE \(DynPillarVFE\)"),
        (pointpillars, {f"{HEAD}.NAME": "AnchorHeadMulti"}, "AnchorHeadMulti"),
        (pointpillars, {f"{HEAD}.CLASS_AGNOSTIC": True}, "CLASS_AGNOSTIC is True"),
        (pointpillars, {f"{HEAD}.TARGET_ASSIGNER_CONFIG.BOX_CODER": "PreviousResidualDecoder"}, "BOX_CODER is Prev"),
        (pointpillars, {f"{HEAD}.USE_DIRECTION_CLASSIFIER": None}, "also has dense_head.conv_dir_cls"),
        (pointpillars, {f"{ANCHORS}.0.anchor_bottom_heights": [-1, 0]}, "anchor_bottom_heights"),
        (pointpillars, {f"{ANCHORS}.1.feature_map_stride": 4}, r"\[1\].feature_map_stride is 4.*\[32, 40\]"),
        (pointpillars, {"MODEL.POST_PROCESSING.OUTPUT_RAW_SCORE": True}, "OUTPUT_RAW_SCORE"),
        (pointpillars, {"MODEL.POST_PROCESSING.NMS_CONFIG.MULTI_CLASSES_NMS": True}, "MULTI_CLASSES_NMS"),
        (pointpillars, {"MODEL.POST_PROCESSING.NMS_CONFIG.NMS_TYPE": "nms_normal_gpu"}, "NMS_TYPE is nms_normal"),
        (pointpillars, {"MODEL.POST_PROCESSING.SCORE_THRESH": "high"}, "SCORE_THRESH is not valid"),
        (pointpillars, {"MODEL.BACKBONE_2D.UPSAMPLE_STRIDES": [1, 2, 2]}, "UPSAMPLE_STRIDES.*more entries"),
        (pointpillars, {"MODEL.BACKBONE_2D.LAYER_NUMS": [1, 0]}, "also has backbone_2d.blocks.1.4"),
        (pointpillars, {"MODEL.BACKBONE_2D.LAYER_NUMS": [1, 2]}, "lacks backbone_2d.blocks.1.7"),
        (pointpillars, {"MODEL.BACKBONE_2D.LAYER_NUMS": [1]}, "LAYER_STRIDES has 2 entries, and LAYER_NUMS has 1"),
        (pointpillars, {"CLASS_NAMES": ["a", "b", "c"]}, r"conv_cls.weight has the shape \[8, .*3 of CLASS_NAMES"),
        (pointpillars, {"CLASS_NAMES": None, "class_names": ["a", "b"]}, "lacks CLASS_NAMES. It has class_names"),
        (pointpillars, {"DATA_CONFIG.DATA_PROCESSOR.0.DOUBLE_FLIP": True}, "DOUBLE_FLIP"),
        (pointpillars, {"DATA_CONFIG.DATA_PROCESSOR.0.NAME": "sample_points"}, "NAME is sample_points"),
        (pointpillars, {"DATA_CONFIG.POINT_FEATURE_ENCODING.filter_sweeps": True}, "filter_sweeps"),
        (pointpillars, {"DATA_CONFIG.POINT_CLOUD_RANGE": [0, 0, -3, 16.4, 8, 1]}, "20x41, 20x42"),
        (pointpillars, {"DATA_CONFIG._BASE_CONFIG_": "cfgs/gone.yaml"}, "builds on cfgs/gone.yaml"),
        (centerpoint, {"CLASS_NAMES": ["Car", "Pedestrian", "Cyclist", "Bus"]}, "the 4 classes of CLASS_NAMES"),
        (centerpoint, {"CLASS_NAMES": ["Car", "Cyclist"]}, "hm.2.weight has the shape .*CLASS_NAMES_EACH_HEAD"),
        (centerpoint, {f"{HEAD}.POST_PROCESSING.USE_IOU_TO_RECTIFY_SCORE": True}, "USE_IOU_TO_RECTIFY_SCORE"),
        (centerpoint, {f"{HEAD}.TARGET_ASSIGNER_CONFIG.FEATURE_MAP_STRIDE": 8}, "FEATURE_MAP_STRIDE is 8"),
        (mmdet3d_pointpillars, {"model.neck.type": "mmdet.FPN"}, "model.neck.type is mmdet.FPN"),
        (mmdet3d_pointpillars, {"model.voxel_encoder.mode": "avg"}, "mode is avg"),
        (mmdet3d_pointpillars, {"model.backbone.norm_cfg": {"type": "GN"}}, "norm_cfg.type is GN"),
        (mmdet3d_pointpillars, {"model.backbone.dilation": 2}, "does not know: model.backbone.dilation"),
        (mmdet3d_pointpillars, {"model.test_cfg.use_rotate_nms": False}, "use_rotate_nms"),
        (mmdet3d_pointpillars, {"model.bbox_head.num_classes": 3}, "3 of num_classes"),
        (mmdet3d_pointpillars, {"test_dataloader.dataset.pipeline.0.norm_intensity": True}, "norm_intensity"),
        (mmdet3d_centerpoint, {"model.pts_bbox_head.separate_head.type": "DCNSeparateHead"}, "DCNSeparateHead"),
        (mmdet3d_centerpoint, {"model.pts_middle_encoder.order": ("norm", "act", "conv")}, "order is"),
    ],
)
def test_what_is_not_followed_or_does_not_fit_is_named(checkpoint_of, tmp_path, out, make, changes, words):
    config = write_config(tmp_path, changed(make(), changes))
    assert re.search(words, refusal(checkpoint_of(make), out, config=config, task="detection"))


@pytest.mark.parametrize(
    ("weights", "make", "words"),
    [
        (second, pointpillars, "has a sparse backbone.*config.*pillar encoder"),
        (pointpillars, second, "has a pillar encoder.*config.*sparse backbone"),
        (centerpoint, pointpillars, "lacks dense_head.conv_cls.weight"),
        (mmdet3d_centerpoint, second, "it has no backbone_3d"),
    ],
)
def test_weights_of_another_model(checkpoint_of, tmp_path, out, weights, make, words):
    message = refusal(checkpoint_of(weights), out, config=write_config(tmp_path, make()), task="detection")
    assert re.search(words, message), message


def test_other_weights_and_settings_are_reported(tmp_path, out):
    config = write_config(tmp_path, changed(pointpillars(), {"MODEL.BACKBONE_2D.USE_ATTENTION": True}))
    state = random_detector(config)
    extra = state["dense_head.conv_cls.weight"]
    checkpoint = save_checkpoint(tmp_path / "a.pth", state | {"aux_head.conv.weight": extra})
    warnings = " ".join(export(checkpoint, out, config=config).warnings)
    assert "aux_head.conv.weight" in warnings
    assert "MODEL.BACKBONE_2D.USE_ATTENTION" in warnings
    second_stage = save_checkpoint(tmp_path / "b.pth", state | {"roi_head.fc.weight": extra})
    assert "also has roi_head.fc.weight" in refusal(second_stage, tmp_path / "b", config=config)


@pytest.mark.parametrize(
    ("config", "base"),
    [
        ("tools/cfgs/models/a.yaml", "tools/cfgs/data/base.yaml"),
        ("output/models/a/default/a.yaml", "tools/cfgs/data/base.yaml"),
        ("copied/a.yaml", "copied/base.yaml"),
        ("elsewhere/a.yaml", "work/cfgs/data/base.yaml"),
    ],
)
def test_the_base_config_is_found_and_merged(checkpoint_of, tmp_path, out, monkeypatch, config, base):
    own = pointpillars()
    data = own["DATA_CONFIG"] | {"POINT_CLOUD_RANGE": [0, 0, 0, 1, 1, 1]}
    own["DATA_CONFIG"] = {"POINT_CLOUD_RANGE": RANGE, "_BASE_CONFIG_": "cfgs/data/base.yaml"}
    own["DATA_CONFIG"]["POINT_FEATURE_ENCODING"] = {"src_feature_list": ["x", "y", "z", "ring", "intensity"]}
    for name, values in ((config, own), (base, data), ("work/other.yaml", {})):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(yaml.safe_dump(values, sort_keys=False))
    monkeypatch.chdir(tmp_path / "work")
    result = export(checkpoint_of(pointpillars), out, config=tmp_path / config)
    step = result.inputs[0].preprocess[0]
    assert (list(step.range), step.columns) == (RANGE, (0, 1, 2, 4))
    assert any(name.endswith("base.yaml") for name in result.source.files)


def test_a_detector_needs_its_config(checkpoint_of, out):
    assert "--config" in refusal(checkpoint_of(second), out, task="detection")
    assert "--config" in refusal(checkpoint_of(pointpillars), out)


def test_a_backbone_says_what_it_leaves_out_and_must_fit_the_neck(checkpoint_of, out):
    checkpoint = checkpoint_of(second)
    said = refusal(checkpoint, out, **GRID)
    assert re.search("256 channels, and the neck .* takes 384 .*last_pad.*--config", said)
    result = export(checkpoint, out, config=checkpoint.with_name("config.yaml"))
    assert (result.task, result.outputs[0].shape) == ("tensors", [1, 384, 16, 20])
    (warning,) = result.warnings
    assert re.search(r"Left out of model.pth: backbone_2d, dense_head \(3% of the parameters\).*--task", warning)


def test_a_stored_config_gives_the_grid_and_options_may_not_contradict_it(checkpoint_of, out):
    checkpoint = checkpoint_of(mmdet3d_centerpoint)
    said = refusal(checkpoint, out, preset="nuscenes")
    assert re.search("--preset nuscenes has the voxel size 0.075,0.075,0.2, .* states 0.1,0.1,0.1", said)
    assert "--voxel-size is 0.2,0.2,0.1" in refusal(checkpoint, out, voxel_size="0.2,0.2,0.1")
    assert "--point-range is" in refusal(checkpoint, out, point_range="0,0,-3,8,8,1", task="detection")
    assert export(checkpoint, out).outputs[0].shape == [1, 256, 16, 20]
    cropped = export(checkpoint, out, point_range="0,0,-3,8,8,1")
    assert cropped.outputs[0].shape == [1, 256, 10, 10]
    assert any("--point-range is 0,0,-3,8,8,1" in warning for warning in cropped.warnings)


@pytest.mark.parametrize(
    "model",
    [
        {"encoders": {"lidar": {"voxelize": VOXEL_LAYER, "backbone": {"sparse_shape": [160, 128, 41]}}}},
        {"data_preprocessor": {"voxelize_cfg": VOXEL_LAYER}},
    ],
)
def test_bevfusions_configs_give_the_grid_too(tmp_path, out, model):
    state = {f"lidar.{key}": value for key, value in random_backbone("SparseEncoder (BEVFusion)", 5, (4,) * 5).items()}
    text = as_python({"model": model, "test_pipeline": [{"type": "LoadPointsFromFile", "use_dim": 4}]})
    checkpoint = save_checkpoint(tmp_path / "fusion.pth", state, {"config": text})
    assert "--preset waymo has" in refusal(checkpoint, out, preset="waymo")
    result = export(checkpoint, out)
    assert result.outputs[0].shape == [1, 8, 20, 16]
    assert any("take points of 5 columns" in warning for warning in result.warnings)


def det3d_checkpoint(folder, text):
    state = {f"backbone.{key}": value for key, value in random_backbone("SpMiddleResNetFHD", 5, (4,) * 5).items()}
    return save_checkpoint(folder / "det3d.pth", state, {"config": text})


def test_a_stored_config_is_never_run(tmp_path, out):
    text = f"""import os
logger = open({str(tmp_path / "ran")!r}, "w")
model = dict(backbone=dict(type="SpMiddleResNetFHD"), neck=dict(logger=logger))
voxel_generator = dict(range={RANGE}, voxel_size=[0.1, 0.1, 0.1], max_points_in_voxel=7, max_voxel_num=[10, 900])
"""
    checkpoint = det3d_checkpoint(tmp_path, text)
    assert "heads of det3d" in refusal(checkpoint, out, task="detection")
    step = export(checkpoint, out).inputs[0].preprocess[0]
    assert (list(step.range), step.max_points, step.max_voxels) == (RANGE, 7, 900)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", ["for x in y: pass", "voxel_generator = dict(range=compute())", "other = 1"])
def test_the_options_stand_in_for_a_stored_config_that_is_no_data(tmp_path, out, text):
    checkpoint = det3d_checkpoint(tmp_path, text)
    assert "--preset" in refusal(checkpoint, out)
    assert any("not checked against" in warning for warning in export(checkpoint, out, **GRID).warnings)


def test_the_layout_of_mmdet3d_before_1_1_is_read_and_its_old_boxes_are_refused(tmp_path, out):
    config = mmdet3d_centerpoint()
    path = write_config(tmp_path, config)
    state = random_detector(path, "SparseEncoder (residual)")
    config["model"]["pts_voxel_layer"] = config["model"].pop("data_preprocessor")["voxel_layer"]
    config["data"] = {"test": config.pop("test_dataloader")["dataset"]}
    old, newer = (
        save_checkpoint(tmp_path / f"{version}.pth", state, {"config": as_python(config), "mmdet3d_version": version})
        for version in ("0.17.1", "1.0.0rc4")
    )
    assert re.search("mmdet3d 0.17.1.*--config", refusal(old, out, task="detection"))
    assert export(old, out).outputs[0].shape == [1, 256, 16, 20]
    assert (
        export(old, out, task="detection", config=path).postprocess == export(newer, out, task="detection").postprocess
    )


@pytest.mark.parametrize(
    "key", ["bbox_head.anchor_generator.rotations", "voxel_encoder.voxel_size", "voxel_encoder.point_cloud_range"]
)
def test_assumed_anchors_or_centres_are_inconclusive(checkpoint_of, tmp_path, out, key):
    config = write_config(tmp_path, changed(mmdet3d_pointpillars(), {f"model.{key}": None}))
    result = export(checkpoint_of(mmdet3d_pointpillars), out, config=config)
    assert result.verdict == "inconclusive"
    assert re.search(f"model.{key} = .*--config", result.reason)


@pytest.mark.parametrize(
    ("key", "option", "assumed"),
    sweep_except(
        [("max_voxels", "max_voxels", 20_000), ("max_num_points", "max_points", 10)],
        ("max_num_points", "max_points", 10),
    ),
)
def test_an_option_settles_a_limit_that_the_config_lacks(checkpoint_of, tmp_path, out, key, option, assumed):
    config = write_config(
        tmp_path, changed(mmdet3d_centerpoint(), {f"model.data_preprocessor.voxel_layer.{key}": None})
    )
    checkpoint = checkpoint_of(mmdet3d_centerpoint)
    result = export(checkpoint, out, config=config, task="detection")
    assert (result.verdict, getattr(result.inputs[0].preprocess[0], option)) == ("inconclusive", assumed)
    assert f"Give --{option.replace('_', '-')}" in result.reason
    assert export(checkpoint, out, config=config, task="detection", **{option: 7}).verdict == "unchecked"
    assert export(checkpoint, out, config=config).verdict == "unchecked"


def test_two_base_configs_that_differ_are_inconclusive(checkpoint_of, tmp_path, out):
    own, base, beside = pointpillars(), tmp_path / "cfgs/base.yaml", tmp_path / "base.yaml"
    data = own["DATA_CONFIG"]
    base.parent.mkdir()
    base.write_text(yaml.safe_dump(data))

    def verdict(name):
        config = write_config(tmp_path, own | {"DATA_CONFIG": {"_BASE_CONFIG_": name}})
        return export(checkpoint_of(pointpillars), out, config=config).verdict

    beside.write_text(f"# A copy.\n{base.read_text()}")
    assert verdict("cfgs/base.yaml") == "unchecked"
    beside.write_text(yaml.safe_dump(data | {"POINT_CLOUD_RANGE": [0, 0, 0, 1, 1, 1]}))
    assert (verdict("cfgs/base.yaml"), verdict(str(base))) == ("inconclusive", "unchecked")


@pytest.mark.parametrize(("other", "verdict"), [("model_ema", "unchecked"), ("teacher", "inconclusive")])
def test_a_checkpoint_with_two_networks(tmp_path, out, other, verdict):
    weights = random_backbone(widths=(4,) * 5)
    state = {f"{part}.{key}": value for part in ("model", other) for key, value in weights.items()}
    assert export(save_checkpoint(tmp_path / "two.pth", state), out, **GRID).verdict == verdict
