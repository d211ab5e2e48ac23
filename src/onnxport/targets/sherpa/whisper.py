"""Whisper in sherpa-onnx."""

import base64
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from onnxport.core.model import Model
from onnxport.core.running import Candidate, Run, Runner
from onnxport.data.audio import LONGEST_SECONDS, join_texts, quietest_place
from onnxport.data.utterances import utterances
from onnxport.errors import RunError
from onnxport.formats.onnx_metadata import read_metadata
from onnxport.formats.speech_whisper import CACHES, SAMPLE_RATE, TOKENS_PART, Whisper, WhisperDetails
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.runners.ort import ort_runner
from onnxport.targets.sherpa.family import OLDEST_TRIED, TOKENS, Constructor, Family, Hypothesis, MinVersion, file_of
from onnxport.targets.sherpa.metadata import confirm_metadata

_TOKENS_A_SECOND = 6
"""sherpa-onnx decodes no more than this, and its result does not say that it stopped early."""
_UNCOUNTED = 4
"""Room for special tokens, which it decodes and leaves out of its result."""
_SHORTEST_TO_HALVE = 6
"""Seconds. Nobody fills the tokens in less, so the model is repeating itself."""


class WhisperFamily(Family):
    why_words_differ = (
        "sherpa-onnx computes the features in its own way and suppresses no tokens, "
        "so a correct bundle can still transcribe a word differently."
    )
    graphs = ("encoder", "decoder")

    def __init__(self, whisper: Whisper) -> None:
        self._whisper, self.recognizer = whisper, whisper.recognizer

    def min_version(self) -> MinVersion:
        return OLDEST_TRIED

    def write_tokens(self, model: Model, folder: Path) -> None:
        spellings = model.details_as(WhisperDetails).spellings
        lines = [b"%s %d\n" % (base64.b64encode(text), token) for token, text in sorted(spellings.items())]
        (folder / TOKENS).write_bytes(b"".join(lines))

    def constructor(self, precision: Precision) -> Constructor:
        files = {graph: file_of(graph, precision) for graph in self.graphs} | {"tokens": TOKENS}
        settings: dict[str, object] = {"language": self._whisper.language, "task": self._whisper.task}
        return Constructor("OfflineRecognizer.from_whisper", files, settings)

    def advice(self, model: Model) -> list[str]:
        return [
            f"Feed {LONGEST_SECONDS} s at a time: sherpa-onnx drops what comes after 29.5 s, so cut longer audio at "
            "pauses. Pad shorter audio with silence, as Whisper was trained. Without that it is faster, makes more "
            f"errors, and stops at {_TOKENS_A_SECOND} tokens for each second of audio."
        ]

    def candidates(self, folder: Path, precision: Precision, scratch: Path) -> list[Candidate]:
        encoder, decoder = (folder / file_of(graph, precision) for graph in self.graphs)
        runtime = ort_runner(encoder).runtime

        @contextmanager
        def open_encoder() -> Iterator[Run]:
            with ort_runner(encoder).open() as run:
                confirm_metadata(encoder, self._whisper)
                yield run

        @contextmanager
        def open_decoder() -> Iterator[Run]:
            with ort_runner(encoder).open() as encode, ort_runner(decoder).open() as decode:
                yield partial(self._step_by_step, encode, decode)

        @contextmanager
        def open_tokens() -> Iterator[Run]:
            yield _token_reader(folder / TOKENS, encoder)

        return [
            Candidate(encoder.name, Runner(runtime, open_encoder), precision, "encoder"),
            Candidate(decoder.name, Runner(runtime, open_decoder), precision, "decoder"),
            Candidate(TOKENS, Runner("onnxport's reader", open_tokens), Precision.FP32, TOKENS_PART),
        ]

    def _step_by_step(self, encode: Run, decode: Run, values: Tensors) -> Tensors:
        """Run the decoder from empty caches, on the tokens up to each of `ends`.

        Each call gives its last token's logits.
        """
        whisper, tokens, ends = self._whisper, values["tokens"], values["ends"]
        empty = np.zeros((whisper.layers, len(tokens), whisper.context, whisper.width), np.float32)
        state = encode({"mel": values["mel"]}) | {f"in_{name}": empty for name in CACHES}
        logits = []
        for start, end in zip([0, *ends], ends, strict=False):
            results = decode(state | {"tokens": tokens[:, start:end], "offset": np.array([start], np.int64)})
            state |= {f"in_{name}": results[f"out_{name}"] for name in CACHES}
            logits.append(results["logits"][:, -1])
        return {"logits": np.stack(logits, 1)}

    def feeding(self) -> partial[str]:
        most_tokens = min(_TOKENS_A_SECOND * LONGEST_SECONDS, self._whisper.context // 2) - _UNCOUNTED
        return partial(feed_whisper, most_tokens=most_tokens, shortest_to_halve=_SHORTEST_TO_HALVE * SAMPLE_RATE)


def feed_whisper(audio: Array, decode: Callable[[Array], Hypothesis], most_tokens: int, shortest_to_halve: int) -> str:
    """Decode audio of any length, cut at pauses into pieces that Whisper takes.

    A piece that fills `most_tokens` is halved, unless it has fewer than `shortest_to_halve` samples.
    """

    def all_words(piece: Array) -> str:
        """Where sherpa-onnx runs out of tokens before the speech ends, each half gets as many as the whole did."""
        hypothesis = decode(np.pad(piece, (0, LONGEST_SECONDS * SAMPLE_RATE - len(piece))))
        if hypothesis.tokens < most_tokens or len(piece) < shortest_to_halve:
            return "" if _is_a_sound(hypothesis.text) else hypothesis.text
        cut = quietest_place(piece, SAMPLE_RATE, len(piece) // 3, 2 * len(piece) // 3)
        return join_texts(map(all_words, (piece[:cut], piece[cut:])))

    return join_texts(all_words(piece) for _, piece in utterances([audio], SAMPLE_RATE))


def _is_a_sound(text: str) -> bool:
    """Whether the text is only a label such as [MUSIC]. transformers suppresses those, and sherpa-onnx does not."""
    closing = {"[": "]", "(": ")", "*": "*"}.get(text[:1])
    return closing is not None and text.find(closing, 1) == len(text) - 1


def _token_reader(tokens: Path, encoder: Path) -> Run:
    """Return a function that spells token ids as sherpa-onnx will, from the written tokens and metadata."""
    keys = read_metadata(encoder)
    try:
        lines = [line.split() for line in tokens.read_bytes().splitlines()]
        spellings = {int(token): base64.b64decode(text, validate=True) for text, token in lines}
        prompt = keys["sot_sequence"].split(",")
        special = [prompt[0], keys["eot"], keys["no_timestamps"]]
        if int(keys["is_multilingual"]):
            languages = zip(keys["all_language_codes"].split(","), keys["all_language_tokens"].split(","), strict=True)
            special += [prompt[2], keys["translate"], *(token for _, token in sorted(languages))]
        ids = np.array(special, np.int64)
    except (OSError, ValueError, LookupError) as error:
        raise RunError(f"It or the metadata of {encoder.name} cannot be read: {error}.") from None

    def spell(values: Tensors) -> Tensors:
        text = b"".join(spellings.get(token, b"") for token in values["tokens"].tolist()).decode(errors="replace")
        return {"spelling": np.frombuffer(text.encode(), np.uint8), "special": ids}

    return spell
