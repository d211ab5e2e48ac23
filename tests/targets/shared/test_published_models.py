"""Models that other people trained, through LiteRT, ncnn, OpenVINO and QNN."""

import shutil

import pytest

import onnxport
from converted import TARGETS

pytestmark = [pytest.mark.sweep, pytest.mark.timeout(1800)]
DETECTORS = ["fastestdet", "nanodet_m_320", "ultraface_rfb_320", "yolov5n", "yolov8n", "yolox_nano"]
MODELS = {
    "models/mobilefacenet.onnx": {"mean": 127.5, "std": 128, "task": "embedding"},
    "hf:timm/resnet18.a1_in1k": {},
    "mmseg/pspnet_v0.pth": {"shape": "96x160"},
    "models/yunet_n_dynamic.onnx": {"task": "detection", "shape": "320x320"},
    **{f"models/{name}.onnx": {"task": "detection"} for name in DETECTORS},
}


@pytest.fixture(scope="module")
def pictures(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coco")
    for path in sorted((data / "coco/images").iterdir())[:24]:
        shutil.copyfile(path, folder / path.name)
    return folder


def export(data, name, target, out, **options):
    source = name if name.startswith("hf:") else data / name
    return onnxport.export(source, to=target, out=out, **TARGETS[target], **MODELS.get(name, {}), **options)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, to) for name in MODELS for to in ("litert", "ncnn", "openvino")),
        *((name, "qnn") for name in [*MODELS][:3]),
    ],
)
def test_it_passes(data, pictures, out, name, target):
    result = export(data, name, target, out, samples=pictures)
    assert result.verdict == "passed", result.reason


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("litert", "fp16"),
        ("litert", "int8"),
        ("ncnn", "fp16"),
        ("ncnn", "int8"),
        ("openvino", "int8"),
        ("qnn", "w8a16"),
    ],
)
def test_mobilefacenet_passes_in_a_small_format(data, face_sets, out, target, precision):
    result = export(data, "models/mobilefacenet.onnx", target, out, samples=face_sets[0], precision=precision)
    assert (result.verdict, result.target.precision) == ("passed", precision), result.reason
    assert result.target.size < 0.6 * (data / "models/mobilefacenet.onnx").stat().st_size


@pytest.mark.parametrize("target", ["ncnn", "openvino"])
def test_yolox_keeps_its_boxes_in_int8(data, out, target):
    options = {"samples": data / "coco/images", "recipe": "int8", "min_agreement": 0.85}
    assert export(data, "models/yolox_nano.onnx", target, out, **options).budget.trials[0].agreement >= 0.85


def test_silero_passes_in_openvino_and_its_lstm_stops_ncnn(data, out):
    shape = {"input": [1, 576], "state": [2, 1, 128]}
    assert export(data, "models/silero_vad.onnx", "openvino", out, shape=shape).verdict == "passed"
    assert "The build fails at LSTM" in export(data, "models/silero_vad.onnx", "ncnn", out, shape=shape).reason


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("yolox_nano", {}),
        ("yolox_nano", {"precision": "w8a8"}),
        ("yolov8n", {}),
    ],
)
def test_detectors_with_silu_pass_in_qnn(data, pictures, out, name, options):
    samples = data / "coco/images" if options else pictures  # The interval of int8 needs them all.
    result = export(data, f"models/{name}.onnx", "qnn", out, samples=samples, **options)
    assert result.verdict == "passed", result.reason


def test_fp16_that_keeps_the_boxes_names_the_threshold_that_passes(data, pictures, out):
    options = {"samples": pictures, "skip_pass": "silu-as-tanh"}
    reason = export(data, "models/yolov8n.onnx", "qnn", out, **options).reason
    assert "To judge the build by that, give --min-agreement 0.85." in reason
    assert export(data, "models/yolov8n.onnx", "qnn", out, **options, min_agreement=0.85).verdict == "passed"


PICTURE_MODELS = {
    "deeplabv3_257": {"task": "segmentation", "mean": 127.5, "std": 127.5},
    "mnist": {"std": 255},
    "yolo11n-pose": {},
    "yolo26n": {"task": "detection"},
    "yolo26n-obb": {"task": "oriented-detection"},
    "yolov8n-seg": {},
}


@pytest.mark.parametrize("name", PICTURE_MODELS)
def test_the_other_picture_models_pass_in_litert(data, pictures, out, name):
    samples = sorted(pictures.iterdir())[:4]
    result = export(data, f"models/{name}.onnx", "litert", out, samples=samples, **PICTURE_MODELS[name])
    assert result.verdict == "passed", result.reason


def test_yolox_passes_in_litert_with_no_float_and_runs_wholly_on_an_ethos_u(data, out):
    options = {"samples": data / "coco/images", "precision": "int8", "chip": "ethos-u85-256"}
    result = export(data, "models/yolox_nano.onnx", "litert", out, **options)
    assert (result.verdict, result.target.float_nodes, result.cost.cpu_operators) == ("passed", [], {}), result.reason
