"""Each kind of hub model gives its library's answer, and a processing step that is wrong fails the export."""

import shutil

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import hub_models
import onnxport
from hub_models import TEXTS
from onnxport.core.job import temporary_job
from onnxport.formats.hub import HubFolder
from onnxport.processing import decoders, image, speech, text
from onnxport.processing.image import resize
from onnxport.program.ports import Input, Interface, Output
from onnxport.program.statements import feed_for
from onnxport.recipes import run_recipe
from onnxport.sources.hub import pictures, timm_model
from onnxport.sources.hub.kinds import kind_of
from onnxport.sources.hub.load import decoding_check, open_network, preparation_check
from onnxport.sources.hub.options import HubOptions
from onnxport.verification.checks import Verifier
from onnxport.verification.criteria import Acceptance
from programs import python_results
from support import ROOT, relative_l2

DIGITS = ROOT / "examples/digits.flac"


def passed(source, out, **options):
    result = onnxport.export(source, **{"to": "onnx", "out": out} | options)
    assert result.verdict == "passed", result.reason
    return result


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "sentences.txt"
    path.write_text("\n".join(TEXTS))
    return path


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return hub_models.sentence_encoder(tmp_path_factory.mktemp("hub") / "encoder")


@pytest.fixture(scope="module")
def encoder_bundle(encoder, sentences):
    return passed(encoder, encoder.with_name("out"), samples=sentences, save_samples=True)


def test_a_classifier_has_its_names_and_its_librarys_scores(tmp_path, faces, out):
    import transformers

    folder = hub_models.resnet(tmp_path / "model")
    (tmp_path / "onnxport.toml").write_text(
        f"[[export]]\nsource = 'model'\nto = 'onnx'\nout = 'out'\nsamples = '{faces}'\nsave_samples = true"
    )
    assert [run_recipe(tmp_path, force=False)[0].status for _ in range(2)] == ["passed", "unchanged"]
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(folder)
    model = transformers.ResNetForImageClassification.from_pretrained(folder)
    expected = model(**processor(Image.open(faces / "cat.webp"), return_tensors="pt")).logits.detach().numpy()
    with onnxport.load(out) as bundle:
        assert (bundle.manifest.task, bundle.manifest.outputs[0].classes) == ("classification", ["cat", "dog", "bird"])
        assert relative_l2(bundle.run(faces / "cat.webp").outputs["logits"], expected) < 1e-5
        assert relative_l2(python_results(out, faces / "cat.webp")[0], expected) < 1e-5
    # The stored inputs have the network's size, and must not be enlarged and cropped again.
    assert onnxport.verify(out).verdict == "passed"


def test_a_sentence_encoder_gives_the_vectors_of_sentence_transformers(encoder, encoder_bundle, sentences, tmp_path):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(str(encoder), device="cpu").encode(TEXTS)
    assert [port.name for port in encoder_bundle.outputs] == ["embedding"]
    assert "tokenizer.json" in encoder_bundle.files
    with onnxport.load(shutil.copytree(encoder_bundle.path, tmp_path / "moved")) as bundle:
        singly = np.concatenate([result.outputs["embedding"] for result in bundle.run_all(sentences)])
        assert relative_l2(singly, expected) < 1e-5
        assert relative_l2(bundle.run(TEXTS).outputs["embedding"], expected) < 1e-5
        assert not bundle.warnings
        bundle.run(["a " * 40])
        assert "more than 32 tokens" in bundle.warnings[0]
        with pytest.raises(onnxport.OnnxportError, match=r'run\(\["a text"\]\)'):
            bundle.run("The cat sat. " * 50)


