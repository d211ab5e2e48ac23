"""What is refused, and that an archive cannot run code."""

import gzip
import io
import random
import tarfile
from contextlib import suppress

import numpy as np
import pytest
import soundfile
import yaml

import onnxport
from onnxport import OnnxportError
from onnxport.data.audio import read_audio
from onnxport.sources.nemo import framework
from support import FUZZ, ROOT

MODEL, CLIP = ROOT / "examples" / "digits.nemo", ROOT / "examples" / "digits.flac"
NEEDS_NEMO = r".*only NeMo's own exporter.*pip install 'nemo-toolkit"


def export(source, out, **options):
    return onnxport.export(source, to="sherpa-onnx", out=out, **{"verify": False} | options)


def with_tokens(*first):
    return {"tokenizer": None, "joint.vocabulary": [*first, *"abcdefghijk"][:11]}


@pytest.mark.usefixtures("without_nemo")
@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"preprocessor.sample_rate": 8000}, {}, "sample_rate = 8000"),
        ({"preprocessor.window_stride": 0.02}, {}, "window_stride = 0.02"),
        ({"preprocessor.window_stride": None, "preprocessor.n_window_stride": 200}, {}, "window_stride = 0.0125"),
        ({"preprocessor.normalize": "all_features"}, {}, "normalize = all_features"),
        ({"preprocessor.log": False}, {}, "log = False"),
        ({"preprocessor._target_": "nemo.AudioToMFCCPreprocessor"}, {}, "mel spectrograms only"),
        (with_tokens("new york"), {}, "Token 0 is 'new york'"),
        (with_tokens("x", "<blk>"), {}, "Token 1 is '<blk>'"),
        ({"encoder.self_attention_model": "abs_pos"}, {}, "encoder.self_attention_model = abs_pos" + NEEDS_NEMO),
        ({"encoder.rotary": True}, {}, "encoder.rotary = True" + NEEDS_NEMO),
        ({"encoder.global_tokens": 2}, {}, "encoder.global_tokens = 2" + NEEDS_NEMO),
        ({"decoder.normalization_mode": "layer"}, {}, "decoder.normalization_mode = layer" + NEEDS_NEMO),
        ({"decoder.prednet.gru": 1}, {}, "decoder.prednet.gru = 1" + NEEDS_NEMO),
        ({"joint.jointnet.activation": "gelu"}, {}, "joint.jointnet.activation = gelu" + NEEDS_NEMO),
        ({"encoder.use_bias": False}, {}, r"the weight encoder\.layers\.0\.\S+bias and 10 more" + NEEDS_NEMO),
        ({"encoder.n_layers": 2}, {}, r"encoder\.layers\.1\..* is missing"),
        ({"decoder.blank_as_pad": False}, {}, "blank_as_pad"),
        ({"decoder.prednet.rnn_hidden_size": 64}, {}, "projected LSTM"),
        ({"decoding.big_blank_durations": [2, 4]}, {}, "several blanks"),
        ({"joint.num_extra_outputs": 2, "decoding.durations": [1, 1]}, {}, "durations"),
        ({"target": "nemo.collections.asr.models.EncDecMultiTaskModel"}, {}, "EncDecMultiTaskModel"),
        ({}, {"head": "ctc"}, "no ctc head"),
        ({}, {"streaming": True}, "cannot stream"),
        ({}, {"look_ahead": 80}, "without --streaming"),
        ({}, {"name": "other"}, "--name does not apply"),
        ({}, {"meta": "feat_dim=128"}, "contradicts the model, which has feat_dim=80"),
        ({}, {"meta": "is_tdt=1"}, "contradicts the model"),
        ({}, {"meta": "is_giga_am=1"}, "does not apply"),
        ({}, {"meta": "cache_last_time_dim1=1"}, "does not apply"),
    ],
)
def test_refused(changes, options, message, digits, out):
    with pytest.raises(OnnxportError, match=f"(?s){message}"):
        export(digits(changes), out, **options)
    assert not out.exists()


def test_another_window_is_inconclusive(digits, out):
    result = export(digits({"preprocessor.window_size": 0.02}), out)
    assert result.verdict == "inconclusive"
    assert "window_size = 0.02" in result.reason


