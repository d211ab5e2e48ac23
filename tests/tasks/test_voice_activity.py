"""The times of speech, and Silero VAD on its way to a device."""

import json

import numpy as np
import onnx
import pytest

import onnxport
from onnxport.errors import OnnxportError
from onnxport.processing import run_calls
from onnxport.processing.voice import SEGMENTS, FindSpeech
from onnxport.tasks import find_task
from programs import make, new_program, python_results, run_c, saved_results, with_onnxruntime
from streams import speech_with_pauses
from support import cli


def segments_of(*runs):
    probabilities = np.concatenate([np.full(count, value) for value, count in runs])
    step = FindSpeech(output="p", chunk_seconds=0.05, threshold=0.5, end_threshold=0.35)
    return run_calls(step.answer_calls(), {"p": probabilities})[SEGMENTS].round(6).tolist()


def test_speech_outlasts_a_dip_and_a_short_pause_and_a_click_is_none():
    assert segments_of((0.4, 10), (0.9, 10), (0.4, 10), (0.1, 2), (0.9, 8), (0.1, 10)) == [[0.47, 2.03]]
    assert segments_of((0.9, 10), (0.1, 3), (0.9, 4), (0.1, 3), (0.9, 10)) == [[0, 0.53], [0.97, 1.5]]
    assert segments_of((0.1, 0)) == []


@pytest.mark.parametrize(
    ("source", "build", "value", "weight"),
    [([[1, 3], [5, 6]], [[2, 5.5]], 0.3, 5), ([], [[1, 2]], 0, 1), ([[1, 2]], [], 0, 1), ([], [], 1, 0)],
)
def test_agreement_is_the_overlap_in_time(source, build, value, weight):
    found = find_task("voice-activity").measure.compare(*(np.reshape(each, (-1, 2)) for each in (source, build)), None)
    assert (found.value, found.weight) == pytest.approx((value, weight))


@pytest.fixture(scope="module")
def silero(data):
    return data / "models/silero_vad.onnx"


@pytest.fixture(scope="module")
def exported(silero, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("silero")
    times = speech_with_pauses(folder / "talk.wav", data, 8)
    result = onnxport.export(silero, to="onnx", out=folder / "out", samples=folder / "talk.wav")
    assert (result.verdict, result.task) == ("passed", "voice-activity"), result.reason
    return folder, times


def speech_in(bundle, recording):
    with onnxport.load(bundle) as loaded:
        return loaded.run(recording).segments


def test_silero_needs_only_a_recording_and_finds_its_speech(exported, tmp_path):
    folder, times = exported
    done = cli("run", folder / "out", folder / "talk.wav", "-o", tmp_path, "--json")
    found = json.loads(done.stdout)["results"][0]["segments"]
    assert found == json.loads((tmp_path / "talk.segments.json").read_text())["segments"]
    inside = [
        [each for each in found if start - 0.1 < each["start"] and each["end"] < end + 0.2] for start, end in times
    ]
    assert sum(map(len, inside)) == len(found)
    for own, (start, end) in zip(inside, times, strict=True):
        assert sum(each["end"] - each["start"] for each in own) > 0.8 * (end - start)
    assert "Source: " in (folder / "out.private/report.html").read_text()


def test_a_fault_in_sileros_state_output_fails(silero, exported, tmp_path):
    model = onnx.load(silero)
    last = next(node for node in model.graph.node if "stateN" in node.output)
    last.output[list(last.output).index("stateN")] = "right"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.99), "leak"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["right", "leak"], ["stateN"]))
    onnx.save(model, tmp_path / "faulty.onnx")
    result = onnxport.verify(silero, tmp_path / "faulty.onnx", samples=exported[0] / "talk.wav")
    assert [check.verdict for check in result.checks] == ["failed", "failed"]
    assert result.first_divergence.tensor == "stateN"


def test_silero_at_8_khz_and_without_its_context(silero, exported, out):
    samples = exported[0] / "talk.wav"
    result = onnxport.export(silero, to="onnx", out=out, samples=samples, sample_rate=8000)
    assert (result.verdict, result.inputs[0].shape) == ("passed", [1, 288])
    with pytest.raises(OnnxportError, match="512 new samples and 64 earlier"):
        onnxport.export(silero, to="onnx", out=out, samples=samples, shape="input=1x512")


def test_the_hint_for_an_audio_input_names_a_recording_and_no_size_of_a_picture(silero, out):
    with pytest.raises(OnnxportError) as error:
        onnxport.export(silero, to="rknn", chip="rk3588", out=out)
    assert "recording" in error.value.hint
    assert "224" not in error.value.hint


@pytest.mark.sweep
def test_the_generated_programs_find_the_same_speech(exported):
    bundle, talk = exported[0] / "out", exported[0] / "talk.wav"
    wanted = speech_in(bundle, talk)
    np.testing.assert_allclose(python_results(bundle, talk)[0], wanted)
    program = new_program(bundle, "c")
    assert "The self-test passed." in make(program, "selftest", "run", with_onnxruntime())
    assert f"speech from {wanted[0, 0]:.3f} to" in run_c(program, bundle, talk, "-o", "results").stdout
    np.testing.assert_allclose(saved_results(program / "results")[0], wanted)


@pytest.mark.sweep
def test_silero_on_the_rk3588_marks_the_same_speech_over_a_minute(silero, data, tmp_path, out):
    assert speech_with_pauses(tmp_path / "talk.wav", data, 60)[-1][1] > 60
    result = onnxport.export(silero, to="rknn", chip="rk3588", out=out, samples=tmp_path / "talk.wav")
    assert result.verdict == "passed", result.reason
    (check,) = (each for each in result.checks if (each.file, each.subject) == ("model.rknn", "model"))
    assert check.outputs[-1].agreement > 0.999
