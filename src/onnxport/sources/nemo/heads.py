"""What follows the encoder: a transducer's prediction network and joint, or a CTC layer."""

import numpy as np
import onnx_ir as ir

from onnxport.processing import Array
from onnxport.sources.graph import Graph
from onnxport.sources.nemo.config import Jointnet, Prednet

_LSTM = "decoder.prediction.dec_rnn.lstm"


def prediction_network(g: Graph, config: Prednet, vocab_size: int) -> list[ir.Value]:
    tokens, lengths, hidden, cell = g.inputs
    width = config.pred_hidden

    def gates(name: str, *shape: int) -> Array:
        """torch has them as input, forget, cell, output, and ONNX as input, output, forget, cell."""
        stored = g.take(f"{_LSTM}.{name}", 4 * width, *shape).numpy().astype(np.float32)
        return stored.reshape(4, width, *shape)[[0, 3, 1, 2]].reshape(1, 4 * width, *shape)

    embedding = g.weight("decoder.prediction.embed.weight", vocab_size + 1, width)
    x = g("Gather", embedding, g("Transpose", tokens, perm=[1, 0]))  # [U, B, H]
    next_hidden, next_cell = [], []
    for layer in range(config.pred_rnn_layers):
        arrays = {f"weight_{side}": gates(f"weight_{side}_l{layer}", width) for side in ("ih", "hh")}
        arrays["bias"] = np.concatenate([gates(f"bias_{side}_l{layer}") for side in ("ih", "hh")], axis=1)
        weights = [g.initializer(f"{_LSTM}.{name}_l{layer}", ir.tensor(array)) for name, array in arrays.items()]
        states = [g.slice(state, 0, layer, layer + 1) for state in (hidden, cell)]
        x, h, c = g.several(3, "LSTM", x, *weights, None, *states, hidden_size=width)
        x = g("Squeeze", x, [1])
        next_hidden.append(h)
        next_cell.append(c)
    states = [g("Concat", *next_hidden, axis=0), g("Concat", *next_cell, axis=0)]
    return [g("Transpose", x, perm=[1, 2, 0]), g("Identity", lengths), *states]


def joint(g: Graph, config: Jointnet, encoder_width: int, decoder_width: int, classes: int) -> ir.Value:
    """Raw logits, [B, T, U, classes]."""
    encoded, predicted = g.inputs
    batch, frames, tokens, hidden = g.size(encoded, 0), g.size(encoded, 2), g.size(predicted, 2), config.joint_hidden

    def project(x: ir.Value, key: str, width: int, *sizes: int) -> ir.Value:
        rows = g.linear(g("Reshape", g("Transpose", x, perm=[0, 2, 1]), [-1, width]), key, hidden, width)
        return g("Reshape", rows, g.vector(batch, *sizes, hidden))

    x = g(
        "Add",
        project(encoded, "joint.enc", encoder_width, -1, 1),
        project(predicted, "joint.pred", decoder_width, 1, -1),
    )
    x = g("Reshape", g(config.activation.capitalize(), x), [-1, hidden])
    logits = g.linear(x, f"joint.joint_net.{2 if config.dropout else 1}", classes, hidden)
    return g("Reshape", logits, g.vector(batch, frames, tokens, classes))


def ctc_layer(g: Graph, encoded: ir.Value, prefix: str, width: int, classes: int) -> ir.Value:
    """Log-probabilities, [B, T, classes]."""
    logits = g.linear(g("Reshape", encoded, [-1, width]), f"{prefix}decoder_layers.0", classes, width, 1)
    return g("LogSoftmax", g("Reshape", logits, g.vector(g.size(encoded, 0), -1, classes)), axis=-1)