def test_a_text_bundle_is_verified_again_and_its_code_runs(encoder_bundle):
    assert onnxport.verify(encoder_bundle.path).verdict == "passed"
    assert onnxport.verify(encoder_bundle.path, encoder_bundle.path).verdict == "passed"
    with onnxport.load(encoder_bundle.path) as bundle:
        expected = bundle.run(["A text to try."]).outputs["embedding"]
    assert (
        relative_l2(python_results(encoder_bundle.path, "A text to try.", packages=["tokenizers"])[0], expected) < 1e-5
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.txt", b"\n \n", "holds no text"),
        ("photo.jpg", b"\xff\xd8\xff\xe0\x00\x10JFIF\x80", "not UTF-8"),
        ("table.csv", b"text,label\nhi,1", "is a table"),
    ],
)
def test_a_file_without_texts_is_refused(encoder_bundle, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with onnxport.load(encoder_bundle.path) as bundle, pytest.raises(onnxport.OnnxportError, match=cause):
        bundle.run(tmp_path / name)


def test_texts_are_read_whatever_saved_them(encoder_bundle, tmp_path):
    (tmp_path / "texts.txt").write_text("# one cat\r\n\r\n  a dog \r\n", encoding="utf-16", newline="")
    with onnxport.load(encoder_bundle.path) as bundle:
        found = np.concatenate([result.outputs["embedding"] for result in bundle.run_all(tmp_path / "texts.txt")])
        assert relative_l2(found, bundle.run(["# one cat", "a dog"]).outputs["embedding"]) < 1e-5


@pytest.mark.sweep
def test_detr_gives_its_librarys_boxes(tmp_path, faces, out):
    import transformers

    folder = hub_models.detr(tmp_path / "model")
    result = passed(folder, out, samples=faces / "cat.webp", score_threshold=0.1)
    assert (result.task, result.inputs[0].shape) == ("detection", [1, 3, "height", "width"])
    processor = transformers.DetrImageProcessorPil.from_pretrained(folder)
    picture = Image.open(faces / "cat.webp").resize((130, 300))
    with torch.no_grad():
        outputs = transformers.DetrForObjectDetection.from_pretrained(folder)(**processor(picture, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.1, [(300, 130)])
    with onnxport.load(out) as bundle:
        found, order = bundle.run(np.asarray(picture)), expected["scores"].argsort(descending=True)
    assert found.labels.tolist() == expected["labels"][order].tolist() != []
    assert np.allclose(found.boxes, expected["boxes"][order], atol=0.01)


def test_wav2vec2_gives_its_librarys_words_and_its_scores_are_compared_too(tmp_path, out):
    import soxr
    import transformers

    folder, audio = hub_models.wav2vec2(tmp_path / "model"), soxr.resample(*soundfile.read(DIGITS), 16000)
    soundfile.write(tmp_path / "long.wav", np.resize(audio, 31 * 16000), 16000)
    result = passed(folder, out, samples=[DIGITS, tmp_path / "long.wav"], save_samples=True)
    assert [each.output for each in result.checks[0].outputs] == ["transcript", "the scores of transcript"]
    assert result.checks[0].samples[:3] == ["digits.flac", "long.wav[0]", "long.wav[1]"]
    processor = transformers.Wav2Vec2Processor.from_pretrained(folder)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(folder)
    scores = model(**processor(audio.astype(np.float32), sampling_rate=16000, return_tensors="pt")).logits
    expected = processor.batch_decode(scores.argmax(-1))[0].split()
    with onnxport.load(out) as bundle:
        assert bundle.run(audio).text.split() == expected != []
        assert len(bundle.run(tmp_path / "long.wav").text) > len(bundle.run(audio).text)
    assert onnxport.verify(out).verdict == "passed"
    soundfile.write(tmp_path / "speech.wav", audio, 16000)
    assert python_results(result.path, tmp_path / "speech.wav") == [
        onnxport.load(out).run(tmp_path / "speech.wav").text
    ]


def test_a_resize_without_antialiasing_fails_the_export(tmp_path, faces, out, monkeypatch):
    monkeypatch.setattr(image, "resample", lambda pixels, height, width, kernel: resize(pixels, height, width))
    result = onnxport.export(hub_models.resnet(tmp_path / "model"), to="onnx", out=out, samples=faces)
    assert (result.verdict, [check.subject for check in result.checks]) == ("failed", ["preparation"])
    assert not out.exists()


def _keeps_repeats(logits, tokens):
    return np.array(" ".join("".join(tokens[index] for index in logits[0].argmax(-1)).split()))


def _without_the_prompt(texts, tokenizer, prefix, right=text.tokenize):
    return right(texts, tokenizer, "")


def failed_steps(folder):
    """The export's checks of the processing steps, without the seconds that tracing the graph takes."""
    with temporary_job() as job:
        network = open_network(HubFolder(folder), kind_of(HubFolder(folder)), HubOptions(), job)
        found = network.outputs(network.model, network.examples)
        shapes = {name: ["batch", *each.shape[1:]] for name, each in network.examples.items()}
        ports = [network.port(Input(name=name, shape=shape, dtype="float32"), name) for name, shape in shapes.items()]
        checks = [preparation_check(network, ports, list, "the library")]
        if network.decoding:
            interface = Interface(inputs=ports, outputs=[Output(name=name) for name in found])
            checks.append(decoding_check(network.decoding, interface, "the library"))
        return [
            ours.part
            for theirs, ours in checks
            if Verifier([theirs], Acceptance(), job).verify([ours]).verdict != "passed"
        ]


@pytest.mark.parametrize(
    ("make", "owner", "name", "wrong", "part"),
    [
        (hub_models.sentence_encoder, text, "tokenize", _without_the_prompt, "preparation"),
        (hub_models.wav2vec2, speech.DecodeCtc, "function", _keeps_repeats, "decoding"),
        (
            hub_models.wav2vec2,
            speech.Standardize,
            "function",
            lambda audio, epsilon: audio / audio.std(),
            "preparation",
        ),
        (hub_models.detr, decoders, "softmax", lambda x, axis: 1 / (1 + np.exp(-x)), "decoding"),
    ],
    ids=["prompt", "repeats", "mean", "softmax"],
)
def test_another_wrong_processing_step_fails_its_own_check(tmp_path, monkeypatch, make, owner, name, wrong, part):
    folder = make(tmp_path / "model")
    assert failed_steps(folder) == []
    monkeypatch.setattr(owner, name, wrong)
    assert failed_steps(folder) == [part]


@pytest.mark.parametrize(
    "settings",
    [
        {"image_processor_type": "ViTImageProcessor", "size": {"height": 24, "width": 40}},
        {"image_processor_type": "ViTImageProcessor", "size": 32, "resample": 0, "do_normalize": False},
        {"image_processor_type": "ViTImageProcessor", "size": 32, "do_rescale": False},
        {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 37}, "crop_size": 32},
        {"image_processor_type": "DeiTImageProcessor", "size": 39, "crop_size": 32},
        {"image_processor_type": "MobileViTImageProcessor", "size": 36, "crop_size": 32},
        {"image_processor_type": "PoolFormerImageProcessor", "size": 32, "crop_size": 32, "crop_pct": 0.9},
        {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 384},
        {"image_processor_type": "LevitImageProcessor", "size": {"shortest_edge": 32}, "crop_size": 32},
        {"image_processor_type": "EfficientNetImageProcessor", "size": 32, "image_std": [0.47, 0.48, 0.49]},
        {
            "image_processor_type": "EfficientNetImageProcessor",
            "size": 32,
            "rescale_offset": True,
            "include_top": False,
        },
        {
            "image_processor_type": "EfficientNetImageProcessor",
            "size": 32,
            "rescale_offset": True,
            "do_normalize": False,
        },
        {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 80, "longest_edge": 133}},
    ],
    ids=lambda settings: " ".join(map(str, settings.values())),
)
def test_the_steps_for_an_image_processor_give_its_tensor(tmp_path, settings):
    folder, random = HubFolder(hub_models.resnet(tmp_path, **settings)), np.random.default_rng(0)
    processor = pictures.open_processor(folder)
    port = pictures.preparation_of(processor, folder).port(Input(name="x", shape=[1, 3, "h", "w"], dtype="float32"), "")
    for size in [(32, 32), (80, 80), (80, 133), (300, 100), *random.integers(20, 200, (8, 2))]:
        pixels = random.integers(0, 256, (*size, 3), np.uint8)
        expected = processor(Image.fromarray(pixels), return_tensors="np")["pixel_values"]
        assert relative_l2(feed_for([port], {"x": pixels[None]})["x"], expected) < 1e-6


