"""What kind of model an archive holds, and the part of it that the options choose."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from onnxport.core.job import Job
from onnxport.errors import OnnxportError
from onnxport.formats.speech import Buffering, Speech, Streaming, Vocabulary
from onnxport.sources.nemo.archive import Archive, read_vocabulary
from onnxport.sources.nemo.config import Context, Prednet
from onnxport.sources.nemo.options import NemoOptions
from onnxport.sources.speech import NotUnderstood

_MODEL_CLASSES = (
    *("EncDecRNNTBPEModel", "EncDecRNNTModel", "EncDecHybridRNNTCTCBPEModel", "EncDecHybridRNNTCTCModel"),
    *("EncDecCTCModelBPE", "EncDecCTCModel"),
)
_MODULES = ("preprocessor", "encoder", "decoder", "joint", "ctc_decoder")
_FRONT_END = {
    "window_size": 0.02, "window_stride": 0.01, "window": "hann", "n_fft": None, "preemph": 0.97, "lowfreq": 0,
    "highfreq": None, "log": True, "mag_power": 2.0, "mel_norm": "slaney", "frame_splicing": 1,
}  # fmt: skip
"""NeMo's defaults."""
_MAX_DURATION = 1000
_KINDS = "onnxport exports NeMo's RNNT, TDT, CTC and hybrid speech recognisers."
_Way = tuple[list[int], Streaming | Buffering]
"""An attention context, and the steps that stream with it."""


@dataclass(frozen=True)
class Network:
    archive: Archive
    model_class: str
    config: dict[str, Any]
    """The sections of the chosen head. A CTC head is `decoder`, even in a hybrid."""
    prefixes: dict[str, str]
    """For each module in `config`, how its weights' keys begin."""
    speech: Speech
    vocabulary: Vocabulary
    width: int
    """The number of channels in the encoder's output."""
    look_aheads: dict[int, _Way]
    context: list[int] | None
    """The attention context that was chosen for streaming: left and right, or left, chunk and right."""


def class_of(section: dict[str, Any]) -> str:
    """The short name of one of NeMo's classes, and the whole name of any other."""
    name = str(section.get("_target_"))
    return name.rpartition(".")[2] if name.startswith("nemo.") else name


def read_network(archive: Archive, options: NemoOptions, job: Job) -> Network:
    """Read what kind of model the archive holds, and choose its head and its streaming by the options."""
    try:
        return _read(archive, options, job)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{problem['loc'][0]} is {str(problem['input'])[:80]}"
    except KeyError as error:
        cause = f"it lacks {error.args[0]}"
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        cause = str(error)
    raise OnnxportError(f"{archive.name} is not a speech recogniser that can be read: {cause}.", _KINDS)


def _read(archive: Archive, options: NemoOptions, job: Job) -> Network:
    whole, weights, path = archive.config, archive.weights, archive.name
    model_class = class_of({"_target_": whole["target"]}) if whole.get("target") else ""
    if model_class not in ("", *_MODEL_CLASSES):
        raise OnnxportError(f"{path} holds a model of the class {model_class}.", _KINDS)
    if foreign := [key for key in weights if key.partition(".")[0] not in _MODULES]:
        raise OnnxportError(f"{path} has weights that sherpa-onnx's graphs do not use: {foreign[0]}.", _KINDS)

    # Some transducers carry an `aux_ctc` section and no such head, so the weights decide.
    transducer = any(key.startswith("joint.") for key in weights)
    hybrid = transducer and any(key.startswith("ctc_decoder.") for key in weights)
    head = options.head or ("transducer" if transducer else "ctc")
    if not hybrid and (head == "transducer") != transducer:
        raise OnnxportError(f"{path} has no {head} head.", "Leave out --head.")
    if hybrid and not options.head:
        job.warn("This hybrid model also has a CTC head, which --head ctc exports.")

    names = ["preprocessor", "encoder", "decoder"]
    if head == "transducer":
        names.append("joint")
    config = {name: dict(whole[name]) for name in names}
    prefixes = {name: f"{name}." for name in names}
    if head == "transducer":
        listed, width = config["joint"].get("vocabulary"), weights["joint.enc.weight"].shape[1]
        details = _transducer(archive, config)
    else:
        if hybrid:
            config["decoder"], prefixes["decoder"] = dict(whole["aux_ctc"]["decoder"]), "ctc_decoder."
        listed = config["decoder"].get("vocabulary")
        width = weights[f"{prefixes['decoder']}decoder_layers.0.weight"].shape[1]
        details = {"head": "ctc"}
    if whole.get("adapters"):
        config["adapters"] = dict(whole["adapters"])

    vocabulary = archive.vocabulary or read_vocabulary(archive.tokenizer, listed or whole.get("labels"))
    look_aheads = _look_aheads(config["encoder"])
    context, steps = _choose_streaming(look_aheads, archive, options, job)
    speech = Speech(
        hybrid=hybrid,
        vocab_size=len(vocabulary.pieces),
        subsampling_factor=config["encoder"].get("subsampling_factor", 4),
        streaming=steps if isinstance(steps, Streaming) else None,
        buffering=steps if isinstance(steps, Buffering) else None,
        **_front_end(config["preprocessor"], archive),
        **details,
    )
    return Network(archive, model_class, config, prefixes, speech, vocabulary, width, look_aheads, context)


