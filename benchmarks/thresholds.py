"""Agreement against the loss of accuracy, for builds that get worse step by step."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import yaml
from PIL import Image

import onnxport
from benchmarks import quantization
from benchmarks.harness import table
from onnxport.bundles import exact_candidate
from onnxport.core.job import temporary_job
from onnxport.core.manifest import answer_metrics
from onnxport.core.running import Reference
from onnxport.data.kinds import reader_for
from onnxport.precision import Precision
from onnxport.tasks import find_task
from onnxport.tasks.choice import task_of_bundle
from onnxport.verification.accuracy import read_ground_truth
from onnxport.verification.checks import Verifier
from onnxport.verification.criteria import Acceptance

_SPEECH = {"to": "sherpa-onnx", "samples": "speech/ljspeech", "labels": "speech/ljspeech/transcripts.txt"}
_SOURCES = quantization.MODELS | {"Whisper tiny": ("hf:openai/whisper-tiny", _SPEECH)}
FIRST_NOISE = {
    "ResNet-18": 0.015,
    "MobileNetV3-small": 0.003,
    "YOLOv8n": 0.015,
    "YOLOX-nano": 0.005,
    "FastestDet": 0.01,
    "MobileFaceNet": 0.01,
    "DeepLabV3": 0.005,
    "Whisper tiny": 0.04,
}
_VOC = [
    *("background", "airplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("dining table", "dog", "horse", "motorcycle", "person", "potted plant", "sheep", "couch", "train", "tv"),
]
_NOISE_STEP, _LAST_DROP = 1.4, 0.06


@dataclass(frozen=True)
class Build:
    task: str
    agreement: float
    interval: tuple[float, float]
    drop: float


def voc_masks(data: Path, folder: Path) -> Path:
    """Write COCO's masks with the class numbers of Pascal VOC."""
    names = yaml.safe_load((data / "coco/mask_classes.yaml").read_text())["classes"]
    numbers = np.array([_VOC.index(names[at]) if names.get(at) in _VOC else 0 for at in range(256)], np.uint8)
    folder.mkdir(exist_ok=True)
    for file in (data / "coco/masks").iterdir():
        Image.fromarray(numbers[np.asarray(Image.open(file))]).save(folder / file.name)
    return folder


def add_noise(file: Path, share: float, random: np.random.Generator) -> None:
    """Multiply each weight of the convolutions and matrix products by 1 plus normal noise of this size."""
    model = onnx.load(file)
    weights = {node.input[1] for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            values = onnx.numpy_helper.to_array(tensor)
            noisy = values * (1 + share * random.standard_normal(values.shape, np.float32))
            tensor.CopyFrom(onnx.numpy_helper.from_array(noisy, tensor.name))
    onnx.save(model, file)


def builds(name: str, folder: Path) -> Iterator[Build]:
    data = Path(os.environ["ONNXPORT_TEST_DATA"])
    source, options = _SOURCES[name]
    options = {"to": "onnx"} | options
    samples = data / options.pop("samples")
    labels = data / options.pop("labels") if "labels" in options else voc_masks(data, folder / "masks")
    clean, noisy = folder / "clean", folder / "noisy"
    manifest = onnxport.export(
        source if source.startswith("hf:") else data / source, out=clean, verify=False, **options
    )
    random = np.random.default_rng(0)
    with temporary_job() as job:
        original = exact_candidate(clean, manifest, job)
        task = task_of_bundle(manifest, original.interface)
        reader = reader_for(original.interface.inputs, job)
        loaded = reader.load(reader.entries([samples]), reread=True)
        truth = read_ground_truth(labels, task, original.interface, loaded, job)
        labelled = [sample for sample in loaded if sample.name in truth.labels]
        reference = Reference(lambda: labelled, original.runner, original.part, original.interface)
        acceptance = Acceptance(threshold=0.001, has_samples=True, has_normalization=True)
        verifier = Verifier([reference], acceptance, job, task, truth)
        share, drop = FIRST_NOISE[name], 0.0
        while drop < _LAST_DROP:
            shutil.copytree(clean, noisy, dirs_exist_ok=True)
            for file in noisy.glob("*.onnx"):
                add_noise(file, share, random)
            candidate = exact_candidate(noisy, manifest, job)
            result = verifier.verify([replace(candidate, precision=Precision.INT8)], candidate.file)
            (answer,) = answer_metrics(result.checks)
            share, drop = share * _NOISE_STEP, result.accuracy.drop
            if rates := result.accuracy.metrics.accept_rates:  # Among 40 people, rank-1 hides much.
                of_the_source = truth.score(verifier.expected[0].grades).metrics.accept_rates
                drop = max(drop, of_the_source.points[-1].tar - rates.points[-1].tar)
            yield Build(task.name, answer.agreement, answer.agreement_interval, drop)


def cell(build: Build) -> str:
    threshold = find_task(build.task).measure.default_threshold
    text = f"{build.agreement:.3f}: {build.drop:.3f}"
    if build.interval[1] < threshold:
        return f"**{text}**"
    return text if build.interval[0] >= threshold else f"*{text}*"


def section(found: dict[str, list[Build]]) -> str:
    rows = []
    for name, ladder in found.items():
        task = ladder[0].task
        rows.append([name, task, f"{find_task(task).measure.default_threshold:g}", ", ".join(map(cell, ladder))])
    return f"""## Agreement and accuracy

The default thresholds come from this table. We add more and more noise to the weights, until the model loses
{_LAST_DROP:g} of accuracy. An entry is `agreement: loss`. Plain is `passed`, *italic* is `inconclusive`, and **bold**
is `failed`. An embedding's loss is the larger of those in rank-1 and in true accepts at 0.1% false accepts.

{table(["Model", "Task", "Default", "Builds"], rows)}

Samples: 400 photos of ImageNet, 128 of COCO val2017 (100 with masks), 400 Olivetti faces and 32 clips of LJ Speech,
with their makers' labels. A loss is uncertain by 0.01 to 0.03."""


def run(folder: Path) -> str:
    return section({name: list(builds(name, folder)) for name in FIRST_NOISE})
