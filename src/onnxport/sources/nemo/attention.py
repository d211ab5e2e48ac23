"""Self-attention with relative positions.

Activations are rows, [B*T, D]. Where the context is limited on both sides, queries go in blocks, each with the keys
that it can reach, so that memory grows with T and not with its square.
"""

import math
from dataclasses import replace

import numpy as np
from onnx_ir import Value

from onnxport.sources.graph import Layers, NotUnderstood, arange, dim, reshape, slice_axis, to_float
from onnxport.sources.nemo.config import EncoderConfig

_BLOCK = 64
_MASKED = -10000.0
_CHUNKS_WITHOUT_LIMIT = 10000
"""What NeMo takes an unlimited number of chunks to be."""


class RelativeAttention:
    """Holds what the layers share: the attention mask, and the sinusoids of the distances."""

    def __init__(
        self, layers: Layers, config: EncoderConfig, context: list[int], valid: Value, cached: Value | None = None
    ) -> None:
        """`valid` [B, T] marks the frames that are not padding, and `cached` [B, left] those of the cache."""
        self.op = op = layers.op
        self.layers, self.config = layers, config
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
        self.batch, self.frames = dim(op, valid, 0), dim(op, valid, 1)
        self.valid = valid
        self.valid_rows = op.Reshape(to_float(op, valid), [-1, 1])
        if self.in_blocks:
            self._arrange_blocks()
        else:
            self._arrange_whole(cached)

    def _arrange_whole(self, cached: Value | None) -> None:
        op = self.op
        keys_valid = self.valid if cached is None else op.Concat(cached, self.valid, axis=1)
        self.queries, self.keys = self.frames, dim(op, keys_valid, 1)
        key_at = arange(op, self.keys)
        query_at = slice_axis(op, key_at, 0, op.Sub(self.keys, self.queries))
        allowed = self._within_context(op.Unsqueeze(keys_valid, [1]), op.Unsqueeze(query_at, [1]), key_at)
        self.mask = op.Where(op.Unsqueeze(allowed, [1]), 0.0, _MASKED)  # [B, 1, Q or 1, K]
        self._arrange_distances(op.Sub(self.keys, 1))

    def _arrange_blocks(self) -> None:
        op = self.op
        before = self.left + max(self.chunk - 1, 0)
        span = before + _BLOCK + self.right
        self.queries, self.keys = op.constant([_BLOCK]), op.constant([span])
        starts = op.Unsqueeze(op.Range(0, op.Squeeze(self.frames), _BLOCK), [1])
        query_at = op.Add(starts, np.arange(_BLOCK))  # [N, Q]
        key_at = op.Add(starts, np.arange(span) - before)  # [N, K]
        last = op.Sub(self.frames, 1)
        self.query_index, self.key_index = op.Min(query_at, last), op.Min(op.Max(key_at, 0), last)
        keys_valid = op.And(op.Gather(self.valid, self.key_index, axis=1), op.Equal(key_at, self.key_index))
        allowed = self._within_context(
            op.Unsqueeze(keys_valid, [2]), op.Unsqueeze(query_at, [2]), op.Unsqueeze(key_at, [1])
        )  # [B, N, Q, K]
        self.mask = op.Reshape(op.Where(allowed, 0.0, _MASKED), [-1, 1, _BLOCK, span])
        self._arrange_distances(op.constant([before + _BLOCK - 1]))
        self.first_index = op.Mul(starts, 0)

    def _within_context(self, allowed: Value, query_at: Value, key_at: Value) -> Value:
        """Narrow `allowed` to the keys that each query may attend to."""
        op, left, right = self.op, self.left, self.right
        if self.chunk:
            query_at, key_at = op.Div(query_at, self.chunk), op.Div(key_at, self.chunk)
            left, right = left // self.chunk if left >= 0 else _CHUNKS_WITHOUT_LIMIT, 0
        if left >= 0:
            allowed = op.And(allowed, op.GreaterOrEqual(key_at, op.Sub(query_at, left)))
        if right >= 0:
            allowed = op.And(allowed, op.LessOrEqual(key_at, op.Add(query_at, right)))
        return allowed

    def _arrange_distances(self, farthest: Value) -> None:
        """Q+K distances, from the farthest key in the past downwards. Sines and cosines are made for their sizes."""
        op = self.op
        total = op.Add(self.queries, self.keys)
        distances = op.Sub(farthest, arange(op, total))
        self.size_index, self.signs = op.Abs(distances), op.Unsqueeze(op.Sign(to_float(op, distances)), [1])
        sizes = to_float(op, arange(op, op.Max(op.Add(farthest, 1), op.Sub(total, farthest))))
        exponents = np.arange(0, self.width, 2, dtype=np.float32) * np.float32(-math.log(10000) / self.width)
        angles = op.Mul(op.Unsqueeze(sizes, [1]), np.exp(exponents.astype(np.float64)))
        self.waves = {"sin": op.Sin(angles), "cos": op.Cos(angles)}

    def __call__(self, x: Value, key: str, history: Value | None = None) -> Value:
        """`history` is the rows that keys and values come from when streaming: the cache, then `x`."""
        op, layers = self.op, self.layers
        seen = x if history is None else history
        q = self._project(x, f"{key}.linear_q")
        k = self._project(seen, f"{key}.linear_k")
        v = self._project(seen, f"{key}.linear_v")
        queries, keys, values = q, k, v
        if self.in_blocks:
            queries = self._blocks(q, self.query_index)
            keys, values = self._blocks(k, self.key_index), self._blocks(v, self.key_index)
        for_content = op.Add(queries, layers.weight(f"{key}.pos_bias_u", self.heads, self.head_width))
        for_position = op.Add(queries, layers.weight(f"{key}.pos_bias_v", self.heads, self.head_width))
        scores = op.Add(self._scores(for_content, keys), self._position_scores(for_position, key))
        scores = op.Add(scores, self.mask)  # [B*N, H, Q, K]

        if self.has_global_token:
            # The first frame is one more key for every query, and itself sees all frames.
            values = op.Concat(self._blocks(v, self.first_index), values, axis=1)
            if self.config.global_attn_separate:
                q, k, v = (self._project(x, f"{key}.global_{name}") for name in "qkv")
                queries = self._blocks(q, self.query_index)
            scores = op.Concat(self._scores(queries, self._blocks(k, self.first_index)), scores, axis=3)
        mixed = self._attend(scores, values)
        if self.in_blocks:
            mixed = reshape(op, mixed, self.batch, -1, self.heads, self.head_width)
            mixed = slice_axis(op, mixed, 1, 0, self.frames)  # [B, T, H, d]
        if self.has_global_token:
            padding = op.Where(op.Unsqueeze(self.valid, [1, 2]), 0.0, _MASKED)
            first = self._attend(op.Add(self._scores(slice_axis(op, q, 1, 0, 1), k), padding), v)
            mixed = op.Concat(first, slice_axis(op, mixed, 1, 1), axis=1)

        rows = op.Mul(op.Reshape(mixed, [-1, self.width]), self.valid_rows)
        return layers.linear(rows, f"{key}.linear_out", self.width, self.width, bias=self.config.use_bias)

    def _project(self, rows: Value, key: str) -> Value:
        """[B*T, D] gives [B, T, H, d]."""
        rows = self.layers.linear(rows, key, self.width, self.width, bias=self.config.use_bias)
        return reshape(self.op, rows, self.batch, -1, self.heads, self.head_width)

    def _blocks(self, x: Value, index: Value) -> Value:
        """[B, T, H, d] and [N, W] give [B*N, W, H, d]."""
        op = self.op
        return reshape(op, op.Gather(x, index, axis=1), -1, dim(op, index, 1), self.heads, self.head_width)

    def _scores(self, queries: Value, keys: Value) -> Value:
        """[B, Q, H, d] and [B, K, H, d] give scaled dot products, [B, H, Q, K]."""
        op = self.op
        scaled = op.Transpose(op.Mul(queries, self.head_width**-0.5), perm=[0, 2, 1, 3])
        return op.MatMul(scaled, op.Transpose(keys, perm=[0, 2, 3, 1]))

    def _positions(self, key: str) -> Value:
        """[Q+K, D]. Opposite distances differ only in the sign of their sines, which halves the projection's work."""
        op, parts = self.op, []
        stored = self.layers.take(key, self.width, self.width)
        for column, (name, wave) in enumerate(self.waves.items()):  # NeMo interleaves the two.
            down, across = stored.strides
            start, shape = stored.start + column * across, (self.width, self.width // 2)
            half = replace(stored, start=start, shape=shape, strides=(down, 2 * across))
            projected = op.Gemm(wave, op.initializer(half.float32(), f"{key}.{name}"), transB=1)
            parts.append(op.Gather(projected, self.size_index))
        sines, cosines = parts
        return op.Add(op.Mul(sines, self.signs), cosines)

    def _position_scores(self, queries: Value, key: str) -> Value:
        op, positions = self.op, self._positions(f"{key}.linear_pos.weight")
        by_distance = self._scores(queries, op.Reshape(positions, [1, -1, self.heads, self.head_width]))
        # Query i finds its keys from column Q-1-i on. Rows that are one element shorter line those up.
        flat = slice_axis(op, op.Reshape(by_distance, [0, 0, -1]), 2, op.Sub(self.queries, 1), -1)
        return slice_axis(op, reshape(op, flat, 0, 0, self.queries, -1), 3, 0, self.keys)

    def _attend(self, scores: Value, values: Value) -> Value:
        """[B, H, Q, K] and [B, K, H, d] give [B, Q, H, d]."""
        op = self.op
        mixed = op.MatMul(op.Softmax(scores, axis=-1), op.Transpose(values, perm=[0, 2, 1, 3]))
        return op.Transpose(mixed, perm=[0, 2, 1, 3])
