"""Frames of videos as cameras, phones and editors write them."""

import socket
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
from PIL import Image

from onnxport import OnnxportError
from onnxport.core.job import temporary_job
from onnxport.data.kinds import reader_for
from onnxport.data.video import frames as video_frames
from onnxport.data.video.frames import all_frames, spread_frames
from onnxport.data.video.writing import writing_video
from onnxport.inspection import input_states
from onnxport.program.ports import Input
from videos import RATE, number_of, numbered, write_sound, write_video

PICTURE = Input(name="x", kind="image", shape=[1, 3, "height", "width"], dtype="float32", layout="NCHW")
ORANGE = (220, 120, 40)
BT601, BT709, BT2020 = (5, 0.299, 0.114), (1, 0.2126, 0.0722), (9, 0.2627, 0.0593)


def frames_of(path):
    return list(all_frames(path, pytest.fail))


def samples_of(*paths, port=PICTURE):
    with temporary_job() as job:
        reader = reader_for([port], job)
        samples = reader.load(reader.entries(paths))
        return samples, [number_of(sample.values["x"][0]) for sample in samples], job


@pytest.fixture
def decoded(monkeypatch):
    """The times of all the frames that were decoded."""
    times, decode = [], video_frames._Track.decode

    def counting(track, near=None):
        for seconds, frame in decode(track, near):
            times.append(seconds)
            yield seconds, frame

    monkeypatch.setattr(video_frames._Track, "decode", counting)
    return times


