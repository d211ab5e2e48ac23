"""Videos in `run`, `export` and `eval`."""

import gc
import json
import re
import shutil
import sys

import numpy as np
import pytest
import soundfile
from PIL import Image

import onnxport
from detectors import square_detector, squares, write_squares
from onnxport import OnnxportError
from onnxport.data.video.frames import all_frames
from onnxport.inference.bundle import Session
from onnxport.inference.results import run_inputs
from support import EXAMPLE, ROOT, cli, save, snapshot
from videos import RATE, numbered, write_sound, write_video

PLAIN = {"to": "onnx", "mean": 0, "std": 255, "verify": False}
COLOURS = "m (float[1,3,8,8] x) => (float[1,3] y) { mean = GlobalAveragePool(x)  y = Flatten(mean) }"


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    model = square_detector(tmp_path_factory.mktemp("detector") / "squares.onnx")
    return onnxport.export(model, out=model.with_name("out"), task="detection", **PLAIN).path


@pytest.fixture
def clip(tmp_path):
    """Stored on its side, as a phone does."""
    frames = [np.rot90(squares(seed)[0], -1).copy() for seed in range(12)]
    return write_video(tmp_path / "clip.MOV", frames, format="mov", setup=lambda each: each.set_display_rotation(90))


def bundle_of(text, folder, **options):
    return onnxport.export(save(folder / "m.onnx", text), out=folder / "bundle", **PLAIN, **options).path


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def names_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("[!.]*") if file.is_file())


def plain_clip(path, colour, count=12):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_video(path, [np.full((64, 96, 3), colour, np.uint8)] * count)


def test_a_detector_writes_each_frames_boxes_and_draws_them(detector, clip, out):
    done = cli("run", detector, clip, "-o", out)
    assert "12 frames" in done.stdout, done.stderr
    assert names_in(out) == ["clip.frames.jsonl", "clip.overlay.mp4"]
    drawn = list(all_frames(out / "clip.overlay.mp4", pytest.fail))
    with onnxport.load(detector) as bundle:
        results = list(bundle.run_all(clip))
        with pytest.raises(OnnxportError, match="run_all"):
            bundle.run(clip)
    for number, (line, frame, result) in enumerate(
        zip(lines_of(out / "clip.frames.jsonl"), drawn, results, strict=True)
    ):
        assert (line["frame"], line["seconds"], frame.seconds, result.seconds) == (number, *[number / RATE] * 3)
        found = sorted([*box["box"], box["label"]] for box in line["boxes"])
        np.testing.assert_allclose(found, sorted(squares(number)[1].tolist()), atol=2)
        errors = [np.abs(frame.pixels - each.astype(int)).mean() for each in (result.picture, squares(number)[0])]
        assert errors[0] < errors[1] / 2


def test_without_a_folder_a_few_frames_are_printed(detector, clip):
    printed = run_inputs(detector, [clip], None).json
    assert [(each["input"], len(each["boxes"])) for each in printed["results"]] == [
        ("clip.MOV[0.400 s]", 2),
        ("clip.MOV[1.000 s]", 2),
    ]
    assert "For every frame, add -o" in printed["warnings"][-1]


def test_raw_outputs_are_written_on_request(detector, clip, tmp_path):
    Image.fromarray(squares(0)[0]).save(picture := tmp_path / "a.png")
    run_inputs(detector, [picture], tmp_path / "plain")
    assert names_in(tmp_path / "plain") == ["a.boxes.json", "a.overlay.png"]
    run_inputs(detector, [picture, clip], tmp_path / "raw", raw=True, crops=True)
    assert np.load(tmp_path / "raw/a.y.npy").shape == np.load(tmp_path / "raw/clip.frames/000011.y.npy").shape
    assert len(list(tmp_path.glob("raw/clip.frames/crops/*.png"))) == 24
    with pytest.raises(OnnxportError, match="--raw writes files"):
        run_inputs(detector, [picture], None, raw=True)


@pytest.mark.parametrize(
    ("task", "written"), [("segmentation", "000001.mask.png"), ("tensors", "000001.y.npy")], ids=["masks", "large"]
)
def test_answers_that_fit_no_line_get_a_file_for_each_frame(task, written, tmp_path, out):
    bundle = bundle_of("m (float[1,3,64,64] x) => (float[1,3,64,64] y) { y = Relu(x) }", tmp_path, task=task)
    run_inputs(bundle, [plain_clip(tmp_path / "a.mp4", (0, 0, 200), 2)], out)
    (file,) = lines_of(out / "a.frames.jsonl")[1]["files"]
    assert file == str(out / "a.frames" / written)
    labels = np.asarray(Image.open(file)) if task == "segmentation" else np.load(file).argmax(1)
    assert (labels == 2).all()


def test_a_classifier_captions_the_frames_and_is_scored_by_folders(tmp_path, out):
    (tmp_path / "classes.txt").write_text("red\ngreen\nblue\n")
    bundle = bundle_of(COLOURS, tmp_path, task="classification", classes=tmp_path / "classes.txt")
    red = plain_clip(tmp_path / "set/red/a.mp4", (150, 0, 0))
    plain_clip(tmp_path / "set/green/a.mp4", (0, 0, 150))
    score = onnxport.evaluate(bundle, samples=tmp_path / "set", labels=tmp_path / "set")
    assert (score.value, score.samples) == (0.5, 4)
    run_inputs(bundle, [tmp_path / "set"], out)
    assert names_in(out) == ["a.frames.2.jsonl", "a.frames.jsonl", "a.overlay.2.mp4", "a.overlay.mp4"]
    line = lines_of(out / "a.frames.2.jsonl")[0]
    assert (line["input"], line["class"]["name"], "values" in line["outputs"]["y"]) == (
        "red/a.mp4[0.000 s]",
        "red",
        False,
    )
    before, after = (next(all_frames(each, pytest.fail)).pixels for each in (red, out / "a.overlay.2.mp4"))
    assert before[..., 1].max() < 20 < 120 < after[:20, :, 1].max()


