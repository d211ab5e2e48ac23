"""What sherpa-onnx requires of a model, and the metadata by which it decides how to run one."""

import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.onnx_metadata import read_metadata
from onnxport.formats.speech import NemoDetails, Speech, Vocabulary
from onnxport.formats.speech_whisper import Whisper, WhisperDetails
from onnxport.targets.sherpa.family import BLANK, HOTWORDS, TOKENS

SAMPLE_RATE = 16000
_REQUIRED = {"window_stride": 0.01, "log": True, "mag_power": 2.0, "frame_splicing": 1}
_EXPECTED = {
    "window_size": (0.025,), "window": ("hann",), "n_fft": (512, None), "preemph": (0.97,), "lowfreq": (0,),
    "highfreq": (8000, None), "mel_norm": ("slaney",),
}  # fmt: skip
"""Other values give features that are only somewhat different."""
_RETRAIN = "Fine-tune the model with sherpa-onnx's setting, or use another runtime."
_BUFFERED = {"streaming_model_type": "nemo_parakeet_unified_streaming"}
"""sherpa-onnx chooses its recogniser by this key in the decoder, and then wants it in the encoder too."""
_SWITCHES = re.compile(
    r"is_tdt|is_giga_am|streaming_model_type|window_size|chunk_shift|cache_last_\w+|pred_rnn_layers|pred_hidden"
    r"|prompt_dictionary|auto_prompt_id|(left|chunk|right)_(encoder|feature)_frames"
)
"""Keys that sherpa-onnx reads from some kinds of model. In the others they must stay absent."""


def _check_limits(model: Model, job: Job) -> None:
    """Raise for a NeMo model that sherpa-onnx cannot serve.

    Its features and decoding are fixed, and it reports no mismatch.
    """
    if isinstance(model.details, NemoDetails):
        _check_front_end(model.details.speech, job)
        _check_streaming(model.details.speech)
        _check_vocabulary(model.details.vocabulary, job)


def _check_front_end(speech: Speech, job: Job) -> None:
    settings = speech.front_end | {"sample_rate": speech.sample_rate}
    for key, fixed in ({"sample_rate": SAMPLE_RATE} | _REQUIRED).items():
        if not isinstance(settings[key], int | float) or not math.isclose(settings[key], fixed):
            raise OnnxportError(
                f"The model has {key} = {settings[key]}, and sherpa-onnx always uses {fixed}.", _RETRAIN
            )
    if speech.normalize not in ("", "per_feature"):
        raise OnnxportError(
            f"The model has normalize = {speech.normalize[:80]}, and sherpa-onnx knows only per_feature and none.",
            _RETRAIN,
        )
    for key, usual in _EXPECTED.items():
        if settings[key] not in usual:
            job.doubt(
                f"The model has {key} = {settings[key]}, and sherpa-onnx's features are made for {usual[0]}. "
                "That may cost accuracy: measure it on real recordings with --samples and --labels."
            )


def _check_streaming(speech: Speech) -> None:
    if speech.streaming and speech.normalize:
        raise OnnxportError(
            "The model normalises its features over the whole clip, which sherpa-onnx cannot do while streaming.",
            "Leave out --streaming.",
        )
    if speech.buffering and speech.head != "rnnt":
        raise OnnxportError(
            f"sherpa-onnx streams a unified model only with an RNNT head, and this is {speech.head.upper()}.",
            "Leave out --streaming.",
        )
    if speech.streaming and speech.head == "tdt":
        raise OnnxportError(
            "sherpa-onnx cannot decode a TDT model while streaming.",
            "Add --head ctc, or leave out --streaming." if speech.hybrid else "Leave out --streaming.",
        )


def _check_vocabulary(vocabulary: Vocabulary, job: Job) -> None:
    for index, piece in enumerate(vocabulary.pieces):
        # A line with only a number on it stands for the space of a character model.
        if piece == BLANK or (piece != " " and not re.fullmatch(r"[^ \t\n\r\v\f\0\ud800-\udfff]+", piece)):
            raise OnnxportError(
                f"Token {index} is {piece[:80]!r}, and {TOKENS} cannot hold that.",
                f"sherpa-onnx splits its lines at white space, and keeps {BLANK} for the blank.",
            )
    if not vocabulary.scores and any(len(piece) > 1 for piece in vocabulary.pieces):
        job.warn(
            f"The model has no single SentencePiece tokenizer, so there is no {HOTWORDS}. "
            "sherpa-onnx joins the tokens as they are, with a space for each \u2581."
        )


CHECK_LIMITS = Pass("limits", _check_limits)