def _transducer(archive: Archive, config: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `Speech` for a transducer. Raises for one that sherpa-onnx cannot decode."""
    whole, decoder = archive.config, config["decoder"]
    prednet, decoding = dict(decoder["prednet"]), whole.get("decoding") or {}
    state = Prednet.model_validate({key: prednet[key] for key in ("pred_rnn_layers", "pred_hidden")})
    for unserved, problem in (
        (class_of(decoder) != "RNNTDecoder", f"a {class_of(decoder)} as its decoder"),
        (class_of(config["joint"]) != "RNNTJoint", f"a {class_of(config['joint'])} as its joint"),
        (not decoder.get("blank_as_pad", True), "no embedding for the blank (blank_as_pad is off)"),
        (prednet.get("rnn_hidden_size", -1) not in (-1, state.pred_hidden), "a projected LSTM (rnn_hidden_size)"),
        (decoding.get("big_blank_durations"), "several blanks (big_blank_durations)"),
    ):
        if unserved:
            raise OnnxportError(
                f"{archive.name} has {problem}, and sherpa-onnx cannot decode that.",
                "It serves an LSTM prediction network that starts from the blank, with a plain joint.",
            )
    decoder["prednet"], config["joint"]["jointnet"] = prednet, dict(config["joint"]["jointnet"])
    extra = config["joint"].get("num_extra_outputs") or 0
    durations = (decoding.get("durations") or whole["model_defaults"]["tdt_durations"]) if extra else []
    if len(set(durations)) != len(durations) or len(durations) != extra:
        raise ValueError(f"its joint has {extra} extra outputs, and its durations are {durations}")
    if not all(0 <= duration <= _MAX_DURATION for duration in durations):
        raise ValueError(f"its durations are {durations}")
    sizes = (state.pred_rnn_layers, state.pred_hidden)
    return {"head": "tdt" if extra else "rnnt", "durations": list(durations), "state": sizes}


def _front_end(section: dict[str, Any], archive: Archive) -> dict[str, Any]:
    """Return the fields of `Speech` that describe the features."""
    if class_of(section) != "AudioToMelSpectrogramPreprocessor":
        raise OnnxportError(
            f"{archive.name} takes its features from {class_of(section)}.",
            "sherpa-onnx computes mel spectrograms only.",
        )
    rate, normalize = section.get("sample_rate", 16000), section.get("normalize", "per_feature")
    settings = {key: section.get(key, default) for key, default in _FRONT_END.items()}
    for key in ("window_size", "window_stride"):
        settings[key] = float(settings[key] or section[f"n_{key}"] / rate)
    if odd := [key for key, value in settings.items() if not isinstance(value, str | int | float | None)]:
        raise ValueError(f"preprocessor.{odd[0]} is not a plain value")
    return {
        "sample_rate": rate,
        "features": section.get("features", 64),
        "normalize": "" if not normalize or normalize == "NA" else str(normalize),
        "front_end": settings,
    }


def _look_aheads(encoder: dict[str, Any]) -> dict[int, _Way]:
    """Return the attention context and the streaming steps for each look-ahead in milliseconds."""
    try:
        config = Context.parse("encoder", encoder)
    except NotUnderstood:
        return {}
    windows = config.ways_to_buffer().items()
    found: dict[int, _Way] = {ms: ([each.left, each.chunk, each.right], each) for ms, each in windows}
    for context, steps in config.ways_to_stream():
        found.setdefault(steps.look_ahead_ms, (context, steps))
    return found


def _choose_streaming(
    look_aheads: dict[int, _Way], archive: Archive, options: NemoOptions, job: Job
) -> _Way | tuple[None, None]:
    wanted = options.look_ahead
    choices = " or ".join(", ".join(map(str, sorted(look_aheads))).rsplit(", ", 1))
    if not options.streaming:
        if wanted is not None:
            raise OnnxportError("--look-ahead has no effect without --streaming.", "Add --streaming, or leave it out.")
        if look_aheads:
            job.warn(f"This model can stream, with a look-ahead of {choices} ms. --streaming exports it for that.")
        return None, None
    if not look_aheads:
        raise OnnxportError(
            f"{archive.name} cannot stream: that takes causal convolutions and a limited attention context, "
            "or a model that was trained on chunks with a right context, as parakeet-unified was.",
            "Leave out --streaming.",
        )
    if wanted is not None and wanted not in look_aheads:
        raise OnnxportError(f"{archive.name} was not trained with a look-ahead of {wanted} ms.", f"Give {choices}.")
    return look_aheads[next(iter(look_aheads)) if wanted is None else wanted]
