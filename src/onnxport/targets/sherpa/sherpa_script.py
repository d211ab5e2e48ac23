"""Runs in a worker: greedy decoding in sherpa-onnx."""

import json
import os
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import sherpa_onnx

_loaded = SimpleNamespace()


def load(constructor: str, arguments: dict[str, Any], has_weight_files: bool) -> None:
    settings = ["session.intra_op.allow_spinning=0"]  # Spinning threads take the time of the others on a busy machine.
    if has_weight_files:  # onnxruntime then computes from the mapped files, and loads several times as fast.
        settings.append("session.disable_prepacking=1")
    Path("cpu.config").write_text("".join(f"SessionConfig.{setting}\n" for setting in settings))
    arguments = arguments | {"provider": "cpu:cpu.config"}
    _loaded.recognizer = attrgetter(constructor)(sherpa_onnx)(**arguments, num_threads=min(os.cpu_count() or 1, 4))


def transcribe(audio: Any, rate: int) -> dict[str, Any]:
    recognizer = _loaded.recognizer
    stream = recognizer.create_stream()
    stream.accept_waveform(rate, audio)
    if isinstance(recognizer, sherpa_onnx.OfflineRecognizer):
        recognizer.decode_stream(stream)
        return _hypothesis(stream.result)
    stream.input_finished()
    while recognizer.is_ready(stream):
        recognizer.decode_stream(stream)
    return _hypothesis(recognizer.get_result_all(stream))


def _hypothesis(result: Any) -> dict[str, Any]:
    tokens = _tokens(result)
    hypothesis = {"text": str(result.text).strip(), "tokens": len(tokens)}
    if not result.timestamps:
        return hypothesis
    durations = getattr(result, "durations", [])  # A streaming recogniser has none.
    return hypothesis | {"pieces": tokens, "starts": list(result.timestamps), "durations": list(durations)}


def _tokens(result: Any) -> list[str]:
    """Return the tokens of a result.

    A token of Whisper's may be a part of a character. sherpa-onnx then cannot hand it to Python as text.
    """
    with suppress(UnicodeDecodeError):
        return list(result.tokens)
    try:
        whole = str(result)
    except UnicodeDecodeError as error:
        whole = error.object.decode("latin-1")
    return list(json.loads(whole, strict=False)["tokens"])
