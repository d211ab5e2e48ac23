"""Self-attention with relative positions, for one clip, as Transformer-XL defines it."""

import math
from typing import Any

import numpy as np

from onnxport.processing import Array
from onnxport.sources.nemo.numpy_model.layers import Weights, softmax

_QUERIES_AT_ONCE = 256


class SelfAttention:
    def __init__(self, config: dict[str, Any], left: int, right: int) -> None:
        self._heads, self._left, self._right = config.get("n_heads", 4), left, right
        local = config.get("self_attention_model") == "rel_pos_local_attn"
        self._in_chunks = config.get("att_context_style") == "chunked_limited" and right >= 0 and not local
        self._has_global_token = local and config.get("global_tokens", 0) > 0
        self._global_names = "global" if config.get("global_attn_separate") else "linear"

    def __call__(self, weights: Weights, x: Array, cache: Array, valid: Array) -> Array:
        """`x` [T, D] follows `cache` [C, D], and `valid` [C+T] marks the frames of both that hold audio."""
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
        """[heads, T, d]"""
        return rows.reshape(len(rows), self._heads, -1).transpose(1, 0, 2)

    def _sees(self, query: Array, key: Array) -> Array:
        left, right = self._left, self._right
        if self._in_chunks:
            size = right + 1
            chunks_back = query // size - key // size
            return np.asarray((chunks_back >= 0) & (chunks_back <= (left // size if left >= 0 else 10_000)))
        return np.asarray(((query - key <= left) | (left < 0)) & ((key - query <= right) | (right < 0)))


def _sinusoids(farthest: int, width: int) -> Array:
    """For the distances from -farthest to farthest. The angles are rounded to float32, as torch has them."""
    exponents = np.arange(0, width, 2, dtype=np.float32) * -(math.log(10_000) / width)
    rates = np.exp(exponents, dtype=np.float64).astype(np.float32)
    angles = np.arange(-farthest, farthest + 1, dtype=np.float32)[:, None] * rates
    return np.stack([np.sin(angles), np.cos(angles)], 2).reshape(-1, width)
