"""Runs in a worker: NeMo's answers, and its exporter. Arguments and results are named as the graphs' ports are."""

import tarfile
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import numpy as np
import sentencepiece
import torch
from omegaconf import OmegaConf

from onnxport.sources.torchvision_ops import prepare_torchvision

prepare_torchvision()

from nemo.collections.asr.models import EncDecCTCModel, EncDecRNNTModel  # noqa: E402
from nemo.collections.asr.parts.submodules.jasper import MaskedConv1d, SqueezeExcite  # noqa: E402

Arrays = dict[str, Any]
_CACHES = ("cache_last_channel", "cache_last_time", "cache_last_channel_len")
_loaded = SimpleNamespace()
torch.set_grad_enabled(False)


def load(**arguments: Any) -> None:
    vars(_loaded).update(arguments)
    _loaded.model = _model()


def _model() -> Any:
    """Build the model as a character model, and load its weights.

    NeMo's character models have the same modules as its subword ones, and need no tokenizer files.
    """
    config, labels = dict(_loaded.config), [str(index) for index in range(len(_loaded.pieces))]
    config |= {"labels": labels, "sample_rate": config["preprocessor"].get("sample_rate", 16000)}
    if "joint" in config:
        config["joint"] = config["joint"] | {"vocabulary": labels, "log_softmax": False, "fuse_loss_wer": False}
        config["model_defaults"] = {
            "enc_hidden": _loaded.width,
            "pred_hidden": config["decoder"]["prednet"]["pred_hidden"],
        }
        config["decoding"] = {
            "strategy": "greedy_batch",
            "greedy": {"max_symbols": 10, "use_cuda_graph_decoder": False},
        }
        config["loss"] = {"loss_name": "pytorch"}
        if _loaded.durations:
            config["decoding"] |= {"model_type": "tdt", "durations": _loaded.durations}
            config["loss"] = {"loss_name": "tdt_pytorch", "tdt_pytorch_kwargs": {"durations": _loaded.durations}}
        model = EncDecRNNTModel(OmegaConf.create(config))
    else:
        config["decoder"] = config["decoder"] | {
            "vocabulary": labels,
            "num_classes": len(labels),
            "feat_in": _loaded.width,
        }
        model = EncDecCTCModel(OmegaConf.create(config))
    model.load_state_dict(_weights())
    if _loaded.context:
        model.encoder.set_default_att_context_size(_loaded.context)
    return model.cpu().eval()


def _weights() -> Arrays:
    path, offset = _loaded.checkpoint
    with ExitStack() as files:
        if offset:
            archive = files.enter_context(tarfile.open(path))
            path = archive.extractfile(next(member for member in archive if member.offset_data == offset))
        stored = torch.load(path, map_location="cpu", weights_only=True)
    return {
        f"{module}.{key.removeprefix(prefix)}": tensor
        for module, prefix in _loaded.prefixes.items()
        for key, tensor in stored.items()
        if key.startswith(prefix)
    }


def features(audio: Any) -> Any:
    """Return the features of a recording, [mels, frames]."""
    signal, length = _loaded.model.preprocessor(
        input_signal=torch.tensor(audio)[None], length=torch.tensor([len(audio)])
    )
    return signal[0, :, : int(length)].numpy()


def _has_caches() -> bool:
    """A unified model streams without them, and has three numbers as its context."""
    return len(_loaded.context or []) == 2


def _encode(audio_signal: Any, length: Any) -> tuple[Any, Arrays]:
    module, signal, length = _loaded.model.encoder, torch.tensor(audio_signal), torch.tensor(length)
    if not _has_caches():
        encoded, lengths = module(audio_signal=signal, length=length)
        return encoded, {"encoded_lengths": lengths.long().numpy()}
    steps = module.streaming_cfg
    window = steps.pre_encode_cache_size[1] + steps.chunk_size[1]
    caches, chunks, total = module.get_initial_cache_state(len(signal)), [], 0
    for start in range(0, signal.shape[2] - window + 1, steps.shift_size[1]):
        encoded, lengths, *caches = module.cache_aware_stream_step(
            signal[:, :, start : start + window], (length - start).clamp(0, window), *caches, keep_all_outputs=False
        )
        chunks.append(encoded)
        total += lengths
    batch_first = [cache.transpose(0, 1) if cache.ndim > 1 else cache for cache in caches]
    state = {f"{name}_next": cache.numpy() for name, cache in zip(_CACHES, batch_first, strict=True)}
    return torch.cat(chunks, 2), {"encoded_lengths": np.asarray(total), **state}


