"""Parakeets that transformers saved, against transformers' own answers."""

import json
import shutil
from functools import cache

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from safetensors.numpy import load_file, save_file

import onnxport
from benchmarks.parakeet import quantize_with_onnxruntime
from hub_models import parakeet
from onnxport import OnnxportError
from onnxport.core.job import Job
from onnxport.data.audio import read_audio
from onnxport.formats.hub import HubFolder, resolve
from onnxport.sources.nemo.hub_layout import HubParakeet
from onnxport.sources.nemo.network import read_network
from onnxport.sources.nemo.options import NemoOptions
from onnxport.sources.nemo.references import InNumpy
from support import ROOT, cli, relative_l2, weights

CLIP, RATE = ROOT / "examples/digits.flac", 16000
TDT, CTC = "hf:nvidia/parakeet-tdt-0.6b-v3", "hf:nvidia/parakeet-ctc-0.6b"
KINDS = {
    "TDT": {"biases": False, "mels": 128, "durations": [0, 1, 2, 4]},
    "RNNT": {"hidden_act": "tanh", "num_decoder_layers": 1, "shard": "20KB"},
    "CTC": {"dtype": "bfloat16"},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda head: parakeet(tmp_path_factory.mktemp("parakeet") / head, head, **KINDS[head]))


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved("TDT"), tmp_path / "copy")


def export(model, out, **options):
    return onnxport.export(model, to="sherpa-onnx", out=out, **options)


def errors_against_transformers(folder, head, audio, scratch):
    """The NumPy reference's relative errors from the audio to the logits."""
    import transformers

    numpy = InNumpy(read_network(HubParakeet(HubFolder(folder)).archive(), NemoOptions(), Job(scratch)))
    features = numpy.call("features", audio=audio)[None]
    feeds = {"audio_signal": features, "length": np.array([features.shape[2]])}
    model = getattr(transformers, f"ParakeetFor{head}").from_pretrained(folder, dtype=torch.float32).eval()
    inputs = transformers.ParakeetFeatureExtractor.from_pretrained(folder)(
        audio, sampling_rate=RATE, return_tensors="pt"
    )
    errors = {"features": relative_l2(features[0].T, inputs["input_features"][0, : features.shape[2]])}
    if head == "CTC":
        actual = numpy.call("ctc", **feeds)["logprobs"]
        with torch.no_grad():
            expected = model(**inputs).logits.log_softmax(-1)
        return errors | {"logits": relative_l2(actual, expected[:, : actual.shape[1]])}
    config, encoded = model.config, numpy.call("encoder", **feeds)["outputs"]
    tokens = np.array([[config.blank_token_id, 3, 7, 1]])
    zeros = np.zeros((config.num_decoder_layers, 1, config.decoder_hidden_size), np.float32)
    predicted = numpy.call("decoder", targets=tokens, target_length=np.array([4]), h=zeros, c=zeros)["outputs"]
    logits = numpy.call("joiner", encoder_outputs=encoded, decoder_outputs=predicted)["outputs"]
    with torch.no_grad():
        expected = model(**inputs, decoder_input_ids=torch.tensor(tokens))
    frames = encoded.shape[2]
    errors["encoder"] = relative_l2(encoded[0].T, expected.last_hidden_state[0, :frames])
    return errors | {"logits": relative_l2(logits, expected.logits[:, :frames])}


@pytest.mark.parametrize("head", KINDS)
def test_each_head_passes_against_a_reference_that_is_transformers(head, saved, tmp_path, out):
    errors = errors_against_transformers(saved(head), head, read_audio(CLIP, RATE), tmp_path)
    assert max(errors.values()) < 1e-4, errors
    result = export(saved(head), out, samples=CLIP)
    assert result.verdict == "passed", result.reason
    assert result.checks[-1].runtime.startswith("sherpa-onnx")
    assert (out / "tokens.txt").read_text().split()[::2] == ["<unk>", "\u2581", *"abcd", "\u2581a", "ab", "<blk>"]
    assert onnxport.inspect(saved(head))["heads"] == [head.lower()]


def test_a_verified_export_imports_no_framework(saved, out):
    done = cli("export", saved("TDT"), "--to", "sherpa-onnx", "--samples", CLIP, "-o", out, PYTHONPROFILEIMPORTTIME=1)
    assert done.stdout.startswith("passed")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"torch", "transformers", "nemo", "tokenizers", "sentencepiece", "librosa"}


