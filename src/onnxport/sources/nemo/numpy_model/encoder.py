"""NeMo's ConformerEncoder, for one clip: whole, or step by step with caches."""

import math
from itertools import count, product
from typing import Any

import numpy as np

from onnxport.processing import Array
from onnxport.sources.nemo.numpy_model.layers import Weights, sigmoid, softmax, swish

_QUERIES_AT_ONCE = 256


class Encoder:
    def __init__(self, config: dict[str, Any], weights: Weights, context: list[int] | None) -> None:
        self._config, self._weights = config, weights
        self._depth, self._width = config["n_layers"], config["d_model"]
        self._left, *chunk, self._right = context or _default_context(config)
        self._attention = SelfAttention(config, self._left, self._right, *chunk)
        kernel, reach = config.get("conv_kernel_size", 31), config.get("conv_context_size")
        self._before: int = (kernel - 1) // 2
        if reach == "causal":
            self._before = kernel - 1
        elif reach:
            self._before = reach[0]
        self._after = kernel - 1 - self._before

    def whole(self, features: Array, length: int) -> tuple[Array, ...]:
        """Encode [frames, mels], of which `length` are audio. Returns [T, D], and how many of those are audio."""
        x, length = self._subsample(features, length)
        x, _, _ = self._layers(x, np.arange(len(x)) < length, self._zeros(0), self._zeros(self._before))
        return x, np.array(length)

    def stream(self, features: Array, length: int) -> tuple[Array, ...]:
        """Like `whole`, in the steps of NeMo's `cache_aware_stream_step`.

        It also returns the last caches, and how full the first one is.
        """
        factor = self._config.get("subsampling_factor", 4)
        is_chunked = self._config.get("att_context_style") == "chunked_limited"
        look_ahead = self._right if is_chunked else self._right * self._depth
        final = 1 + look_ahead if is_chunked else 1  # Frames of a step that the next does not compute again.
        past = factor + 1
        window, seen_before = past + factor * (1 + look_ahead), 1 + (past - 1) // factor

        attended, convolved = self._zeros(self._left), self._zeros(self._before)
        filled, total, steps = 0, 0, []
        for start in range(0, len(features) - window + 1, factor * final):
            x, audible = self._subsample(features[start : start + window], min(max(length - start, 0), window))
            x, audible = x[seen_before:], max(audible - seen_before, 0)
            places = np.arange(-self._left, len(x))
            x, to_attend, to_convolve = self._layers(x, (places >= -filled) & (places < audible), attended, convolved)
            attended = np.concatenate([attended, to_attend[:, :final]], 1)[:, final:]
            convolved = np.concatenate([convolved, to_convolve[:, :final]], 1)[:, final:]
            filled, total = min(filled + final, self._left), total + min(audible, final)
            steps.append(x[:final])
        return np.concatenate(steps), np.array(total), attended, convolved.transpose(0, 2, 1), np.array(filled)

    def _zeros(self, frames: int) -> Array:
        return np.zeros((self._depth, frames, self._width), np.float32)

    def _subsample(self, features: Array, length: int) -> tuple[Array, int]:
        """Shorten the features to [T, D], and return that with its length.

        The checkpoint shows the order of the layers: an index without a weight is a ReLU.
        """
        weights, x = self._weights.under("pre_encode.conv"), features[:, :, None]  # [frames, mels, channels]
        padding = (2, 1) if self._config.get("causal_downsampling") else (1, 1)
        for index in count():
            x = x * (np.arange(len(x)) < length)[:, None, None]
            if f"{index}.weight" not in weights:
                if f"{index - 1}.weight" not in weights:
                    break
                x = np.maximum(x, 0)
            elif weights[f"{index}.weight"].shape[2] == 1:
                x = weights.linear(str(index), x)
            else:
                x = weights.plus_bias(str(index), _halve(x, weights[f"{index}.weight"], padding))
                length = (length + sum(padding) - 3) // 2 + 1
        return self._weights.linear("pre_encode.out", x.transpose(0, 2, 1).reshape(len(x), -1)), length

    def _layers(self, x: Array, valid: Array, attended: Array, convolved: Array) -> tuple[Array, Array, Array]:
        """Run the layers on `x`. Returns the result, and what each layer's attention and convolution see of `x`.

        `attended` and `convolved` are what those saw before it.
        """
        x = x * math.sqrt(self._width) if self._config.get("xscaling", True) else x
        to_attend, to_convolve = [], []
        for index in range(self._depth):
            layer = self._weights.under(f"layers.{index}")
            x = x + _feed_forward(layer, "feed_forward1", x) / 2
            to_attend.append(layer.layer_norm("norm_self_att", x))
            x = x + self._attention(layer.under("self_attn"), to_attend[-1], attended[index], valid)
            signal, gate = np.split(layer.linear("conv.pointwise_conv1", layer.layer_norm("norm_conv", x)), 2, 1)
            to_convolve.append(signal * sigmoid(gate) * valid[-len(x) :, None])
            x = x + self._convolve(layer.under("conv"), to_convolve[-1], convolved[index])
            x = layer.layer_norm("norm_out", x + _feed_forward(layer, "feed_forward2", x) / 2)
        x = self._weights.linear("out_proj", x) if "out_proj.weight" in self._weights else x
        return x, np.stack(to_attend), np.stack(to_convolve)

    def _convolve(self, weights: Weights, x: Array, earlier: Array) -> Array:
        padded = np.pad(np.concatenate([earlier, x]), [(0, self._after), (0, 0)])
        kernel = weights["depthwise_conv.weight"][:, 0]
        windows = np.lib.stride_tricks.sliding_window_view(padded, kernel.shape[1], 0)
        x = weights.plus_bias("depthwise_conv", np.einsum("tdk,dk->td", windows, kernel))
        norm = weights.layer_norm if self._config.get("conv_norm_type") == "layer_norm" else weights.batch_norm
        return weights.linear("pointwise_conv2", swish(norm("batch_norm", x)))


