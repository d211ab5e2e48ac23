"""Self-attention with relative positions.

Activations are rows, [B*T, D]. Where the context is limited on both sides, queries go in blocks, each with the keys
that it can reach, so that memory grows with T and not with its square.
"""

import math
from dataclasses import replace

import numpy as np
from onnx_ir import Value

from onnxport.sources.graph import Graph, NotUnderstood
from onnxport.sources.nemo.config import EncoderConfig

_BLOCK = 64
_MASKED = -10000.0
_CHUNKS_WITHOUT_LIMIT = 10000
"""What NeMo takes an unlimited number of chunks to be."""


class Attention:
    """Holds what the layers share: who sees whom, and the sinusoids of their distances."""

    def __init__(
        self, g: Graph, config: EncoderConfig, context: list[int], valid: Value, cached: Value | None = None
    ) -> None:
        """`valid` [B, T] marks the frames that are not padding, and `cached` [B, left] those of the cache."""
        self.g, self.config = g, config
        self.width, self.heads = config.d_model, config.n_heads
        self.head_width = self.width // self.heads
        self.left, self.right = context
        local = config.self_attention_model == "rel_pos_local_attn"
        if self.width % self.heads or self.width % 2:
            raise NotUnderstood(f"encoder.d_model = {self.width} with {self.heads} heads")
        if local and not 0 < self.left == self.right:  # NeMo then adds the position scores to the wrong keys.
            raise NotUnderstood(f"local attention with encoder.att_context_size = {context}")
        self.chunk = self.right + 1 if config.att_context_style == "chunked_limited" and not local else 0
        self.has_global_token = local and config.global_tokens > 0
        self.in_blocks = cached is None and min(context) >= 0
        self.batch, self.frames = g.size(valid, 0), g.size(valid, 1)
        self.valid = valid
        self.valid_rows = g("Reshape", g.as_float(valid), [-1, 1])
        if self.in_blocks:
            self._arrange_blocks()
        else:
            self._arrange_whole(cached)

    def _arrange_whole(self, cached: Value | None) -> None:
        g = self.g
        keys_valid = self.valid if cached is None else g("Concat", cached, self.valid, axis=1)
        self.queries, self.keys = self.frames, g.size(keys_valid, 1)
        key_at = g.count(self.keys)
        query_at = g.slice(key_at, 0, g("Sub", self.keys, self.queries))
        allowed = self._within_context(g("Unsqueeze", keys_valid, [1]), g("Unsqueeze", query_at, [1]), key_at)
        self.mask = g("Where", g("Unsqueeze", allowed, [1]), 0.0, _MASKED)  # [B, 1, Q or 1, K]
        self._arrange_distances(g("Sub", self.keys, 1))

    def _arrange_blocks(self) -> None:
        g = self.g
        before = self.left + max(self.chunk - 1, 0)
        span = before + _BLOCK + self.right
        self.queries, self.keys = g.vector(_BLOCK), g.vector(span)
        starts = g("Unsqueeze", g("Range", 0, g("Squeeze", self.frames), _BLOCK), [1])
        query_at = g("Add", starts, np.arange(_BLOCK))  # [N, Q]
        key_at = g("Add", starts, np.arange(span) - before)  # [N, K]
        last = g("Sub", self.frames, 1)
        self.query_index, self.key_index = g("Min", query_at, last), g("Min", g("Max", key_at, 0), last)
        keys_valid = g("And", g("Gather", self.valid, self.key_index, axis=1), g("Equal", key_at, self.key_index))
        allowed = self._within_context(
            g("Unsqueeze", keys_valid, [2]), g("Unsqueeze", query_at, [2]), g("Unsqueeze", key_at, [1])
        )  # [B, N, Q, K]
        self.mask = g("Reshape", g("Where", allowed, 0.0, _MASKED), [-1, 1, _BLOCK, span])
        self._arrange_distances(g.vector(before + _BLOCK - 1))
        self.first_index = g("Mul", starts, 0)

    def _within_context(self, allowed: Value, query_at: Value, key_at: Value) -> Value:
        g, left, right = self.g, self.left, self.right
        if self.chunk:
            query_at, key_at = g("Div", query_at, self.chunk), g("Div", key_at, self.chunk)
            left, right = left // self.chunk if left >= 0 else _CHUNKS_WITHOUT_LIMIT, 0
        if left >= 0:
            allowed = g("And", allowed, g("GreaterOrEqual", key_at, g("Sub", query_at, left)))
        if right >= 0:
            allowed = g("And", allowed, g("LessOrEqual", key_at, g("Add", query_at, right)))
        return allowed

    def _arrange_distances(self, farthest: Value) -> None:
        """Q+K distances, from the farthest key in the past downwards. Sines and cosines are made for their sizes."""
        g, total = self.g, self.g("Add", self.queries, self.keys)
        distances = g("Sub", farthest, g.count(total))
        self.size_index, self.signs = g("Abs", distances), g("Unsqueeze", g("Sign", g.as_float(distances)), [1])
        sizes = g.as_float(g.count(g("Max", g("Add", farthest, 1), g("Sub", total, farthest))))
        exponents = np.arange(0, self.width, 2, dtype=np.float32) * np.float32(-math.log(10000) / self.width)
        angles = g("Mul", g("Unsqueeze", sizes, [1]), np.exp(exponents.astype(np.float64)))
        self.waves = {"sin": g("Sin", angles), "cos": g("Cos", angles)}

    def __call__(self, x: Value, key: str, history: Value | None = None) -> Value:
        """`history` is the rows that keys and values come from when streaming: the cache, then `x`."""
        g, seen = self.g, x if history is None else history
        q, k, v = (self._project(rows, f"{key}.linear_{n}") for n, rows in (("q", x), ("k", seen), ("v", seen)))
        queries, keys, values = q, k, v
        if self.in_blocks:
            queries = self._blocks(q, self.query_index)
            keys, values = self._blocks(k, self.key_index), self._blocks(v, self.key_index)
        for_content, for_position = (
            g("Add", queries, g.weight(f"{key}.pos_bias_{name}", self.heads, self.head_width)) for name in "uv"
        )
        scores = g("Add", self._scores(for_content, keys), self._position_scores(for_position, key))
        scores = g("Add", scores, self.mask)  # [B*N, H, Q, K]

        if self.has_global_token:
            # The first frame is one more key for every query, and itself sees all frames.
            values = g("Concat", self._blocks(v, self.first_index), values, axis=1)
            if self.config.global_attn_separate:
                q, k, v = (self._project(x, f"{key}.global_{name}") for name in "qkv")
                queries = self._blocks(q, self.query_index)
            scores = g("Concat", self._scores(queries, self._blocks(k, self.first_index)), scores, axis=3)
        mixed = self._mix(scores, values)
        if self.in_blocks:
            mixed = g.slice(
                g("Reshape", mixed, g.vector(self.batch, -1, self.heads, self.head_width)), 1, 0, self.frames
            )
        if self.has_global_token:
            padding = g("Where", g("Unsqueeze", self.valid, [1, 2]), 0.0, _MASKED)
            first = self._mix(g("Add", self._scores(g.slice(q, 1, 0, 1), k), padding), v)
            mixed = g("Concat", first, g.slice(mixed, 1, 1), axis=1)

        rows = g("Mul", g("Reshape", mixed, [-1, self.width]), self.valid_rows)
        return g.linear(rows, f"{key}.linear_out", self.width, self.width, bias=self.config.use_bias)

    def _project(self, rows: Value, key: str) -> Value:
        """[B, T, H, d]"""
        rows = self.g.linear(rows, key, self.width, self.width, bias=self.config.use_bias)
        return self.g("Reshape", rows, self.g.vector(self.batch, -1, self.heads, self.head_width))

    def _blocks(self, x: Value, index: Value) -> Value:
        """[B, T, H, d] and [N, W] give [B*N, W, H, d]."""
        g = self.g
        return g("Reshape", g("Gather", x, index, axis=1), g.vector(-1, g.size(index, 1), self.heads, self.head_width))

    def _scores(self, queries: Value, keys: Value) -> Value:
        g = self.g
        scaled = g("Transpose", g("Mul", queries, self.head_width**-0.5), perm=[0, 2, 1, 3])
        return g("MatMul", scaled, g("Transpose", keys, perm=[0, 2, 3, 1]))

    def _positions(self, key: str) -> Value:
        """[Q+K, D]. Opposite distances differ only in the sign of their sines, which halves the projection's work."""
        g, parts = self.g, []
        stored = g.take(key, self.width, self.width)
        for column, (name, wave) in enumerate(self.waves.items()):  # NeMo interleaves the two.
            down, across = stored.strides
            start, shape = stored.start + column * across, (self.width, self.width // 2)
            half = replace(stored, start=start, shape=shape, strides=(down, 2 * across))
            projected = g("Gemm", wave, g.initializer(f"{key}.{name}", half.float32()), transB=1)
            parts.append(g("Gather", projected, self.size_index))
        return g("Add", g("Mul", parts[0], self.signs), parts[1])

    def _position_scores(self, queries: Value, key: str) -> Value:
        g, positions = self.g, self._positions(f"{key}.linear_pos.weight")
        by_distance = self._scores(queries, g("Reshape", positions, [1, -1, self.heads, self.head_width]))
        # Query i finds its keys from column Q-1-i on. Rows that are one element shorter line those up.
        flat = g.slice(g("Reshape", by_distance, [0, 0, -1]), 2, g("Sub", self.queries, 1), -1)
        return g.slice(g("Reshape", flat, g.vector(0, 0, self.queries, -1)), 3, 0, self.keys)

    def _mix(self, scores: Value, values: Value) -> Value:
        g = self.g
        mixed = g("MatMul", g("Softmax", scores, axis=-1), g("Transpose", values, perm=[0, 2, 1, 3]))
        return g("Transpose", mixed, perm=[0, 2, 1, 3])
