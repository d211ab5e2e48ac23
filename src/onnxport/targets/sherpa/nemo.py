"""NeMo's transducers and CTC models in sherpa-onnx, and their graphs in onnxruntime, driven in the same way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Run, Runner
from onnxport.errors import RunError
from onnxport.formats.onnx import read_onnx
from onnxport.formats.speech import CACHES, NemoDetails, Speech, Streaming, Word
from onnxport.passes.precision.as_written import as_written_runner
from onnxport.passes.tape import OpTape
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.program import ForEach, Input, Interface, Output, Program, State
from onnxport.program.statements import execute, statements_of
from onnxport.runners.ort import ort_runner
from onnxport.targets.sherpa.family import BLANK, HOTWORDS, TOKENS, Constructor, Family, Hypothesis, MinVersion, file_of
from onnxport.targets.sherpa.metadata import confirm_decoder_metadata, confirm_metadata

_NEVER = -10000.0


class NemoFamily(Family):
    why_words_differ = (
        "sherpa-onnx computes other features than NeMo, so a correct bundle can still transcribe a word differently."
    )

    def __init__(self, speech: Speech) -> None:
        self._speech, self.graphs, self.recognizer = speech, speech.graphs, speech.recognizer
        self._frame_seconds = speech.subsampling_factor * speech.front_end["window_stride"]

    def min_version(self) -> MinVersion:
        if self._speech.streaming and self._speech.head == "ctc":
            return MinVersion("2.0.1", "Older ones give a streaming CTC model the wrong features, and report no error.")
        if self._speech.streaming:
            return MinVersion("1.13.5", "Older ones decode a streaming transducer wrongly, and report no error.")
        if self._speech.buffering:
            return MinVersion("2.0.3", "Older ones can give a unified model's stream wrong words, and report no error.")
        return MinVersion("1.12.36", "Older ones look for a large model's weights in the current folder.")

    def write_tokens(self, model: Model, folder: Path) -> None:
        vocabulary = model.details_as(NemoDetails).vocabulary
        lines = [f"{piece} {index}\n" for index, piece in enumerate([*vocabulary.pieces, BLANK])]
        (folder / TOKENS).write_bytes("".join(lines).encode())
        if vocabulary.scores:
            lines = [f"{piece}\t{score:g}\n" for piece, score in zip(vocabulary.pieces, vocabulary.scores, strict=True)]
            (folder / HOTWORDS).write_bytes("".join(lines).encode())

    def constructor(self, precision: Precision) -> Constructor:
        speech = self._speech
        recognizer = "OnlineRecognizer" if speech.is_online else "OfflineRecognizer"
        files = {"model" if graph == "ctc" else graph: file_of(graph, precision) for graph in speech.graphs}
        files["tokens"] = TOKENS
        settings: dict[str, object] = {"feature_dim": speech.features}
        if speech.head == "ctc":
            return Constructor(f"{recognizer}.from_nemo_ctc", files, settings)
        # The online recogniser tells a NeMo model by its decoder, and knows no such model type.
        settings["model_type"] = "" if speech.is_online else "nemo_transducer"
        return Constructor(f"{recognizer}.from_transducer", files, settings)

    def advice(self, model: Model) -> list[str]:
        if self._speech.streaming:
            before, after = self._silence()
            return [
                f"Feed {before:g} s of silence first and {after:g} s last, or words at the ends of a stream are lost."
            ]
        if window := self._speech.buffering:
            return [
                f"It encodes {window.frames * self._frame_seconds:.3g} s again for every "
                f"{window.chunk * self._frame_seconds:.3g} s of a stream, which is {window.frames / window.chunk:.0f} "
                "times the work of an export without --streaming."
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

    def timed_tokens(self, hypothesis: Hypothesis) -> list[Word]:
        """Only a TDT model says how long a token lasts. In the others it gets one frame, as in NeMo."""
        if len(hypothesis.starts) != len(hypothesis.pieces):  # A streaming recogniser hides <unk>, but not its time.
            return []
        before, _ = self._silence()
        durations = hypothesis.durations or [0.0] * len(hypothesis.starts)
        return [
            Word(piece, start - before, start - before + max(duration, self._frame_seconds))
            for piece, start, duration in zip(hypothesis.pieces, hypothesis.starts, durations, strict=True)
        ]

    def _silence(self) -> tuple[float, float]:
        """Seconds to put before and after a stream.

        sherpa-onnx takes the start of the first window for the past, and drops what does not fill the last one.
        """
        steps, hop = self._speech.streaming, self._speech.front_end["window_stride"]
        return (steps.past * hop, (steps.window - steps.past) * hop) if steps else (0, 0)


def feed_between_silence(audio: Array, decode: Callable[[Array], Hypothesis], before: int, after: int) -> str:
    """Decode the audio between `before` and `after` samples of silence, or a streaming model misses its ends."""
    return decode(np.pad(audio, (before, after))).text


def graph_candidates(folder: Path, speech: Speech, precision: Precision, scratch: Path) -> list[Candidate]:
    """Return each written graph in onnxruntime, driven as sherpa-onnx drives it."""

    def candidate(graph: str) -> Candidate:
        path = folder / file_of(graph, precision)
        plain = (
            as_written_runner(lambda: read_onnx(path).model, scratch)
            if precision is Precision.FP16
            else ort_runner(path)
        )
        return Candidate(path.name, _runner(plain, path, graph, speech), precision, graph)

    return [candidate(graph) for graph in speech.graphs]


def _runner(plain: Runner, path: Path, graph: str, speech: Speech) -> Runner:
    is_main = graph == speech.graphs[0]

    @contextmanager
    def open_graph() -> Iterator[Run]:
        with plain.open() as run:
            if is_main:
                confirm_metadata(path, speech)
            elif graph == "decoder":
                confirm_decoder_metadata(path, speech)
            if is_main and speech.streaming:
                yield partial(_run_streaming, speech.streaming, speech.head == "ctc", run)
            else:
                yield partial(_run_joiner, speech, run) if graph == "joiner" else run

    return Runner(plain.runtime, open_graph)


def _run_streaming(sizes: Streaming, is_ctc: bool, run: Run, values: Tensors) -> Tensors:
    """Run the encoder on whole features, window by window, from empty caches."""
    features, lengths = values["audio_signal"], values["length"]
    starts = range(0, max(features.shape[2] - sizes.window, 0) + 1, sizes.shift)
    windows = np.stack([features[:, :, start : start + sizes.window] for start in starts])
    window_lengths = np.stack([np.clip(lengths - start, 0, sizes.window) for start in starts])
    shapes = (sizes.attention_cache, sizes.convolution_cache)
    empty = [*(np.zeros((len(features), *shape), np.float32) for shape in shapes), np.zeros_like(lengths)]
    given: Tensors = {"windows": windows, "window_lengths": window_lengths}
    given.update(zip(CACHES, empty, strict=True))

    name, time = ("logprobs", 1) if is_ctc else ("outputs", 2)
    results = execute(statements_of(_streaming_program(name)), given, lambda network, feeds: run(feeds))
    return {
        name: np.concatenate(results[name], time),
        "encoded_lengths": results["encoded_lengths"].sum(0),
        **{f"{cache}_next": results[f"{cache}_next"] for cache in CACHES},
    }


def _streaming_program(output: str) -> Program:
    """The encoder on each window in turn, with its caches fed back."""
    inputs = [Input(name=name) for name in ("audio_signal", "length", *CACHES)]
    outputs = [Output(name=name) for name in (output, "encoded_lengths", *(f"{cache}_next" for cache in CACHES))]
    loop = ForEach(
        over={"audio_signal": "windows", "length": "window_lengths"},
        body=["encoder"],
        state=[State(input=cache, output=f"{cache}_next") for cache in CACHES],
    )
    return Program(networks={"encoder": Interface(inputs=inputs, outputs=outputs)}, body=[loop])


def _run_joiner(speech: Speech, run: Run, values: Tensors) -> Tensors:
    """Run the joiner, and return the logits in the source's order, each duration read at its own index."""
    logits, places = run(values)["outputs"], logit_columns(speech)
    if logits.shape[-1] != max(places) + 1:
        raise RunError(f"It gives {logits.shape[-1]} logits instead of {max(places) + 1}.")
    if speech.durations and not np.isin(logits[..., speech.vocab_size + 1 :].argmax(-1), speech.durations).all():
        raise RunError("It chooses a duration that the model does not have.")
    return {"outputs": logits[..., places]}


