"""The Conformer and FastConformer encoder. Between the modules, activations are rows: [B*T, D]."""

import math
from dataclasses import replace

import numpy as np
from onnx_ir import Value

from onnxport.formats.speech import Streaming
from onnxport.sources.nemo.config import EncoderConfig
from onnxport.sources.speech import END, Layers, NotUnderstood, arange, dim, reshape, slice_axis, to_float

_FRAMES_FROM_THE_PAST = 2
"""What subsampling makes of the part of a streaming window that the last step has already seen."""
_BLOCK = 64
_MASKED = -10000.0
_CHUNKS_WITHOUT_LIMIT = 10000
"""What NeMo takes an unlimited number of chunks to be."""


class Conformer:
    """Builds the encoder on the graph's inputs. The result is `encoded` [B, T, D], `lengths` and the next `caches`."""

    def __init__(self, layers: Layers, config: EncoderConfig, context: list[int], streaming: Streaming | None) -> None:
        if sum(config.conv_pads) + 1 != config.conv_kernel_size or min(config.conv_pads) < 0:
            raise NotUnderstood(f"encoder.conv_kernel_size = {config.conv_kernel_size} with {config.conv_pads} padding")
        self.op = op = layers.op
        self.layers, self.config, self.width, self.streaming = layers, config, config.d_model, streaming
        self.overlap = config.overlap(context[-1])
        self.next_attention: list[Value] = []
        self.next_convolution: list[Value] = []
        self.caches: list[Value] = []

        x, lengths = self._subsample(*layers.inputs[:2])  # [B, T, D]
        cached = None
        if streaming:
            x = slice_axis(op, x, 1, _FRAMES_FROM_THE_PAST)
            lengths = op.Max(op.Sub(lengths, _FRAMES_FROM_THE_PAST), 0)
            self.attention_cache, self.convolution_cache, filled = layers.inputs[2:]
            cached = op.Less(list(reversed(range(context[0]))), op.Unsqueeze(filled, [1]))  # It fills from the end.
        self.batch, frames = dim(op, x, 0), dim(op, x, 1)
        self.attention = RelativeAttention(layers, config, context, self._valid_frames(lengths, frames), cached)

        x = op.Reshape(x, [-1, self.width])
        if config.xscaling:
            x = op.Mul(x, math.sqrt(self.width))
        for index in range(config.n_layers):
            x = self._layer(x, index)
        op.scope, self.output_width = "encoder", self.width
        if config.feat_out > 0 and config.feat_out != self.width:
            x, self.output_width = layers.linear(x, "encoder.out_proj", config.feat_out, self.width), config.feat_out
        self.encoded, self.lengths = reshape(op, x, self.batch, -1, self.output_width), lengths

        if streaming:
            final = streaming.shift // config.subsampling_factor
            self.encoded, self.lengths = slice_axis(op, self.encoded, 1, 0, final), op.Min(lengths, final)
            filled = op.Min(op.Add(filled, op.Sub(frames, self.overlap)), context[0])
            self.caches = [op.Concat(*self.next_attention, axis=1), op.Concat(*self.next_convolution, axis=1), filled]

    def _valid_frames(self, lengths: Value, frames: Value) -> Value:
        """Return [B, T]: which frames are not padding."""
        op = self.op
        return op.Less(arange(op, frames), op.Unsqueeze(lengths, [1]))

    def _subsample(self, features: Value, lengths: Value) -> tuple[Value, Value]:
        """Turn features [B, mels, frames] into [B, T, D], and return that with its lengths."""
        op, layers, config = self.op, self.layers, self.config
        op.scope = "encoder.pre_encode"
        channels = self.width if config.subsampling_conv_channels == -1 else config.subsampling_conv_channels
        before, after = (2, 1) if config.causal_downsampling else (1, 1)
        strided = {"strides": [2, 2], "pads": [before, before, after, after]}

        def convolve(x: Value, index: int, inputs: int, kernel: int, **attributes: object) -> Value:
            key = f"encoder.pre_encode.conv.{index}"
            weight = layers.weight(f"{key}.weight", channels, inputs, kernel, kernel)
            return op.Conv(x, weight, layers.weight(f"{key}.bias", channels), kernel_shape=[kernel] * 2, **attributes)

        def mask_padding(x: Value, lengths: Value) -> Value:
            valid = self._valid_frames(lengths, dim(op, x, 2))
            return op.Mul(x, op.Unsqueeze(to_float(op, valid), [1, 3]))

        x = op.Unsqueeze(op.Transpose(features, perm=[0, 2, 1]), [1])  # [B, 1, T, mels]
        bands = config.feat_in
        for stage in range(int(math.log2(config.subsampling_factor))):
            x = mask_padding(x, lengths)
            if stage and config.subsampling == "dw_striding":
                x = convolve(x, 3 * stage - 1, 1, 3, group=channels, **strided)
                x = convolve(x, 3 * stage, channels, 1)
            else:
                x = convolve(x, 2 * stage, channels if stage else 1, 3, **strided)
            x = op.Relu(x)
            lengths = op.Div(op.Add(lengths, before + after - 1), 2)
            bands = (bands + before + after - 1) // 2
        x = op.Transpose(mask_padding(x, lengths), perm=[0, 2, 1, 3])  # [B, T, channels, bands]
        rows = op.Reshape(x, [-1, channels * bands])
        rows = layers.linear(rows, "encoder.pre_encode.out", self.width, channels * bands)
        return reshape(op, rows, dim(op, features, 0), -1, self.width), lengths

    def _layer(self, x: Value, index: int) -> Value:
        op = self.op
        op.scope = key = f"encoder.layers.{index}"

        def norm(x: Value, name: str) -> Value:
            return self.layers.layer_norm(x, f"{key}.norm_{name}", self.width)

        x = op.Add(x, op.Mul(self._feed_forward(norm(x, "feed_forward1"), f"{key}.feed_forward1"), 0.5))
        x = op.Add(x, self._self_attention(norm(x, "self_att"), f"{key}.self_attn", index))
        x = op.Add(x, self._convolution(norm(x, "conv"), f"{key}.conv", index))
        x = op.Add(x, op.Mul(self._feed_forward(norm(x, "feed_forward2"), f"{key}.feed_forward2"), 0.5))
        return norm(x, "out")

    def _feed_forward(self, x: Value, key: str) -> Value:
        hidden, bias = self.width * self.config.ff_expansion_factor, self.config.use_bias
        x = self._swish(self.layers.linear(x, f"{key}.linear1", hidden, self.width, bias=bias))
        return self.layers.linear(x, f"{key}.linear2", self.width, hidden, bias=bias)

    def _self_attention(self, x: Value, key: str, index: int) -> Value:
        if not self.streaming:
            return self.attention(x, key)
        op = self.op
        fresh = reshape(op, x, self.batch, 1, -1, self.width)
        past = slice_axis(op, self.attention_cache, 1, index, index + 1)
        history = op.Concat(past, fresh, axis=2)  # [B, 1, left+T, D]
        self.next_attention.append(self._next_cache(history, 2, self.streaming.attention_cache[1]))
        return self.attention(x, key, op.Reshape(history, [-1, self.width]))

    def _convolution(self, x: Value, key: str, index: int) -> Value:
        op, layers, width, bias = self.op, self.layers, self.width, self.config.use_bias
        x = self._glu(layers.linear(x, f"{key}.pointwise_conv1", 2 * width, width, 1, bias=bias), key)
        x = op.Mul(x, self.attention.valid_rows)

        # As an image of one row, [B, D, 1, T]: onnxruntime has a fast depthwise kernel only for two dimensions.
        x = op.Transpose(reshape(op, x, self.batch, 1, -1, width), perm=[0, 3, 1, 2])
        x = self._depthwise_convolution(x, f"{key}.depthwise_conv", index)
        if self.config.conv_norm_type == "batch_norm":
            names = ("weight", "bias", "running_mean", "running_var")
            statistics = [layers.weight(f"{key}.batch_norm.{name}", width) for name in names]
            x = op.BatchNormalization(x, *statistics, epsilon=1e-5)
        x = op.Reshape(op.Transpose(x, perm=[0, 2, 3, 1]), [-1, width])  # [B*T, D]
        if self.config.conv_norm_type == "layer_norm":
            x = layers.layer_norm(x, f"{key}.batch_norm", width)
        return layers.linear(self._swish(x), f"{key}.pointwise_conv2", width, width, 1, bias=bias)

    def _depthwise_convolution(self, x: Value, key: str, index: int) -> Value:
        """Convolve [B, D, 1, T] over time. When streaming, the cache takes the place of the left padding."""
        op, width, kernel = self.op, self.width, self.config.conv_kernel_size
        before, after = self.config.conv_pads
        if self.streaming:
            past = op.Reshape(slice_axis(op, self.convolution_cache, 1, index, index + 1), [-1, width, 1, before])
            x = op.Concat(past, x, axis=3)
            self.next_convolution.append(op.Reshape(self._next_cache(x, 3, before), [-1, 1, width, before]))
            before = 0
        weights = [self.layers.weight(f"{key}.weight", width, 1, kernel, reshaped=(width, 1, 1, kernel))]
        if self.config.use_bias:
            weights.append(self.layers.weight(f"{key}.bias", width))
        return op.Conv(x, *weights, group=width, kernel_shape=[1, kernel], pads=[0, before, 0, after])

    def _next_cache(self, x: Value, axis: int, count: int) -> Value:
        """Return the last `count` frames before those that the next step sees again."""
        return slice_axis(self.op, x, axis, -count - self.overlap, -self.overlap or END)

    def _glu(self, x: Value, key: str) -> Value:
        op = self.op
        x, gate = op.op_multi_out("Split", [x], {"axis": 1}, num_outputs=2, name=f"{key}/Split")
        return op.Mul(x, op.Sigmoid(gate))

    def _swish(self, x: Value) -> Value:
        return self.op.Mul(x, self.op.Sigmoid(x))


