"""Models with state: how they are read, verified and run."""

import json

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image

import onnxport
from onnxport.errors import OnnxportError
from onnxport.program import Input, Interface, Output
from onnxport.sources.streams import _state_pairs
from streams import DENOISER, RATE, denoised_by_hand, denoiser, recording, sound
from support import cli, relative_l2, save, sweep_except, weights


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    model, samples = denoiser(folder / "m.onnx"), recording(folder / "secret.wav")
    result = onnxport.export(model, to="onnx", out=folder / "out", samples=samples, save_samples=True, **DENOISER)
    assert result.verdict == "passed", result.reason
    return folder


def test_a_recording_goes_through_with_its_context_and_its_state(folder):
    with onnxport.load(folder / "out") as bundle:
        found = bundle.run(folder / "secret.wav").outputs
    assert list(found) == ["clean"]
    np.testing.assert_allclose(found["clean"], denoised_by_hand(folder / "m.onnx", sound(810)), atol=1e-6)


def test_pieces_of_any_length_give_the_same_until_a_reset(folder):
    audio = sound(800)
    wanted = denoised_by_hand(folder / "m.onnx", audio)
    with onnxport.load(folder / "out") as bundle:
        for _ in range(2):
            rows = []
            for piece in np.split(audio, [0, 5, 15, 16, 100, 431]):
                rows.append(bundle.feed(piece)["clean"])
                bundle.run(sound(50, seed=1))
            assert [*map(len, rows)] == [0, 0, 0, 1, 5, 20, 24]
            np.testing.assert_allclose(np.concatenate(rows), wanted, atol=1e-6)
            assert relative_l2(bundle.feed(audio[:16])["clean"], wanted[:1]) > 0.1
            bundle.reset()
        with pytest.raises(OnnxportError, match="not finite"):
            bundle.feed(np.float32([np.nan]))
        with pytest.raises(OnnxportError, match="floats with one axis"):
            bundle.feed(np.zeros(16, np.int16))


def test_a_recording_shorter_than_a_chunk_is_one_step(folder, tmp_path):
    with onnxport.load(folder / "out") as bundle:
        assert bundle.run(recording(tmp_path / "a.wav", 10)).outputs["clean"].shape == (1, 1, 16)


def test_bundles_of_two_sample_rates_are_not_compared(folder, out):
    onnxport.export(folder / "m.onnx", to="onnx", out=out, sample_rate=16000, chunk=16, verify=False)
    with pytest.raises(OnnxportError, match="8000 Hz, and the other at 16000"):
        onnxport.verify(folder / "out", out)


def test_run_starts_each_file_afresh_and_writes_a_denoisers_sound(folder, tmp_path):
    again = recording(tmp_path / "again.wav")
    assert cli("run", folder / "out", folder / "secret.wav", again, "-o", tmp_path / "results").returncode == 0
    for name in ("secret", "again"):
        clean, rate = soundfile.read(tmp_path / f"results/{name}.clean.wav")
        assert rate == RATE
        np.testing.assert_allclose(clean, denoised_by_hand(folder / "m.onnx", sound(810)).ravel()[:810], atol=1e-6)


def test_the_bundle_is_verified_again_and_names_no_recording(folder):
    assert onnxport.verify(folder / "out").verdict == "passed"
    again = onnxport.verify(folder / "m.onnx", folder / "out", samples=folder / "secret.wav")
    assert (again.verdict, [check.subject for check in again.checks]) == ("passed", ["model", "step"])
    assert onnxport.verify(folder / "out", folder / "out").verdict == "passed"
    assert not [file for file in (folder / "out").iterdir() if b"secret" in file.read_bytes()]


@pytest.mark.parametrize(
    ("steps", "precision", "verdict"), [(1, "fp32", "inconclusive"), (2, "fp32", "passed"), (7, "int8", "inconclusive")]
)
def test_sequences_that_are_too_short_do_not_test_the_state(steps, precision, verdict, tmp_path, out):
    text = "g (float[1,8] x, float[1,8] h) => (float[1,8] y, float[1,8] new_h) {"
    text += "m = MatMul(h, w)  new_h = Add(m, x)  y = Tanh(new_h) }"
    (tmp_path / "samples").mkdir()
    for seed in range(24):
        np.save(tmp_path / f"samples/{seed}.npy", weights(steps, 1, 8, seed=seed))
    options = {"state": "auto", "samples": tmp_path / "samples", "precision": precision}
    result = onnxport.export(save(tmp_path / "m.onnx", text, w=weights(8, 8, scale=0.1)), to="onnx", out=out, **options)
    assert result.verdict == verdict
    assert any("was not tested" in doubt for doubt in result.doubts) == (verdict != "passed")


