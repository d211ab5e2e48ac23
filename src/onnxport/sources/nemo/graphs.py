"""The graphs of a network: built here, or by NeMo's exporter where the builder does not understand something."""

import onnx_ir as ir
from onnx_ir import DataType

from onnxport.core.job import Job
from onnxport.core.messages import install_extra
from onnxport.errors import OnnxportError
from onnxport.formats.onnx import read_onnx
from onnxport.formats.speech import CACHES, Speech
from onnxport.sources.graph import Layers, NotUnderstood, Port, Signature
from onnxport.sources.nemo import heads
from onnxport.sources.nemo.config import CtcConfig, DecoderConfig, EncoderConfig, JointConfig, Jointnet, Prednet
from onnxport.sources.nemo.conformer import Conformer
from onnxport.sources.nemo.framework import Nemo, refuse_unsupported
from onnxport.sources.nemo.network import Network, class_of

_MODULES = {"encoder": ["encoder"], "decoder": ["decoder"], "joiner": ["joint"], "ctc": ["encoder", "decoder"]}
_CLASSES = ("ConformerEncoder", "RNNTDecoder", "RNNTJoint", "ConvASRDecoder")
_FLOAT, _LONG, _INT = DataType.FLOAT, DataType.INT64, DataType.INT32


def build_graphs(network: Network, nemo: Nemo | None, job: Job) -> tuple[dict[str, ir.Model], Speech]:
    refuse_unsupported(network)
    graphs, speech = {}, network.speech
    for name in speech.graphs:
        try:
            graphs[name] = build_graph(name, network)
        except NotUnderstood as error:
            if nemo is None:
                raise OnnxportError(
                    f"{network.archive.path} uses {error}, which only NeMo's own exporter handles.",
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
    """Raises `NotUnderstood` unless every option and every weight of its modules is accounted for."""
    config, speech = network.config, network.speech
    for module in _MODULES[name]:
        if class_of(config[module]) not in _CLASSES:
            raise NotUnderstood(f"{module}._target_ = {config[module].get('_target_')}")
    prefixes = tuple(network.prefixes[module] for module in _MODULES[name])
    weights = {key: tensor for key, tensor in network.archive.weights.items() if key.startswith(prefixes)}
    layers = Layers(name, signature(name, network), weights, str(network.archive.path))

    if name == "decoder":
        DecoderConfig.parse("decoder", config["decoder"])
        prednet = Prednet.parse("decoder.prednet", config["decoder"]["prednet"])
        return layers.finish(*heads.prediction_network(layers, prednet, speech.vocab_size))
    if name == "joiner":
        assert speech.state
        JointConfig.parse("joint", config["joint"])
        jointnet = Jointnet.parse("joint.jointnet", config["joint"]["jointnet"])
        return layers.finish(heads.joint(layers, jointnet, network.width, speech.state[1], _classes(speech)))

    options = EncoderConfig.parse("encoder", config["encoder"])
    encoder = Conformer(layers, options, network.context or options.att_context_size[0], speech.streaming)
    if (options.feat_in, encoder.output_width) != (speech.features, network.width):
        raise OnnxportError(
            f"In {network.archive.path}, the encoder turns {options.feat_in} features into {encoder.output_width}, "
            f"but it is fed {speech.features} and its head takes {network.width}.",
            "Save the model again with NeMo.",
        )
    if name == "encoder":
        encoded = layers.op.Transpose(encoder.encoded, perm=[0, 2, 1])  # [B, D, T]
        return layers.finish(encoded, encoder.lengths, *encoder.caches)
    CtcConfig.parse("decoder", config["decoder"])
    scores = heads.ctc_layer(layers, encoder.encoded, network.prefixes["decoder"], network.width, _classes(speech))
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
    """The weights stay in the files that torch scattered, until the target gathers them."""
    model, ports = read_onnx(nemo.export(name)).model, signature(name, network)
    graph = model.graph
    if [value.name for value in graph.inputs] == ["audio_signal"]:
        graph.inputs.append(ir.val("length"))  # torch drops an input that nothing reads, and sherpa-onnx feeds it.
    if (len(graph.inputs), len(graph.outputs)) != (len(ports.inputs), len(ports.outputs)):
        raise OnnxportError(
            f"NeMo exports the {name} of {network.archive.path} with the inputs {[v.name for v in graph.inputs]}.",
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
