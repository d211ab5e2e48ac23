"""NeMo's log-mel spectrogram. The window and the mel filters are those in the checkpoint, as they are for NeMo."""

import math
from typing import Any

import numpy as np

from onnxport.errors import RunError
from onnxport.processing import Array
from onnxport.sources.nemo.numpy_model.layers import Weights

_GUARDS = {"tiny": float(np.finfo(np.float32).tiny), "eps": float(np.finfo(np.float32).eps)}


def log_mel(audio: Array, config: dict[str, Any], weights: Weights) -> Array:
    """[frames, mels]"""
    rate, normalize = config.get("sample_rate", 16000), config.get("normalize", "per_feature") or "NA"
    if normalize not in ("per_feature", "NA") or config.get("frame_splicing", 1) != 1 or not config.get("log", True):
        raise RunError("The NumPy reference lacks this model's kind of features.", "Add --verify-with nemo.")
    length, hop = (
        config.get(f"n_{key}") or int(config.get(key, default) * rate)
        for key, default in (("window_size", 0.02), ("window_stride", 0.01))
    )
    size = config.get("n_fft") or 2 ** math.ceil(math.log2(length))
    window = np.zeros(size)
    window[(size - length) // 2 :][:length] = weights["featurizer.window"]

    exact = config.get("exact_pad", False)
    margin = (size - hop) // 2 if exact else size // 2
    signal = np.pad(audio.astype(np.float64), margin)
    if (emphasis := config.get("preemph", 0.97)) is not None:
        signal[1:] -= emphasis * signal[:-1]
        signal[len(audio) + (0 if exact else margin) :] = 0  # With exact_pad, NeMo counts the margin as audio.
    frames = np.lib.stride_tricks.sliding_window_view(signal, size)[::hop][: (len(signal) - size) // hop]
    mel = np.abs(np.fft.rfft(frames * window)) ** config.get("mag_power", 2.0) @ weights["featurizer.fb"][0].T

    guard = config.get("log_zero_guard_value", 2**-24)
    guard = _GUARDS.get(guard) or float(guard)
    mel = np.log(np.maximum(mel, guard) if config.get("log_zero_guard_type") == "clamp" else mel + guard)
    if normalize == "per_feature":
        mel = (mel - mel.mean(0)) / (mel.std(0, ddof=1) + 1e-5)
    return np.asarray(mel, np.float32)
