"""Reading the model's inputs from files."""

from __future__ import annotations

import wave
from pathlib import Path
from typing import Any

import numpy as np

AUDIO_BLOCK, CANCELLED = 1 << 16, 0.1  # As in `onnxport run`.


def read_input(given: str, port: dict[str, Any]) -> Any:
    """`port` is an entry of `model.INPUTS`."""
    if port["kind"] == "text":
        return np.array([given])
    if port["kind"] == "image":
        return read_picture(given)[None]
    if port["kind"] == "audio":
        return read_audio(given, port["rate"])
    if port["kind"] == "points" and not given.endswith(".npy"):
        return read_cloud(given, port["columns"])
    if not given.lower().endswith(".npy"):
        raise ValueError(f"{given} is no .npy file. For a program that takes pictures, export with --mean and --std.")
    array = np.load(given)
    return array.astype(port.get("dtype", array.dtype), casting="same_kind", copy=False)


def read_picture(path: str) -> Any:
    """Upright RGB pixels, uint8 [height, width, 3]. OpenCV gives BGR: reverse its last axis."""
    from PIL import Image, ImageOps

    with Image.open(path) as stored:
        if stored.mode.startswith(("I", "F")):
            raise ValueError(f"{path} has more than 8 bits a value. Convert it to 8 bits.")
        return np.asarray(ImageOps.exif_transpose(stored).convert("RGB"))


def read_cloud(path: str, columns: int) -> Any:
    if Path(path).stat().st_size % (4 * columns):
        raise ValueError(f"{path} does not hold float32 points of {columns} columns. Set the columns in model.py.")
    return np.fromfile(path, np.float32).reshape(-1, columns)


def read_audio(path: str, rate: int) -> Any:
    """Mono float32 at `rate`, where full scale is 1. A 16-bit WAV file at that rate needs no further package."""
    try:
        with wave.open(path) as file:
            if (file.getsampwidth(), file.getframerate()) == (2, rate):
                values = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
                return to_mono(values.astype(np.float32) / 32768)
    except (wave.Error, EOFError):
        pass
    try:
        import soundfile
        import soxr
    except ImportError:
        raise ValueError(
            f"{path} is not a 16-bit WAV file at {rate} Hz. Convert it, or run: pip install soundfile soxr"
        ) from None
    try:
        channels, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise ValueError(f"{error} Give a WAV, FLAC, Ogg or MP3 file.") from None
    audio = to_mono(channels)
    return audio if own_rate == rate else soxr.resample(audio, own_rate, rate)


def to_mono(channels: Any) -> Any:
    """The mean of [samples, channels]. In a block where they cancel, as with a reversed wire, the first channel."""
    audio = channels.mean(axis=1, dtype=np.float64)
    for start in range(0, len(audio), AUDIO_BLOCK):
        mean, first = audio[start : start + AUDIO_BLOCK], channels[start : start + AUDIO_BLOCK, 0]
        if np.abs(mean).sum() < CANCELLED * np.abs(first).sum(dtype=np.float64):
            mean[:] = first
    return audio.astype(np.float32)
