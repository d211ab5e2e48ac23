"""Bundles in real sherpa-onnx, made where NeMo is not installed."""

import json
import tarfile

import numpy as np
import onnx
import pytest
import soundfile
import soxr
from old_sherpa import use_sherpa

import onnxport
from onnxport.formats.onnx import write
from onnxport.formats.onnx_metadata import edit_metadata, read_metadata
from onnxport.formats.speech import Speech
from onnxport.targets.sherpa import metadata
from support import ROOT, cli, snapshot, sweep_except

pytestmark = pytest.mark.usefixtures("without_nemo")
MODEL, CLIP = ROOT / "examples" / "digits.nemo", ROOT / "examples" / "digits.flac"
SPOKEN = "four two seven one"


def export(source, out, **options):
    return onnxport.export(source, to="sherpa-onnx", out=out, **options)


def heard(result):
    assert result.verdict == "passed", result.reason
    return {each.sample: each.candidate for each in result.checks[-1].outputs[0].transcripts}


def model_files(folder):
    return {name: data for name, data in snapshot(folder).items() if name not in ("onnxport.json", "report.html")}


def test_without_nemo_the_bundle_passes_against_numpy(out):
    result = export(MODEL, out, samples=CLIP)
    assert heard(result) == {"digits.flac": SPOKEN}
    assert all(check.reference.startswith("NumPy") for check in result.checks)
    assert result.checks[-1].outputs[0].transcripts[0].reference == SPOKEN
    assert set(model_files(out)) == {"encoder.onnx", "decoder.onnx", "joiner.onnx", "tokens.txt", "bpe.vocab"}
    assert (out / "tokens.txt").read_text().endswith("\n<blk> 11\n")
    assert read_metadata(out / "encoder.onnx") == {
        "vocab_size": "11",
        "normalize_type": "per_feature",
        "subsampling_factor": "8",
        "feat_dim": "80",
        "pred_rnn_layers": "1",
        "pred_hidden": "32",
        "model_type": "EncDecRNNTBPEModel",
        "is_tdt": "0",
        "version": "2",
        "model_author": "NeMo",
        "url": "",
        "comment": "RNNT model, exported by onnxport",
    }
    for name in ("encoder", "decoder", "joiner"):
        onnx.checker.check_model(out / f"{name}.onnx", full_check=True)


def test_asking_for_nemo_says_how_to_install_it(out):
    with pytest.raises(onnxport.OnnxportError, match=r"(?s)--verify-with nemo needs NeMo.*pip install 'nemo-toolkit"):
        export(MODEL, out, verify_with="nemo")


def test_the_printed_call_loads_the_bundle_and_takes_hotwords(out, monkeypatch):
    import sherpa_onnx

    call = export(MODEL, out, verify=False).advice[0].splitlines()[1].strip()
    monkeypatch.chdir(out)
    (out / "hot.txt").write_text("seven\n")
    hot = (
        ', hotwords_file="hot.txt", decoding_method="modified_beam_search", modeling_unit="bpe", bpe_vocab="bpe.vocab")'
    )
    for text in (call, call[:-1] + hot, call.replace("nemo_transducer", "")):
        loaded = eval(text, {"sherpa_onnx": sherpa_onnx})
        stream = loaded.create_stream()
        stream.accept_waveform(16000, soundfile.read(CLIP, dtype="float32")[0])
        loaded.decode_stream(stream)
        assert stream.result.text.strip() == SPOKEN


