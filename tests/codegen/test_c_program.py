"""The C program, built by its Makefile and run against the real onnxruntime and sherpa-onnx."""

import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import soundfile
from PIL import Image

import onnxport
from detectors import COLOURS, square_detector, squares
from onnxport.data.audio import read_audio
from onnxport.formats.bundle import read_manifest, write_manifest
from onnxport.packing import write_pack
from onnxport.program.ports import Scale
from onnxport.sources.nemo import framework
from programs import (
    PLAIN,
    STRICT,
    make,
    new_program,
    python_results,
    run_c,
    run_python,
    saved_results,
    with_onnxruntime,
)
from support import ROOT, cli, save, weights

WITH_SHERPA = f"SHERPA_ONNX={Path(sysconfig.get_path('platlib'), 'sherpa_onnx')}"
COUNTING = """
#include <stdio.h>
#include "model.h"
static size_t allocations;
void *__real_malloc(size_t), *__real_realloc(void *, size_t);
void *__wrap_malloc(size_t size) { return allocations++, __real_malloc(size); }
void *__wrap_realloc(void *data, size_t size) { return allocations++, __real_realloc(data, size); }
#include "files.h"
int main(int count, char **arguments) {
    Model model;
    Workspace files = {0};
    Tensor results[RESULT_COUNT], picture = read_picture(&files, arguments[count - 1]);
    if (!model_open(&model, arguments[1], RUNTIMES)) return 1;
    for (int frame = 0; frame < 3; frame++) {
        allocations = 0;
        if (!model_run(&model, &picture, results)) return 1;
        printf("%zu ", allocations);
    }
    onnxport_frame camera = onnxport_frame_of(ONNXPORT_NV12, ONNXPORT_BT601_FULL, picture.data, 64, 32, 70);
    for (int frame = 0; frame < 3; frame++) {
        allocations = 0;
        if (!model_run_frame(&model, &camera, results)) return 1;
        if (frame) printf("%zu ", allocations);
    }
    model_close(&model);
}
"""


def built(bundle, runtime=None, flags=STRICT):
    folder = new_program(bundle, "c")
    assert "The self-test passed." in make(folder, "selftest", "run", runtime or with_onnxruntime(), flags=flags)
    return folder


def c_results(folder, bundle, *inputs):
    run_c(folder, bundle, *inputs, "-o", "results")
    return saved_results(folder / "results")


def assert_the_device_passes(folder, bundle):
    printed = run_c(folder, bundle, "--check", "device").stdout.splitlines()
    assert onnxport.verify(bundle, device_outputs=folder / "device").verdict == "passed"
    assert (folder / "device/times.txt").read_text().splitlines() == printed[:-1]


def assert_same_boxes(found, result):
    assert len(result.boxes) > 1
    np.testing.assert_allclose(found[:, :4], result.boxes, atol=0.02)
    np.testing.assert_allclose(found[:, 4:6], np.column_stack([result.scores, result.labels]), atol=1e-4)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    (folder / "classes.txt").write_text("\n".join(COLOURS))
    Image.fromarray(squares(3)[0]).save(folder / "squares.ppm")
    options = {"task": "detection", "classes": folder / "classes.txt", "save_samples": True}
    bundle = onnxport.export(square_detector(folder / "m.onnx"), to="onnx", out=folder / "bundle", **options).path
    return built(bundle), bundle, folder / "squares.ppm"


def test_a_detector_gives_the_boxes_of_run(detector):
    folder, bundle, picture = detector
    assert_same_boxes(c_results(folder, bundle, picture)[0], onnxport.load(bundle).run(picture))
    lines = run_c(folder, bundle, picture).stdout.splitlines()[1:]
    assert [line.strip() for line in lines] == [
        line.strip() for line in cli("run", bundle, picture).stdout.splitlines()[-2:]
    ]


def test_both_programs_say_that_there_are_no_boxes_and_keep_stdout_to_the_boxes(detector, tmp_path):
    folder, bundle, picture = detector
    Image.new("RGB", (96, 64)).save(empty := tmp_path / "empty.ppm")
    python = new_program(bundle, "python")
    for done in (run_c(folder, bundle, empty, picture), run_python(python, "main.py", bundle, empty, picture)):
        assert done.stdout.splitlines()[:2] == [str(empty), str(picture)]
        assert done.stderr == f"{empty}: nothing was found\n"


def test_the_check_on_the_device_writes_what_verify_reads(detector):
    assert_the_device_passes(*detector[:2])


