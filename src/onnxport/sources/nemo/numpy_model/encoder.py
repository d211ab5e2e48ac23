"""NeMo's ConformerEncoder, for one clip: whole, or step by step with caches."""

import math
from itertools import count, product
from typing import Any

import numpy as np

from onnxport.processing import Array
from onnxport.sources.nemo.numpy_model.attention import SelfAttention
from onnxport.sources.nemo.numpy_model.layers import Weights, sigmoid, swish


class Encoder:
    def __init__(self, config: dict[str, Any], weights: Weights, context: list[int] | None) -> None:
        self._config, self._weights = config, weights
        self._depth, self._width = config["n_layers"], config["d_model"]
        self._left, self._right = context or _default_context(config)
        self._attention = SelfAttention(config, self._left, self._right)
        kernel, reach = config.get("conv_kernel_size", 31), config.get("conv_context_size")
        self._before: int = kernel - 1 if reach == "causal" else reach[0] if reach else (kernel - 1) // 2
        self._after = kernel - 1 - self._before

    def whole(self, features: Array, length: int) -> tuple[Array, ...]:
        """From [frames, mels], of which `length` are audio, to [T, D] and how many of those are."""
        x, length = self._subsample(features, length)
        x, _, _ = self._layers(x, np.arange(len(x)) < length, self._zeros(0), self._zeros(self._before))
        return x, np.array(length)

    def stream(self, features: Array, length: int) -> tuple[Array, ...]:
        """The same by NeMo's `cache_aware_stream_step`, and then the last caches and how full the first one is."""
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
        """The checkpoint shows the order of the layers: an index without a weight is a ReLU."""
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
        """Takes what each layer's attention and convolution saw before `x`, and also gives what they see of it."""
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
