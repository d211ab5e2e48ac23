"""Whisper's encoder and decoder as graphs. Between the modules, activations are rows: [B*T, D]."""

import math

import onnx_ir as ir
from onnx_ir import DataType, Value

from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint.safetensors import read_safetensors
from onnxport.formats.hub import HubFolder
from onnxport.formats.speech import speech_model
from onnxport.formats.speech_whisper import CACHES, CROSS, WhisperDetails
from onnxport.sources.graph import Graph, NotUnderstood, Port, Signature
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
            "encoder": _encoder(Graph("encoder", _encoder_ports(config), of_encoder, folder.name), config),
            "decoder": _decoder(Graph("decoder", _decoder_ports(config), of_decoder, folder.name), config),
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
    """In the order by which sherpa-onnx binds them."""
    cache: Port = (DataType.FLOAT, [config.decoder_layers, "batch", config.max_target_positions, config.d_model])
    inputs: dict[str, Port] = {"tokens": (DataType.INT64, ["batch", "tokens"])}
    inputs |= {f"in_{name}": cache for name in CACHES} | _cross_ports(config) | {"offset": (DataType.INT64, [1])}
    logits: Port = (DataType.FLOAT, ["batch", "tokens", config.vocab_size])
    return Signature(inputs, {"logits": logits} | {f"out_{name}": cache for name in CACHES})


def _encoder(g: Graph, config: Config) -> ir.Model:
    (x,), width = g.inputs, config.d_model
    layers = _Layers(g, width, config.encoder_attention_heads, config.encoder_ffn_dim, g.size(x, 0))
    for key, inputs, stride in (("encoder.conv1", config.num_mel_bins, 1), ("encoder.conv2", width, 2)):
        weights = g.weight(f"{key}.weight", width, inputs, 3), g.weight(f"{key}.bias", width)
        x = layers.gelu(g("Conv", x, *weights, kernel_shape=[3], pads=[1, 1], strides=[stride]))
    # transformers insists on 30 s. With the table cut to size, a runtime may feed less.
    table = g.weight("encoder.embed_positions.weight", config.max_source_positions, width)
    x = layers.rows(g("Add", g("Transpose", x, perm=[0, 2, 1]), g.slice(table, 0, 0, g.size(x, 2))))

    for index in range(config.encoder_layers):
        g.scope = key = f"encoder.layers.{index}"
        seen = g.layer_norm(x, f"{key}.self_attn_layer_norm", width)
        x = g("Add", x, layers.attention(seen, f"{key}.self_attn", *layers.keys_and_values(seen, f"{key}.self_attn")))
        x = g("Add", x, layers.feed_forward(x, key))

    g.scope = "encoder"
    x = g.layer_norm(x, "encoder.layer_norm", width)
    cross = [layers.keys_and_values(x, f"decoder.layers.{n}.encoder_attn") for n in range(config.decoder_layers)]
    return g.finish(*(g("Concat", *side, axis=0) for side in zip(*cross, strict=True)))