def test_only_the_first_frame_allocates(detector, tmp_path):
    folder, bundle, picture = new_program(detector[1], "c"), *detector[1:]
    (folder / "main.c").write_text(COUNTING)
    make(folder, "run", with_onnxruntime(), "LDFLAGS=-Wl,--wrap=malloc,--wrap=realloc", flags="")
    first, *later = map(int, run_c(folder, bundle, picture).stdout.split())
    assert (first > 5, later) == (True, [0, 0, 0, 0])


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("bundle.c", "96, 114)", "96, 0)"),
        ("steps/decoders.c", "x + width / 2", "x + width"),
        pytest.param("bundle.c", "96}, 114)", "96}, 113)", marks=pytest.mark.sweep),
        pytest.param("steps/frames.c", "0.2126", "0.2226", marks=pytest.mark.sweep),
        pytest.param("steps/frame_rows.c", "bottom[right + i]", "bottom[i]", marks=pytest.mark.sweep),
    ],
)
def test_the_selftest_fails_on_a_wrong_step(detector, file, right, wrong):
    folder = new_program(detector[1], "c")
    text = (folder / file).read_text()
    assert right in text
    (folder / file).write_text(text.replace(right, wrong))
    done = subprocess.run(["make", "selftest", "CFLAGS="], cwd=folder, capture_output=True, text=True, check=False)
    assert (done.returncode, "DIFFERS" in done.stdout) == (2, True)


@pytest.mark.parametrize(
    "content", [b"", b"\xff\xd8\xff", b"P6 2 2 255 short", b"P6 99999999999 99999999999 255 x", b"P6 1 1 65535 abcdef"]
)
def test_a_picture_that_cannot_be_read_is_an_error(detector, tmp_path, content):
    (tmp_path / "x.ppm").write_bytes(content)
    done = run_c(*detector[:2], tmp_path / "x.ppm", check=False)
    assert (done.returncode, "Convert it with" in done.stderr) == (1, True)


def test_a_folder_without_the_model_is_an_error(detector, tmp_path):
    done = run_c(detector[0], tmp_path, detector[2], check=False)
    assert (done.returncode, "It says:\n" in done.stderr) == (1, True)
    assert "--save-samples" in run_c(detector[0], tmp_path, "--check", tmp_path, check=False).stderr


@pytest.mark.parametrize("slides", [False, True])
def test_a_segmentation_model_gives_the_mask_of_run(tmp_path, out, slides):
    text = "g (float[1,3,16,24] x) => (float[1,5,4,6] y) { y = Conv <strides=[4,4]> (x, w) }"
    options = {"task": "segmentation", "mean": "90,110,140", "std": "50,60,70", "channel_order": "bgr"}
    source = save(tmp_path / "m.onnx", text, w=weights(5, 3, 4, 4))
    onnxport.export(source, to="onnx", out=out, resize="stretch" if slides else "letterbox", **options)
    if slides:
        manifest = read_manifest(out)
        changes = {"window": (16, 24), "stride": (11, 15), "scale": Scale(height=40, width=60, keep_ratio=True)}
        manifest.inputs[0] = manifest.inputs[0].model_copy(update=changes)
        write_manifest(out, manifest)
    folder = built(out, flags=f"{STRICT} {PLAIN}")
    assert ("frame_input(" in (folder / "bundle.c").read_text()) != slides
    for height, width in ((97, 51), (9, 130)):
        Image.fromarray(skimage.data.astronaut()).resize((width, height)).save(picture := tmp_path / "picture.ppm")
        expected = onnxport.load(out).run(picture).mask
        assert len(np.unique(expected)) > 1
        np.testing.assert_array_equal(c_results(folder, out, picture)[0], expected)
    np.testing.assert_array_equal(python_results(out, picture)[0], expected)


def transcript(folder, bundle, recording):
    return run_c(folder, bundle, recording).stdout.splitlines()[1].strip()


