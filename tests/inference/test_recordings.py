"""Long recordings in `run` and `eval`."""

import json
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
import soxr

import onnxport
from benchmarks.harness import measure
from benchmarks.harness import onnxport as command
from onnxport.data.audio import LONGEST_SECONDS, cut_at_pauses, read_audio
from support import ROOT, cli, weights
from videos import read_subtitles

RATE, SPOKEN = 16000, "four two seven one"
CLIP = soundfile.read(ROOT / "examples/digits.flac", dtype="float32")[0]


@pytest.fixture(scope="module")
def recognizer(tmp_path_factory):
    out = tmp_path_factory.mktemp("digits")
    return onnxport.export(ROOT / "examples/digits.nemo", to="sherpa-onnx", out=out, verify=False).path


def repeated(path, seconds):
    count = seconds * RATE // len(CLIP)
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for _ in range(count):
            file.write(CLIP)
    return count


@pytest.mark.parametrize("blocks", [1, 7, 1000])
def test_cuts_fall_in_the_pauses_and_lose_nothing(blocks):
    audio, pauses = weights(80 * RATE, scale=0.1) + 0.05, [20, 43, 60]
    for second in pauses:
        audio[second * RATE - 2400 : second * RATE + 2400] = 0.05
    audio[25 * RATE : 25 * RATE + 800] = 0  # As short as the closure of a consonant.
    pieces = list(cut_at_pauses(np.array_split(audio, blocks), RATE))
    assert np.cumsum([len(piece) / RATE for piece in pieces]) == pytest.approx([*pauses, 80], abs=0.1)
    assert np.array_equal(np.concatenate(pieces), audio)


@pytest.mark.parametrize("extra", [0, 1, 50 * RATE])
def test_without_a_pause_no_piece_is_too_long_or_too_short(extra):
    audio = weights(LONGEST_SECONDS * RATE + extra) * np.linspace(1, 0.1, LONGEST_SECONDS * RATE + extra)
    lengths = [len(piece) for piece in cut_at_pauses([audio], RATE)]
    assert (sum(lengths), len(lengths) > 1) == (len(audio), extra > 0)
    assert 5 * RATE <= min(lengths) <= max(lengths) <= LONGEST_SECONDS * RATE


def test_resampling_in_blocks_is_resampling_the_whole(tmp_path):
    audio = weights(200_000, scale=0.1)
    soundfile.write(tmp_path / "a.wav", audio, 44100, "FLOAT")
    assert np.allclose(read_audio(tmp_path / "a.wav", RATE), soxr.resample(audio, 44100, RATE), atol=1e-6)


def test_a_long_file_is_heard_whole_and_never_held_whole(recognizer, tmp_path):
    count = repeated(tmp_path / "long.wav", 240)
    (tmp_path / "long.txt").write_text(f"{SPOKEN} " * count)
    with onnxport.load(recognizer) as bundle:
        onnxport.evaluate(recognizer, samples=tmp_path / "long.wav", labels=tmp_path)  # The imports take memory too.
        tracemalloc.start()
        text = bundle.run(tmp_path / "long.wav").text
        score = onnxport.evaluate(recognizer, samples=tmp_path / "long.wav", labels=tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert bundle.run(read_audio(tmp_path / "long.wav", RATE)).text == text
    assert text.count(SPOKEN) > 0.95 * count
    assert score.value < 0.02
    assert peak < 240 * RATE * 4


def test_no_words_are_invented_for_silence_or_noise(recognizer):
    with onnxport.load(recognizer) as bundle:
        for audio in (np.zeros(70 * RATE), weights(70 * RATE, scale=0.003), weights(2 * RATE, scale=0.1)):
            result = bundle.run(audio)
            assert (result.text, result.words) == ("", [])


def test_words_have_their_times_in_the_whole_recording(recognizer, tmp_path, out):
    starts, audio = [4.5, 27, 33, 71.25], weights(80 * RATE, scale=0.01)
    for start in starts:
        audio[int(start * RATE) :][: len(CLIP)] += CLIP
    soundfile.write(tmp_path / "talk.wav", audio, RATE)
    (result,) = json.loads(cli("run", recognizer, tmp_path / "talk.wav", "--json", "-o", out).stdout)["results"]
    texts, times = ([word[key] for word in result["words"]] for key in ("text", "start"))
    assert texts == result["text"].split()
    # This small model also takes the quiet before or after a clip for a word.
    assert all(any(-1 < time - start < len(CLIP) / RATE + 1 for start in starts) for time in times)
    alone = [word.start for word in onnxport.load(recognizer).run(CLIP).words]
    found = [times[at : at + 4] for at in range(len(texts)) if texts[at : at + 4] == SPOKEN.split()]
    assert np.array(found) == pytest.approx(np.add.outer(starts, alone), abs=0.15)
    for suffix in ("srt", "vtt"):
        cues = read_subtitles(out / f"talk.transcript.{suffix}")
        assert " ".join(text for text, _, _ in cues).split() == texts
        assert len(cues) >= len(starts)
        assert {start for _, start, _ in cues} <= set(times)


def test_times_count_from_the_start_of_a_video_whose_sound_starts_later(recognizer, tmp_path):
    with av.open(tmp_path / "late.mkv", "w") as file:
        pictures, sound = file.add_stream("ffv1", 1, width=16, height=16), file.add_stream("flac", RATE, layout="mono")
        file.mux([*pictures.encode(av.VideoFrame(16, 16, "yuv420p")), *pictures.encode()])
        frame = av.AudioFrame.from_ndarray(CLIP[None], "flt", "mono")
        frame.sample_rate, frame.pts, frame.time_base = RATE, 6 * RATE, Fraction(1, RATE)
        file.mux([*sound.encode(frame), *sound.encode()])
    with onnxport.load(recognizer) as bundle:
        late, plain = bundle.run(tmp_path / "late.mkv").words, bundle.run(np.pad(CLIP, (6 * RATE, 0))).words
    assert [word.start for word in late] == pytest.approx([word.start for word in plain], abs=0.1)
    assert 5.5 < late[0].start < 6.5


@pytest.mark.sweep
def test_an_hour_fits_in_500_mib(recognizer, tmp_path):
    count = repeated(tmp_path / "hour.wav", 3600)
    cost = measure(command("run", recognizer, tmp_path / "hour.wav", "--json"), runs=1)
    assert cost.output.count(SPOKEN) > 0.95 * count
    assert 2 * cost.mebibytes < 500  # That is the larger of two processes: ours, and that of sherpa-onnx.