def _decoder(g: Graph, config: Config) -> ir.Model:
    """`offset` tokens are in the caches already. Any number may follow at once."""
    tokens, *caches, cross_keys, cross_values, offset = g.inputs
    width, end = config.d_model, g("Add", offset, g.size(tokens, 1))
    layers = _Layers(g, width, config.decoder_attention_heads, config.decoder_ffn_dim, g.size(tokens, 0))
    embedding = g.weight("decoder.embed_tokens.weight", config.vocab_size, width)
    table = g.weight("decoder.embed_positions.weight", config.max_target_positions, width)
    x = layers.rows(g("Add", g("Gather", embedding, tokens), g.slice(table, 0, offset, end)))
    key_at = g.count(end)
    mask = g("Where", g("LessOrEqual", key_at, g("Unsqueeze", g.slice(key_at, 0, offset), [1])), 0.0, _MASKED)
    earlier = [g.slice(cache, 2, 0, offset) for cache in caches]  # [L, B, offset, D]

    fresh = []
    for index in range(config.decoder_layers):
        g.scope = key = f"decoder.layers.{index}"
        seen = g.layer_norm(x, f"{key}.self_attn_layer_norm", width)
        fresh.append(layers.keys_and_values(seen, f"{key}.self_attn"))
        keys, values = (
            g("Concat", g.slice(old, 0, index, index + 1), new, axis=2)
            for old, new in zip(earlier, fresh[-1], strict=True)
        )
        x = g("Add", x, layers.attention(seen, f"{key}.self_attn", keys, values, mask))
        keys, values = (g.slice(side, 0, index, index + 1) for side in (cross_keys, cross_values))
        seen = g.layer_norm(x, f"{key}.encoder_attn_layer_norm", width)
        x = g("Add", x, layers.attention(seen, f"{key}.encoder_attn", keys, values))
        x = g("Add", x, layers.feed_forward(x, key))

    g.scope = "decoder"
    output_layer = embedding if config.tie_word_embeddings else g.weight(_OUTPUT_LAYER, config.vocab_size, width)
    logits = g("Gemm", g.layer_norm(x, "decoder.layer_norm", width), output_layer, transB=1)
    next_caches = [
        g("Concat", old, g("Concat", *new, axis=0), g.slice(cache, 2, end), axis=2)
        for old, new, cache in zip(earlier, zip(*fresh, strict=True), caches, strict=True)
    ]
    return g.finish(g("Reshape", logits, g.vector(layers.batch, -1, config.vocab_size)), *next_caches)


class _Layers:
    """The modules that the encoder and the decoder have in common."""

    def __init__(self, g: Graph, width: int, heads: int, hidden: int, batch: Value) -> None:
        self.g, self.width, self.hidden, self.batch = g, width, hidden, batch
        self._head_width = width // heads
        self._in_heads = g.vector(batch, -1, heads, self._head_width)
        self._as_a_layer = g.vector(1, batch, -1, width)

    def rows(self, x: Value) -> Value:
        return self.g("Reshape", x, [-1, self.width])

    def keys_and_values(self, x: Value, key: str) -> tuple[Value, Value]:
        """Each as [1, B, T, D]."""
        g, width = self.g, self.width
        keys, values = (
            g.linear(x, f"{key}.k_proj", width, width, bias=False),
            g.linear(x, f"{key}.v_proj", width, width),
        )
        return g("Reshape", keys, self._as_a_layer), g("Reshape", values, self._as_a_layer)

    def attention(self, x: Value, key: str, keys: Value, values: Value, mask: Value | None = None) -> Value:
        g, width = self.g, self.width

        def heads(x: Value, *order: int) -> Value:
            return g("Transpose", g("Reshape", x, self._in_heads), perm=order)

        queries = g("Mul", g.linear(x, f"{key}.q_proj", width, width), self._head_width**-0.5)
        scores = g("MatMul", heads(queries, 0, 2, 1, 3), heads(keys, 0, 2, 3, 1))  # [B, H, Q, K]
        weights = g("Softmax", scores if mask is None else g("Add", scores, mask), axis=-1)
        mixed = g("Transpose", g("MatMul", weights, heads(values, 0, 2, 1, 3)), perm=[0, 2, 1, 3])
        return g.linear(self.rows(mixed), f"{key}.out_proj", width, width)

    def feed_forward(self, x: Value, key: str) -> Value:
        g, width = self.g, self.width
        x = g.linear(g.layer_norm(x, f"{key}.final_layer_norm", width), f"{key}.fc1", self.hidden, width)
        return g.linear(self.gelu(x), f"{key}.fc2", width, self.hidden)

    def gelu(self, x: Value) -> Value:
        """In the form that onnxruntime fuses."""
        g = self.g
        return g("Mul", g("Mul", x, g("Add", g("Erf", g("Div", x, math.sqrt(2))), 1.0)), 0.5)
