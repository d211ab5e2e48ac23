"""The Conformer and FastConformer encoder. Between the modules, activations are rows: [B*T, D]."""

import math

from onnx_ir import Value

from onnxport.formats.speech import Streaming
from onnxport.sources.graph import END, Layers, NotUnderstood, arange, dim, reshape, slice_axis, to_float
from onnxport.sources.nemo.attention import RelativeAttention
from onnxport.sources.nemo.config import EncoderConfig

_FRAMES_FROM_THE_PAST = 2
"""What subsampling makes of the part of a streaming window that the last step has already seen."""


class Conformer:
    """Builds the encoder on the graph's inputs. The result is `encoded` [B, T, D], `lengths` and the next `caches`."""

    def __init__(self, layers: Layers, config: EncoderConfig, context: list[int], streaming: Streaming | None) -> None:
        if sum(config.conv_pads) + 1 != config.conv_kernel_size or min(config.conv_pads) < 0:
            raise NotUnderstood(f"encoder.conv_kernel_size = {config.conv_kernel_size} with {config.conv_pads} padding")
        self.op = op = layers.op
        self.layers, self.config, self.width, self.streaming = layers, config, config.d_model, streaming
        self.overlap = config.overlap(context[1])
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
