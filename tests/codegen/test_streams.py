"""The generated programs of a model with state."""

import subprocess
from functools import partial

import numpy as np
import pytest
import soundfile

import onnxport
from programs import DRIVERS, make, new_program, run_c, run_python, saved_results, with_onnxruntime
from streams import DENOISER, denoised_by_hand, denoiser, recording, sound


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    model, samples = denoiser(folder / "m.onnx"), recording(folder / "a.wav", 800)
    onnxport.export(model, to="onnx", out=folder / "out", samples=samples, save_samples=True, **DENOISER)
    return folder


def assert_mixes_channels_as_run_does(folder, program, run):
    """The channels cancel in the first block of 65,536 samples, and differ in the second."""
    left = sound(70_000)
    right = np.concatenate([-left[:65_536], sound(70_000, seed=1)[65_536:]])
    soundfile.write(folder / "stereo.wav", np.stack([left, right], axis=1), 8000, "PCM_16")
    (wanted,) = onnxport.load(folder / "out").run(folder / "stereo.wav").outputs.values()
    run(folder / "out", folder / "stereo.wav", "-o", "stereo")
    assert np.abs(wanted.ravel()[:65_000]).max() > 0.01
    np.testing.assert_allclose(saved_results(program / "stereo")[0], wanted, atol=1e-5)


def test_python_takes_a_recording_whole_or_in_pieces(folder):
    program, wanted = new_program(folder / "out", "python"), denoised_by_hand(folder / "m.onnx", sound(800))
    assert "The self-test passed." in run_python(program, "selftest.py").stdout
    run_python(program, "main.py", folder / "out", folder / "a.wav", "-o", "results")
    np.testing.assert_allclose(saved_results(program / "results")[0], wanted, atol=1e-5)
    assert_mixes_channels_as_run_does(folder, program, partial(run_python, program, "main.py"))
    (program / "live.py").write_text(
        "import sys, numpy as np, files, model\n"
        "stream, audio = model.Model(sys.argv[1]), files.read_audio(sys.argv[2], 8000)\n"
        "stream.feed(audio[:77])\n"
        "stream.reset()\n"
        "np.save('fed.npy', np.concatenate([stream.feed(each)[0] for each in np.split(audio, [0, 7, 300])]))\n"
    )
    run_python(program, "live.py", folder / "out", folder / "a.wav")
    np.testing.assert_allclose(np.load(program / "fed.npy"), wanted, atol=1e-5)


def test_c_takes_a_recording_whole_or_in_pieces(folder):
    program, wanted = new_program(folder / "out", "c"), denoised_by_hand(folder / "m.onnx", sound(800))
    (program / "driver.mk").write_text(
        "include Makefile\nboth: library\n"
        f"\tfor pair in main.c:run {DRIVERS}/stream.c:live; do $(CC) $(FLAGS) $${{pair%:*}} libmodel.a "
        "$(RUNTIME_LIBS) -lm -pthread -o $${pair#*:} || exit 1; done\n"
    )
    assert "The self-test passed." in make(program, "-f", "driver.mk", "selftest", "both", with_onnxruntime())
    run_c(program, folder / "out", folder / "a.wav", "-o", "results")
    np.testing.assert_allclose(saved_results(program / "results")[0], wanted, atol=1e-5)
    assert_mixes_channels_as_run_does(folder, program, partial(run_c, program))
    run_c(program, folder / "out", "--check", "checked")
    assert onnxport.verify(folder / "out", device_outputs=program / "checked").verdict == "passed"
    command = [program / "live", folder / "out"]
    live = subprocess.run(
        command, input=sound(800).tobytes(), env={"ASAN_OPTIONS": "detect_leaks=0"}, capture_output=True, check=True
    )
    np.testing.assert_allclose(np.float32(live.stdout.split()), np.tile(wanted.ravel(), 2), atol=1e-5)
