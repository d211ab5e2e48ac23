"""Whisper's encoder and decoder as graphs. Between the modules, activations are rows: [B*T, D]."""

import math

import onnx_ir as ir
from onnx_ir import DataType, Value

from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint.tensor import read_safetensors
from onnxport.formats.hub import HubFolder
from onnxport.formats.speech import speech_model
from onnxport.formats.speech_whisper import CACHES, CROSS, WhisperDetails
from onnxport.passes.tape import OpTape
from onnxport.sources.speech import (
    Layers,
    NotUnderstood,
    Port,
    Signature,
    arange,
    dim,
    reshape,
    shape_vector,
    slice_axis,
)
from onnxport.sources.whisper.settings import Config, Settings

_MASKED = -1e9
_OUTPUT_LAYER = "proj_out.weight"


def build_model(folder: HubFolder, settings: Settings) -> Model:
    config = settings.config
    stored = {key.removeprefix("model."): t for file in folder.weights() for key, t in read_safetensors(file).items()}
    if config.tie_word_embeddings:
        stored.pop(_OUTPUT_LAYER, None)
    # The keys and values of the audio are the same at every step, so the encoder's graph computes them.
    once = ("encoder_attn.k_proj", "encoder_attn.v_proj")
    of_encoder = {key: t for key, t in stored.items() if key.startswith("encoder.") or any(n in key for n in once)}
    of_decoder = {key: t for key, t in stored.items() if key not in of_encoder}
    try:
        graphs = {
            "encoder": _encoder(Layers("encoder", _encoder_ports(config), of_encoder, folder.name), config),
            "decoder": _decoder(Layers("decoder", _decoder_ports(config), of_decoder, folder.name), config),
        }
    except NotUnderstood as error:
        raise OnnxportError(
            f"{folder.name} has {error}, which Whisper does not use.", "If that is an adapter, merge it first."
        ) from None
    return speech_model(graphs, "mel", WhisperDetails(settings.whisper, settings.spellings))


def _cross_ports(config: Config) -> dict[str, Port]:
    return dict.fromkeys(CROSS, (DataType.FLOAT, [config.decoder_layers, "batch", "encoded_frames", config.d_model]))


def _encoder_ports(config: Config) -> Signature:
    return Signature({"mel": (DataType.FLOAT, ["batch", config.num_mel_bins, "frames"])}, _cross_ports(config))


def _decoder_ports(config: Config) -> Signature:
    """Return the decoder's ports, in the order by which sherpa-onnx binds them."""
    cache: Port = (DataType.FLOAT, [config.decoder_layers, "batch", config.max_target_positions, config.d_model])
    inputs: dict[str, Port] = {"tokens": (DataType.INT64, ["batch", "tokens"])}
    inputs |= {f"in_{name}": cache for name in CACHES} | _cross_ports(config) | {"offset": (DataType.INT64, [1])}
    logits: Port = (DataType.FLOAT, ["batch", "tokens", config.vocab_size])
    return Signature(inputs, {"logits": logits} | {f"out_{name}": cache for name in CACHES})


def _encoder(layers: Layers, config: Config) -> ir.Model:
    """Build the graph from mel features to the keys and values that each layer of the decoder attends to."""
    op, width = layers.op, config.d_model
    (x,) = layers.inputs  # [B, mels, frames]
    modules = _Modules(layers, width, config.encoder_attention_heads, config.encoder_ffn_dim, dim(op, x, 0))
    for key, inputs, stride in (("encoder.conv1", config.num_mel_bins, 1), ("encoder.conv2", width, 2)):
        weight, bias = layers.weight(f"{key}.weight", width, inputs, 3), layers.weight(f"{key}.bias", width)
        x = _gelu(op, op.Conv(x, weight, bias, kernel_shape=[3], pads=[1, 1], strides=[stride]))
    # transformers insists on 30 s. With the table cut to size, a runtime may feed less.
    table = layers.weight("encoder.embed_positions.weight", config.max_source_positions, width)
    x = op.Add(op.Transpose(x, perm=[0, 2, 1]), slice_axis(op, table, 0, 0, dim(op, x, 2)))  # [B, T, D]
    x = op.Reshape(x, [-1, width])

    for index in range(config.encoder_layers):
        op.scope = key = f"encoder.layers.{index}"
        normed = layers.layer_norm(x, f"{key}.self_attn_layer_norm", width)
        keys, values = modules.keys_and_values(normed, f"{key}.self_attn")
        x = op.Add(x, modules.attention(normed, f"{key}.self_attn", keys, values))
        x = op.Add(x, modules.feed_forward(x, key))

    op.scope = "encoder"
    x = layers.layer_norm(x, "encoder.layer_norm", width)
    cross = [modules.keys_and_values(x, f"decoder.layers.{n}.encoder_attn") for n in range(config.decoder_layers)]
    cross_keys, cross_values = zip(*cross, strict=True)
    return layers.finish(op.Concat(*cross_keys, axis=0), op.Concat(*cross_values, axis=0))


