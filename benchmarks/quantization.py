"""Our int8 beside Rockchip's own calibration and NNCF, on trained models and the same samples."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnxport
from benchmarks.harness import table
from onnxport.core.job import Job, temporary_job
from onnxport.core.manifest import Check, Exported
from onnxport.core.running import Candidate, Reference, Runner, Sample
from onnxport.core.source import TaskChoice
from onnxport.data.kinds import reader_for
from onnxport.precision import Precision
from onnxport.program.ports import Interface
from onnxport.program.statements import feed_for
from onnxport.runners.ort import ort_runner
from onnxport.tasks.classification.task import SAME_TOP1
from onnxport.verification.checks import Verifier
from onnxport.verification.criteria import Acceptance

_COCO = {"task": "detection", "samples": "coco/images", "labels": "coco/labels"}
_FACES_IN_COCO = {"task": "detection", "samples": "coco/images"}
_IMAGENET = {"samples": "imagenet", "labels": "imagenet/labels.csv"}
MODELS = {
    "YOLOX-nano": ("models/yolox_nano.onnx", _COCO),
    "YOLOv8n": ("models/yolov8n.onnx", _COCO),
    "YOLO26n": ("models/yolo26n.onnx", _COCO),
    "MobileNetV3-small": ("hf:timm/mobilenetv3_small_100.lamb_in1k", _IMAGENET),
    "ResNet-18": ("hf:timm/resnet18.a1_in1k", _IMAGENET),
    "MobileFaceNet": (
        "models/mobilefacenet.onnx",
        {"task": "embedding", "mean": 127.5, "std": 128, "samples": "faces", "labels": "faces"},
    ),
    "NanoDet-m": ("models/nanodet_m_320.onnx", _COCO),
    "UltraFace": ("models/ultraface_rfb_320.onnx", _FACES_IN_COCO),
    "YuNet": ("models/yunet_n_dynamic.onnx", _FACES_IN_COCO | {"shape": "320x320"}),
    "DeepLabV3": (
        "models/deeplabv3_257.onnx",
        {"task": "segmentation", "mean": 127.5, "std": 127.5, "samples": "coco/images"},
    ),
    "YOLOv5n": ("models/yolov5n.onnx", _COCO),
    "FastestDet": ("models/fastestdet.onnx", _COCO),
}


@dataclass(frozen=True)
class Build:
    agreement: float
    accuracy: float | None = None
    cycles: int | None = None

    def cells(self) -> list[str]:
        accuracy = "" if self.accuracy is None else f", {self.accuracy:.3f}"
        return [f"{self.agreement:.4f}{accuracy}", f"{self.cycles / 1e6:.2f}" if self.cycles else ""]


@dataclass(frozen=True)
class Row:
    model: str
    accuracy: float | None
    ours: Build
    toolkit: Build
    nncf: Build

    @property
    def ratio(self) -> float:
        return (1 - self.ours.agreement) / (1 - max(self.toolkit.agreement, self.nncf.agreement))


def model_and_options(name: str) -> tuple[str | Path, dict[str, Any]]:
    data = Path(os.environ["ONNXPORT_TEST_DATA"])
    source, options = MODELS[name]
    options = {key: data / value if key in ("samples", "labels") else value for key, value in options.items()}
    return source if source.startswith("hf:") else data / source, options


def export(name: str, recipe: str, out: Path) -> Exported:
    source, options = model_and_options(name)
    return onnxport.export(source, to="rknn", chip="rk3588", out=out, recipe=recipe, min_agreement=0.001, **options)


def split_samples(name: str, ours: Exported, interface: Interface, job: Job) -> tuple[list[Sample], list[Sample]]:
    """Return the samples that calibrated our build, and those that tested it."""
    reader = reader_for(interface.inputs, job)
    entries = reader.entries([model_and_options(name)[1]["samples"]])
    samples = {sample.name: sample for sample in reader.load(entries, reread=True)}
    tested = next(check.samples for check in ours.checks if check.precision is Precision.INT8)
    return [samples[each] for each in ours.budget.calibration_samples], [samples[each] for each in tested]


def agreement_between(
    in_float: Runner, in_int8: Runner, interface: Interface, test: list[Sample], task: str, job: Job
) -> float:
    reference = Reference(lambda: test, in_float, interface=interface)
    candidate = Candidate("peer", in_int8, Precision.INT8, interface=interface)
    acceptance = Acceptance(threshold=0.001, has_normalization=True)
    (check,) = Verifier([reference], acceptance, job, TaskChoice(task)).verify([candidate]).checks
    return agreement_of(check)


def agreement_of(check: Check) -> float:
    """For a classifier this is the plain share of the same top-1, as other tools report it."""
    return min(each.other_measures.get(SAME_TOP1, each.agreement) for each in check.outputs if each.min_agreement)


def build_of(result: Exported) -> Build:
    check = next(check for check in result.checks if check.precision is Precision.INT8)
    accuracy = result.accuracy.bundle if result.accuracy else None
    return Build(agreement_of(check), accuracy, result.cost.cycles if result.cost else None)


def with_nncf(name: str, ours: Exported, folder: Path) -> Build:
    """Quantise the bundle's float graph with a scale for each tensor, and compare that with the graph."""
    os.environ["NNCF_CI"] = "1"  # This turns its telemetry off.
    import nncf
    from nncf.quantization.advanced_parameters import QuantizationParameters

    source, quantized = ours.path / "model.onnx", folder / "nncf.onnx"
    interface = ours.program.networks[source.name]
    with temporary_job() as job:
        calibration, test = split_samples(name, ours, interface, job)
        model = onnx.load(source)
        if model.opset_import[0].version < 13:
            model = onnx.version_converter.convert_version(model, 13)
        model = nncf.quantize(
            model,
            nncf.Dataset(calibration, lambda sample: dict(feed_for(interface.inputs, sample.values))),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(calibration),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.DISABLE,
                activations_quantization_params=QuantizationParameters(per_channel=False),
            ),
        )
        onnx.save(model, quantized)
        runners = [ort_runner(file).through(interface) for file in (source, quantized)]
        return Build(agreement_between(*runners, interface, test, ours.task, job))


