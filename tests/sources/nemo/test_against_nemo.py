"""Models that real NeMo builds and saves, against its own answers. This file imports NeMo once, for all of them."""

import ast
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import onnxport
from onnxport.core.job import Job
from onnxport.formats.onnx_metadata import edit_metadata, read_metadata
from onnxport.formats.speech import CACHES
from onnxport.sources.nemo import config, conformer, numpy_model
from onnxport.sources.nemo.archive import read_archive
from onnxport.sources.nemo.network import read_network
from onnxport.sources.nemo.options import NemoOptions
from onnxport.sources.nemo.references import InNumpy
from onnxport.sources.speech import slice_axis
from onnxport.sources.torchvision_ops import prepare_torchvision
from support import ROOT, operators, relative_l2, run_onnx, sweep_except, weights

MODULES = "nemo.collections.asr.modules."
LABELS, MELS, WIDTH, HIDDEN = list(" abcdefg"), 80, 24, 16
CLIP = ROOT / "examples" / "digits.flac"
FAST = {"subsampling": "dw_striding", "subsampling_factor": 8, "conv_kernel_size": 9}
CAUSAL = {"causal_downsampling": True, "conv_context_size": "causal", "conv_norm_type": "layer_norm"}
CHUNKED = {"att_context_style": "chunked_limited", "att_context_size": [[12, 3], [12, 0], [14, 6]]}
LOCAL = {"self_attention_model": "rel_pos_local_attn", "att_context_size": [16, 16]}
UNIFIED = {"att_context_style": "chunked_limited_with_rc", "conv_context_style": "dcc"}
UNIFIED |= {"att_context_size": [-1, -1, -1], "att_chunk_context_size": [[70], [1, 2, 7], [0, 2, 5, 7]]}
ENCODERS = {
    "conformer recipe": {},
    "fastconformer recipe": FAST,
    "parakeet-tdt-0.6b-v3": FAST | {"use_bias": False, "xscaling": False, "feat_in": 128},
    "parakeet-tdt_ctc-110m": FAST | {"xscaling": False},
    "nemotron": FAST | CAUSAL | CHUNKED | {"use_bias": False, "xscaling": False, "feat_in": 128},
    "parakeet-unified": FAST | UNIFIED,
    "long recipe": FAST | LOCAL | {"att_context_size": [128, 128], "global_tokens": 1},
    "unified, saved with a context": FAST
    | {"att_context_style": "chunked_limited_with_rc"}
    | {"att_context_size": [6, 2, 3], "att_chunk_context_size": [[6], [2], [3]]},
    "local": FAST | LOCAL,
    "local, a global token with weights of its own": LOCAL | {"global_tokens": 1, "global_attn_separate": True},
    "band": {"att_context_size": [7, 3]},
    "band open to the left": {"att_context_size": [-1, 2]},
    "band open to the right": {"att_context_size": [5, -1]},
    "chunks that do not divide a block": CHUNKED | {"att_context_size": [14, 6]},
    "chunks open to the left": CHUNKED | {"att_context_size": [-1, 4]},
    "causal striding": CAUSAL | {"subsampling_factor": 8},
    "uneven convolution": {"conv_context_size": [20, 10], "subsampling": "dw_striding", "subsampling_factor": 2},
    "projection, shared biases": {"feat_out": 20, "untie_biases": False, "subsampling_conv_channels": -1},
    "torch's attention": {"use_pytorch_sdpa": True, "ff_expansion_factor": 2, "n_heads": 3},
}
# All of these have kernels in onnxruntime's CUDA provider.
ON_CUDA = {
    *("Add", "And", "BatchNormalization", "Cast", "Concat", "Conv", "Cos", "Div", "Equal", "Gather", "Gemm"),
    *("GreaterOrEqual", "LayerNormalization", "Less", "LessOrEqual", "MatMul", "Max", "Min", "Mul", "Range", "Relu"),
    *("Reshape", "Shape", "Sigmoid", "Sin", "Slice", "Softmax", "Split", "Squeeze", "Sub", "Transpose"),
    *("Unsqueeze", "Where", "Abs", "Sign"),
}


@pytest.fixture(scope="module")
def torch():
    import torch

    with torch.no_grad():
        yield torch