@pytest.mark.parametrize(
    ("name", "codec", "settings", "most_decoded"),
    [
        ("a.mp4", "libx264", {}, 5),
        ("one-key-frame.mp4", "libx264", {"gop": 1000}, 200),
        ("few-key-frames.mp4", "libx264", {"gop": 70}, 150),
        ("fragments.mp4", "libx264", {"options": {"movflags": "frag_keyframe+empty_moov"}}, 5),
        ("late-start.mkv", "libx264", {"times": range(50_000, 70_000, 100)}, 5),
        ("no-length.webm", "libvpx", {"options": {"live": "1"}}, 50),
        ("a.avi", "mpeg4", {}, 50),
        ("a.ts", "libx264", {}, 5),
        ("no-times.h264", "libx264", {}, 200),
    ],
)
def test_samples_cover_the_video_and_each_has_its_time(name, codec, settings, most_decoded, tmp_path, decoded):
    path = write_video(tmp_path / name, numbered(200), codec, **settings)
    frames = list(spread_frames(path, 5, pytest.fail))
    assert [number_of(frame.pixels) // 40 for frame in frames] == [0, 1, 2, 3, 4]
    assert len(decoded) <= most_decoded
    every = frames_of(path)
    assert [number_of(frame.pixels) for frame in every] == list(range(200))
    for frame in frames + every:
        assert frame.seconds == pytest.approx(number_of(frame.pixels) / RATE)


def test_a_variable_frame_rate_is_sampled_by_time_and_written_back(tmp_path):
    times = [*range(0, 1000, 10), 5000, 5500, 9000, 9900]
    path = write_video(tmp_path / "screen.mkv", numbered(len(times)), times=times)
    assert [frame.seconds for frame in spread_frames(path, 5, pytest.fail)] == [0.9, 5.0, 9.0]
    with writing_video(tmp_path / "copy.mp4") as video:
        for frame in frames_of(path):
            video.add(frame.pixels, frame.seconds)
    assert [round(1000 * frame.seconds) for frame in frames_of(tmp_path / "copy.mp4")] == times


def plain_frame(rgb, matrix, bits=8, full=False, **tags):
    """A frame of one colour, by the standards' own formula. `rgb` is from 0 to 1."""
    number, red, blue = matrix
    luma = np.dot(rgb, [red, 1 - red - blue, blue])
    chroma = np.array([(rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)])
    values = [255 * luma, *(128 + 255 * chroma)] if full else [16 + 219 * luma, *(128 + 224 * chroma)]
    frame = av.VideoFrame(32, 32, "yuv420p" if bits == 8 else "yuv420p10le")
    for plane, value in zip(frame.planes, values, strict=True):
        stored = np.uint8(round(value)) if bits == 8 else np.uint16(round(4 * value))
        plane.update(np.full(plane.buffer_size // stored.nbytes, stored).tobytes())
    return frame, {"colorspace": number, "color_range": 2 if full else 1, **tags}


def colour_read(path, frame, tags):
    def tag(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    (read,) = frames_of(write_video(path, [frame], setup=tag))
    return read.pixels[16, 16].tolist()


@pytest.mark.parametrize("matrix", [BT601, BT709, (2, *BT601[1:]), (3, *BT601[1:])], ids=["601", "709", "none", "bad"])
@pytest.mark.parametrize(("bits", "full"), [(8, False), (8, True), (10, False)])
def test_colours_follow_the_tags(matrix, bits, full, tmp_path):
    read = colour_read(tmp_path / "a.mp4", *plain_frame(np.array(ORANGE) / 255, matrix, bits, full))
    assert read == pytest.approx(ORANGE, abs=2)


@pytest.mark.parametrize(
    ("curve", "grey", "white", "orange"),
    [(18, 0.38, 0.75, (0.6116, 0.4065, 0.1794)), (16, 0.38, 0.58, (0.4860, 0.4006, 0.2653))],
    ids=["hlg", "pq"],
)
def test_hdr_gets_the_usual_colours(curve, grey, white, orange, tmp_path):
    """The levels of grey and white are those of BT.2408. The orange is (200, 110, 40), encoded by BT.2100."""
    for signal, expected in (((grey,) * 3, (108,) * 3), ((white,) * 3, (245,) * 3), (orange, (200, 110, 40))):
        frame, tags = plain_frame(signal, BT2020, 10, color_trc=curve, color_primaries=9)
        assert colour_read(tmp_path / "a.mov", frame, tags) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_rotation_is_applied(turns, mirrored, tmp_path):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    path = write_video(tmp_path / "a.mov", [stored] * 2, setup=lambda s: s.set_display_rotation(90 * turns, mirrored))
    shown = np.fliplr(np.rot90(stored, turns)) if mirrored else np.rot90(stored, turns)
    assert [np.array_equal(frame.pixels > 128, shown > 128) for frame in frames_of(path)] == [True, True]


def test_pixels_become_square_before_the_turn(tmp_path):
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(90)

    (frame,) = frames_of(write_video(tmp_path / "a.mp4", numbered(1), setup=anamorphic))
    assert frame.pixels.shape == (128, 32, 3)


def test_odd_and_changing_sizes_are_read_and_written(tmp_path):
    (frame,) = frames_of(write_video(tmp_path / "a.webm", [np.full((33, 47, 3), ORANGE, np.uint8)], "libvpx"))
    assert frame.pixels.shape == (33, 47, 3)
    with writing_video(tmp_path / "b.mp4") as video:
        video.add(frame.pixels, 0)
        video.add(frame.pixels[:20, :20], 0.1)
    written = np.array([frame.pixels for frame in frames_of(tmp_path / "b.mp4")])
    assert written.shape == (2, 34, 48, 3)
    assert np.abs(written - np.array(ORANGE)).max() <= 5


def test_a_folder_of_videos_and_pictures(tmp_path):
    write_video(tmp_path / "long.MP4", numbered(1500), format="mp4")
    write_video(tmp_path / "rtsp:short %d.mkv", numbered(20))
    Image.fromarray(numbered(8)[7]).save(tmp_path / "photo.png")
    samples, numbers, job = samples_of(tmp_path)
    assert [sample.file.name[0] for sample in samples] == ["l"] * 100 + ["p"] + ["r"] * 4
    assert [sample.seconds for sample in samples] == [*np.divide(numbers[:100], RATE), None, 0.3, 0.8, 1.0, 1.8]
    assert (samples[-1].name, numbers[99] >= 1485) == ("rtsp:short %d.mkv[1.800 s]", True)
    assert job.private.numbered(f"{samples[-1].name}, variation 1") == "sample 3[1.800 s], variation 1"
    assert not job.warnings


def test_many_videos_give_a_frame_each_and_none_is_stored(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxport.data.tensor._MAX_FRAMES", 2)
    for name in "abc":
        write_video(tmp_path / f"{name}.mp4", numbered(40))
    samples, numbers, _ = samples_of(tmp_path)
    assert (numbers, all(callable(sample.content) for sample in samples)) == ([20] * 3, True)


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_cut_file_gives_what_it_has_and_says_so(name, options, tmp_path):
    path = write_video(tmp_path / name, numbered(200), options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    samples, numbers, job = samples_of(path)
    assert [sample.seconds * RATE for sample in samples] == pytest.approx(numbers)
    assert 80 < numbers[-1] < 150
    assert any("s of 20.0 s. It may be cut short" in each for each in job.warnings)
    assert job.private.sentences == set(job.warnings)


def test_damage_costs_only_the_frames_near_it(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered(200))
    content = bytearray(path.read_bytes())
    content[len(content) // 3 : len(content) // 3 + 100] = b"\xff" * 100
    path.write_bytes(content)
    warnings = []
    frames = list(all_frames(path, warnings.append))
    assert (180 < len(frames) < 200, frames[-1].seconds, number_of(frames[-1].pixels)) == (True, 19.9, 199)
    assert "a.mp4 is damaged" in warnings[0]


def test_files_without_frames_get_a_message(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", numbered(50)).read_bytes()
    (tmp_path / "unfinished.mp4").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "words.h264").write_text("words")
    write_sound(tmp_path / "sound.mp4", np.zeros(8000), 16000)
    for name, message in (
        ("unfinished.mp4", "unfinished recording"),
        ("empty.mp4", "is empty"),
        ("words.h264", "No frame of|cannot be read as a video"),
        ("sound.mp4", "only sound"),
    ):
        with pytest.raises(OnnxportError, match=message):
            samples_of(tmp_path / name)
    with pytest.raises(OnnxportError, match=r"whose only input is a picture. This one takes x \[1, 4\]"):
        samples_of(tmp_path / "whole.mp4", port=Input(name="x", shape=[1, 4], dtype="float32"))


def test_a_playlist_leads_to_no_other_file_and_no_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.ts", numbered(20))
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        for playlist in ("ffconcat version 1.0\nfile other.ts\n", hls.format("other.ts"), hls.format(address)):
            (tmp_path / "list.mp4").write_text(playlist)
            with pytest.raises(OnnxportError, match="Playlists are not read"):
                samples_of(tmp_path / "list.mp4")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("port", [PICTURE, Input(name="x", kind="audio", sample_rate=16000)], ids=["frames", "sound"])
def test_without_pyav_the_extra_is_named_before_any_file_is_read(port, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    (tmp_path / "a.MOV").write_bytes(b"damaged")
    with temporary_job() as job, pytest.raises(OnnxportError, match=r"a\.MOV needs PyAV") as refusal:
        reader_for([port], job).entries([tmp_path])
    (state,) = [each for each in input_states() if not each["ready"]]
    assert (state["input"], refusal.value.hint) == (
        "video",
        f"Install the `video` extra with: {state['missing'][0]['command']}",
    )


def test_a_folder_of_voice_memos_and_podcasts_is_read(tmp_path):
    tone = np.float32(0.5 * np.sin(np.arange(16000) * 2 * np.pi * 440 / 16000))
    soundfile.write(tmp_path / "a.MP3", tone, 16000, format="MP3")
    soundfile.write(tmp_path / "b.opus", tone, 16000, format="OGG", subtype="OPUS")
    write_sound(tmp_path / "c.m4a", tone, 16000)
    write_sound(tmp_path / "d.aac", tone, 16000)
    with temporary_job() as job:
        reader = reader_for([Input(name="x", kind="audio", sample_rate=16000)], job)
        recordings = [sample.values["x"] for sample in reader.load(reader.entries([tmp_path]))]
    pitches = [np.abs(np.fft.rfft(each)).argmax() * 16000 / len(each) for each in recordings]
    assert pitches == pytest.approx([440] * 4, abs=2)
