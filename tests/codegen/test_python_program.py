"""The Python program runs without onnxport, and gives what `run` gives."""

import html
import re

import numpy as np
import pytest
import soundfile

import onnxport
from onnxport.codegen.languages import generate_code
from onnxport.data.points import generate_scene
from onnxport.routes import find_target
from onnxport.sources.nemo import framework
from programs import new_program, python_results, run_python
from support import ROOT, relative_l2

SHERPA = ["sherpa_onnx", "sherpa_onnx.libs"]


def test_the_environment_has_no_onnxport(tmp_path):
    assert "No module named 'onnxport'" in run_python(tmp_path, "-c", "import onnxport", check=False).stderr


@pytest.mark.parametrize("route", ["onnx", "auto"])
def test_a_picture_gives_the_embedding(exported, faces, route):
    bundle = exported(route).path
    expected = onnxport.load(bundle).run(faces / "cat.webp").outputs["embedding"]
    assert relative_l2(python_results(bundle, faces / "cat.webp")[0], expected) < 1e-5


def test_a_cloud_gives_the_map(exported, tmp_path):
    result = exported("lidar")
    cloud = generate_scene(result.inputs[0].preprocess[0], 7)
    cloud[5, 3], cloud[6, 0] = np.nan, 1e9
    cloud.tofile(tmp_path / "cloud.bin")
    (expected,) = onnxport.load(result.path).run(cloud).outputs.values()
    assert relative_l2(python_results(result.path, tmp_path / "cloud.bin")[0], expected) < 1e-5


def test_a_long_recording_is_cut_as_run_cuts_it(exported, tmp_path):
    bundle, (audio, rate) = exported("speech").path, soundfile.read(ROOT / "examples/digits.flac")
    long = np.tile(np.pad(audio, rate), 32 * rate // (len(audio) + 2 * rate) + 1)
    long = np.concatenate([np.zeros(35 * rate), long, np.zeros(9 * rate), audio])
    long += np.random.default_rng(0).normal(0, 1e-3, len(long))
    soundfile.write(tmp_path / "long.wav", np.stack([long, long], 1), rate)
    expected = onnxport.load(bundle).run(tmp_path / "long.wav").text
    assert len(expected.split()) > 8
    assert python_results(bundle, tmp_path / "long.wav", packages=SHERPA) == [expected]


def test_another_rate_names_the_packages_that_read_it(exported, tmp_path):
    bundle, (audio, rate) = exported("speech").path, soundfile.read(ROOT / "examples/digits.flac")
    soundfile.write(tmp_path / "fast.wav", audio.repeat(2), 2 * rate)
    folder, arguments = new_program(bundle, "python"), ["main.py", bundle, tmp_path / "fast.wav"]
    assert "pip install soundfile soxr" in run_python(folder, *arguments, packages=SHERPA, check=False).stderr
    assert "four two seven one" in run_python(folder, "-c", WITH_SITE, *arguments).stdout


WITH_SITE = "import runpy, site, sys; site.main(); del sys.argv[0]; runpy.run_path('main.py', run_name='__main__')"


@pytest.mark.parametrize(
    ("model", "options"),
    [("hybrid", {"head": "ctc"}), ("stream", {"streaming": True}), ("stream", {"streaming": True, "head": "ctc"})],
)
def test_other_recognisers_hear_what_their_check_heard(data, out, tmp_path, model, options, monkeypatch):
    monkeypatch.setattr(framework, "installed_version", lambda: None)
    clip = min((data / "nemo/clips").iterdir())
    result = onnxport.export(data / f"nemo/tiny_{model}.nemo", to="sherpa-onnx", out=out, samples=clip, **options)
    soundfile.write(tmp_path / "speech.wav", *soundfile.read(clip))
    heard = result.checks[-1].outputs[0].transcripts[0].candidate
    assert heard
    assert python_results(out, tmp_path / "speech.wav", packages=SHERPA) == [heard]


def test_the_report_shows_the_files_that_the_command_writes(exported):
    bundle = exported("onnx").path
    shown = re.findall(r"<summary>(\S+)</summary>\s*<pre.*?>(.*?)</pre>", (bundle / "report.html").read_text(), re.S)
    written = {path.name: path for language in ("python", "c") for path in new_program(bundle, language).iterdir()}
    assert [name for name, _ in shown][::3] == ["model.py", "bundle.c"]
    for name, block in shown:
        assert html.unescape(re.sub("<.*?>", "", block)) == written[name].read_text()


def test_the_optimiser_is_switched_off_if_it_failed_its_check(exported):
    manifest = exported("onnx").model_copy(deep=True)
    assert "optimize=True" in generate_code(manifest, find_target("onnx"), "python").files["model.py"]
    manifest.checks[1].verdict = "failed"
    assert "optimize=False" in generate_code(manifest, find_target("onnx"), "python").files["model.py"]