@pytest.fixture
def build(torch, tmp_path):
    """A random model and its archive. Norms, biases and statistics are random too, as their defaults hide mistakes."""
    prepare_torchvision()
    from nemo.collections.asr import models
    from omegaconf import OmegaConf

    def make(
        encoder,
        kind="EncDecRNNTModel",
        *,
        durations=(),
        layers=1,
        jointnet=None,
        decoder=None,
        dtype=None,
        adapters=(),
        preprocessor=None,
    ):
        sizes = {} if "jasper" in encoder else {"n_layers": 2, "d_model": WIDTH, "subsampling_conv_channels": 4}
        encoder = {"feat_in": MELS} | sizes | encoder
        width = encoder.get("feat_out", WIDTH)
        ctc = {"_target_": MODULES + "ConvASRDecoder", "feat_in": width, "num_classes": 8, "vocabulary": LABELS}
        config = {
            "sample_rate": 16000,
            "labels": LABELS,
            "preprocessor": {"_target_": MODULES + "AudioToMelSpectrogramPreprocessor", "window_size": 0.025}
            | {"features": encoder["feat_in"], "normalize": "NA"}
            | (preprocessor or {}),
            "encoder": {"_target_": MODULES + "ConformerEncoder"} | encoder,
            "decoder": ctc,
        }
        if "RNNT" in kind:
            config |= {
                "model_defaults": {"enc_hidden": width, "pred_hidden": HIDDEN},
                "decoder": {"_target_": MODULES + "RNNTDecoder"}
                | {"prednet": {"pred_hidden": HIDDEN, "pred_rnn_layers": layers}},
                "joint": {"_target_": MODULES + "RNNTJoint", "log_softmax": False, "num_extra_outputs": len(durations)}
                | {"jointnet": {"joint_hidden": 12, "activation": "relu"} | (jointnet or {})},
                "aux_ctc": {
                    "decoder": ctc,
                    "ctc_loss_weight": 0.3,
                },  # Published transducers carry this even when they are no hybrids.
                "decoding": {"strategy": "greedy_batch", "greedy": {}},
                "loss": {"loss_name": "pytorch"},
            }
        if durations:
            config["decoding"] |= {"model_type": "tdt", "durations": durations}
            config["loss"] = {"loss_name": "tdt_pytorch", "tdt_pytorch_kwargs": {"durations": durations}}
        torch.manual_seed(0)
        model = getattr(models, kind)(OmegaConf.create(config))
        for module in adapters:
            linear = "nemo.collections.common.parts.adapter_modules.LinearAdapter"
            model.add_adapter(
                f"{module}:in_{module}", OmegaConf.create({"_target_": linear, "in_features": WIDTH, "dim": 4})
            )
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point() and not key.startswith("preprocessor") and "embed" not in key:
                tensor += 0.1 * torch.randn_like(tensor)
        path = tmp_path / "model.nemo"
        model.to(dtype or torch.float32).save_to(str(path))
        return model.float().eval(), path

    return make


def export(path, out, **options):
    return onnxport.export(path, to="sherpa-onnx", out=out, **{"verify": False} | options)


def in_numpy(path, function, options=None, **values):
    network = read_network(read_archive(path, path.parent), NemoOptions.parse(options or {}), Job(path.parent))
    return InNumpy(network).call(function, **values)


def assert_close(actual, expected):
    expected = np.asarray(expected)
    assert relative_l2(actual, expected) < 1e-4
    assert np.abs(actual - expected).max() < 1e-4