def _default_context(config: dict[str, Any]) -> list[int]:
    sizes = config.get("att_context_size")
    if not sizes or config.get("att_context_style") == "chunked_limited_with_rc":
        return [-1, -1]
    return list(sizes[0] if isinstance(sizes[0], list) else sizes)


def _feed_forward(layer: Weights, name: str, x: Array) -> Array:
    return layer.linear(f"{name}.linear2", swish(layer.linear(f"{name}.linear1", layer.layer_norm(f"norm_{name}", x))))


def _halve(x: Array, weight: Array, padding: tuple[int, int]) -> Array:
    """A 3x3 convolution of stride 2, which is depthwise if `weight` [outputs, inputs, 3, 3] has one input."""
    x = np.pad(x, [padding, padding, (0, 0)])
    height, width = (x.shape[0] - 1) // 2, (x.shape[1] - 1) // 2
    result = np.zeros((height, width, len(weight)), np.float32)
    for down, across in product(range(3), repeat=2):
        patch, taps = x[down::2, across::2][:height, :width], weight[:, :, down, across]
        result += patch * taps[:, 0] if weight.shape[1] == 1 else patch @ np.ascontiguousarray(taps.T)
    return result


class SelfAttention:
    """Self-attention with relative positions, as Transformer-XL defines it. It sees `left` and `right` frames.

    With a `chunk`, those are counted from the ends of each chunk of that size.
    """

    def __init__(self, config: dict[str, Any], left: int, right: int, chunk: int | None = None) -> None:
        self._chunk = chunk
        self._heads, self._left, self._right = config.get("n_heads", 4), left, right
        local = config.get("self_attention_model") == "rel_pos_local_attn"
        self._in_chunks = config.get("att_context_style") == "chunked_limited" and right >= 0 and not local
        self._has_global_token = local and config.get("global_tokens", 0) > 0
        self._global_names = "global" if config.get("global_attn_separate") else "linear"

    def __call__(self, weights: Weights, x: Array, cache: Array, valid: Array) -> Array:
        """Attend from `x` to the cache and to `x`.

        `x` [T, D] follows `cache` [C, D], and `valid` [C+T] marks the frames of both that hold audio.
        """
        history = np.concatenate([cache, x])
        q, k, v = (
            self._split(weights.linear(f"linear_{n}", rows))
            for n, rows in zip("qkv", (x, history, history), strict=True)
        )
        scale, farthest = q.shape[2] ** -0.5, len(history) - 1
        positions = self._split(weights.linear("linear_pos", _sinusoids(farthest, x.shape[1])))
        if self._has_global_token:
            global_q, global_k, global_v = (self._split(weights.linear(f"{self._global_names}_{n}", x)) for n in "qkv")

        mixed, audible = np.zeros_like(q), np.flatnonzero(valid[len(cache) :])
        for start in range(0, len(audible), _QUERIES_AT_ONCE):
            rows = audible[start : start + _QUERIES_AT_ONCE]
            sees = self._sees(len(cache) + rows[:, None], np.arange(len(history))) & valid
            columns = np.flatnonzero(sees.any(0))
            by_content = (q[:, rows] + weights["pos_bias_u"][:, None]) @ k[:, columns].mT
            places = len(cache) + rows[:, None] - columns + farthest  # Of each distance, in `positions`.
            first, last = places.min(), places.max()
            by_distance = (q[:, rows] + weights["pos_bias_v"][:, None]) @ positions[:, first : last + 1].mT
            scores = (by_content + np.take_along_axis(by_distance, places[None] - first, 2)) * scale
            scores, values = np.where(sees[:, columns], scores, -np.inf), v[:, columns]
            if self._has_global_token:
                scores = np.concatenate([scores, global_q[:, rows] @ global_k[:, :1].mT * scale], 2)
                values = np.concatenate([values, v[:, :1]], 1)
            mixed[:, rows] = softmax(scores) @ values
        if self._has_global_token and len(audible):
            mixed[:, :1] = softmax(global_q[:, :1] @ global_k[:, audible].mT * scale) @ global_v[:, audible]
        return weights.linear("linear_out", mixed.transpose(1, 0, 2).reshape(x.shape))

    def _split(self, rows: Array) -> Array:
        """Split [T, D] into [heads, T, d]."""
        return rows.reshape(len(rows), self._heads, -1).transpose(1, 0, 2)

    def _sees(self, query: Array, key: Array) -> Array:
        left, right = self._left, self._right
        if self._chunk:
            first = query - query % self._chunk
            return np.asarray((first - left <= key) & (key < first + self._chunk + right))
        if self._in_chunks:
            size = right + 1
            chunks_back = query // size - key // size
            return np.asarray((chunks_back >= 0) & (chunks_back <= (left // size if left >= 0 else 10_000)))
        return np.asarray(((query - key <= left) | (left < 0)) & ((key - query <= right) | (right < 0)))


def _sinusoids(farthest: int, width: int) -> Array:
    """Encode the distances from -farthest to farthest. The angles are rounded to float32, as torch has them."""
    exponents = np.arange(0, width, 2, dtype=np.float32) * -(math.log(10_000) / width)
    rates = np.exp(exponents, dtype=np.float64).astype(np.float32)
    angles = np.arange(-farthest, farthest + 1, dtype=np.float32)[:, None] * rates
    return np.stack([np.sin(angles), np.cos(angles)], 2).reshape(-1, width)
