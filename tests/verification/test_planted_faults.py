"""Faults planted in real models. `verify` is given no samples, and real photos and speech say what each fault does."""

import zlib
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import pytest
from PIL import Image
from planting import FAULTS, REWRITES

import onnxport
from onnxport.runners.ort import ort_runner
from onnxport.verification import checks, comparison

pytestmark = [pytest.mark.sweep, pytest.mark.timeout(1800)]
HARMFUL = 1e-3


@dataclass(frozen=True)
class Subject:
    file: str
    faults: int
    """Small models get more, as each verdict costs less."""
    mean: float | tuple = 0
    std: float | tuple = 255
    bgr: bool = False
    options: dict = field(default_factory=dict)


SILERO = {"shape": {"input": [1, 576], "state": [2, 1, 128]}}
SUBJECTS = [
    Subject("mnist.onnx", 450),
    Subject("silero_vad.onnx", 45, options=SILERO),
    Subject("mobilefacenet.onnx", 135, 127.5, 128),
    Subject("ultraface_rfb_320.onnx", 108, 127, 128),
    Subject("yunet_n_dynamic.onnx", 135, std=1, bgr=True),
    Subject("fastestdet.onnx", 72, bgr=True),
    Subject("nanodet_m_320.onnx", 27, (103.53, 116.28, 123.675), (57.375, 57.12, 58.395), bgr=True),
    Subject("yolox_nano.onnx", 9, std=1, bgr=True),
    Subject("yolov5n.onnx", 9),
    Subject("yolov8n.onnx", 9),
    Subject("yolov8n_dynamic_int8.onnx", 9),
    Subject("yolov8n-seg.onnx", 9),
    Subject("yolo11n-pose.onnx", 9),
    Subject("yolo26n.onnx", 27),
    Subject("yolo26n_int8.onnx", 9),
    Subject("yolo26n-obb.onnx", 9),
    Subject("deeplabv3_257.onnx", 9, 127.5, 127.5),
]
each_subject = pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.file)


def photos_for(model, subject, data):
    import skimage.data

    weights = {tensor.name for tensor in model.graph.initializer}
    (port,) = (value for value in model.graph.input if value.name not in weights)
    shape = [size.dim_value or 320 for size in port.type.tensor_type.shape.dim[1:]]
    is_nhwc = shape[-1] == 3
    channels, height, width = np.roll(shape, 1) if is_nhwc else shape
    astronaut = skimage.data.astronaut()
    pictures = [Image.fromarray(astronaut[50:190, 155:295]), Image.fromarray(astronaut)]
    pictures += map(Image.open, sorted((data / "coco" / "images").rglob("*.jpg"))[:6])
    for picture in pictures:
        pixels = np.atleast_3d(picture.convert("RGB" if channels == 3 else "L").resize((width, height)))
        tensor = ((pixels[..., ::-1] if subject.bgr else pixels) - np.array(subject.mean, float)) / subject.std
        yield {port.name: (tensor if is_nhwc else tensor.transpose(2, 0, 1))[None].astype(np.float32)}


def speech_for(source, data):
    """Windows of a recording, each with the state that the ones before it left."""
    import soundfile

    audio, rate = soundfile.read(
        next(f for f in sorted((data / "speech" / "ljspeech").rglob("*")) if f.suffix in (".wav", ".flac"))
    )
    audio = np.interp(np.arange(0, len(audio), rate / 16000), np.arange(len(audio)), audio).astype(np.float32)
    audio, state = np.pad(audio, (2048, 0)), np.zeros((2, 1, 128), np.float32)
    with ort_runner(source).open() as run:
        for step in range(48):
            values = {"input": audio[None, 512 * step : 512 * step + 576], "state": state, "sr": np.array(16000)}
            state = run(values)["stateN"]
            if step % 3 == 0:
                yield values


