"""Small videos whose frames say which they are."""

from fractions import Fraction

import av
import numpy as np

RATE, BITS = 10, 12


def numbered(count):
    """Frames that show their number as black and white bars."""
    bits = (np.arange(count)[:, None] >> np.arange(BITS)) & 1
    return [np.broadcast_to(np.uint8(255 * row).repeat(8)[:, None], (32, 8 * BITS, 3)).copy() for row in bits]


def number_of(pixels):
    return int((pixels[16, 4::8, 1] > 128) @ (1 << np.arange(BITS)))


def write_video(path, frames, codec="libx264", *, times=None, rate=RATE, gop=10, setup=None, **container):
    """`frames` are RGB arrays or PyAV's frames, `times` are in milliseconds, and `setup` may change the stream."""
    frames = [av.VideoFrame.from_ndarray(each, "rgb24") if isinstance(each, np.ndarray) else each for each in frames]
    options = {"libx264": {"sc_threshold": "0"}, "libx265": {"x265-params": "log-level=none:scenecut=0"}}
    with av.open(f"file:{path}", "w", **container) as file:
        stream = file.add_stream(codec, rate, options=options.get(codec, {}))
        stream.width, stream.height, stream.gop_size = frames[0].width, frames[0].height, gop
        stream.pix_fmt = "yuv420p" if frames[0].format.name == "rgb24" else frames[0].format.name
        stream.codec_context.time_base = time_base = Fraction(1, 1000 if times else rate)
        if setup:
            setup(stream)
        for frame, pts in zip(frames, times or range(len(frames)), strict=True):
            frame.pts, frame.time_base = pts, time_base
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


def write_sound(path, audio, rate):
    """A video file with nothing but this mono `audio`, as stereo AAC at 48 kHz."""
    frame = av.AudioFrame.from_ndarray(np.float32([audio, audio]), "fltp", "stereo")
    frame.sample_rate = rate
    with av.open(str(path), "w") as file:
        stream = file.add_stream("aac", 48000)
        file.mux(stream.encode(frame) + stream.encode(None))
    return path


def read_subtitles(path):
    """Each cue's text, start and duration, as FFmpeg reads them for a player."""
    with av.open(path) as file:
        packets = [packet for packet in file.demux(subtitles=0) if packet.size]
        return [
            (each.dialogue.decode(), float(packet.pts * packet.time_base), float(packet.duration * packet.time_base))
            for packet in packets
            for each in packet.decode()
        ]