def test_an_error_that_no_single_step_shows_fails_as_it_builds_up(tmp_path):
    def integrator(path, leak):
        text = """g (float[8] x, float[8] state) => (float[8] y, float[8] new_state) {
            kept = Mul(state, leak)
            new_state = Add(kept, x)
            y = Identity(new_state)
        }"""
        return save(path, text, leak=np.float32(leak))

    models = integrator(tmp_path / "a.onnx", 1), integrator(tmp_path / "b.onnx", 1 - 2e-5)
    np.save(tmp_path / "x.npy", weights(300, 8) + 1)
    result = onnxport.verify(*models, state="auto", samples=tmp_path / "x.npy")
    assert result.verdict == "failed"
    assert {check.subject: check.verdict for check in result.checks} == {"model": "failed", "step": "passed"}


def test_a_fault_in_the_state_fails_although_the_answer_hides_it(tmp_path):
    def with_state_times(path, factor):
        text = """g (float[8] x, float[8] h0) => (float[8] y, float[8] hn) {
            faint = Mul(h0, little)
            y = Add(x, faint)
            hn = Mul(x, factor)
        }"""
        return save(path, text, little=np.float32(1e-7), factor=np.float32(factor))

    result = onnxport.verify(
        with_state_times(tmp_path / "a.onnx", 1), with_state_times(tmp_path / "b.onnx", 2), state="auto"
    )
    assert result.verdict == "failed"
    assert "output 'hn'" in result.reason


def test_state_is_the_answer_of_a_model_that_gives_nothing_else(tmp_path, out):
    model = save(tmp_path / "m.onnx", "g (float[2] x, float[2] h) => (float[2] new_h) { new_h = Add(x, h) }")
    assert onnxport.export(model, to="onnx", out=out, state={"h": "new_h"}).verdict == "passed"
    with onnxport.load(out) as bundle:
        assert bundle.run(np.ones((3, 2))).outputs["new_h"].tolist() == [[1, 1], [2, 2], [3, 3]]
        with pytest.raises(OnnxportError, match=r"takes \[\?, 2\]"):
            bundle.feed(np.ones((3, 5)))


def test_two_models_may_keep_their_state_under_other_names(folder, tmp_path):
    other = denoiser(tmp_path / "b.onnx", state_in="h", state_out="new_h")
    assert onnxport.verify(folder / "m.onnx", other, samples=folder / "secret.wav", **DENOISER).verdict == "passed"
    wrong = denoiser(tmp_path / "c.onnx", state_in="h", state_out="new_h", leak=0.89)
    assert onnxport.verify(folder / "m.onnx", wrong, samples=folder / "secret.wav", **DENOISER).verdict == "failed"


@pytest.mark.parametrize(
    ("inputs", "outputs", "pairs"),
    [
        ("input state", "output stateN", "state=stateN"),
        ("x h c", "prob new_h new_c", "h=new_h c=new_c"),
        ("x h0 c0", "y cn hn", "h0=hn c0=cn"),
        (
            "mix conv_cache tra_cache",
            "enh conv_cache_out tra_cache_out",
            "conv_cache=conv_cache_out tra_cache=tra_cache_out",
        ),
        ("audio_in state_in", "audio_out state_out", "state_in=state_out"),
        ("src r1i r2i", "pha r2o r1o", "r1i=r1o r2i=r2o"),
        ("input_1 input_2", "output_1 output_2", ""),
        ("x noise", "y mask", ""),
    ],
)
def test_state_is_paired_by_its_names_and_never_by_a_guess(inputs, outputs, pairs):
    interface = Interface(
        inputs=[Input(name=name, dtype="float32") for name in inputs.split()],
        outputs=[Output(name=name) for name in outputs.split()],
    )
    assert _state_pairs(interface, []) == dict(pair.split("=") for pair in pairs.split())


def test_the_hint_for_unpaired_state_and_a_setting_works(tmp_path, out):
    model = denoiser(tmp_path / "m.onnx", state_in="input_2", state_out="stack_7", setting=", float gain")
    command = ["export", model, "--to", "onnx", "-o", out, "--samples", recording(tmp_path / "a.wav")]
    command += ["--sample-rate", RATE, "--chunk", 16]
    assert "try: --state input_2=stack_7 --constant gain=VALUE" in " ".join(cli(*command).stderr.split())
    assert cli(*command, "--state", "input_2=stack_7", "--constant", "gain=0.5").returncode == 0
    with onnxport.load(out) as bundle:
        found = bundle.run(sound(100)).outputs["clean"]
    np.testing.assert_allclose(2 * found, denoised_by_hand(denoiser(tmp_path / "plain.onnx"), sound(100)), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk": 16}, "needs the model's sample rate"),
        ({"sample_rate": RATE}, "how many new samples"),
        (DENOISER | {"context": 8}, "16 new samples and 8 earlier"),
        (DENOISER | {"state": "cache_in=clean"}, "cannot be fed back"),
        (DENOISER | {"state": "cache_out=cache_in"}, "no input 'cache_out'"),
        (DENOISER | {"state": "cache_in"}, "names no pair"),
        (DENOISER | {"constant": "gian=1"}, "no such input"),
        (DENOISER | {"constant": "cache_in=loud"}, "the input is float32"),
        (DENOISER | {"task": "embedding"}, "has the task voice-activity or tensors"),
        (DENOISER | {"task": "voice-activity"}, "one probability for each chunk"),
    ],
)
def test_what_both_sides_would_share_is_asked_for(folder, out, options, message):
    with pytest.raises(OnnxportError, match=message):
        onnxport.export(folder / "m.onnx", to="onnx", out=out, samples=folder / "secret.wav", **options)


