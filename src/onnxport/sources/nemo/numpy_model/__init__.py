"""NeMo's forward pass in NumPy: the reference for a .nemo file where NeMo is not asked for.

It reads the config and the weights itself, and imports nothing of the graph builder, so that a mistake in one is not
in the other. Its arguments and results are named as the graphs' ports are, like those of `nemo_script`.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxport.errors import RunError
from onnxport.formats.checkpoint import StoredTensor
from onnxport.processing import Array, Tensors
from onnxport.sources.nemo.numpy_model.encoder import Encoder
from onnxport.sources.nemo.numpy_model.layers import Checkpoint, Multiply, Weights, log_softmax
from onnxport.sources.nemo.numpy_model.transducer import Transducer

_GUARDS = {"tiny": float(np.finfo(np.float32).tiny), "eps": float(np.finfo(np.float32).eps)}


class NumpyModel:
    def __init__(
        self,
        config: dict[str, Any],
        weights: Mapping[str, StoredTensor],
        prefixes: dict[str, str],
        pieces: Sequence[str],
        durations: Sequence[int],
        context: list[int] | None,
        encoded: dict[bytes, Array],
        multiply: Multiply,
    ) -> None:
        """`context` is the attention context to stream with: left and right for caches, or left, chunk and right.

        `encoded` keeps the encoder's outputs for single clips, so that `transcripts` need not compute them again.
        """
        self._config, self._pieces, self._encoded = config, pieces, encoded
        self._streams = context is not None and len(context) == 2
        checkpoint = Checkpoint(weights)
        self._modules = modules = {name: Weights(checkpoint, prefix, multiply) for name, prefix in prefixes.items()}
        self._encoder = Encoder(config["encoder"], modules["encoder"], context)
        if "joint" in config:
            self._transducer = Transducer(config, modules["decoder"], modules["joint"], len(pieces), durations)

    def features(self, audio: Array) -> Array:
        """Return the features of a recording, [mels, frames]."""
        return log_mel(audio, self._config["preprocessor"], self._modules["preprocessor"]).T

    def encoder(self, audio_signal: Array, length: Array) -> Tensors:
        encoded, others = self._encode(audio_signal, length)
        return {"outputs": encoded.transpose(0, 2, 1), **others}

    def ctc(self, audio_signal: Array, length: Array) -> Tensors:
        encoded, others = self._encode(audio_signal, length)
        return {"logprobs": self._ctc_scores(encoded), **(others if self._streams else {})}

    def decoder(self, targets: Array, target_length: Array, h: Array, c: Array) -> Tensors:
        steps = []
        for tokens in targets.T:
            h, c = self._transducer.predict(tokens, h, c)
            steps.append(h[-1])
        return {"outputs": np.stack(steps, 2), "prednet_lengths": target_length, "h_next": h, "c_next": c}

    def joiner(self, encoder_outputs: Array, decoder_outputs: Array) -> Tensors:
        encoded, predicted = encoder_outputs.transpose(0, 2, 1), decoder_outputs.transpose(0, 2, 1)
        return {"outputs": self._transducer.join(encoded[:, :, None], predicted[:, None])}

    def transcripts(self, audio: Array) -> Tensors:
        """Decode the whole clip greedily."""
        features = self.features(audio).T
        encoded = self._encoded.pop(_digest(features), None)
        if encoded is None:
            encoded, _ = self._encoder.whole(features, len(features))
        if "joint" in self._config:
            tokens = self._transducer.decode(encoded)
        else:
            best = self._ctc_scores(encoded).argmax(1)
            tokens = [token for token in best[np.diff(best, prepend=-1) != 0] if token < len(self._pieces)]
        return {"text": np.array("".join(self._pieces[token] for token in tokens).replace("\u2581", " ").strip())}

    def _ctc_scores(self, encoded: Array) -> Array:
        return log_softmax(self._modules["decoder"].linear("decoder_layers.0", encoded))

    def _encode(self, features: Array, lengths: Array) -> tuple[Array, Tensors]:
        """Encode each clip of the batch by itself."""
        encode = self._encoder.stream if self._streams else self._encoder.whole
        clips = [encode(clip.T, int(length)) for clip, length in zip(features, lengths, strict=True)]
        encoded, *others = map(np.stack, zip(*clips, strict=True))
        if not self._streams and lengths.tolist() == [features.shape[2]]:
            self._encoded[_digest(features[0].T)] = encoded[0]
        names = ("encoded_lengths", "cache_last_channel_next", "cache_last_time_next", "cache_last_channel_len_next")
        return encoded, dict(zip(names, others, strict=False))


def _digest(features: Array) -> bytes:
    return hashlib.sha256(features.tobytes()).digest()


def log_mel(audio: Array, config: dict[str, Any], weights: Weights) -> Array:
    """Return NeMo's log-mel spectrogram, [frames, mels]. The window and the mel filters are those in the checkpoint."""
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
