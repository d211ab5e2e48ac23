"""Video files. The modules of this package import PyAV, so call `require_video_library` before importing one."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from onnxport.core.job import Missing
from onnxport.core.messages import install_extra
from onnxport.errors import OnnxportError

VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".3gp", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".flv"),
    *(".h264", ".264", ".h265", ".265", ".hevc"),
)
AAC_SUFFIXES = (".m4a", ".aac")
"""Recordings that libsndfile cannot read. They are read like the sound of a video."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def needs_video_library(path: Path) -> bool:
    return path.suffix.lower() in (*VIDEO_SUFFIXES, *AAC_SUFFIXES)


def missing_video_library() -> list[Missing]:
    """Return PyAV, unless it is installed."""
    return [] if find_spec("av") else [Missing("PyAV", install_extra("video"))]


def require_video_library(paths: Iterable[Path]) -> None:
    """Raise an error if one of these files needs PyAV, and it is not installed."""
    video = next(filter(needs_video_library, paths), None)
    if video and (missing := missing_video_library()):
        raise OnnxportError(
            f"Reading {video} needs {missing[0].what}, which is not installed.",
            f"Install the `video` extra with: {missing[0].command}",
        )