def _decoder(layers: Layers, config: Config) -> ir.Model:
    """Build the graph from tokens to logits. `offset` tokens are in the caches already, and any number may follow."""
    op, width = layers.op, config.d_model
    tokens, key_cache, value_cache, cross_keys, cross_values, offset = layers.inputs
    end, batch = op.Add(offset, dim(op, tokens, 1)), dim(op, tokens, 0)
    modules = _Modules(layers, width, config.decoder_attention_heads, config.decoder_ffn_dim, batch)
    embedding = layers.weight("decoder.embed_tokens.weight", config.vocab_size, width)
    table = layers.weight("decoder.embed_positions.weight", config.max_target_positions, width)
    x = op.Add(op.Gather(embedding, tokens), slice_axis(op, table, 0, offset, end))  # [B, T, D]
    x = op.Reshape(x, [-1, width])
    mask = _causal_mask(op, offset, end)
    past_keys = slice_axis(op, key_cache, 2, 0, offset)  # [L, B, offset, D]
    past_values = slice_axis(op, value_cache, 2, 0, offset)

    def of_layer(stack: Value, index: int) -> Value:
        return slice_axis(op, stack, 0, index, index + 1)

    new_keys, new_values = [], []
    for index in range(config.decoder_layers):
        op.scope = key = f"decoder.layers.{index}"
        normed = layers.layer_norm(x, f"{key}.self_attn_layer_norm", width)
        keys, values = modules.keys_and_values(normed, f"{key}.self_attn")
        new_keys.append(keys)
        new_values.append(values)
        keys = op.Concat(of_layer(past_keys, index), keys, axis=2)
        values = op.Concat(of_layer(past_values, index), values, axis=2)
        x = op.Add(x, modules.attention(normed, f"{key}.self_attn", keys, values, mask))

        keys, values = of_layer(cross_keys, index), of_layer(cross_values, index)
        normed = layers.layer_norm(x, f"{key}.encoder_attn_layer_norm", width)
        x = op.Add(x, modules.attention(normed, f"{key}.encoder_attn", keys, values))
        x = op.Add(x, modules.feed_forward(x, key))

    op.scope = "decoder"
    output_layer = embedding if config.tie_word_embeddings else layers.weight(_OUTPUT_LAYER, config.vocab_size, width)
    logits = op.Gemm(layers.layer_norm(x, "decoder.layer_norm", width), output_layer, transB=1)
    next_keys = op.Concat(past_keys, op.Concat(*new_keys, axis=0), slice_axis(op, key_cache, 2, end), axis=2)
    next_values = op.Concat(past_values, op.Concat(*new_values, axis=0), slice_axis(op, value_cache, 2, end), axis=2)
    return layers.finish(reshape(op, logits, batch, -1, config.vocab_size), next_keys, next_values)


def _causal_mask(op: OpTape, offset: Value, end: Value) -> Value:
    """Return [Q, K], to add to the scores of the tokens from `offset` to `end`."""
    key_at = arange(op, end)
    query_at = op.Unsqueeze(slice_axis(op, key_at, 0, offset), [1])
    return op.Where(op.LessOrEqual(key_at, query_at), 0.0, _MASKED)


def _gelu(op: OpTape, x: Value) -> Value:
    """Apply GELU, in the form that onnxruntime fuses."""
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)


class _Modules:
    """The modules that the encoder and the decoder have in common."""

    def __init__(self, layers: Layers, width: int, heads: int, hidden: int, batch: Value) -> None:
        self.layers, self.width, self.hidden = layers, width, hidden
        self._head_width = width // heads
        self._heads_shape = shape_vector(layers.op, batch, -1, heads, self._head_width)
        self._cache_shape = shape_vector(layers.op, 1, batch, -1, width)

    def keys_and_values(self, x: Value, key: str) -> tuple[Value, Value]:
        """Return each as one layer of a cache, [1, B, T, D]."""
        op, layers, width = self.layers.op, self.layers, self.width
        keys = layers.linear(x, f"{key}.k_proj", width, width, bias=False)
        values = layers.linear(x, f"{key}.v_proj", width, width)
        return op.Reshape(keys, self._cache_shape), op.Reshape(values, self._cache_shape)

    def attention(self, x: Value, key: str, keys: Value, values: Value, mask: Value | None = None) -> Value:
        op, layers, width = self.layers.op, self.layers, self.width

        def split_heads(x: Value, perm: list[int]) -> Value:
            return op.Transpose(op.Reshape(x, self._heads_shape), perm=perm)

        queries = op.Mul(layers.linear(x, f"{key}.q_proj", width, width), self._head_width**-0.5)
        scores = op.MatMul(split_heads(queries, [0, 2, 1, 3]), split_heads(keys, [0, 2, 3, 1]))  # [B, H, Q, K]
        if mask is not None:
            scores = op.Add(scores, mask)
        mixed = op.MatMul(op.Softmax(scores, axis=-1), split_heads(values, [0, 2, 1, 3]))  # [B, H, Q, d]
        rows = op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [-1, width])
        return layers.linear(rows, f"{key}.out_proj", width, width)

    def feed_forward(self, x: Value, key: str) -> Value:
        layers, width = self.layers, self.width
        x = layers.layer_norm(x, f"{key}.final_layer_norm", width)
        x = _gelu(layers.op, layers.linear(x, f"{key}.fc1", self.hidden, width))
        return layers.linear(x, f"{key}.fc2", width, self.hidden)
