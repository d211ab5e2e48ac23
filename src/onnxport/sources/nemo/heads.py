"""What follows the encoder: a transducer's prediction network and joint, or a CTC layer."""

import numpy as np
import onnx_ir as ir

from onnxport.processing import Array
from onnxport.sources.graph import Layers, dim, reshape, slice_axis
from onnxport.sources.nemo.config import Jointnet, Prednet

_LSTM = "decoder.prediction.dec_rnn.lstm"


def prediction_network(layers: Layers, config: Prednet, vocab_size: int) -> list[ir.Value]:
    """Return the predictions [B, H, U], their lengths, and the next hidden and cell states."""
    op, width = layers.op, config.pred_hidden
    tokens, lengths, hidden, cell = layers.inputs
    embedding = layers.weight("decoder.prediction.embed.weight", vocab_size + 1, width)
    x = op.Gather(embedding, op.Transpose(tokens, perm=[1, 0]))  # [U, B, H]
    next_hidden, next_cell = [], []
    for index in range(config.pred_rnn_layers):
        states = [slice_axis(op, state, 0, index, index + 1) for state in (hidden, cell)]
        x, h, c = _lstm(layers, x, states, index, width)
        next_hidden.append(h)
        next_cell.append(c)
    states = [op.Concat(*next_hidden, axis=0), op.Concat(*next_cell, axis=0)]
    return [op.Transpose(x, perm=[1, 2, 0]), op.Identity(lengths), *states]


def _lstm(
    layers: Layers, x: ir.Value, states: list[ir.Value], index: int, width: int
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Apply layer `index` to [U, B, H]. Returns its output, and its last hidden and cell states."""
    op = layers.op

    def gates(name: str, *shape: int) -> Array:
        """torch has them as input, forget, cell, output, and ONNX as input, output, forget, cell."""
        stored = layers.take(f"{_LSTM}.{name}_l{index}", 4 * width, *shape).numpy().astype(np.float32)
        return stored.reshape(4, width, *shape)[[0, 3, 1, 2]].reshape(1, 4 * width, *shape)

    arrays = {
        "weight_ih": gates("weight_ih", width),
        "weight_hh": gates("weight_hh", width),
        "bias": np.concatenate([gates("bias_ih"), gates("bias_hh")], axis=1),
    }
    weights = [op.initializer(ir.tensor(array), f"{_LSTM}.{name}_l{index}") for name, array in arrays.items()]
    y, hidden, cell = op.op_multi_out(
        "LSTM", [x, *weights, None, *states], {"hidden_size": width}, num_outputs=3, name=f"{_LSTM}/LSTM_{index}"
    )
    return op.Squeeze(y, [1]), hidden, cell


def joint(layers: Layers, config: Jointnet, encoder_width: int, decoder_width: int, classes: int) -> ir.Value:
    """Return raw logits, [B, T, U, classes]."""
    op, hidden = layers.op, config.joint_hidden
    encoded, predicted = layers.inputs  # [B, D, T] and [B, H, U]
    batch, frames, tokens = dim(op, encoded, 0), dim(op, encoded, 2), dim(op, predicted, 2)

    def project(x: ir.Value, key: str, width: int) -> ir.Value:
        rows = op.Reshape(op.Transpose(x, perm=[0, 2, 1]), [-1, width])
        return layers.linear(rows, key, hidden, width)

    by_frame = reshape(op, project(encoded, "joint.enc", encoder_width), batch, -1, 1, hidden)
    by_token = reshape(op, project(predicted, "joint.pred", decoder_width), batch, 1, -1, hidden)
    x = op.call(config.activation.capitalize(), op.Add(by_frame, by_token))  # [B, T, U, hidden]
    last_layer = "joint.joint_net.2" if config.dropout else "joint.joint_net.1"
    logits = layers.linear(op.Reshape(x, [-1, hidden]), last_layer, classes, hidden)
    return reshape(op, logits, batch, frames, tokens, classes)


def ctc_layer(layers: Layers, encoded: ir.Value, prefix: str, width: int, classes: int) -> ir.Value:
    """Return log-probabilities, [B, T, classes]."""
    op = layers.op
    logits = layers.linear(op.Reshape(encoded, [-1, width]), f"{prefix}decoder_layers.0", classes, width, 1)
    return op.LogSoftmax(reshape(op, logits, dim(op, encoded, 0), -1, classes), axis=-1)