@pytest.mark.parametrize(
    "changes",
    [
        {"encoder._target_": "pathlib.Path.touch"},
        {"encoder._target_": "ConformerEncoder"},
        {"encoder._target_": "nemo.collections.asr.models.ASRModel.restore_from"},
        {"encoder.dropout": {"_target_": "pathlib.Path.touch"}},
        {"encoder.dropout": [{"cls": "pathlib.Path.touch"}]},
        {"encoder.dropout": "${oc.env:HOME}"},
        {"preprocessor._args_": [1]},
        {"adapters": {"one": {"_target_": "pathlib.Path.touch"}}},
    ],
)
def test_nemo_is_never_started_on_a_config_that_names_code(changes, digits, out, monkeypatch):
    monkeypatch.setattr(framework, "Worker", lambda *arguments: pytest.fail("NeMo was started"))
    with pytest.raises(OnnxportError, match="could make NeMo run code"):
        export(digits(changes), out, verify=True, verify_with="nemo")


@pytest.mark.parametrize("name", ["RNNEncoder", "rnn_encoder.RNNEncoder", "SqueezeformerEncoder"])
@pytest.mark.usefixtures("without_nemo")
def test_another_of_nemos_own_encoders_is_unsupported_and_no_danger(name, digits, out):
    with pytest.raises(OnnxportError, match=f"NeMo's {name.split('.')[-1]} as its encoder, and onnxport does not supp"):
        export(digits({"encoder._target_": f"nemo.collections.asr.modules.{name}"}), out)


@pytest.mark.sweep
def test_verifying_runs_nothing_from_the_checkpoint(digits, tmp_path, out):
    import torch

    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    path = digits() / "model_weights.ckpt"
    torch.save(torch.load(path) | {"extra": Touch()}, path)
    with pytest.raises(OnnxportError, match="cannot load"):
        export(path.parent, out, verify=True, verify_with="nemo")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: !!python/name:os.getcwd", "cannot be read"),
        ("[" * 500, "deeply nested"),
        ("a: &a [*a]", "too large"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "too large"),
        ("just text", "not a mapping"),
        ("{}", "lacks preprocessor"),
    ],
    ids=range(6),
)
def test_bad_configs(text, message, digits, out):
    folder = digits()
    (folder / "model_config.yaml").write_text(text)
    with pytest.raises(OnnxportError, match=message):
        export(folder, out)


def test_links_in_an_archive_are_not_followed(digits, tmp_path, out):
    folder, path = digits(), tmp_path / "linked.nemo"
    with tarfile.open(path, "w") as archive:
        archive.add(folder / "model_config.yaml", "../model_config.yaml")
        link = tarfile.TarInfo("model_weights.ckpt")
        link.type, link.linkname = tarfile.SYMTYPE, str(folder / "model_weights.ckpt")
        archive.addfile(link)
    with pytest.raises(OnnxportError, match=r"holds no model_weights\.ckpt"):
        export(path, out)


@pytest.mark.usefixtures("without_nemo")
def test_damaged_archives_give_only_our_error(tmp_path, out):
    rng, path, plain = random.Random(0), tmp_path / "damaged.nemo", gzip.decompress(MODEL.read_bytes())
    with tarfile.open(fileobj=io.BytesIO(plain)) as archive:
        starts = [member.offset_data for member in archive]
    for whole in (plain, MODEL.read_bytes()):
        path.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(OnnxportError, match="truncated"):
            export(path, out)
    for _ in range(150 * FUZZ):
        data = bytearray(plain)
        for _ in range(3):
            data[rng.choice(starts) + rng.randrange(-100, 1200)] = rng.randrange(256)
        path.write_bytes(data)
        with suppress(OnnxportError):
            export(path, out)


@pytest.mark.usefixtures("without_nemo")
def test_odd_config_values_give_only_our_error(digits, out):
    def keys(section, prefix=""):
        for key, value in section.items():
            yield f"{prefix}{key}"
            yield from keys(value, f"{prefix}{key}.") if isinstance(value, dict) else ()

    rng, present = random.Random(0), keys(yaml.safe_load((digits() / "model_config.yaml").read_text()))
    names = [*present, "encoder.att_context_size", "encoder.conv_context_size", "joint.num_extra_outputs", "adapters"]
    values = [None, 0, -1, 3, 10**30, 0.5, float("nan"), "x", True, [], [0, 0], [[1]], {}, {"a": 1}]
    for _ in range(100):
        with suppress(OnnxportError):
            export(digits({rng.choice(names): rng.choice(values)}), out)


def test_bad_audio(tmp_path):
    path = tmp_path / "clip.wav"
    for audio, message in ((np.zeros(0), "less than"), (np.full(4000, np.nan), "not finite")):
        soundfile.write(path, audio, 16000, "FLOAT")
        with pytest.raises(OnnxportError, match=message):
            read_audio(path, 16000)
    path.write_text("words")
    with pytest.raises(OnnxportError, match="cannot be read as audio"):
        read_audio(path, 16000)
