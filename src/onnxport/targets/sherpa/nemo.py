"""NeMo's transducers and CTC models in sherpa-onnx."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from onnxport.core.model import Model
from onnxport.core.running import Candidate
from onnxport.formats.speech import NemoDetails, Speech
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.targets.sherpa.candidates import graph_candidates
from onnxport.targets.sherpa.family import Constructor, Family, Hypothesis, LeastVersion
from onnxport.targets.sherpa.files import BLANK, HOTWORDS, TOKENS, file_of


class NemoFamily(Family):
    why_words_differ = (
        "sherpa-onnx computes other features than NeMo, so a correct bundle can still transcribe a word differently."
    )

    def __init__(self, speech: Speech) -> None:
        self._speech, self.graphs, self.recognizer = speech, speech.graphs, speech.recognizer

    def least_version(self) -> LeastVersion:
        if self._speech.streaming and self._speech.head == "ctc":
            return LeastVersion(
                "2.0.1", "Older ones give a streaming CTC model the wrong features, and report no error."
            )
        if self._speech.streaming:
            return LeastVersion("1.13.5", "Older ones decode a streaming transducer wrongly, and report no error.")
        return LeastVersion("1.12.36", "Older ones look for a large model's weights in the current folder.")

    def write_tokens(self, model: Model, folder: Path) -> None:
        vocabulary = model.details_as(NemoDetails).vocabulary
        lines = [f"{piece} {index}\n" for index, piece in enumerate([*vocabulary.pieces, BLANK])]
        (folder / TOKENS).write_bytes("".join(lines).encode())
        if vocabulary.scores:
            lines = [f"{piece}\t{score:g}\n" for piece, score in zip(vocabulary.pieces, vocabulary.scores, strict=True)]
            (folder / HOTWORDS).write_bytes("".join(lines).encode())

    def constructor(self, precision: Precision) -> Constructor:
        speech = self._speech
        recognizer = "OnlineRecognizer" if speech.streaming else "OfflineRecognizer"
        files = {"model" if graph == "ctc" else graph: file_of(graph, precision) for graph in speech.graphs}
        files["tokens"] = TOKENS
        settings: dict[str, object] = {"feature_dim": speech.features}
        if speech.head == "ctc":
            return Constructor(f"{recognizer}.from_nemo_ctc", files, settings)
        # The online recogniser tells a NeMo model by its decoder, and knows no such model type.
        settings["model_type"] = "" if speech.streaming else "nemo_transducer"
        return Constructor(f"{recognizer}.from_transducer", files, settings)

    def advice(self, model: Model) -> list[str]:
        if self._speech.streaming:
            before, after = self._silence()
            return [
                f"Feed {before:g} s of silence first and {after:g} s last, or words at the ends of a stream are lost."
            ]
        if model.details_as(NemoDetails).vocabulary.scores and self._speech.head != "ctc":
            return [
                'For hotwords, add hotwords_file, decoding_method="modified_beam_search", modeling_unit="bpe" '
                f'and bpe_vocab="{HOTWORDS}".'
            ]
        return []

    def candidates(self, folder: Path, precision: Precision, scratch: Path) -> list[Candidate]:
        return graph_candidates(folder, self._speech, precision, scratch)

    def feeding(self) -> partial[str]:
        before, after = (round(seconds * self._speech.sample_rate) for seconds in self._silence())
        return partial(feed_between_silence, before=before, after=after)

    def _silence(self) -> tuple[float, float]:
        """Seconds to put before and after a stream.

        sherpa-onnx takes the start of the first window for the past, and drops what does not fill the last one.
        """
        steps, hop = self._speech.streaming, self._speech.front_end["window_stride"]
        return (steps.past * hop, (steps.window - steps.past) * hop) if steps else (0, 0)


def feed_between_silence(audio: Array, decode: Callable[[Array], Hypothesis], before: int, after: int) -> str:
    """A streaming model does not hear the ends of a recording without it."""
    return decode(np.pad(audio, (before, after))).text