def row(name: str, folder: Path) -> Row:
    ours, toolkit = (export(name, recipe, folder / recipe) for recipe in ("int8", "int8-toolkit"))
    accuracy = ours.accuracy.source if ours.accuracy else None
    return Row(name, accuracy, build_of(ours), build_of(toolkit), with_nncf(name, ours, folder))


def section(rows: list[Row]) -> str:
    cells = [
        [
            each.model,
            "" if each.accuracy is None else f"{each.accuracy:.3f}",
            *each.ours.cells(),
            *each.toolkit.cells(),
            each.nncf.cells()[0],
            f"{each.ratio:.2f}",
        ]
        for each in rows
    ]
    headings = ["Model", "Float", "onnxport", "M cycles", "Toolkit", "M cycles", "NNCF", "Ratio"]
    return f"""## int8

A cell is `agreement with the float model, accuracy`. A classifier's agreement is the share of equal top-1 answers.
onnxport and Rockchip's quick calibration (`int8-toolkit`) ran in the RK3588 simulator. NNCF ran in onnxruntime, with
one scale for each tensor, and keeps some tensors in float. The ratio is `(1 - ours) / (1 - better peer)`.
Its geometric mean is **{np.exp(np.mean(np.log([each.ratio for each in rows]))):.2f}**.

{table(headings, cells)}

All tools get the same calibration and test samples: 64 and 64 photos of COCO val2017, or 100 and 300 of ImageNet
(classifiers) or the Olivetti faces (MobileFaceNet). On 64 photos, 0.015 of mAP is noise. The quantiser was developed on
the first four models. The YOLOv8n and YOLO26n weights were restored from int8, which favours all tools."""


def run(folder: Path) -> str:
    return section([row(name, folder) for name in MODELS])