@pytest.mark.usefixtures("without_nemo")
class TestBuilderAndNumpyReference:
    @pytest.mark.parametrize("name", ENCODERS)
    def test_encoder(self, name, build, torch, out):
        model, path = build(ENCODERS[name])
        export(path, out)
        assert set(operators(out / "encoder.onnx")) <= ON_CUDA
        longest = 2403 if name == "long recipe" else 150 * model.encoder.subsampling_factor + 3
        for lengths in ([longest, longest // 2, 5], [64 * model.encoder.subsampling_factor], [37], [1]):
            features = weights(len(lengths), model.encoder._feat_in, max(lengths))
            expected = model.encoder(audio_signal=torch.tensor(features), length=torch.tensor(lengths))
            encoded, encoded_lengths = run_onnx(out / "encoder.onnx", features, np.array(lengths))
            assert_close(encoded, expected[0])
            reference = in_numpy(path, "encoder", audio_signal=features, length=np.array(lengths))
            assert_close(reference["outputs"], expected[0])
            assert encoded_lengths.tolist() == reference["encoded_lengths"].tolist() == expected[1].tolist()

    def test_every_option_of_the_encoder_is_among_those_cases(self):
        tried = {key for encoder in ENCODERS.values() for key in encoder}
        assert set(config.EncoderConfig.model_fields) - tried == {"n_layers", "d_model", "reduction"}

    def test_the_reference_imports_nothing_of_the_builder(self):
        files = Path(numpy_model.__file__).parent.glob("*.py")
        nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
        modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        assert {name for name in modules if name.startswith("onnx") and numpy_model.__name__ not in name} == {
            *("onnxport.errors", "onnxport.formats.checkpoint", "onnxport.processing")
        }

    @pytest.mark.parametrize(
        "settings",
        [
            {"normalize": "per_feature"},
            {"window_size": 0.02, "window": "hamming", "preemph": None, "lowfreq": 60, "highfreq": 7000},
            {"n_fft": 1024, "exact_pad": True, "mag_power": 1.0},
            {"log_zero_guard_type": "clamp", "log_zero_guard_value": "eps"},
        ],
    )
    def test_features(self, settings, build, torch):
        model, path = build(FAST, "EncDecCTCModel", preprocessor=settings)
        audio = weights(8000, scale=0.1) * np.linspace(0, 1, 8000, dtype=np.float32)
        expected, length = model.preprocessor(input_signal=torch.tensor(audio)[None], length=torch.tensor([8000]))
        assert relative_l2(in_numpy(path, "features", audio=audio), expected[0, :, : int(length)]) < 1e-4

    @pytest.mark.parametrize(
        ("layers", "jointnet", "durations", "dtype"),
        [
            (1, {}, [], "float32"),
            (2, {"activation": "tanh", "dropout": 0.2}, [0, 1, 2, 3, 4], "float16"),
            (3, {"activation": "sigmoid", "dropout": 0.0}, [0, 2, 5, 1], "bfloat16"),
        ],
    )
    def test_transducer(self, layers, jointnet, durations, dtype, build, torch, out):
        model, path = build(FAST, durations=durations, layers=layers, jointnet=jointnet, dtype=getattr(torch, dtype))
        export(path, out)
        model.encoder.set_max_audio_length(6000)  # Makes the table of positions again, now in float32.
        features, lengths = weights(2, MELS, 60), np.array([60, 41])
        encoded = model.encoder(audio_signal=torch.tensor(features), length=torch.tensor(lengths))[0]
        assert_close(run_onnx(out / "encoder.onnx", features, lengths)[0], encoded)

        targets, state = np.array([[8, 1, 5], [0, 7, 8]], np.int32), weights(2, layers, 2, HIDDEN)
        predicted, next_state = model.decoder.predict(torch.tensor(targets), list(torch.tensor(state)), add_sos=False)
        outputs, _, *actual_state = run_onnx(out / "decoder.onnx", targets, np.array([3, 3], np.int32), *state)
        assert_close(outputs, predicted.transpose(1, 2))
        assert_close(np.stack(actual_state), torch.stack(next_state))
        reference = in_numpy(path, "decoder", targets=targets, target_length=np.array([3, 3]), h=state[0], c=state[1])
        assert_close(reference["outputs"], predicted.transpose(1, 2))
        assert_close(np.stack([reference["h_next"], reference["c_next"]]), torch.stack(next_state))

        expected = model.joint.joint(encoded.transpose(1, 2), predicted).numpy()
        (logits,) = run_onnx(out / "joiner.onnx", encoded.numpy(), outputs)
        assert_close(logits[..., [*range(9), *(9 + duration for duration in durations)]], expected)
        assert_close(
            in_numpy(path, "joiner", encoder_outputs=encoded.numpy(), decoder_outputs=outputs)["outputs"], expected
        )
        audio = soundfile.read(CLIP, dtype="float32")[0]
        heard = model(input_signal=torch.tensor(audio)[None], input_signal_length=torch.tensor([len(audio)]))
        tokens = model.decoding.rnnt_decoder_predictions_tensor(*heard, return_hypotheses=True)[0].y_sequence
        assert in_numpy(path, "transcripts", audio=audio)["text"] == "".join(LABELS[each] for each in tokens).strip()
        if durations:
            assert (logits[..., 9:].argmax(-1) == np.array(durations)[expected[..., 9:].argmax(-1)]).all()
        keys = read_metadata(out / "encoder.onnx")
        assert (keys["pred_rnn_layers"], keys["model_type"]) == (str(layers), "EncDecRNNTBPEModel")
        assert ("tdt" in keys["url"]) == (keys["is_tdt"] == "1") == bool(durations)

    @pytest.mark.parametrize("kind", ["EncDecCTCModel", "EncDecHybridRNNTCTCModel"])
    def test_ctc(self, kind, build, torch, out):
        model, path = build(FAST | {"feat_in": 128}, kind)
        result = export(path, out, head="ctc", verify=True, samples=CLIP)
        features, lengths = weights(2, 128, 90), np.array([90, 50])
        encoded = model.encoder(audio_signal=torch.tensor(features), length=torch.tensor(lengths))[0]
        expected = getattr(model, "ctc_decoder", model.decoder)(encoder_output=encoded)
        assert_close(run_onnx(out / "model.onnx", features, lengths)[0], expected)
        reference = in_numpy(path, "ctc", {"head": "ctc"}, audio_signal=features, length=lengths)
        assert_close(reference["logprobs"], expected)
        assert result.verdict == "passed", result.reason
        assert set(result.checks[-1].outputs[0].transcripts[0].candidate) <= set(LABELS)
        assert "from_nemo_ctc(" in result.advice[0]
        assert "feature_dim=128" in result.advice[0]

    @pytest.mark.parametrize(
        ("encoder", "look_ahead", "context"),
        [
            (FAST | CHUNKED, None, [12, 3]),
            pytest.param(FAST | CHUNKED, 0, [12, 0], marks=pytest.mark.sweep),
            (FAST | CHUNKED | {"conv_norm_type": "batch_norm"}, 480, [14, 6]),
            pytest.param({"att_context_size": [9, 0]}, None, [9, 0], marks=pytest.mark.sweep),
            pytest.param(FAST | {"att_context_size": [9, 2]}, 320, [9, 2], marks=pytest.mark.sweep),
        ],
    )
    def test_streaming_follows_nemo_chunk_by_chunk(self, encoder, look_ahead, context, build, torch, out):
        model, path = build(CAUSAL | encoder)
        assert export(path, out, streaming=True, look_ahead=look_ahead, verify=True).verdict == "passed"
        model.encoder.set_default_att_context_size(context)
        steps, keys = model.encoder.streaming_cfg, read_metadata(out / "encoder.onnx")
        window, shift = int(keys["window_size"]), int(keys["chunk_shift"])
        assert (window, shift) == (steps.chunk_size[1] + steps.pre_encode_cache_size[1], steps.shift_size[1])

        theirs = model.encoder.get_initial_cache_state(2)
        ours = [np.zeros([2, *(int(keys[f"{c}_dim{n}"]) for n in (1, 2, 3))], np.float32) for c in CACHES[:2]]
        ours.append(np.zeros(2, np.int64))
        features = weights(2, MELS, window + 15 * shift)
        whole = np.array([window + 15 * shift, window // 2 + 15 * shift])
        chunks, total = [], 0
        for step in range(16):
            chunk = features[:, :, step * shift :][:, :, :window].copy()
            lengths = np.minimum(whole - step * shift, window)
            expected, expected_lengths, *theirs = model.encoder.cache_aware_stream_step(
                torch.tensor(chunk), torch.tensor(lengths), *theirs, keep_all_outputs=False
            )
            encoded, encoded_lengths, *ours = run_onnx(out / "encoder.onnx", chunk, lengths, *ours)
            assert_close(encoded, expected)
            assert_close(ours[0], theirs[0].transpose(0, 1))
            assert_close(ours[1], theirs[1].transpose(0, 1))
            assert (encoded_lengths.tolist(), ours[2].tolist()) == (expected_lengths.tolist(), theirs[2].tolist())
            chunks, total = [*chunks, expected], total + expected_lengths

        options = {"streaming": True, "look_ahead": look_ahead}
        reference = in_numpy(path, "encoder", options, audio_signal=features, length=whole)
        assert_close(reference["outputs"], torch.cat(chunks, 2))
        assert_close(reference[f"{CACHES[0]}_next"], theirs[0].transpose(0, 1))
        assert_close(reference[f"{CACHES[1]}_next"], theirs[1].transpose(0, 1))
        assert reference[f"{CACHES[2]}_next"].tolist() == theirs[2].tolist()
        assert reference["encoded_lengths"].tolist() == total.tolist()

    @pytest.mark.filterwarnings("ignore")
    @pytest.mark.parametrize(
        ("look_ahead", "context"),
        sweep_except([(None, [70, 7, 7]), (480, [70, 2, 5]), (160, [70, 1, 2])], (None, [70, 7, 7])),
    )
    def test_a_unified_model_streams_as_nemos_own_export_does(self, look_ahead, context, build, torch, tmp_path, out):
        """These are the three contexts that sherpa-onnx publishes."""
        model, path = build(FAST | UNIFIED | {"feat_in": 128}, layers=2, preprocessor={"normalize": "per_feature"})
        features = torch.tensor(weights(1, 128, 800))
        usual = model.encoder(audio_signal=features, length=torch.tensor([800]))[0].mean((0, 2))
        model.joint.enc.weight *= 100  # So that the letters follow the audio.
        model.joint.enc.bias.copy_(-model.joint.enc.weight @ usual)
        model.save_to(str(path))
        result = export(path, out, streaming=True, look_ahead=look_ahead, verify=True, samples=CLIP)
        assert result.verdict == "passed", result.reason
        assert "OnlineRecognizer.from_transducer" in result.advice[0]
        keys = read_metadata(out / "encoder.onnx")
        for unit, factor in (("encoder", 1), ("feature", 8)):
            sizes = [int(keys[f"{part}_{unit}_frames"]) for part in ("left", "chunk", "right")]
            assert sizes == [factor * frames for frames in context]

        model.encoder.set_default_att_context_size(context)
        lengths = np.array([8 * sum(context) + 90, 8 * sum(context), 30])
        features = weights(3, 128, lengths[0])
        expected = model.encoder(audio_signal=torch.tensor(features), length=torch.tensor(lengths))[0]
        assert_close(run_onnx(out / "encoder.onnx", features, lengths)[0], expected)
        options = {"streaming": True, "look_ahead": look_ahead}
        assert_close(in_numpy(path, "encoder", options, audio_signal=features, length=lengths)["outputs"], expected)

        theirs = shutil.copytree(out, tmp_path / "theirs")
        for name, module in (("encoder", model.encoder), ("decoder", model.decoder), ("joiner", model.joint)):
            module.export(str(theirs / f"{name}.onnx"))
            edit_metadata(theirs / f"{name}.onnx", lambda _, name=name: read_metadata(out / f"{name}.onnx"))
        audio = np.tile(soundfile.read(CLIP, dtype="float32")[0], 4)
        heard = [onnxport.load(folder).run(audio).text for folder in (out, theirs)]
        assert heard[0] == heard[1]
        assert len(set(heard[0])) > 2

    def test_what_cannot_stream_is_refused(self, build, out):
        _, path = build(FAST | CAUSAL | CHUNKED, "EncDecHybridRNNTCTCModel", durations=[0, 1, 2])
        warnings = " ".join(export(path, out).warnings)
        assert "can stream, with a look-ahead of 0, 240 or 480 ms" in warnings
        assert "--head ctc" in warnings
        with pytest.raises(onnxport.OnnxportError, match=r"(?s)TDT model while streaming.*--head ctc"):
            export(path, out, streaming=True)
        with pytest.raises(onnxport.OnnxportError, match="Give 0, 240 or 480"):
            export(path, out, streaming=True, look_ahead=100)

    def test_a_head_that_does_not_fit_the_encoder_is_refused(self, build, out):
        _, path = build(FAST | {"feat_out": 20})
        path.write_bytes(path.read_bytes().replace(b"feat_out: 20", b"feat_out: -1"))
        with pytest.raises(onnxport.OnnxportError, match="turns 80 features into 24"):
            export(path, out)

    def test_a_language_prompt_is_not_dropped(self, build, torch, out):
        model, path = build(FAST)
        model.prompt_kernel = torch.nn.Linear(2, 2)
        model.save_to(str(path))
        with pytest.raises(onnxport.OnnxportError, match="prompt_kernel"):
            export(path, out)


class TestWithTheWorker:
    """Each of these starts NeMo afresh."""

    def test_the_example_passes_and_is_heard(self, out):
        result = export(ROOT / "examples" / "digits.nemo", out, verify=True, samples=CLIP, verify_with="nemo")
        assert result.verdict == "passed"
        assert all(check.reference.startswith("NeMo 3") for check in result.checks)
        assert [check.subject for check in result.checks] == ["encoder", "decoder", "joiner", "transcripts"]
        assert {"digits.flac", "a padded batch"} <= set(result.checks[0].samples)
        (heard,) = result.checks[-1].outputs[0].transcripts
        assert heard.reference == heard.candidate == "four two seven one"
        assert "nemo-toolkit" in json.loads((out / "onnxport.json").read_text())["versions"]

    @pytest.mark.parametrize("reference", ["numpy", pytest.param("nemo", marks=pytest.mark.sweep)])
    def test_a_wrong_graph_fails(self, reference, build, out, monkeypatch):
        _, path = build(FAST | CAUSAL | CHUNKED, "EncDecHybridRNNTCTCModel")
        monkeypatch.setattr(
            conformer.Conformer, "_next_cache", lambda self, x, axis, count: slice_axis(self.op, x, axis, 0, count)
        )
        result = export(path, out, verify=True, streaming=True, head="ctc", verify_with=reference)
        assert result.verdict == "failed"
        assert "model.onnx (in onnxruntime" in result.reason
        assert "relative L2 error" in result.reason
        assert not out.exists()

    def test_nemo_exports_what_the_builder_does_not_understand(self, build, out):
        encoder = {"_target_": MODULES + "conformer_encoder.ConformerEncoderAdapter", "self_attention_model": "abs_pos"}
        _, path = build(FAST | encoder, durations=[0, 2, 1], adapters=["encoder"])
        result = export(path, out, verify=True, samples=CLIP)
        assert result.verdict == "passed", result.reason
        assert [step.change for step in result.steps if step.name == "encoder"] == [
            f"NeMo's own exporter made the encoder graph, because of encoder._target_ = {MODULES}"
            "conformer_encoder.ConformerEncoderAdapter"
        ]
        assert all(check.reference.startswith("NeMo 3") for check in result.checks)
        assert set(result.files) == {"encoder.onnx", "decoder.onnx", "joiner.onnx", "tokens.txt", "report.html"}
        assert read_metadata(out / "encoder.onnx")["subsampling_factor"] == "8"

    @pytest.mark.sweep
    @pytest.mark.parametrize(("masked", "excited"), [(True, True), (True, False), (False, False)])
    def test_citrinet_and_quartznet_take_a_length_and_any_audio(self, masked, excited, build, out):
        block = {"filters": WIDTH, "repeat": 1, "kernel": [5], "dilation": [1], "dropout": 0.0, "separable": True}
        blocks = [block | {"stride": [stride], "residual": stride == 1, "se": excited} for stride in (2, 1)]
        encoder = {"_target_": MODULES + "ConvASREncoder", "activation": "relu", "conv_mask": masked, "jasper": blocks}
        result = export(build(encoder, "EncDecCTCModel")[1], out, verify=True)
        assert (result.verdict, result.warnings) == ("passed", []), result.reason
        assert read_metadata(out / "model.onnx")["subsampling_factor"] == "2"
        (scores,) = run_onnx(out / "model.onnx", weights(1, MELS, 30_000), length=np.array([30_000]))
        assert scores.shape == (1, 15_000, 9)

    @pytest.mark.sweep
    @pytest.mark.parametrize(
        ("encoder", "kind", "options"),
        [
            (FAST | CAUSAL | CHUNKED, "EncDecHybridRNNTCTCModel", {"streaming": True, "look_ahead": 480}),
            (FAST | CAUSAL | CHUNKED, "EncDecHybridRNNTCTCModel", {"streaming": True, "head": "ctc"}),
            (FAST | CAUSAL | CHUNKED | {"conv_norm_type": "group_norm2"}, "EncDecRNNTModel", {"streaming": True}),
            ({"conv_norm_type": "group_norm2"}, "EncDecCTCModel", {}),
        ],
    )
    def test_other_bundles_pass(self, encoder, kind, options, build, out):
        _, path = build(encoder, kind)
        result = export(path, out, verify=True, samples=CLIP, verify_with="nemo", **options)
        assert result.verdict == "passed", result.reason

    @pytest.mark.sweep
    def test_nemo_exports_a_decoder_and_a_joint(self, build, out):
        _, path = build(FAST, layers=2, durations=[0, 2], adapters=["decoder", "joint"])
        result = export(path, out, verify=True)
        assert result.verdict == "passed", result.reason
        assert "made the decoder graph" in result.steps[0].change
        assert "made the joiner graph" in result.steps[1].change

    @pytest.mark.sweep
    def test_a_stored_bundle_is_verified_again(self, build, out):
        _, path = build(FAST | CAUSAL | CHUNKED)
        export(path, out, streaming=True, look_ahead=0)
        assert onnxport.verify(path, out).verdict == "passed"
