"""Exports through the real MMSegmentation. One file, so that it is imported once."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import onnxport
from onnxport import OnnxportError
from onnxport.processing import apply_steps
from onnxport.processing.segmentation import INPUT_SIZE, ResizeLogits, SlidingWindow
from onnxport.sources.torchvision_ops import prepare_torchvision
from scripts import support_table
from support import cli, operators, relative_l2, run_onnx, sweep_except

pytestmark = pytest.mark.filterwarnings("ignore")

CONFIG = """
norm_cfg = dict(type='SyncBN')
model = dict(
    type='EncoderDecoder',
    pretrained='open-mmlab://resnet18_v1c',
    data_preprocessor=dict(type='SegDataPreProcessor', mean=[100, 110, 120], std=[50, 60, 70], bgr_to_rgb=False),
    backbone=dict(type='UNet', base_channels=4, num_stages=2, strides=(1, 1), enc_num_convs=(1, 1), dec_num_convs=(1,),
                  downsamples=(True,), enc_dilations=(1, 1), dec_dilations=(1,), norm_cfg=norm_cfg),
    decode_head=dict(type='PSPHead', in_channels=8, in_index=0, channels=8, pool_scales=(1, 3), num_classes=3,
                     align_corners=True, norm_cfg=norm_cfg),
    auxiliary_head=dict(type='FCNHead', in_channels=4, channels=4, num_classes=3),
    test_cfg=dict(mode='whole'))
