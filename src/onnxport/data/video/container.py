"""Opening a video so that FFmpeg reads that one file, and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer

from onnxport.errors import OnnxportError
from onnxport.formats.files import require_content

_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,h264,hevc,aac"
"""FFmpeg picks a demuxer by content. Others, such as hls and concat, open the files and addresses that it names."""


def ffmpeg_url(path: Path) -> str:
    """Return the path in a form that FFmpeg cannot take for another protocol, as it would `rtsp:door.mp4`."""
    return f"file:{path.absolute()}"


@contextmanager
def open_container(path: Path) -> Iterator[InputContainer]:
    """Open a video file. An error of FFmpeg's while it is open becomes an `OnnxportError`."""
    require_content(path, "a video")
    options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "file"}
    try:
        with av.open(ffmpeg_url(path), container_options=options, metadata_errors="replace") as container:
            yield container
    except av.FFmpegError as error:
        raise OnnxportError(
            f"{path} cannot be read as a video: {error.strerror}.",
            "It may be damaged, or an unfinished recording or copy. Playlists are not read. "
            "If a player shows it, convert it to MP4.",
        ) from None