def test_an_embedding_is_in_its_line_and_cannot_find_its_own_video(tmp_path, out):
    bundle = bundle_of(COLOURS, tmp_path, task="embedding")
    # Each video is nearer to one of the other identity than to its partner.
    colours = {"a/1": (200, 0, 0), "a/2": (0, 0, 200), "b/1": (200, 40, 0), "b/2": (0, 40, 200)}
    clips = [plain_clip(tmp_path / f"set/{name}.mp4", colour) for name, colour in colours.items()]
    score = onnxport.evaluate(bundle, samples=tmp_path / "set", labels=tmp_path / "set")
    assert (score.value, score.samples) == (0, 4)
    run_inputs(bundle, clips[:1], out)
    assert lines_of(out / "1.frames.jsonl")[5]["outputs"]["y"]["values"] == pytest.approx([200 / 255, 0, 0], abs=0.02)
    assert names_in(out) == ["1.frames.jsonl", "1.overlay.mp4"]


def test_frames_are_not_scored_as_pictures_without_objects(detector, clip, tmp_path):
    labelled = write_squares(tmp_path / "set")
    alone = onnxport.evaluate(detector, **labelled)
    shutil.copy(clip, labelled["samples"] / "3.MOV")
    mixed = onnxport.evaluate(detector, **labelled)
    assert (mixed.value, mixed.samples) == (alone.value, alone.samples)
    assert "do not count for accuracy: 3.MOV" in mixed.warnings[-1]
    with pytest.raises(OnnxportError, match="the samples are videos"):
        onnxport.evaluate(detector, samples=clip, labels=labelled["labels"])


def test_no_input_and_no_file_of_the_users_is_replaced(detector, clip, out):
    run_inputs(detector, [clip], out)
    overlay = out / "clip.overlay.mp4"
    content = overlay.read_bytes()
    (listing := clip.with_name("list.txt")).write_text(f"{clip}\n{overlay}\n")
    assert run_inputs(detector, [listing], out).json["results"][0]["files"][1] == str(out / "clip.overlay.2.mp4")
    assert overlay.read_bytes() == content
    shutil.copy(clip, overlay)
    before = snapshot(out)
    with pytest.raises(OnnxportError, match=r"clip.overlay.mp4 exists"):
        run_inputs(detector, [clip], out)
    assert snapshot(out) == before


def test_an_interrupt_keeps_the_earlier_results(detector, clip, out, monkeypatch):
    def interrupted(session, sample, result=Session.result):
        if sample.seconds > 0.5:
            raise KeyboardInterrupt
        return result(session, sample)

    run_inputs(detector, [clip], out)
    before = snapshot(out)
    monkeypatch.setattr(Session, "result", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_inputs(detector, [clip], out)
    assert snapshot(out) == before


@pytest.mark.sweep
def test_nothing_of_a_frame_stays_in_memory(detector, tmp_path, out, monkeypatch):
    blocks = []

    def measuring(session, sample, result=Session.result):
        if sample.seconds in (30, 130):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
        return result(session, sample)

    monkeypatch.setattr(Session, "result", measuring)
    run_inputs(detector, [write_video(tmp_path / "long.mp4", numbered(1301))], out, raw=True)
    assert blocks[1] - blocks[0] < 1000  # One object for each frame between them would reach that.


def test_an_export_calibrates_on_one_video_tests_on_another_and_names_neither(tmp_path, out):
    frames = [np.roll(squares(seed)[0], 5 * seed, 1) for seed in range(8)]
    first = write_video(tmp_path / "secret-a.mp4", frames[:4], rate=2)
    second = write_video(tmp_path / "secret-b.mp4", frames[4:], rate=2)
    options = {"precision": "int8", "mean": 127.5, "std": 128, "min_agreement": 0.5}
    result = onnxport.export(EXAMPLE, to="onnx", out=out, calibration=first, samples=second, **options)
    assert (list(result.source.calibration), list(result.source.samples)) == ([first.name], [second.name])
    assert {name.partition("[")[0] for name in result.checks[-1].samples} == {second.name}
    assert re.search(r'"sample \d\[0.500 s]"', (out / "onnxport.json").read_text())
    assert [file.name for file in out.iterdir() if b"secret" in file.read_bytes()] == []
    assert b"data:image" not in (out / "report.html").read_bytes()


def test_a_speech_bundle_hears_the_sound(clip, tmp_path):
    bundle = onnxport.export(ROOT / "examples/digits.nemo", to="sherpa-onnx", out=tmp_path / "b", verify=False).path
    talk = write_sound(tmp_path / "talk.mp4", *soundfile.read(ROOT / "examples/digits.flac"))
    run_inputs(bundle, [talk], tmp_path / "words")
    assert (tmp_path / "words/talk.transcript.txt").read_text() == "four two seven one\n"
    with pytest.raises(OnnxportError, match="has no sound"):
        run_inputs(bundle, [clip], None)
