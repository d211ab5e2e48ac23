"""The bundle in sherpa-onnx, with greedy decoding."""

from __future__ import annotations

import json
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import sherpa_onnx


class Network:
    def __init__(
        self,
        path: Path,
        inputs: list[str],
        outputs: list[str],
        constructor: str,
        files: dict[str, str],
        settings: dict[str, Any],
        rate: int,
        feed: Callable[..., str],
    ) -> None:
        paths = {key: path.with_name(file) for key, file in files.items()}
        for each in paths.values():
            if not each.is_file():
                raise FileNotFoundError(f"{each} does not exist. Name the folder of the bundle.")
        self.recognizer = attrgetter(constructor)(sherpa_onnx)(**{k: str(v) for k, v in paths.items()}, **settings)
        self.rate, self.feed = rate, feed

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        (audio,) = feeds.values()
        return [np.array(self.feed(audio, self.decode))]

    def decode(self, audio: Any) -> SimpleNamespace:
        stream = self.recognizer.create_stream()
        stream.accept_waveform(self.rate, audio)
        if isinstance(self.recognizer, sherpa_onnx.OfflineRecognizer):
            self.recognizer.decode_stream(stream)
            result = stream.result
        else:
            # With a microphone, keep the stream: give it each block as it comes, and run this loop after each.
            stream.input_finished()
            while self.recognizer.is_ready(stream):
                self.recognizer.decode_stream(stream)
            result = self.recognizer.get_result_all(stream)
        return SimpleNamespace(text=result.text.strip(), tokens=count_tokens(result))

    def close(self) -> None:
        del self.recognizer


def count_tokens(result: Any) -> int:
    """Return the number of tokens in a result.

    A token of Whisper's may be a part of a character, and sherpa-onnx then cannot hand it over as text.
    """
    try:
        return len(result.tokens)
    except UnicodeDecodeError:
        pass
    try:
        whole = str(result)
    except UnicodeDecodeError as error:
        whole = error.object.decode("latin-1")
    return len(json.loads(whole, strict=False)["tokens"])
