"""Whisper models that transformers builds and saves, against its own answers and in real sherpa-onnx."""

import base64
import json
import shutil
from functools import cache

import numpy as np
import onnx
import pytest
import soundfile
from old_sherpa import use_sherpa

import onnxport
from hub_models import whisper
from onnxport import OnnxportError
from onnxport.data.audio import read_audio
from onnxport.formats.onnx_metadata import edit_metadata, read_metadata
from onnxport.sources.whisper import graphs, settings, source
from onnxport.targets.sherpa.bundle import Details
from onnxport.targets.sherpa.family import Hypothesis
from programs import python_results
from support import ROOT, relative_l2, run_onnx, weights

CLIP, RATE, TINY = ROOT / "examples" / "digits.flac", 16000, "hf:openai/whisper-tiny"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a random model."""

    @cache
    def make(*arguments, **settings):
        return whisper(tmp_path_factory.mktemp("whisper"), *arguments, **settings)

    return make


@pytest.fixture
def edited(saved, tmp_path):
    def edit(file, **changes):
        path = shutil.copytree(saved(), tmp_path / "edited") / file
        if changes:
            path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        else:
            path.unlink()
        return path.parent

    return edit


def export(model, out, **options):
    return onnxport.export(model, to="sherpa-onnx", out=out, **options)


@pytest.mark.parametrize(
    "kind", [{}, {"multilingual": False, "tied": False}, {"mels": 128, "dtype": "float16", "shard": "50KB"}]
)
def test_each_kind_passes_and_runs_in_sherpa(kind, saved, out):
    result = export(saved(**kind), out, samples=CLIP)
    assert result.verdict == "passed", result.reason
    assert [check.subject for check in result.checks] == ["encoder", "decoder", "tokens", "transcripts"]
    assert all(check.reference.startswith("transformers") for check in result.checks)
    assert result.checks[-1].runtime.startswith("sherpa-onnx")
    assert all(each.reference and each.candidate for each in result.checks[-1].outputs[0].transcripts)
    assert f'language="{"" if kind.get("multilingual", True) else "en"}"' in result.advice[0]
    for name in ("encoder", "decoder"):
        onnx.checker.check_model(out / f"{name}.onnx", full_check=True)
    assert run_onnx(out / "encoder.onnx", weights(1, kind.get("mels", 80), 101))[0].shape == (2, 1, 51, 32)


def swap_two_spellings(pieces, added, right=settings._spellings):
    spellings = right(pieces, added)
    return spellings | {5: spellings[6], 6: spellings[5]}


def swap_the_tasks(ids, right=settings._special_tokens):
    tokens = right(ids)
    return tokens.model_copy(update={"transcribe": tokens.no_speech})


@pytest.mark.parametrize(
    ("where", "name", "fault", "file"),
    [
        (graphs, "_gelu", lambda op, x: op.Mul(x, op.Sigmoid(op.Mul(x, 1.702))), "encoder.onnx"),
        (graphs, "_MASKED", 0.0, "decoder.onnx"),
        (settings, "_spellings", swap_two_spellings, "tokens.txt"),
        (settings, "_special_tokens", swap_the_tasks, "tokens.txt"),
    ],
)
def test_a_planted_fault_fails(where, name, fault, file, saved, out, monkeypatch):
    monkeypatch.setattr(where, name, fault)
    result = export(saved(), out)
    assert result.verdict == "failed"
    assert result.reason.startswith(file)
    assert not out.exists()


def test_graphs_that_only_sherpa_cannot_run_fail(saved, out):
    """It binds the inputs by their order, and answers an error with an empty text."""
    export(saved(), out, verify=False)
    model = onnx.load(out / "decoder.onnx")
    model.graph.input.insert(3, model.graph.input.pop(1))
    onnx.save(model, out / "decoder.onnx")
    result = onnxport.verify(saved(), out)
    assert [check.verdict for check in result.checks] == ["passed", "passed", "passed", "failed"]
    assert result.verdict == "failed"
    assert "It cannot run the graphs" in result.reason


def test_metadata_that_was_edited_later_fails(saved, out):
    export(saved(), out, verify=False)
    edit_metadata(out / "encoder.onnx", lambda keys: keys | {"eot": "3"})
    assert "the model needs eot=257" in onnxport.verify(saved(), out).reason


@pytest.mark.parametrize("spelling", ["\u8a9e".encode()[:2], b'"\\\n\xe8'])
def test_tokens_that_are_parts_of_characters_do_not_stop_a_run(spelling, saved, out):
    export(saved(), out, verify=False)
    (out / "tokens.txt").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(b"a" + spelling), n) for n in range(257)))
    with onnxport.load(out) as bundle:
        assert bundle.run(CLIP).text.count("a") > 3


def test_stored_samples_are_run_again(saved, out):
    export(saved(), out, samples=CLIP, save_samples=True)
    assert onnxport.verify(out).verdict == "passed"


@pytest.mark.parametrize("recipe", ["int8", "int8-weights"])
def test_int8_holds_the_table_of_tokens_once(recipe, saved, tmp_path, out):
    full = export(saved(), tmp_path / "full", verify=False).path
    export(saved(), out, recipe=recipe, verify=False)
    tables = [each for each in onnx.load(out / "decoder.int8.onnx").graph.initializer if sorted(each.dims) == [32, 267]]
    assert [table.data_type for table in tables] == [onnx.TensorProto.UINT8]
    empty, cross = np.zeros((2, 2, 24, 32), np.float32), weights(2, 2, 9, 32)
    feeds = np.arange(0, 260, 13).reshape(2, 10), empty, empty, cross, cross, np.array([0])
    assert (
        relative_l2(run_onnx(out / "decoder.int8.onnx", *feeds)[0], run_onnx(full / "decoder.onnx", *feeds)[0]) < 0.05
    )


def test_the_language_is_the_option_or_the_one_that_was_saved(edited, out):
    folder = edited("generation_config.json", language="german", task="translate")
    assert 'language="de", task="translate"' in export(folder, out, verify=False).advice[0]
    assert read_metadata(out / "encoder.onnx")["sot_sequence"] == "258,260,262"
    with pytest.raises(OnnxportError, match="--language auto, or one of: de, en"):
        export(folder, out, language="xx")
    assert 'language="en"' in export(folder, out, verify=False, language="EN").advice[0]
    assert 'language=""' in export(folder, out, verify=False, language="auto").advice[0]


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"activation_function": "relu"}, "activation_function = relu"),
        ("config.json", {"architectures": ["WhisperForAudioClassification"]}, "speech recognisers"),
        ("config.json", {"decoder_layers": 1}, "does not use"),
        ("config.json", {"encoder_ffn_dim": 8}, "not of one model"),
        ("config.json", {"num_mel_bins": 128}, "makes 80 mel bands, and the model takes 128"),
        ("config.json", {"vocab_size": 100}, "more tokens than the model"),
        ("tokenizer.json", {"added_tokens": []}, "lacks '<|startoftranscript|>'"),
        ("tokenizer.json", {}, "neither tokenizer.json nor vocab.json"),
        ("model.safetensors", {}, "has no model.safetensors"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(file, changes, message, edited, out):
    with pytest.raises(OnnxportError) as error:
        export(edited(file, **changes), out)
    assert message in str(error.value)


def test_weights_that_were_cut_short_are_refused(saved, edited, out):
    folder = edited("model.safetensors")
    (folder / "model.safetensors").write_bytes((saved() / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(OnnxportError, match="truncated or damaged"):
        export(folder, out)


def test_without_transformers_the_bundle_runs_and_is_unchecked(saved, out, monkeypatch):
    monkeypatch.setattr(source, "find_spec", lambda name: None)
    result = export(saved(), out, samples=CLIP)
    assert result.verdict == "unchecked"
    assert "'transformers>=" in result.reason
    assert result.checks[-1].outputs[0].transcripts[0].candidate


def test_no_audio_is_dropped_when_sherpa_runs_out_of_time_or_tokens(saved, out):
    whisper = export(saved(), out, verify=False).target.details(Details).whisper
    family, audio = Details(whisper=whisper.model_copy(update={"context": 448})).family, weights(70 * RATE)
    audio.reshape(280, -1)[::2] /= 10  # Steady noise is left out.

    def decode(piece):
        """Ten tokens a second, with sherpa-onnx's limits. The text says how many samples they cover."""
        heard = min(np.count_nonzero(piece[: int(29.5 * RATE)]), len(piece) * 6 // 10)
        return Hypothesis(str(heard), heard * 10 // RATE)

    assert sum(map(int, family.transcribe(audio, decode).split())) == len(audio)


@pytest.mark.parametrize(
    ("said", "kept"),
    [("[MUSIC PLAYING]", False), ("(sad music)", False), ("*Skip*", False), ("(a) or (b)", True), ("[x] marks", True)],
)
def test_the_label_of_a_sound_is_no_transcript(said, kept, saved, out):
    family = export(saved(), out, verify=False).target.details(Details).family
    assert family.transcribe(read_audio(CLIP, RATE), lambda piece: Hypothesis(said, 4)) == (said if kept else "")


def test_without_times_each_piece_is_one_entry_of_words(saved, out):
    clip = read_audio(CLIP, RATE)
    with onnxport.load(export(saved(), out, verify=False).path) as bundle:
        result = bundle.run(np.concatenate([np.zeros(5 * RATE), clip, np.zeros(20 * RATE), clip]))
    assert " ".join(piece.text for piece in result.words) == result.text
    seconds = len(clip) / RATE
    for piece, start in zip(result.words, (5, 25 + seconds), strict=True):
        assert (piece.start, piece.end) == pytest.approx((start, start + seconds), abs=0.3)


class TestPublished:
    @pytest.mark.sweep
    def test_tiny_keeps_quiet_speech_and_invents_nothing_for_noise(self, data, tmp_path, out):
        """The second clip is 40 dB quieter than the first."""
        first, second = (read_audio(data / f"speech/ljspeech/LJ001-000{n}.wav", RATE) for n in (1, 4))
        gap = np.zeros(40 * RATE, np.float32)
        audio = np.concatenate([gap, first, gap, second / 100, gap])
        soundfile.write(tmp_path / "a.wav", audio + weights(len(audio), scale=1e-4), RATE)
        with onnxport.load(export(TINY, out, verify=False, language="en").path) as bundle:
            result = bundle.run(tmp_path / "a.wav")
            assert bundle.run(weights(10 * RATE, scale=0.003)).text == ""
        assert result.text.lower().startswith("printing")
        assert result.text.rstrip(".").endswith("true printed book")
        assert all(40 - 0.2 < piece.start < piece.end < len(audio) / RATE - 40 + 0.2 for piece in result.words)
        assert python_results(out, tmp_path / "a.wav", packages=["sherpa_onnx"]) == [result.text]

    @pytest.mark.sweep
    def test_tiny_hears_all_of_a_long_recording(self, data, tmp_path, out):
        clips = sorted((data / "speech/ljspeech").glob("*.wav"))[:6]
        soundfile.write(tmp_path / "speech.wav", np.concatenate([read_audio(clip, RATE) for clip in clips]), RATE)
        assert soundfile.info(tmp_path / "speech.wav").duration > 35
        result = export(TINY, out, verify=False)
        score = onnxport.evaluate(out, samples=tmp_path / "speech.wav", labels=joined_labels(data, tmp_path, 6))
        assert score.value < 0.1
        printed = python_results(result.path, tmp_path / "speech.wav", packages=["sherpa_onnx"])[0].item()
        assert printed.lower().startswith("printing")
        assert "fine typography" in printed

    @pytest.mark.sweep
    @pytest.mark.timeout(1800)
    @pytest.mark.parametrize("size", ["tiny", "base"])
    def test_fp32_and_int8_on_real_speech(self, size, data, tmp_path):
        clips, scores, sizes = data / "speech/ljspeech", [], []
        for name, options in {"fp32": {}, "int8": {"precision": "int8"}}.items():
            result = export(f"hf:openai/whisper-{size}", tmp_path / name, samples=clips, **options)
            (words,) = result.checks[-1].outputs
            if (size, name) == ("base", "int8"):  # It changes a few commas, so 24 clips give too wide an interval.
                assert (result.verdict, words.too_few_samples, words.agreement > 0.97) == ("inconclusive", True, True)
            else:
                assert result.verdict == "passed", result.reason
            scores.append(onnxport.evaluate(result.path, samples=clips, labels=clips / "transcripts.txt").value)
            sizes.append(sum(path.stat().st_size for path in result.path.glob("*.onnx")))
        assert scores[0] <= 0.085
        assert scores[1] <= scores[0] + 0.01
        assert sizes[1] <= 0.45 * sizes[0]

    @pytest.mark.sweep
    def test_the_least_version_hears_german(self, data, tmp_path, out, monkeypatch):
        clip = data / "speech/fleurs/fleurs-de-001.ogg"
        result = export(TINY, out, verify=False, recipe="int8-weights")
        use_sherpa(result.target.least_version, tmp_path, monkeypatch)
        assert onnxport.evaluate(out, samples=clip, labels=clip.with_suffix(".txt")).value < 0.4


def joined_labels(data, folder, count):
    lines = sorted((data / "speech/ljspeech/transcripts.txt").read_text().splitlines())[:count]
    (folder / "speech.txt").write_text(" ".join(line.rpartition("|")[2] for line in lines))
    return folder / "speech.txt"
