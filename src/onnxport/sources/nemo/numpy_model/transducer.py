"""NeMo's RNNTDecoder and RNNTJoint, and its greedy search for RNNT and TDT models."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxport.processing import Array
from onnxport.sources.nemo.numpy_model.layers import Weights, sigmoid

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
}
_MAX_TOKENS_PER_FRAME = 10


class Transducer:
    """NeMo's RNNTDecoder and RNNTJoint, and its greedy search for RNNT and TDT models."""

    def __init__(
        self, config: dict[str, Any], decoder: Weights, joint: Weights, blank: int, durations: Sequence[int]
    ) -> None:
        self._prediction, self._joint = decoder.under("prediction"), joint
        self._blank, self._durations = blank, durations
        prednet = config["decoder"]["prednet"]
        self._state_shape = (prednet["pred_rnn_layers"], 1, prednet["pred_hidden"])
        self._activation = _ACTIVATIONS[config["joint"]["jointnet"]["activation"]]
        self._last_layer = "joint_net.2" if "joint_net.2.weight" in joint else "joint_net.1"

    def predict(self, tokens: Array, h: Array, c: Array) -> tuple[Array, Array]:
        """One step of the LSTM. `tokens` is [B], and the states are [layers, B, H]."""
        x, lstm = self._prediction["embed.weight"][tokens], self._prediction.under("dec_rnn.lstm")
        h, c = h.copy(), c.copy()
        for n in range(len(h)):
            gates = lstm.product(f"weight_ih_l{n}", x) + lstm.product(f"weight_hh_l{n}", h[n])
            admit, forget, cell, output = np.split(gates + lstm[f"bias_ih_l{n}"] + lstm[f"bias_hh_l{n}"], 4, 1)
            c[n] = sigmoid(forget) * c[n] + sigmoid(admit) * np.tanh(cell)
            x = h[n] = sigmoid(output) * np.tanh(c[n])
        return h, c

    def join(self, encoded: Array, predicted: Array) -> Array:
        hidden = self._joint.linear("enc", encoded) + self._joint.linear("pred", predicted)
        return self._joint.linear(self._last_layer, self._activation(hidden))

    def decode(self, encoded: Array) -> list[int]:
        zeros = np.zeros(self._state_shape, np.float32)
        h, c = self.predict(np.array([self._blank]), zeros, zeros)
        tokens, frame, emitted = [], 0, 0
        while frame < len(encoded):
            logits = self.join(encoded[frame], h[-1, 0])
            token = int(logits[: self._blank + 1].argmax())
            skip = self._durations[int(logits[self._blank + 1 :].argmax())] if self._durations else 0
            if token != self._blank:
                tokens.append(token)
                h, c = self.predict(np.array([token]), h, c)
                emitted += 1
            if skip or token == self._blank or emitted == _MAX_TOKENS_PER_FRAME:
                frame, emitted = frame + max(skip, 1), 0
        return tokens