def test_arrays_alone_still_export_one_step(folder, tmp_path, out):
    np.savez(tmp_path / "a.npz", audio=weights(5, 1, 20), cache_in=weights(5, 1, 4, 2, 3))
    result = onnxport.export(folder / "m.onnx", to="onnx", out=out, samples=tmp_path / "a.npz")
    assert (result.verdict, result.control_flow) == ("passed", [])
    with onnxport.load(out) as bundle, pytest.raises(OnnxportError, match="keeps no state"):
        bundle.feed(sound(16))


def test_a_recording_among_photos_makes_no_stream_of_a_picture_model(tmp_path, out):
    model = save(tmp_path / "m.onnx", "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Neg(x) }")
    recording(tmp_path / "photos/note.wav")
    Image.effect_noise((8, 8), 50).save(tmp_path / "photos/a.png")
    assert onnxport.export(model, to="onnx", out=out, samples=tmp_path / "photos").verdict == "passed"


def test_a_constant_becomes_part_of_a_model_without_state(tmp_path, out):
    model = save(tmp_path / "m.onnx", "g (float[4] x, float gain) => (float[4] y) { y = Mul(x, gain) }")
    assert onnxport.export(model, to="onnx", out=out, constant={"gain": 3}).verdict == "passed"
    assert [each.name for each in onnx.load(out / "model.onnx").graph.input] == ["x"]
    with onnxport.load(out) as bundle:
        assert bundle.run(np.float32([1, 2, 3, 4])).outputs["y"].tolist() == [3, 6, 9, 12]


def test_a_manifest_whose_chunks_do_not_fit_is_refused(folder, tmp_path):
    manifest = json.loads((folder / "out/onnxport.json").read_text())
    manifest["control_flow"][0]["stream"]["audio"]["hop"] = 99
    (tmp_path / "onnxport.json").write_text(json.dumps(manifest))
    with pytest.raises(OnnxportError, match="chunk"):
        onnxport.load(tmp_path)


_ROUTES = [
    ("onnx", {"precision": "int8"}),
    ("onnx", {"precision": "fp16"}),
    ("onnx", {"precision": "auto"}),
    ("rknn", {"chip": "rk3588"}),
    ("rknn", {"chip": "rk3568", "precision": "int8"}),
    ("litert", {}),
    ("litert", {"precision": "int8"}),
    ("ncnn", {}),
    ("openvino", {}),
    ("openvino", {"precision": "int8"}),
    ("qnn", {"chip": "sm8650"}),
]


@pytest.mark.parametrize(("target", "options"), sweep_except(_ROUTES, _ROUTES[0]))
def test_each_target_carries_its_own_state(folder, tmp_path, out, target, options):
    for seed in range(40):  # Where the state is int8 too, 24 leave the interval too wide.
        recording(tmp_path / f"clips/{seed}.wav", 400 + 16 * seed, seed)
    if is_quantized := options.get("precision") in ("int8", "auto"):
        options = options | {"min_agreement": 0.95}
    result = onnxport.export(folder / "m.onnx", to=target, out=out, samples=tmp_path / "clips", **DENOISER, **options)
    assert result.verdict == "passed", result.reason
    wanted = denoised_by_hand(folder / "m.onnx", sound(320, seed=99))
    with onnxport.load(out) as bundle:
        whole = bundle.run(sound(320, seed=99)).outputs["clean"]
        fed = [bundle.feed(piece)["clean"] for piece in np.split(sound(320, seed=99), [150])]
    assert relative_l2(whole, wanted) < (0.05 if is_quantized else 0.01)
    np.testing.assert_array_equal(np.concatenate(fed), whole)


@pytest.mark.sweep
def test_a_torch_module_is_a_stream_too(tmp_path, out):
    import torch

    class Smoother(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.GRUCell(16, 8)

        def forward(self, audio, state):
            state = self.cell(audio, state)
            return {"level": state.sum(1), "new_state": state}

    shapes = {"audio": [1, 16], "state": [1, 8]}
    samples = recording(tmp_path / "a.wav")
    result = onnxport.export(Smoother().eval(), to="onnx", out=out, shape=shapes, samples=samples, **DENOISER)
    assert result.verdict == "passed", result.reason
    assert [(each.input, each.output) for each in result.program.stream.state] == [("state", "new_state")]