def test_speech_gives_the_words_of_run(tmp_path, out, monkeypatch):
    monkeypatch.setattr(framework, "installed_version", lambda: None)
    clip = ROOT / "examples/digits.flac"
    onnxport.export(clip.with_suffix(".nemo"), to="sherpa-onnx", out=out, samples=clip, save_samples=True)
    folder, (audio, rate) = built(out, WITH_SHERPA), soundfile.read(clip)
    long = np.tile(np.pad(audio, rate), 32 * rate // (len(audio) + 2 * rate) + 1)
    long = np.concatenate([np.zeros(35 * rate), long, np.zeros(9 * rate), audio])
    long += np.random.default_rng(0).normal(0, 1e-3, len(long))
    soundfile.write(tmp_path / "long.wav", np.stack([long, long], 1), rate)
    assert transcript(folder, out, tmp_path / "long.wav") == onnxport.load(out).run(tmp_path / "long.wav").text != ""
    assert "16-bit WAV" in run_c(folder, out, clip, check=False).stderr
    assert_the_device_passes(folder, out)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("tiny_hybrid.nemo", {"head": "ctc"}),
        ("tiny_stream.nemo", {"streaming": True}),
        ("tiny_stream.nemo", {"streaming": True, "head": "ctc"}),
        ("hf:openai/whisper-tiny", {}),
    ],
)
def test_other_recognisers(data, tmp_path, out, model, options):
    clip = min((data / ("nemo/clips" if "nemo" in model else "speech/ljspeech")).glob("*.[wf][al]*"))
    onnxport.export(
        data / "nemo" / model if "nemo" in model else model, to="sherpa-onnx", out=out, verify=False, **options
    )
    audio = read_audio(clip, 16000)
    soundfile.write(recording := tmp_path / "speech.wav", audio if "nemo" in model else np.tile(audio, 4), 16000)
    expected = onnxport.load(out).run(recording).text
    assert transcript(built(out, WITH_SHERPA), out, recording) == expected != ""
    assert python_results(out, recording, packages=["sherpa_onnx"]) == [expected]


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "model", ["yolov8n", "yolov5n", "yolox_nano", "nanodet_m_320", "fastestdet", "yunet_n_dynamic", "ultraface_rfb_320"]
)
def test_trained_detectors_on_a_photo(data, tmp_path, out, model, precision):
    """In fp16 the head is cut off. Two releases of onnxruntime round that differently, so the self-test decides."""
    onnxport.export(
        data / f"models/{model}.onnx", to="onnx", out=out, task="detection", precision=precision, verify=False
    )
    Image.open(data / "coco/images/000000001000.jpg").save(picture := tmp_path / "photo.ppm")
    folder, expected = built(out), onnxport.load(out).run(picture)
    assert len(np.load(folder / "selftest/result0.npy")) >= 5
    for (found,) in (c_results(folder, out, picture), python_results(out, picture)):
        if precision == "fp32":
            assert_same_boxes(found, expected)
        np.testing.assert_allclose(found[0, 4], expected.scores[0], atol=0.01)


@pytest.mark.sweep
@pytest.mark.parametrize("model", ["pspnet_v0", "ocrnet_v1"])
def test_mmsegmentation_models_on_a_photo(data, tmp_path, out, model):
    onnxport.export(data / f"mmseg/{model}.pth", to="onnx", out=out, verify=False)
    Image.open(data / "coco/images/000000001000.jpg").save(picture := tmp_path / "photo.ppm")
    (found,), expected = c_results(built(out), out, picture), onnxport.load(out).run(picture).mask
    assert np.mean(found == expected) > 0.9999


def test_the_digest_that_a_program_checks_has_the_settings_of_the_runtime(tmp_path):
    """ncnn's program says whether the runtime may compute in fp16."""
    text = "g (float[1,3,8,8] x) => (float[1,4,8,8] y) { y = Conv(x, w) }"
    source = save(tmp_path / "m.onnx", text, w=weights(4, 3, 1, 1))
    half, full = (
        onnxport.export(source, to="ncnn", out=tmp_path / each, precision=each, verify=False)
        for each in ("fp16", "fp32")
    )
    assert (half.program == full.program, half.processing_sha256 == full.processing_sha256) == (True, False)


def test_a_program_takes_new_weights_and_refuses_other_steps(tmp_path):
    def export(name, seed, **options):
        text = "g (float[1,3,8,8] x) => (float[1,4,8,8] y) { y = Conv(x, w) }"
        source = save(tmp_path / f"{name}.onnx", text, w=weights(4, 3, 1, 1, seed=seed))
        return onnxport.export(source, to="onnx", out=tmp_path / name, std=255, verify=False, **options).path

    first, retrained, swapped = export("a", 0), export("b", 1), export("c", 0, channel_order="bgr")
    write_pack(swapped, pack := tmp_path / "pack")
    Image.new("RGB", (8, 8), "red").save(picture := tmp_path / "red.ppm")
    in_c, in_python = new_program(first, "c"), new_program(first, "python")
    make(in_c, "run", with_onnxruntime(), flags=PLAIN)
    for bundle, is_refused in ((retrained, False), (swapped, True), (pack, True)):
        for done in (
            run_c(in_c, bundle, picture, check=False),
            run_python(in_python, "main.py", bundle, picture, packages=["onnxruntime"], check=False),
        ):
            assert (bool(done.returncode), "Run `onnxport code`" in done.stderr) == (is_refused, is_refused), (
                done.stderr
            )