def metadata(speech: Speech | Whisper, given: dict[str, str]) -> dict[str, str]:
    """Return the keys that follow from the model, with the user's `given` ones. Raises if those contradict it."""
    derived = {key: str(value) for key, value in _derived(speech).items()}
    for key, value in given.items():
        if (key in derived or _SWITCHES.fullmatch(key)) and value != derived.get(key):
            actual = f"which has {key}={derived[key]}" if key in derived else "to which that key does not apply"
            raise OnnxportError(f"--meta {key}={value} contradicts the model, {actual}.", "Leave it out.")
    if isinstance(speech, Whisper):
        return derived | {"comment": "Whisper model, exported by onnxport"} | given
    comment = f"{'Streaming ' if speech.is_online else ''}{speech.head.upper()} model, exported by onnxport"
    return derived | {"comment": comment} | given | {"url": _url(given.get("url", ""), speech)}


def _derived(speech: Speech | Whisper) -> dict[str, object]:
    return _whisper_keys(speech) if isinstance(speech, Whisper) else _nemo_keys(speech)


def _whisper_keys(whisper: Whisper) -> dict[str, object]:
    special = whisper.special
    keys: dict[str, object] = {
        "model_type": "whisper-hf",  # Only its start is read.
        "version": 1,
        "n_mels": whisper.features,
        "n_text_layer": whisper.layers,
        "n_text_ctx": whisper.context,
        "n_text_state": whisper.width,
        "n_vocab": whisper.vocab_size,
        "sot": special.start,
        "eot": special.end,
        "blank_id": special.space,
        **special.model_dump(include={"translate", "transcribe", "no_speech", "no_timestamps"}),
        "is_multilingual": int(bool(whisper.languages)),
        "sot_sequence": ",".join(map(str, whisper.prompt)),
    }
    if whisper.languages:
        keys["all_language_codes"] = ",".join(whisper.languages)
        keys["all_language_tokens"] = ",".join(map(str, whisper.languages.values()))
    return keys


def _nemo_keys(speech: Speech) -> dict[str, object]:
    own_class = "EncDecCTCModelBPE" if speech.head == "ctc" else "EncDecRNNTBPEModel"
    keys: dict[str, object] = {
        "vocab_size": speech.vocab_size,
        "normalize_type": speech.normalize,
        "subsampling_factor": speech.subsampling_factor,
        "model_type": "EncDecHybridRNNTCTCBPEModel" if speech.hybrid else own_class,
        "feat_dim": speech.features,
        "version": 2,
        "model_author": "NeMo",
    }
    if speech.state:
        keys |= {
            "pred_rnn_layers": speech.state[0],
            "pred_hidden": speech.state[1],
            "is_tdt": int(speech.head == "tdt"),
        }
    if steps := speech.streaming:
        keys |= {"window_size": steps.window, "chunk_shift": steps.shift}
        for cache, shape in (("channel", steps.attention_cache), ("time", steps.convolution_cache)):
            keys |= {f"cache_last_{cache}_dim{axis}": size for axis, size in enumerate(shape, 1)}
    if speech.buffering:
        keys |= _BUFFERED
        for part, frames in speech.buffering:
            keys |= {f"{part}_encoder_frames": frames, f"{part}_feature_frames": frames * speech.subsampling_factor}
    return keys


def _url(url: str, speech: Speech) -> str:
    """Return the url with "tdt" in it exactly if the model is TDT.

    sherpa-onnx takes a transducer for TDT if its url holds "tdt". The changes leave it the same address.
    """
    if speech.head == "tdt" and "tdt" not in url:
        return f"{url}#tdt"
    return re.sub(r"(?<=t)d(?=t)", "%64", url) if speech.head == "rnnt" else url


def confirm_metadata(path: Path, speech: Speech | Whisper) -> None:
    """Raise unless the written file has the keys that follow from the model.

    A wrong key leaves the graph's numbers as they are, and sherpa-onnx then decodes nonsense without a word.
    """
    written = read_metadata(path)
    url = {"url": _url(written.get("url", ""), speech)} if isinstance(speech, Speech) else {}
    _confirm(written, _derived(speech) | url)


def confirm_decoder_metadata(path: Path, speech: Speech) -> None:
    """Raise unless the written decoder of a transducer has the keys that it needs."""
    _confirm(read_metadata(path), _BUFFERED if speech.buffering else {})


def _confirm(written: Mapping[str, str], needed: Mapping[str, object]) -> None:
    for key, value in needed.items():
        if written.get(key) != str(value):
            raise RunError(f"Its metadata has {key}={written.get(key)}, and the model needs {key}={value}.")


def set_metadata(given: dict[str, str]) -> Pass:
    """The pass that writes what follows from the model, and the user's own keys."""
    return Pass("metadata", partial(_set, given))


def _set(given: dict[str, str], model: Model, job: Job) -> str | None:
    details = model.details
    speech = details.whisper if isinstance(details, WhisperDetails) else model.details_as(NemoDetails).speech
    keys, url = metadata(speech, given), given.get("url")
    model.onnx.metadata_props.update(keys)
    if isinstance(speech, Speech) and speech.buffering:
        model.graphs["decoder"].metadata_props.update(_BUFFERED)
    if url is not None and url != keys["url"]:
        job.warn(f"The url was written as {keys['url']}, because sherpa-onnx tells TDT from RNNT by a 'tdt' in it.")
    return f"set {', '.join(keys)}"
