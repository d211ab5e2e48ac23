"""Published models by name, with no option but the target and the samples, against their libraries' own pipelines."""

import numpy as np
import pytest
import soundfile
import soxr
import torch
from PIL import Image

import onnxport
from onnxport.formats.hub import resolve
from onnxport.sources.torchvision_ops import prepare_torchvision
from support import relative_l2

prepare_torchvision()

MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"
sweep = pytest.mark.sweep


def passed(name, out, **options):
    result = onnxport.export(name, **{"to": "onnx", "out": out} | options)
    assert result.verdict == "passed", result.reason
    assert (result.source.name, result.source.revision) == (name, resolve(name).name)
    return result


def in_transformers(name, auto_class, photo):
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(resolve(name), backend="pil")
    model = getattr(transformers, auto_class).from_pretrained(resolve(name))
    with torch.no_grad():
        return processor, model(**processor(Image.open(photo), return_tensors="pt"))


@pytest.fixture
def sentences(data, tmp_path):
    lines = (data / "speech/ljspeech/transcripts.txt").read_text().splitlines()
    (tmp_path / "sentences.txt").write_text("\n".join(line.split("|")[1] for line in lines))
    return tmp_path / "sentences.txt"


def test_timm_resnet18(faces, out):
    import timm

    passed("hf:timm/resnet18.a1_in1k", out, samples=faces / "astronaut.png")
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(Image.open(faces / "cat.webp"))[None]).detach().numpy()
    with onnxport.load(out) as bundle:
        scores = bundle.run(faces / "cat.webp").outputs["logits"]
        assert "cat" in bundle.manifest.outputs[0].classes[scores.argmax()]
    assert relative_l2(scores, expected) < 1e-5


@sweep
@pytest.mark.parametrize(
    ("name", "auto_class", "theirs", "ours"),
    [
        ("hf:microsoft/resnet-50", "AutoModelForImageClassification", "logits", "logits"),
        ("hf:google/vit-base-patch16-224", "AutoModelForImageClassification", "logits", "logits"),
        ("hf:facebook/dinov2-small", "AutoModel", "pooler_output", "embedding"),
    ],
)
def test_a_model_for_pictures(faces, out, name, auto_class, theirs, ours):
    passed(name, out, samples=faces)
    expected = in_transformers(name, auto_class, faces / "cat.webp")[1][theirs]
    with onnxport.load(out) as bundle:
        assert relative_l2(bundle.run(faces / "cat.webp").outputs[ours], expected) < 1e-4


@sweep
def test_detr(data, out):
    name, (sample, photo) = "hf:facebook/detr-resnet-50", sorted(data.glob("coco/images/*.jpg"))[1:3]
    passed(name, out, samples=sample)
    processor, outputs = in_transformers(name, "AutoModelForObjectDetection", photo)
    (expected,) = processor.post_process_object_detection(outputs, target_sizes=[Image.open(photo).size[::-1]])
    with onnxport.load(out) as bundle:
        found, order = bundle.run(photo), expected["scores"].argsort(descending=True)
        assert "bed" in [bundle.manifest.outputs[0].classes[label] for label in found.labels]
    assert found.labels.tolist() == expected["labels"][order].tolist()
    assert np.allclose(found.boxes, expected["boxes"][order], atol=0.05)


@sweep
def test_minilm_and_its_int8_at_under_a_third_of_the_size(sentences, tmp_path):
    from sentence_transformers import SentenceTransformer

    full = passed(MINILM, tmp_path / "full", samples=sentences)
    small = passed(MINILM, tmp_path / "small", samples=sentences, precision="int8")
    assert small.files["model.onnx"].size + small.files["tokenizer.json"].size <= 0.3 * full.files["model.onnx"].size
    texts = ["A man is eating food.", "The train was late."]
    with onnxport.load(full.path) as bundle:
        found = bundle.run(texts).outputs["embedding"]
    assert relative_l2(found, SentenceTransformer(str(resolve(MINILM)), device="cpu").encode(texts)) < 1e-5


@sweep
def test_wav2vec2(data, out):
    import transformers

    name, clips = "hf:facebook/wav2vec2-base-960h", sorted(data.glob("speech/ljspeech/*.wav"))
    passed(name, out, samples=clips[1:5])
    audio = soxr.resample(*soundfile.read(clips[5], dtype="float32"), 16000)
    expected = transformers.pipeline("automatic-speech-recognition", str(resolve(name)), device="cpu")(audio)["text"]
    with onnxport.load(out) as bundle:
        assert bundle.run(clips[5]).text == expected
    assert onnxport.evaluate(out, samples=clips[0].parent, labels=clips[0].with_name("transcripts.txt")).value < 0.05


@sweep
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["hf:timm/resnet18.a1_in1k", "hf:microsoft/resnet-50"])
def test_a_resnet_goes_to_rk3588_in_int8_by_default(data, out, name):
    options = {"chip": "rk3588", "precision": "int8", "samples": data / "imagenet"}
    assert passed(name, out, to="rknn", **options).inputs[0].dtype == "uint8"
