"""NeMo models that sherpa-onnx cannot serve. Its features and decoding are fixed, and it reports no mismatch."""

import math
import re

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.formats.speech import NemoDetails, Speech, Vocabulary
from onnxport.targets.sherpa.files import BLANK, HOTWORDS, TOKENS

SAMPLE_RATE = 16000
_REQUIRED = {"window_stride": 0.01, "log": True, "mag_power": 2.0, "frame_splicing": 1}
_EXPECTED = {
    "window_size": (0.025,), "window": ("hann",), "n_fft": (512, None), "preemph": (0.97,), "lowfreq": (0,),
    "highfreq": (8000, None), "mel_norm": ("slaney",),
}  # fmt: skip
"""Other values give features that are only somewhat different."""
_RETRAIN = "Fine-tune the model with sherpa-onnx's setting, or use another runtime."


def _check(model: Model, job: Job) -> None:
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


CHECK_LIMITS = Pass("limits", _check)