def encoder(audio_signal: Any, length: Any) -> Arrays:
    encoded, others = _encode(audio_signal, length)
    return {"outputs": encoded.numpy(), **others}


def ctc(audio_signal: Any, length: Any) -> Arrays:
    encoded, others = _encode(audio_signal, length)
    return {"logprobs": _loaded.model.decoder(encoder_output=encoded).numpy(), **(others if _has_caches() else {})}


def decoder(targets: Any, target_length: Any, h: Any, c: Any) -> Arrays:
    state = [torch.tensor(h), torch.tensor(c)]
    outputs, (h, c) = _loaded.model.decoder.predict(torch.tensor(targets).long(), state, add_sos=False)
    outputs = outputs.transpose(1, 2).numpy()
    return {"outputs": outputs, "prednet_lengths": target_length, "h_next": h.numpy(), "c_next": c.numpy()}


def joiner(encoder_outputs: Any, decoder_outputs: Any) -> Arrays:
    sides = [torch.tensor(side).transpose(1, 2) for side in (encoder_outputs, decoder_outputs)]
    return {"outputs": _loaded.model.joint.joint(*sides).numpy()}


def transcripts(audio: Any) -> Arrays:
    """Decode the whole clip greedily. `transcribe` is not used, as it pads short clips and so changes their text."""
    model = _loaded.model
    result = model(input_signal=torch.tensor(audio)[None], input_signal_length=torch.tensor([len(audio)]))
    if "joint" in _loaded.config:
        hypothesis = model.decoding.rnnt_decoder_predictions_tensor(*result, return_hypotheses=True)[0]
        ids = [int(token) for token in hypothesis.y_sequence]
    else:
        best = torch.unique_consecutive(result[2][0, : int(result[1])]).tolist()
        ids = [token for token in best if token < len(_loaded.pieces)]
    if _loaded.tokenizer is None:
        text = "".join(_loaded.pieces[token] for token in ids).replace("\u2581", " ")
    else:
        text = sentencepiece.SentencePieceProcessor(model_proto=_loaded.tokenizer.tobytes()).decode(ids)
    return {"text": np.array(text.strip())}


def subsampling_factor() -> int:
    frames, mels = 640, _loaded.config["preprocessor"].get("features", 64)
    encoded, _ = _loaded.model.encoder(audio_signal=torch.zeros(1, mels, frames), length=torch.tensor([frames]))
    return round(frames / int(encoded.shape[2]))


def _valid_frames(lengths: Any, max_audio_length: int, device: Any = None) -> Any:
    """Return which frames are not padding, [batch, 1, frames]."""
    return (torch.arange(max_audio_length) < lengths[:, None])[:, None]


def _mask_padding(module: Any, arguments: tuple[Any, Any]) -> tuple[Any, Any]:
    x, lengths = arguments
    return x * _valid_frames(lengths, x.shape[2]), lengths


def _keep_masks(model: Any) -> None:
    """Make the exported graph mask its padding.

    NeMo exports a convolutional encoder without its masks, so that a batch's padding leaks into the clips.

    It also cuts the masks of squeeze-and-excite from a table that ends at two minutes.
    """
    for part in model.modules():
        if isinstance(part, MaskedConv1d) and part.use_mask:
            part.register_forward_pre_hook(_mask_padding)
        elif isinstance(part, SqueezeExcite):
            part.make_pad_mask = _valid_frames


def export(graph: str, path: str) -> None:
    """Export a graph to `path`. That changes the module, so the model is made afresh for the comparison."""
    model = _loaded.model
    if _has_caches():
        model.encoder.export_cache_support = True
    _keep_masks(model)
    module = model if graph == "ctc" else getattr(model, "joint" if graph == "joiner" else graph)
    module.export(path, onnx_opset_version=17)
    del model, module, _loaded.model
    torch.set_grad_enabled(False)
    _loaded.model = _model()
