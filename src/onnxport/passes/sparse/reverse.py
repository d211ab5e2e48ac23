"""Turns a network that takes z, y, x into one that takes x, y, z, or back. Its outputs stay as they were."""

from dataclasses import replace

from onnxport.errors import OnnxportError
from onnxport.formats.sparse import CONVOLUTION, Layer, Network

_REVERSE = [0, 1, 4, 3, 2]


def reverse_axes(network: Network) -> Network:
    """Turn a network that takes z, y, x into one that takes x, y, z, or back. Its outputs stay as they were."""
    for name in network.outputs:
        if network.has_own_coords(name):
            raise OnnxportError(
                f"--coordinate-order would change the rows of the sparse output {name!r}.", "Leave it out."
            )
    result = Network(network.grid[::-1], "xyz" if network.order == "zyx" else "zyx", network.channels)
    scattered: dict[str, str] = {}
    for layer in network.layers:
        if layer.op == CONVOLUTION:
            weight, bias = layer.weights
            result.add(replace(layer, weights=(weight.transpose(0, 3, 2, 1, 4), bias), window=layer.window.reversed()))
        elif layer.op == "ScatterDense":
            scattered[layer.name] = result.add(replace(layer, name=network.unused_name(f"{layer.name}.reversed")))
            result.new("Transpose", layer.name, scattered[layer.name], dims=_REVERSE)
        elif layer.op == "Transpose" and layer.inputs[0] in scattered:
            dims = [_REVERSE[axis] for axis in layer.attributes["dims"]]
            result.add(Layer("Transpose", layer.name, (scattered[layer.inputs[0]],), attributes={"dims": dims}))
        else:
            result.add(layer)
    result.outputs = network.outputs
    return result.with_layers(result.layers)