class Truth:
    def __init__(self, subject, data):
        source = data / "models" / subject.file
        is_audio = subject.options is SILERO
        self.inputs = list(speech_for(source, data) if is_audio else photos_for(onnx.load(source), subject, data))
        with ort_runner(source).open() as run:
            self.outputs = [run(values) for values in self.inputs]

    def is_moved(self, path, limit):
        """Whether any output of any real input is off by more than this, in relative L2."""
        with ort_runner(path).open() as run:
            return any(
                not np.linalg.norm(actual - expected[name]) <= limit * np.linalg.norm(expected[name])
                for values, expected in zip(self.inputs, self.outputs, strict=True)
                for name, actual in run(values).items()
            )


def changed_copies(source, changes, count, path):
    """Writes each to `path`, and gives what was done to it."""
    original, made = onnx.load(source), 0
    for seed in range(4 * count):
        model, change = onnx.ModelProto(), changes[seed % len(changes)]
        model.CopyFrom(original)
        where = change(model, np.random.default_rng([zlib.crc32(source.name.encode()), seed]))
        if where and (model != original or change in REWRITES) and made < count:
            onnx.save(model, path)
            made += 1
            yield f"{seed}: {change.__name__} in {where}"
        if made == count:
            return
    raise AssertionError(f"Only {made} changes could be made.")


@pytest.fixture
def without_repeated_work(monkeypatch):
    """The source is read and run once for all its faults, and no failure is traced to its tensor."""
    open_source, run_reference, sides, runs = comparison._open_source, checks.run_reference, {}, []

    def open_once(model, *rest):
        if model.name == "copy.onnx" or model not in sides:
            sides[model] = open_source(model, *rest)
        return sides[model]

    def run_once(*arguments):
        if not runs:
            expected = run_reference(*arguments)
            runs.append(replace(expected, outputs=[dict(outputs) for outputs in expected.outputs]))
        return runs[0]

    monkeypatch.setattr(comparison, "_open_source", open_once)
    monkeypatch.setattr(checks, "run_reference", run_once)
    monkeypatch.setattr(comparison, "add_first_divergence", lambda *arguments: None)


def test_there_are_a_thousand_faults_in_all_the_models(data):
    assert sum(subject.faults for subject in SUBJECTS) >= 1000
    assert {subject.file for subject in SUBJECTS} == {path.name for path in (data / "models").glob("*.onnx")}


@each_subject
@pytest.mark.usefixtures("without_repeated_work")
def test_no_harmful_fault_passes(subject, data, tmp_path):
    source, copy, truth = data / "models" / subject.file, tmp_path / "copy.onnx", Truth(subject, data)
    accumulator, missed = Counter(), []
    for fault in changed_copies(source, FAULTS, subject.faults, copy):
        verdict = onnxport.verify(source, copy, **subject.options).verdict
        is_harmful = truth.is_moved(copy, HARMFUL)
        accumulator["harmful" if is_harmful else "slight", verdict] += 1
        missed += [fault] * (is_harmful and verdict == "passed")
    print(subject.file, dict(accumulator), missed)
    assert not missed
    assert accumulator["harmful", "failed"] >= subject.faults / 4


@each_subject
def test_harmless_rewrites_pass(subject, data, tmp_path):
    source, copy, truth = data / "models" / subject.file, tmp_path / "copy.onnx", Truth(subject, data)
    for rewrite in changed_copies(source, REWRITES, len(REWRITES), copy):
        assert not truth.is_moved(copy, 1e-6), rewrite
        result = onnxport.verify(source, copy, **subject.options)
        # Other nodes in a branch that cannot run at this size cannot be shown to be harmless.
        is_unseen = "activation_written_out" in rewrite and "else branch of If 'If_0'" in (result.reason or "")
        assert result.verdict == ("inconclusive" if is_unseen else "passed"), (rewrite, result.reason)


@each_subject
def test_a_correct_export_passes_without_samples(subject, data, out):
    source = data / "models" / subject.file
    result = onnxport.export(source, to="onnx", out=out, **subject.options)
    assert result.verdict == "passed", result.reason
    for again in (onnxport.verify(source, out), onnxport.verify(source, out / "model.onnx", **subject.options)):
        assert again.verdict == "passed", again.reason