test_dataloader = dict(dataset=dict(pipeline=[dict(type='Resize', scale=(160, 128), keep_ratio=False)]))
"""
ONE_CHANNEL = CONFIG.replace("num_classes=3,", "num_classes=2, out_channels=1, threshold=0.45,")
CLASSES, PALETTE = ["road", "tree", "sky"], [(1, 2, 3), (4, 5, 6), (7, 8, 9)]


def train(text, path, stored_text=None):
    """A segmentor that the library built from the config as it is, and a checkpoint as its runner writes one."""
    prepare_torchvision()
    from mmengine import Config, DefaultScope, MessageHub
    from mmengine.model import revert_sync_batchnorm
    from mmseg.models import build_segmentor

    from onnxport.sources.mmseg.library import randomize

    torch.manual_seed(1)
    with DefaultScope.overwrite_default_scope("mmseg"):
        segmentor = revert_sync_batchnorm(build_segmentor(Config.fromstring(text, ".py").model)).eval()
    randomize(segmentor, (1, 3, 64, 64))
    with torch.no_grad():  # So that every label occurs.
        segmentor.decode_head.conv_seg.bias -= segmentor(torch.randn(1, 3, 64, 64)).mean((0, 2, 3))
    hub = MessageHub("training")
    hub.update_scalar("loss", 1.0)
    meta = {"cfg": stored_text or text, "dataset_meta": {"classes": CLASSES, "palette": PALETTE}}
    torch.save({"meta": meta, "state_dict": segmentor.state_dict(), "message_hub": hub.state_dict()}, path)
    return segmentor


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("mmseg") / "model.pth"
    path.with_suffix(".py").write_text(CONFIG)
    return train(CONFIG, path), path


def picture(height=128, width=160):
    import skimage.data

    return skimage.data.astronaut()[: 3 * height : 3, : 3 * width : 3].copy()


def predicted(segmentor, rgb):
    """What MMSegmentation itself answers, from the BGR pixels that its loader gives."""
    from mmseg.structures import SegDataSample

    sample = SegDataSample(metainfo={"ori_shape": rgb.shape[:2], "img_shape": rgb.shape[:2]})
    pixels = torch.from_numpy(rgb[..., ::-1].transpose(2, 0, 1).copy())
    with torch.no_grad():
        labels = segmentor.test_step({"inputs": [pixels], "data_samples": [sample]})[0].pred_sem_seg.data.numpy()
    assert len(np.unique(labels)) > 1
    return labels


def export(source, out, to="onnx", **options):
    result = onnxport.export(source, to=to, out=out, **options)
    assert result.verdict == "passed", result.reason
    return result


def labels_of(bundle, rgb):
    (value,) = run_onnx(bundle.path / "model.onnx", apply_steps(bundle.inputs[0].preprocess, rgb[None]))
    return apply_steps(bundle.outputs[0].postprocess, value, {INPUT_SIZE: rgb.shape[:2]})


@pytest.mark.parametrize(
    ("output", "shape", "steps"),
    [
        (None, [1, 3, 64, 80], ["resize_logits", "argmax"]),
        ("full-logits", [1, 3, 128, 160], ["argmax"]),
        ("labels", [1, 128, 160], []),
    ],
)
def test_each_output_leads_to_the_labels_of_mmsegmentation(trained, out, output, shape, steps):
    segmentor, path = trained
    bundle = export(path, out, output=output)
    (port,) = bundle.outputs
    assert (port.shape, [step.op for step in port.postprocess]) == (shape, steps)
    assert (port.classes, port.palette) == (CLASSES, PALETTE)
    assert bundle.checks[0].outputs[-1].measure == "label agreement"
    assert np.mean(labels_of(bundle, picture()) == predicted(segmentor, picture())) > 0.9998
    assert not bundle.warnings


@pytest.mark.parametrize("output", sweep_except(["logits", "labels"], "labels"))
def test_a_head_with_one_channel_is_thresholded(tmp_path, out, output):
    segmentor = train(ONE_CHANNEL, tmp_path / "binary.pth")
    bundle = export(tmp_path / "binary.pth", out, output=output)
    assert np.mean(labels_of(bundle, picture()) == predicted(segmentor, picture())) > 0.9998
    assert bundle.outputs[0].classes is None  # There are three names for two labels.


@pytest.mark.sweep
def test_dynamic_height_and_width(trained, out):
    segmentor, path = trained
    bundle = export(path, out, dynamic="height,width")
    assert bundle.inputs[0].shape == [1, 3, "height", "width"]
    assert np.mean(labels_of(bundle, picture(150, 94)) == predicted(segmentor, picture(150, 94))) > 0.9998


def test_a_wrong_processing_step_fails(trained, out, monkeypatch):
    right = ResizeLogits.calls
    wrong = lambda self, *names: right(self.model_copy(update={"align_corners": False}), *names)  # noqa: E731
    monkeypatch.setattr(ResizeLogits, "calls", wrong)
    result = onnxport.export(trained[1], to="onnx", out=out)
    assert result.verdict == "failed"
    assert "label agreement" in result.reason


def test_a_config_with_a_base_and_overrides(trained, tmp_path, out):
    path = trained[1]
    (tmp_path / "slide.py").write_text(
        f"_base_ = [{str(path.with_suffix('.py'))!r}, 'mmseg::_base_/default_runtime.py']"
    )
    overrides = ["model.test_cfg.mode=slide model.test_cfg.crop_size=(96,128)", "model.test_cfg.stride=64,32"]
    bundle = export(path, out, config=tmp_path / "slide.py", cfg_options=overrides)
    (port,) = bundle.inputs
    assert (port.shape, port.window, port.stride) == ([1, 3, 96, 128], (96, 128), (64, 32))
    assert onnxport.verify(path, out, config=tmp_path / "slide.py").verdict == "passed"


def test_the_sliding_window_is_held_against_mmsegmentations(trained, out, monkeypatch):
    sliding = {"cfg_options": "model.test_cfg.mode=slide model.test_cfg.crop_size=(32,48) model.test_cfg.stride=20,30"}
    check = export(trained[1], out, **sliding).checks[-1]
    assert (check.reference, check.verdict) == ("MMSegmentation's sliding window", "passed")
    monkeypatch.setattr(SlidingWindow, "settings", lambda self: dict(self) | {"stride": self.stride[::-1]})
    assert onnxport.export(trained[1], to="onnx", out=out, **sliding).verdict == "failed"


def test_the_graph_can_be_cut_at_an_inner_tensor(trained, out):
    bundle = export(trained[1], out, outputs="relu")
    assert (bundle.task, bundle.outputs[0].shape, bundle.inputs[0].kind) == ("tensors", [1, 4, 128, 160], "image")
    assert bundle.checks[-1].reference.startswith("PyTorch")


def test_the_export_scripts_spellings_where_opencv_cannot_load(trained, tmp_path, out):
    path = trained[1]
    Image.fromarray(picture()).save(tmp_path / "street.png")
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    flags = ["--input-img", "street.png", "--opset-version", 11, "--normalization-in-onnx", "--verify", "--json"]
    done = cli("export", path.with_suffix(".py"), "--checkpoint", path, "--to", "onnx", "-o", out, *flags, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    manifest = json.loads(done.stdout)
    assert (manifest["verdict"], manifest["target"]["opset"]) == ("passed", 11)
    assert "normalize" not in [step["op"] for step in manifest["inputs"][0]["preprocess"]]


@pytest.mark.parametrize(("transform", "verdict"), [("CLAHE", "inconclusive"), ("Pad", "unchecked")])
def test_a_transform_that_the_processing_steps_leave_out(trained, tmp_path, out, transform, verdict):
    (config := tmp_path / "more.py").write_text(CONFIG.replace("pipeline=[", f"pipeline=[dict(type='{transform}'), "))
    result = onnxport.export(trained[1], to="onnx", out=out, config=config, verify=False)
    assert result.verdict == verdict
    assert transform in " ".join([result.reason, *result.warnings])


def test_an_override_of_the_preparation_that_has_no_effect_is_refused(trained, tmp_path, out):
    (config := tmp_path / "more.py").write_text(f"{CONFIG}data_preprocessor = dict(mean=[100, 110, 120])")
    with pytest.raises(OnnxportError, match="does not reach the copies"):
        onnxport.export(trained[1], to="onnx", out=out, config=config, cfg_options="data_preprocessor.mean=0,0,0")


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        (".py", {}, "--random-weights"),
        (".pth", {"random_weights": True}, "no checkpoint"),
        (".pth", {"checkpoint": "other.pth"}, "is a checkpoint itself"),
        (".pth", {"config": "absent.py"}, "does not exist"),
        (".pth", {"cfg_options": "modle.a=1"}, "nearest names are: model"),
        (".pth", {"cfg_options": "model.decode_head.num_classes=4"}, r"conv_seg.weight is \[3, 8, 1, 1\]"),
        (".pth", {"cfg_options": {"model.decode_head.colour": 1}}, "cannot build.*colour"),
        (".pth", {"shape": "33x33"}, "does not run on.*divisible"),
        (".pth", {"dynamic": "height"}, "only be dynamic together"),
        (".pth", {"mean": "1,2"}, "--mean has 2 values"),
    ],
)
def test_bad_input_is_explained(trained, out, suffix, options, message):
    with pytest.raises(OnnxportError, match=message):
        export(trained[1].with_suffix(suffix), out, **options)


@pytest.mark.parametrize("layer", ["type='os.mkdir'", "type='mkdir', _scope_='os'", "type='this'", "type='VPD'"])
def test_a_stored_config_cannot_name_a_function_to_call(tmp_path, out, layer):
    neck = f"neck=dict({layer}, path={str(tmp_path / 'made')!r}), test_cfg="
    train(CONFIG, tmp_path / "model.pth", CONFIG.replace("test_cfg=", neck))
    with pytest.raises(OnnxportError, match="no plain layer"):
        export(tmp_path / "model.pth", out)
    assert not (tmp_path / "made").exists()


def test_inspect_reads_a_checkpoint_as_data(trained):
    facts = onnxport.inspect(trained[1])
    assert (facts["kind"], facts["decode_head"], facts["classes"]) == ("mmseg", "PSPHead", CLASSES)
    assert (facts["mean"], facts["channel_order"]) == ([100, 110, 120], "bgr")


@pytest.mark.parametrize("name", sweep_except(["pspnet_v0", "ocrnet_v1"], "pspnet_v0"))
def test_checkpoints_of_both_generations_for_the_kl730(data, out, name):
    expected = np.load(data / "mmseg" / f"{name}.expected.npz")
    bundle = export(data / "mmseg" / f"{name}.pth", out, "kneron", chip="kl730", bake_normalization=True)
    (logits,) = run_onnx(out / "model.onnx", expected["image_rgb"].transpose(2, 0, 1)[None].astype(np.float32) - 128)
    assert relative_l2(logits, expected["head_logits"]) < 1e-4
    assert np.abs(logits - expected["head_logits"]).max() < 1e-4
    assert np.array_equal(labels_of(bundle, expected["image_rgb"]), expected["labels"])
    assert not onnxport.check(out, to="kneron", chip="kl730").findings


@pytest.mark.sweep
def test_stdc_at_opset_11_is_as_small_as_knerons_optimiser_leaves_it(out):
    bundle = support_table.export("STDC", out, to="kneron", chip="kl720", opset=11, shape="128x256")
    assert bundle.verdict == "passed", bundle.reason
    assert len(operators(out / "model.onnx")) <= 101 + 3  # That leaves three Resizes whole, and so off the NPU.
    assert bundle.outputs[0].classes[:2] == ["road", "sidewalk"]


@pytest.mark.sweep
@pytest.mark.parametrize("target", [{"to": "onnx"}, {"to": "kneron", "chip": "kl720", "bake_normalization": True}])
@pytest.mark.parametrize("architecture", support_table.ARCHITECTURES)
def test_an_architecture_passes(out, architecture, target):
    shape = "512x1024" if architecture == "LR-ASPP" else "128x256"  # It has a fixed 49x49 pool.
    bundle = support_table.export(architecture, out, shape=shape, **target)
    assert bundle.verdict == "passed", bundle.reason


@pytest.mark.parametrize("architecture", sweep_except(support_table.ARCHITECTURES, "Fast-SCNN"))
def test_the_support_table_is_true(tmp_path, architecture):
    assert support_table.row(architecture, tmp_path) in support_table.PAGE.read_text()


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", ["STDC", "BiSeNetV2"])
def test_the_rknn_simulator(out, architecture):
    bundle = support_table.export(architecture, out, to="rknn", chip="rk3588", shape="128x256")
    assert bundle.verdict == "passed", bundle.reason
    assert "simulator" in bundle.checks[-1].runtime