def logit_columns(speech: Speech) -> list[int]:
    """Return where each of the source's logits is in the written joiner's output."""
    tokens = speech.vocab_size + 1
    return [*range(tokens), *(tokens + duration for duration in speech.durations)]


def _place_durations(model: Model, job: Job) -> str | None:
    """Move each duration logit of a TDT model to the index of its duration. The gaps can never win.

    sherpa-onnx skips as many frames as the *index* of the best one, which is wrong unless the durations are 0, 1, 2,
    ...
    """
    speech = model.details.speech if isinstance(model.details, NemoDetails) else None
    if speech is None or speech.durations == list(range(len(speech.durations))):
        return None
    places = logit_columns(speech)
    order = np.full(max(places) + 1, len(places), np.int64)
    order[places] = np.arange(len(places))

    graph = model.graphs["joiner"].graph
    logits, op = graph.outputs[0], OpTape(graph, "durations")
    placed = op.Gather(op.Pad(logits, [0] * 7 + [1], _NEVER), order, axis=3)
    assert logits.shape is not None
    name, logits.name = logits.name, "durations.unplaced"
    placed.name, placed.type, placed.shape = name, logits.type, ir.Shape([*logits.shape[:3], len(order)])
    graph.outputs[0] = placed
    return f"moved the logits of the durations {speech.durations} to those indices"


PLACE_DURATIONS = Pass("durations", _place_durations)
