"""The Conformer and FastConformer encoder. Between the modules, activations are rows: [B*T, D]."""

import math

from onnx_ir import Value

from onnxport.formats.speech import Streaming
from onnxport.sources.graph import END, Graph, NotUnderstood
from onnxport.sources.nemo.attention import Attention
from onnxport.sources.nemo.config import EncoderConfig

_FRAMES_FROM_THE_PAST = 2
"""What subsampling makes of the part of a streaming window that the last step has already seen."""


class Conformer:
    """Builds the encoder on the graph's inputs. The result is `encoded` [B, T, D], `lengths` and the next `caches`."""

    def __init__(self, g: Graph, config: EncoderConfig, context: list[int], streaming: Streaming | None) -> None:
        if sum(config.conv_pads) + 1 != config.conv_kernel_size or min(config.conv_pads) < 0:
            raise NotUnderstood(f"encoder.conv_kernel_size = {config.conv_kernel_size} with {config.conv_pads} padding")
        self.g, self.config, self.width, self.streaming = g, config, config.d_model, streaming
        self.overlap = config.overlap(context[1])
        self.next_attention: list[Value] = []
        self.next_convolution: list[Value] = []
        self.caches: list[Value] = []

        x, lengths = self._subsample(*g.inputs[:2])
        cached = None
        if streaming:
            x = g.slice(x, 1, _FRAMES_FROM_THE_PAST)
            lengths = g("Max", g("Sub", lengths, _FRAMES_FROM_THE_PAST), 0)
            self.attention_cache, self.convolution_cache, filled = g.inputs[2:]
            cached = g("Less", list(reversed(range(context[0]))), g("Unsqueeze", filled, [1]))  # It fills from the end.
        self.batch, frames = g.size(x, 0), g.size(x, 1)
        self.attention = Attention(g, config, context, self._within(lengths, frames), cached)

        x = g("Reshape", x, [-1, self.width])
        if config.xscaling:
            x = g("Mul", x, math.sqrt(self.width))
        for index in range(config.n_layers):
            x = self._layer(x, index)
        g.scope, self.output_width = "encoder", self.width
        if config.feat_out > 0 and config.feat_out != self.width:
            x, self.output_width = g.linear(x, "encoder.out_proj", config.feat_out, self.width), config.feat_out
        self.encoded, self.lengths = g("Reshape", x, g.vector(self.batch, -1, self.output_width)), lengths

        if streaming:
            final = streaming.shift // config.subsampling_factor
            self.encoded, self.lengths = g.slice(self.encoded, 1, 0, final), g("Min", lengths, final)
            filled = g("Min", g("Add", filled, g("Sub", frames, self.overlap)), context[0])
            self.caches = [
                g("Concat", *self.next_attention, axis=1),
                g("Concat", *self.next_convolution, axis=1),
                filled,
            ]

    def _within(self, lengths: Value, frames: Value) -> Value:
        """[B, T]: which frames are not padding."""
        return self.g("Less", self.g.count(frames), self.g("Unsqueeze", lengths, [1]))

    def _subsample(self, features: Value, lengths: Value) -> tuple[Value, Value]:
        g, config = self.g, self.config
        g.scope = "encoder.pre_encode"
        channels = self.width if config.subsampling_conv_channels == -1 else config.subsampling_conv_channels
        before, after = (2, 1) if config.causal_downsampling else (1, 1)
        strided = {"strides": [2, 2], "pads": [before, before, after, after]}

        def convolve(x: Value, index: int, inputs: int, kernel: int, **attributes: object) -> Value:
            key = f"encoder.pre_encode.conv.{index}"
            weight = g.weight(f"{key}.weight", channels, inputs, kernel, kernel)
            return g("Conv", x, weight, g.weight(f"{key}.bias", channels), kernel_shape=[kernel] * 2, **attributes)

        def without_padding(x: Value, lengths: Value) -> Value:
            return g("Mul", x, g("Unsqueeze", g.as_float(self._within(lengths, g.size(x, 2))), [1, 3]))

        x = g("Unsqueeze", g("Transpose", features, perm=[0, 2, 1]), [1])  # [B, 1, T, mels]
        bands = config.feat_in
        for stage in range(int(math.log2(config.subsampling_factor))):
            x = without_padding(x, lengths)
            if stage and config.subsampling == "dw_striding":
                x = convolve(convolve(x, 3 * stage - 1, 1, 3, group=channels, **strided), 3 * stage, channels, 1)
            else:
                x = convolve(x, 2 * stage, channels if stage else 1, 3, **strided)
            x = g("Relu", x)
            lengths, bands = g("Div", g("Add", lengths, before + after - 1), 2), (bands + before + after - 1) // 2
        x = g("Transpose", without_padding(x, lengths), perm=[0, 2, 1, 3])
        rows = g.linear(g("Reshape", x, [-1, channels * bands]), "encoder.pre_encode.out", self.width, channels * bands)
        return g("Reshape", rows, g.vector(g.size(features, 0), -1, self.width)), lengths

    def _layer(self, x: Value, index: int) -> Value:
        g = self.g
        g.scope = key = f"encoder.layers.{index}"

        def norm(x: Value, name: str) -> Value:
            return g.layer_norm(x, f"{key}.norm_{name}", self.width)

        x = g("Add", x, self._half_feed_forward(norm(x, "feed_forward1"), f"{key}.feed_forward1"))
        x = g("Add", x, self._self_attention(norm(x, "self_att"), f"{key}.self_attn", index))
        x = g("Add", x, self._convolution(norm(x, "conv"), f"{key}.conv", index))
        x = g("Add", x, self._half_feed_forward(norm(x, "feed_forward2"), f"{key}.feed_forward2"))
        return norm(x, "out")

    def _half_feed_forward(self, x: Value, key: str) -> Value:
        g, hidden, bias = self.g, self.width * self.config.ff_expansion_factor, self.config.use_bias
        x = self._swish(g.linear(x, f"{key}.linear1", hidden, self.width, bias=bias))
        return g("Mul", g.linear(x, f"{key}.linear2", self.width, hidden, bias=bias), 0.5)

    def _self_attention(self, x: Value, key: str, index: int) -> Value:
        if not self.streaming:
            return self.attention(x, key)
        g = self.g
        fresh = g("Reshape", x, g.vector(self.batch, 1, -1, self.width))
        history = g("Concat", g.slice(self.attention_cache, 1, index, index + 1), fresh, axis=2)  # [B, 1, left+T, D]
        self.next_attention.append(self._latest(history, 2, self.streaming.attention_cache[1]))
        return self.attention(x, key, g("Reshape", history, [-1, self.width]))

    def _convolution(self, x: Value, key: str, index: int) -> Value:
        g, width, bias, kernel = self.g, self.width, self.config.use_bias, self.config.conv_kernel_size
        x, gate = g.several(2, "Split", g.linear(x, f"{key}.pointwise_conv1", 2 * width, width, 1, bias=bias), axis=1)
        x = g("Mul", g("Mul", x, g("Sigmoid", gate)), self.attention.valid_rows)

        # As an image of one row, [B, D, 1, T]: onnxruntime has a fast depthwise kernel only for two dimensions.
        x = g("Transpose", g("Reshape", x, g.vector(self.batch, 1, -1, width)), perm=[0, 3, 1, 2])
        before, after = self.config.conv_pads
        if self.streaming:
            past = g("Reshape", g.slice(self.convolution_cache, 1, index, index + 1), [-1, width, 1, before])
            x = g("Concat", past, x, axis=3)
            self.next_convolution.append(g("Reshape", self._latest(x, 3, before), [-1, 1, width, before]))
            before = 0
        weights = [g.weight(f"{key}.depthwise_conv.weight", width, 1, kernel, reshaped=(width, 1, 1, kernel))]
        weights += [g.weight(f"{key}.depthwise_conv.bias", width)] if bias else []
        x = g("Conv", x, *weights, group=width, kernel_shape=[1, kernel], pads=[0, before, 0, after])
        if self.config.conv_norm_type == "batch_norm":
            names = ("weight", "bias", "running_mean", "running_var")
            x = g(
                "BatchNormalization", x, *(g.weight(f"{key}.batch_norm.{name}", width) for name in names), epsilon=1e-5
            )
        x = g("Reshape", g("Transpose", x, perm=[0, 2, 3, 1]), [-1, width])
        if self.config.conv_norm_type == "layer_norm":
            x = g.layer_norm(x, f"{key}.batch_norm", width)
        return g.linear(self._swish(x), f"{key}.pointwise_conv2", width, width, 1, bias=bias)

    def _latest(self, x: Value, axis: int, count: int) -> Value:
        """The frames for the next step's cache."""
        return self.g.slice(x, axis, -count - self.overlap, -self.overlap or END)

    def _swish(self, x: Value) -> Value:
        return self.g("Mul", x, self.g("Sigmoid", x))