@pytest.mark.parametrize(
    ("file", "key", "value", "message"),
    [
        ("config.json", "auto_map", {"AutoModel": "own.Model"}, "does not know that setting"),
        ("config.json", "encoder_config.hidden_act", "gelu", "hidden_act = gelu"),
        ("config.json", "encoder_config.convolution_bias", True, "biases in only some"),
        ("config.json", "encoder_config.num_hidden_layers", 1, "which is no part of a parakeet"),
        ("config.json", "encoder_config.num_hidden_layers", 10**6, "is missing"),
        ("config.json", "encoder_config", [1], "is damaged"),
        ("config.json", "blank_token_id", 0, "a blank that is not its last token"),
        ("config.json", "durations", [0, 1, 2, 10**9], "duration"),
        ("preprocessor_config.json", "feature_size", 80, "makes 80 mel bands, and the model takes 128"),
        ("preprocessor_config.json", "feature_size", 10**6, "feature_size = 1000000"),
        ("preprocessor_config.json", "sampling_rate", 8000, "sherpa-onnx always uses 16000"),
        ("preprocessor_config.json", None, None, "has no preprocessor_config.json"),
        ("tokenizer.json", "model.vocab", {"a": 0}, "has 1 tokens beside the blank, and the model has 8"),
        ("tokenizer.json", "model.vocab.a", 1e999, "cannot be read"),
        ("tokenizer.json", "model", "BPE", "cannot be read"),
        ("tokenizer.json", "added_tokens", [{"id": 2, "content": "a 0\nb"}], "tokens.txt cannot hold that"),
        ("tokenizer.json", None, None, "has no tokenizer.json"),
        ("model.safetensors", None, None, "Pickled weights"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(file, key, value, message, copy, out):
    if key:
        section = settings = json.loads((copy / file).read_text())
        for parent in key.split(".")[:-1]:
            section = section[parent]
        section[key.split(".")[-1]] = value
        (copy / file).write_text(json.dumps(settings))
    else:
        (copy / file).unlink()
    with pytest.raises(OnnxportError, match=message):
        export(copy, out)


@pytest.mark.parametrize(
    ("key", "message"),
    [("joint.enc.bias", "holds a weight twice"), ("prompt.weight", "prompt"), ("encoder.x", "no part")],
)
def test_no_weight_is_dropped(key, message, copy, out):
    save_file(load_file(copy / "model.safetensors") | {key: weights(12)}, copy / "model.safetensors")
    with pytest.raises(OnnxportError, match=message):
        export(copy, out)


def encode(bundle, clips):
    """The encoder's frames for all clips, one after another."""
    import transformers

    extract = transformers.ParakeetFeatureExtractor.from_pretrained(resolve(TDT))
    encoder, frames = onnxruntime.InferenceSession(next(bundle.glob("encoder*.onnx"))), []
    for clip in clips:
        features = extract(read_audio(clip, RATE), sampling_rate=RATE, return_tensors="pt")["input_features"].mT.numpy()
        frames += encoder.run(["outputs"], {"audio_signal": features, "length": np.array([features.shape[2]])})
    return np.concatenate(frames, axis=2)


@pytest.mark.sweep
@pytest.mark.timeout(3600)
class TestPublished:
    @pytest.mark.parametrize(("name", "head"), [(TDT, "TDT"), (CTC, "CTC")])
    def test_the_reference_and_its_words_are_those_of_transformers(self, name, head, data, tmp_path, out):
        import transformers

        clip = data / "speech/fleurs/fleurs-en-000.ogg"
        result = export(name, out, samples=clip)
        assert result.verdict == "passed", result.reason
        folder, audio = resolve(name), read_audio(clip, RATE)
        errors = errors_against_transformers(folder, head, audio, tmp_path)
        print(errors)
        assert max(errors.values()) < 1e-4, errors
        pipeline = transformers.pipeline("automatic-speech-recognition", str(folder), dtype=torch.float32)
        assert result.checks[-1].outputs[0].transcripts[0].reference == pipeline(audio)["text"].strip()

    def test_int8_keeps_the_words_and_is_closer_to_fp32_than_quantize_dynamic(self, data, tmp_path):
        clips = data / "speech/fleurs"
        assert export(TDT, tmp_path / "fp32").verdict == "passed"
        export(TDT, tmp_path / "int8", precision="int8", verify=False)
        quantize_with_onnxruntime(tmp_path / "fp32", tmp_path / "int8", tmp_path / "peer")
        rates = {
            name: onnxport.evaluate(tmp_path / name, samples=clips, labels=clips).value for name in ("fp32", "int8")
        }
        print(rates)
        assert rates["fp32"] <= 0.05
        assert rates["int8"] <= rates["fp32"] + 0.005
        # Words cannot rank two int8 builds: another processor, or inaudible noise, changes which has fewer errors.
        expected, *builds = (encode(tmp_path / name, sorted(clips.glob("*.ogg"))) for name in ("fp32", "int8", "peer"))
        ours, theirs = (relative_l2(each, expected) for each in builds)
        print(ours, theirs)
        assert ours < theirs

    def test_words_fall_inside_their_clips(self, data, tmp_path, out):
        clips = [read_audio(path, RATE) for path in sorted((data / "speech/ljspeech").glob("*.wav"))[:12]]
        gaps = [np.zeros(int(seconds * RATE), np.float32) for seconds in [2, 1, 35, 0.5, 5, 1.5] * 2]
        parts = [part for pair in zip(gaps, clips, strict=True) for part in pair]
        spans = np.cumsum(list(map(len, parts))).reshape(-1, 2) / RATE
        audio = np.concatenate(parts)
        soundfile.write(tmp_path / "joined.wav", audio + weights(len(audio), scale=3e-4), RATE)
        with onnxport.load(export(TDT, out, precision="int8", verify=False).path) as bundle:
            words = bundle.run(tmp_path / "joined.wav").words
        lines = sorted((data / "speech/ljspeech/transcripts.txt").read_text().splitlines())
        inside = [[word.text for word in words if start <= word.start <= word.end <= end] for start, end in spans]
        assert sum(map(len, inside)) == len(words)
        for heard, line in zip(inside, lines, strict=False):
            assert abs(len(heard) - len(line.rpartition("|")[2].split())) <= 3, heard