class RelativeAttention:
    """Self-attention with relative positions. It holds what the layers share: the mask, and the distances' sinusoids.

    Where the context is limited on both sides, queries go in blocks, each with the keys that it can reach, so that
    memory grows with T and not with its square.
    """

    def __init__(
        self, layers: Layers, config: EncoderConfig, context: list[int], valid: Value, cached: Value | None = None
    ) -> None:
        """`valid` [B, T] marks the frames that are not padding, and `cached` [B, left] those of the cache."""
        self.op = op = layers.op
        self.layers, self.config = layers, config
        self.width, self.heads = config.d_model, config.n_heads
        self.head_width = self.width // self.heads
        self.left, self.right = context[0], context[-1]
        self.unified_chunk = context[1] if len(context) == 3 else 0
        local = config.self_attention_model == "rel_pos_local_attn"
        if self.width % self.heads or self.width % 2:
            raise NotUnderstood(f"encoder.d_model = {self.width} with {self.heads} heads")
        if local and not 0 < self.left == self.right:  # NeMo then adds the position scores to the wrong keys.
            raise NotUnderstood(f"local attention with encoder.att_context_size = {context}")
        self.chunk = self.right + 1 if config.att_context_style == "chunked_limited" and not local else 0
        self.has_global_token = local and config.global_tokens > 0
        self.in_blocks = cached is None and min(context) >= 0 and not self.unified_chunk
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
            left = left // self.chunk if left >= 0 else _CHUNKS_WITHOUT_LIMIT
            right = 0
        if self.unified_chunk:  # All frames of a chunk see the same keys.
            query_at = op.Mul(op.Div(query_at, self.unified_chunk), self.unified_chunk)
            right += self.unified_chunk - 1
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
        """Add the attention of layer `key` to the rows `x`.

        `history` is the rows that keys and values come from when streaming: the cache, then `x`.
        """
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