@pytest.mark.sweep
def test_dinov3_differs_from_its_processor_only_by_rounding(tmp_path, faces, out, monkeypatch):
    import transformers

    config = transformers.DINOv3ViTConfig(image_size=32, patch_size=16, **hub_models.SMALL)
    processor = transformers.DINOv3ViTImageProcessor(size={"height": 32, "width": 32})
    folder = hub_models.saved(tmp_path / "model", transformers.DINOv3ViTModel, config, processor)
    passed(folder, out, samples=faces)
    model = transformers.DINOv3ViTModel.from_pretrained(folder)
    expected = model(**processor(Image.open(faces / "cat.webp"), return_tensors="pt")).pooler_output.detach().numpy()
    assert relative_l2(onnxport.load(out).run(faces / "cat.webp").outputs["embedding"], expected) < 1e-2
    monkeypatch.setattr(pictures, "filter_of", lambda resample: "nearest")
    assert failed_steps(folder) == ["preparation"]


@pytest.mark.parametrize(("shape", "resized"), [(None, 40), ("48x48", 48), ("64x64", 80)])
def test_timms_test_size_has_its_own_crop(tmp_path, shape, resized):
    import timm

    settings = {"input_size": (3, 32, 32), "crop_pct": 0.8, "test_input_size": (3, 48, 48), "test_crop_pct": 1.0}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=settings)
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    with temporary_job() as job:
        network = timm_model.network(HubFolder(tmp_path), HubOptions.parse({"shape": shape}), job)
    port = network.port(Input(name="x", shape=[1, 3, "h", "w"], dtype="float32"), "")
    assert port.preprocess[0].resized == resized


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("make", "options", "shape"),
    [
        (hub_models.resnet, {"dynamic": "batch"}, ["batch", 3, 32, 32]),
        (hub_models.resnet, {"shape": "2x3x32x32", "input_names": "x", "output_names": "y"}, [2, 3, 32, 32]),
        (hub_models.resnet, {"to": "rknn", "chip": "rk3588"}, [1, 32, 32, 3]),
        (hub_models.resnet, {"to": "kneron", "chip": "kl720"}, [1, 3, 32, 32]),
        (hub_models.resnet, {"outputs": "relu"}, [1, 3, 32, 32]),
        (lambda folder: hub_models.resnet(folder, "ResNetModel"), {}, [1, 3, 32, 32]),
        (hub_models.detr, {"shape": "48x64", "iou_threshold": 0.5, "output_names": "a,b"}, [1, 3, 48, 64]),
        (hub_models.sentence_encoder, {"shape": "1x16", "cut_l2_norm": True}, [1, 16]),
        (hub_models.sentence_encoder, {"to": "rknn", "chip": "rk3588"}, [1, 32]),
        (lambda folder: hub_models.sentence_encoder(folder, "cls_token"), {"precision": "fp16"}, ["batch", "tokens"]),
        (lambda folder: hub_models.bert(folder, "BertForMaskedLM"), {}, ["batch", "tokens"]),
        (lambda folder: hub_models.bert(folder, "BertForSequenceClassification"), {}, ["batch", "tokens"]),
        (hub_models.wav2vec2, {}, [1, "samples"]),
    ],
)
def test_an_option_passes_without_samples_and_the_bundle_agrees_with_its_source(tmp_path, out, make, options, shape):
    folder = make(tmp_path / "model")
    assert passed(folder, out, **options).inputs[0].shape == shape
    evidence = onnxport.verify(folder, out)
    assert evidence.verdict == "passed", evidence.reason