def test_a_verified_export_imports_neither_torch_nor_nemo(out):
    done = cli("export", MODEL, "--to", "sherpa-onnx", "-o", out, PYTHONPROFILEIMPORTTIME=1)
    assert done.returncode == 0
    assert not {"torch", "nemo"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert 'model_type="nemo_transducer"' in done.stdout


def test_every_container_and_a_second_export_give_the_same_files(digits, tmp_path, out):
    folder, plain = digits(), tmp_path / "plain.bin"
    with tarfile.open(plain, "w") as archive:
        archive.add(folder, "a/prefix")
    export(MODEL, out, verify=False)
    first = model_files(out)
    for source in (MODEL, folder, plain):
        export(source, out, verify=False)
        assert model_files(out) == first


def test_large_weights_go_into_one_file(out, monkeypatch):
    monkeypatch.setattr(write, "INLINE_LIMIT", 80_000)
    export(MODEL, out, verify=False)
    first = model_files(out)
    result = export(MODEL, out, samples=CLIP)
    assert heard(result) == {"digits.flac": SPOKEN}
    assert model_files(out) == first
    assert [name for name in first if name.endswith(".weights")] == ["encoder.weights"]
    assert (out / "encoder.weights").stat().st_mode == (out / "tokens.txt").stat().st_mode


def test_audio_of_any_rate_and_channel_count(tmp_path, out):
    audio, folder = soundfile.read(CLIP)[0], tmp_path / "clips"
    folder.mkdir()
    high = soxr.resample(audio, 16000, 44100)
    soundfile.write(folder / "stereo.wav", np.stack([0 * high, high], 1), 44100, "FLOAT")
    soundfile.write(folder / "six.flac", np.tile(soxr.resample(audio, 16000, 48000)[:, None], 6), 48000, "PCM_24")
    assert heard(export(MODEL, out, samples=folder)) == {"six.flac": SPOKEN, "stereo.wav": SPOKEN}


@pytest.mark.parametrize(
    ("changes", "seconds"),
    [
        ({"encoder.self_attention_model": "rel_pos_local_attn", "encoder.att_context_size": [16, 16]}, 600),
        pytest.param({}, 401, marks=pytest.mark.sweep),
    ],
)
def test_long_audio(changes, seconds, digits, tmp_path, out):
    audio = soundfile.read(CLIP)[0]
    repeats = seconds * 16000 // len(audio) + 1
    soundfile.write(tmp_path / "long.wav", np.tile(audio, repeats), 16000)
    text = heard(export(digits(changes), out, samples=tmp_path / "long.wav"))["long.wav"]
    assert text.count(SPOKEN) > 0.9 * repeats


UNIFIED = {"encoder.att_context_style": "chunked_limited_with_rc", "encoder.att_chunk_context_size": [[14], [7], [7]]}


def test_a_unified_bundle_needs_its_key_in_the_decoder_too(digits, out):
    model = digits(UNIFIED)
    assert "can stream, with a look-ahead of 1040 ms" in " ".join(export(model, out, verify=False).warnings)
    assert heard(export(model, out, streaming=True, samples=CLIP)) == {"digits.flac": SPOKEN}
    edit_metadata(out / "decoder.onnx", lambda keys: {})
    assert "the model needs streaming_model_type=" in onnxport.verify(model, out).reason


@pytest.mark.sweep
def test_the_least_version_streams_a_unified_model_and_the_one_before_does_not(digits, tmp_path, out, monkeypatch):
    result = export(digits(UNIFIED), out, streaming=True, verify=False)
    for version, is_right in ((result.target.least_version, True), ("2.0.1", False)):
        use_sherpa(version, tmp_path, monkeypatch)
        assert (onnxport.load(out).run(CLIP).text == SPOKEN) == is_right


def test_a_bundle_that_sherpa_cannot_load_fails(out, monkeypatch):
    derived = metadata._derived
    monkeypatch.setattr(metadata, "_derived", lambda speech: derived(speech) | {"vocab_size": 12})
    result = export(MODEL, out)
    assert result.verdict == "failed"
    assert "sherpa-onnx" in result.reason
    assert "sherpa-onnx.log" in result.files


@pytest.mark.parametrize("change", [{"normalize_type": ""}, {"subsampling_factor": "4"}, {"url": "tdt"}])
def test_metadata_that_was_edited_later_fails(change, out):
    export(MODEL, out, verify=False)
    edit_metadata(out / "encoder.onnx", lambda keys: keys | change)
    result = onnxport.verify(MODEL, out)
    assert result.verdict == "failed"
    assert f"the model needs {next(iter(change))}=" in result.reason


def test_without_sherpa_the_summary_says_so(out, monkeypatch):
    monkeypatch.setattr("onnxport.targets.sherpa.bundle.installed_version", lambda: None)
    assert "pip install 'sherpa-onnx" in export(MODEL, out).warnings[0]


def test_a_sherpa_that_is_too_old_is_named_and_never_used(out, monkeypatch):
    monkeypatch.setattr("onnxport.targets.sherpa.bundle.installed_version", lambda: "1.9.30")
    result = export(MODEL, out)
    assert (result.verdict, result.target.least_version) == ("passed", "1.12.36")
    assert "Use sherpa-onnx 1.12.36 or newer" in result.advice[1]
    assert "sherpa-onnx 1.9.30 is installed, and this model needs 1.12.36" in result.warnings[0]
    assert not any("sherpa-onnx" in check.runtime for check in result.checks)
    with pytest.raises(onnxport.OnnxportError, match=r"(?s)needs 1.12.36 or newer.*pip install 'sherpa-onnx"):
        onnxport.load(out)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "options", "too_old"),
    [
        ("tiny_tdt", {}, None),
        ("tiny_hybrid", {"head": "ctc"}, None),
        ("tiny_stream", {"streaming": True}, "1.13.4"),
        ("tiny_stream", {"streaming": True, "head": "ctc"}, "2.0.0"),
    ],
)
def test_the_least_version_serves_the_bundle_and_the_one_before_does_not(name, options, too_old, data, tmp_path, out):
    clips = data / "nemo" / "clips"
    result = export(data / "nemo" / f"{name}.nemo", out, samples=clips, **options)

    def share_heard_alike(version):
        with pytest.MonkeyPatch.context() as patch:
            use_sherpa(version, tmp_path, patch)
            with onnxport.load(out) as bundle:
                return np.mean([each.text == heard(result)[each.name] for each in bundle.run_all(clips)])

    assert share_heard_alike(result.target.least_version) > 0.95
    assert too_old is None or share_heard_alike(too_old) < 0.7


