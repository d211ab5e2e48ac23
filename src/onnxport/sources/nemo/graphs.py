"""The graphs of a network: built here, or by NeMo's exporter where the builder does not understand something."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnxport.core.job import Job
from onnxport.core.messages import install_extra
from onnxport.errors import OnnxportError
from onnxport.formats.onnx import read_onnx
from onnxport.formats.speech import CACHES, Speech
from onnxport.processing import Array
from onnxport.sources.nemo.config import CtcConfig, DecoderConfig, EncoderConfig, JointConfig, Jointnet, Prednet
from onnxport.sources.nemo.conformer import Conformer
from onnxport.sources.nemo.framework import Nemo, refuse_unsupported
from onnxport.sources.nemo.network import Network, class_of
from onnxport.sources.speech import Layers, NotUnderstood, Port, Signature, dim, reshape, slice_axis

_MODULES = {"encoder": ["encoder"], "decoder": ["decoder"], "joiner": ["joint"], "ctc": ["encoder", "decoder"]}
_CLASSES = ("ConformerEncoder", "RNNTDecoder", "RNNTJoint", "ConvASRDecoder")
_FLOAT, _LONG, _INT = DataType.FLOAT, DataType.INT64, DataType.INT32
_LSTM = "decoder.prediction.dec_rnn.lstm"


def build_graphs(network: Network, nemo: Nemo | None, job: Job) -> tuple[dict[str, ir.Model], Speech]:
    """Return the graphs by name, and the model's description. `nemo` exports those that we cannot build."""
    refuse_unsupported(network)
    graphs, speech = {}, network.speech
    for name in speech.graphs:
        try:
            graphs[name] = build_graph(name, network)
        except NotUnderstood as error:
            if network.archive.checkpoint is None:
                raise OnnxportError(
                    f"{network.archive.name} has {error}, which is no part of a parakeet.",
                    "If that is an adapter, merge it into the weights and save the model again.",
                ) from None
            if nemo is None:
                raise OnnxportError(
                    f"{network.archive.name} uses {error}, which only NeMo's own exporter handles.",
                    f"Run: {install_extra('nemo')}",
                ) from None
            graphs[name] = _from_nemo(name, network, nemo)
            job.record(name, f"NeMo's own exporter made the {name} graph, because of {error}")
            if "encoder" in _MODULES[name]:
                speech = speech.model_copy(update={"subsampling_factor": nemo.call("subsampling_factor")})
            if "encoder" in _MODULES[name] and class_of(network.config["encoder"]).startswith("Conformer"):
                job.warn("NeMo's exporter freezes the table of positions, so audio of several minutes may not run.")
    return graphs, speech


def build_graph(name: str, network: Network) -> ir.Model:
    """Build one graph. Raises `NotUnderstood` unless every option and every weight of its modules is accounted for."""
    config, speech = network.config, network.speech
    for module in _MODULES[name]:
        if class_of(config[module]) not in _CLASSES:
            raise NotUnderstood(f"{module}._target_ = {config[module].get('_target_')}")
    prefixes = tuple(network.prefixes[module] for module in _MODULES[name])
    weights = {key: tensor for key, tensor in network.archive.weights.items() if key.startswith(prefixes)}
    layers = Layers(name, signature(name, network), weights, network.archive.name)

    if name == "decoder":
        DecoderConfig.parse("decoder", config["decoder"])
        prednet = Prednet.parse("decoder.prednet", config["decoder"]["prednet"])
        return layers.finish(*prediction_network(layers, prednet, speech.vocab_size))
    if name == "joiner":
        assert speech.state
        JointConfig.parse("joint", config["joint"])
        jointnet = Jointnet.parse("joint.jointnet", config["joint"]["jointnet"])
        return layers.finish(joint(layers, jointnet, network.width, speech.state[1], _classes(speech)))

    options = EncoderConfig.parse("encoder", config["encoder"])
    encoder = Conformer(layers, options, network.context or options.att_context_size[0], speech.streaming)
    if (options.feat_in, encoder.output_width) != (speech.features, network.width):
        raise OnnxportError(
            f"In {network.archive.name}, the encoder turns {options.feat_in} features into {encoder.output_width}, "
            f"but it is fed {speech.features} and its head takes {network.width}.",
            "Save the model again with NeMo.",
        )
    if name == "encoder":
        encoded = layers.op.Transpose(encoder.encoded, perm=[0, 2, 1])  # [B, D, T]
        return layers.finish(encoded, encoder.lengths, *encoder.caches)
    CtcConfig.parse("decoder", config["decoder"])
    scores = ctc_layer(layers, encoder.encoded, network.prefixes["decoder"], network.width, _classes(speech))
    return layers.finish(scores, *([encoder.lengths, *encoder.caches] if speech.streaming else []))


def signature(name: str, network: Network) -> Signature:
    """The ports of NeMo's own exports, in the order by which sherpa-onnx binds them."""
    speech = network.speech
    layers, width = speech.state or (0, 0)
    encoded: Port = (_FLOAT, ["batch", network.width, "encoded_frames"])
    predicted: Port = (_FLOAT, ["batch", width, "tokens"])
    if name == "decoder":
        state: Port = (_FLOAT, [layers, "batch", width])
        return Signature(
            {"targets": (_INT, ["batch", "tokens"]), "target_length": (_INT, ["batch"]), "h": state, "c": state},
            {"outputs": predicted, "prednet_lengths": (_INT, ["batch"]), "h_next": state, "c_next": state},
        )
    if name == "joiner":
        logits: Port = (_FLOAT, ["batch", "encoded_frames", "tokens", _classes(speech)])
        return Signature({"encoder_outputs": encoded, "decoder_outputs": predicted}, {"outputs": logits})

    lengths: Port = (_LONG, ["batch"])
    inputs: dict[str, Port] = {"audio_signal": (_FLOAT, ["batch", speech.features, "frames"]), "length": lengths}
    scores: Port = (_FLOAT, ["batch", "encoded_frames", _classes(speech)])
    outputs = {"logprobs": scores} if name == "ctc" else {"outputs": encoded}
    if name == "encoder" or speech.streaming:
        outputs["encoded_lengths"] = lengths
    if steps := speech.streaming:
        caches: list[Port] = [(_FLOAT, ["batch", *shape]) for shape in (steps.attention_cache, steps.convolution_cache)]
        for cache, port in zip(CACHES, [*caches, lengths], strict=True):
            inputs[cache] = outputs[f"{cache}_next"] = port
    return Signature(inputs, outputs)


def _classes(speech: Speech) -> int:
    return speech.vocab_size + 1 + len(speech.durations)


def _from_nemo(name: str, network: Network, nemo: Nemo) -> ir.Model:
    """Export a graph with NeMo, and give it our ports.

    The weights stay in the files that torch scattered, until the target gathers them.
    """
    model, ports = read_onnx(nemo.export(name)).model, signature(name, network)
    graph = model.graph
    if [value.name for value in graph.inputs] == ["audio_signal"]:
        graph.inputs.append(ir.val("length"))  # torch drops an input that nothing reads, and sherpa-onnx feeds it.
    if (len(graph.inputs), len(graph.outputs)) != (len(ports.inputs), len(ports.outputs)):
        raise OnnxportError(
            f"NeMo exports the {name} of {network.archive.name} with the inputs {[v.name for v in graph.inputs]}.",
            f"sherpa-onnx can only feed {', '.join(ports.inputs)}.",
        )
    for index, output in enumerate(graph.outputs):  # A port of its own, of the right type, whatever torch traced.
        cast = ir.node("Cast", [output], {"to": int(list(ports.outputs.values())[index][0])}, name=f"output_{index}")
        graph.append(cast)
        graph.outputs[index] = cast.outputs[0]
        if not output.is_graph_input():
            output.name, output.shape = f"traced_output_{index}", None
    ports.impose(graph)
    return model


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