@pytest.mark.parametrize(
    "url", ["", "https://example.org/tdt-0.6b", "/home/tdtdtuser/m", "https://example.org/TDT#top"]
)
def test_no_url_changes_the_kind_of_model(url, out):
    result = export(MODEL, out, samples=CLIP, meta={"url": url, "comment": "mine", "feat_dim": 80, "licence": "MIT"})
    keys = read_metadata(out / "encoder.onnx")
    assert heard(result) == {"digits.flac": SPOKEN}
    assert "tdt" not in keys["url"]
    assert (keys["url"].replace("%64", "d"), keys["comment"], keys["licence"]) == (url, "mine", "MIT")
    as_tdt = metadata.metadata(Speech(**result.target.speech | {"head": "tdt"}), {"url": url})
    assert "tdt" in as_tdt["url"]
    assert as_tdt["url"].startswith(url)


def test_inspect(digits):
    found = onnxport.inspect(MODEL)
    assert (found["kind"], found["heads"], found["vocab_size"], found["needs_nemo_for"]) == ("nemo", ["rnnt"], 11, [])
    assert found["targets"] == ["sherpa-onnx"]
    assert onnxport.inspect(digits({"encoder.reduction": "pooling"}))["needs_nemo_for"] == [
        "encoder.reduction = pooling"
    ]
    assert "MultiTask" in onnxport.inspect(digits({"target": "nemo.EncDecMultiTaskModel"}))["cannot_be_exported"]


@pytest.mark.parametrize(
    ("name", "options", "share"),
    [
        *sweep_except(
            [(name, {}, 0.9) for name in ("tiny_rnnt", "tiny_tdt", "tiny_hybrid", "tiny_stream", "tiny_tdt_gap")],
            ("tiny_tdt", {}, 0.9),
        ),
        ("tiny_stream", {"streaming": True}, 0.85),
        pytest.param("tiny_stream", {"streaming": True, "look_ahead": 80}, 0.85, marks=pytest.mark.sweep),
    ],
)
def test_trained_models_say_what_nemo_says(name, options, share, data, out):
    said = json.loads((data / "nemo" / "transcripts.json").read_text())
    result = export(data / "nemo" / f"{name}.nemo", out, samples=data / "nemo" / "clips", **options)
    texts, references = heard(result), result.checks[-1].outputs[0].transcripts
    if "look_ahead" not in options:
        assert {each.sample: each.reference for each in references} == {clip: said[clip][name] for clip in said}
    assert sum(texts[clip] == said[clip][name] for clip in said) >= share * len(said)
