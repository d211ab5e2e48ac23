"""A streaming model gives the probability of speech in each chunk, and the answer is the times of the speech."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageDraw

from onnxport.core.job import Job
from onnxport.core.messages import counted
from onnxport.core.model import Model
from onnxport.core.panels import Gallery, Panel
from onnxport.core.running import Run
from onnxport.errors import OnnxportError
from onnxport.passes.observe import observe
from onnxport.processing import Array, Tensors
from onnxport.processing.voice import FindSpeech
from onnxport.program.answers import answer_of
from onnxport.program.ports import Interface, Output
from onnxport.tasks.drawing import data_url
from onnxport.tasks.graphs import is_float
from onnxport.tasks.parts import Agreement, Comparison, DecodedMeasure, Head, OutputPair, Printer, Recognizer, Task
from onnxport.tasks.results import Result, ResultFile, Summary
from onnxport.tasks.voice_activity.options import VoiceActivityOptions

_HYSTERESIS = 0.15
_MAX_LINES, _MAX_ROWS = 20, 6
_WIDTH, _HEIGHT = 800, 60
_SOUND, _SPEECH, _DIFFERENT = (70, 80, 100), (170, 225, 190), (255, 120, 140)


class SpeechOverlap(DecodedMeasure):
    key = "speech-time"
    title = "overlap of the speech"
    default_threshold = 0.97
    score_column = None

    def compare(self, expected: Array, actual: Array, interface: Interface) -> Agreement:
        """Return the time that both mark as speech, as a share of the time that either marks. That is its weight."""
        both = _shared_seconds(expected, actual)
        either = float(np.diff(expected).sum() + np.diff(actual).sum()) - both
        return Agreement(min(both / either, 1.0) if either else 1.0, weight=either)

    def too_little(self, expected: Sequence[Array], interface: Interface) -> str | None:
        return None if any(map(len, expected)) else "the source finds no speech in any recording"

    def panel(self, comparison: Comparison) -> Panel | None:
        if not comparison.is_decoded or not comparison.source.sample_rate:
            return None
        interface = comparison.interface
        pairs = sorted(comparison.pairs, key=lambda pair: self.compare(pair.expected, pair.actual, interface).value)
        rows = [(pair.sample.name, _timelines(pair, comparison)) for pair in pairs[:_MAX_ROWS]]
        return Panel("Speech", Gallery(rows, [("speech", _SPEECH), ("only on this side", _DIFFERENT)]))


class SpeechProbability(Head[VoiceActivityOptions]):
    takes = "an output with one probability for each chunk"

    def fits(self, port: Output, interface: Interface) -> bool:
        return is_float(port) and all(size in (1, None) for size in port.shape or [])

    def adopt(self, model: Model, port: Output, options: VoiceActivityOptions, job: Job) -> None:
        stream = model.stream.stream if model.stream else None
        assert stream
        assert stream.audio
        if any(not 0 <= outputs[port.name].item() <= 1 for outputs in observe(model, [port.name], job)):
            raise OnnxportError(
                f"--task {TASK.name} takes probabilities, and output {port.key!r} is not between 0 and 1.",
                "End the model with its sigmoid, or give --task tensors.",
            )
        threshold = options.speech_threshold
        stream.postprocess = [
            FindSpeech(
                output=port.key,
                chunk_seconds=stream.audio.hop / stream.audio.sample_rate,
                threshold=threshold,
                end_threshold=round(max(threshold - _HYSTERESIS, min(threshold, 0.01)), 6),
            )
        ]

    def example_outputs(self, outputs: Tensors, interface: Interface) -> Tensors:
        port = self.answer(interface)
        assert port is not None
        return outputs | {port.name: np.full_like(outputs[port.name], 0.995)}


class VoiceActivityRecognizer(Recognizer):
    def recognises(self, interface: Interface) -> bool:
        return any(isinstance(step, FindSpeech) for step in interface.postprocess)


@dataclass(frozen=True, kw_only=True)
class Speech(Result):
    segments: Array
    """[N, 2]: the start and the end of each stretch of speech, in seconds."""

    @classmethod
    def predict(cls, name: str, run: Run, values: Tensors, interface: Interface, port: Output | None) -> Self:
        outputs = run(values)
        return cls(name, outputs, port, segments=answer_of(outputs, interface, values))

    def summary(self) -> Summary:
        entries = [{"start": round(start, 6), "end": round(end, 6)} for start, end in self.segments.tolist()]
        lines = segment_lines([self.segments[:_MAX_LINES]], [], [])
        if len(entries) > _MAX_LINES:
            lines.append(f"... and {counted(len(entries) - _MAX_LINES, 'further segment')}")
        return Summary({"segments": entries}, "\n".join(lines))

    def files(self) -> list[ResultFile]:
        text = json.dumps({"input": self.name, **self.summary().json}, indent=1) + "\n"
        return [ResultFile("segments", ".json", lambda path: path.write_text(text, encoding="utf-8"))]


def segment_lines(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    return [f"speech from {start:.3f} to {end:.3f} s" for start, end in results[0]] or ["no speech"]


def _shared_seconds(first: Array, second: Array) -> float:
    """Return the time that lies in a segment of each. The segments of one list are in order, and do not overlap."""
    if not len(first):
        return 0.0
    so_far = np.cumsum(np.diff(first))
    speech_until = np.column_stack([so_far - np.diff(first).ravel(), so_far])
    return float(np.diff(np.interp(second, first.ravel(), speech_until.ravel())).sum())


def _timelines(pair: OutputPair, comparison: Comparison) -> list[tuple[str, str]]:
    """Draw the recording once for each side, with that side's speech behind it."""
    audio = np.abs(pair.sample.values[comparison.source.key])
    seconds = len(audio) / (comparison.source.sample_rate or 1)
    peaks = np.maximum.reduceat(audio, np.arange(_WIDTH) * len(audio) // _WIDTH) / (audio.max() or 1)
    times = (np.arange(_WIDTH) + 0.5) * seconds / _WIDTH
    sides = {"Source": pair.expected, "Export": pair.actual}
    speaks = {side: np.searchsorted(segments.ravel(), times) % 2 == 1 for side, segments in sides.items()}
    pictures = []
    for side, segments in sides.items():
        image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
        pen = ImageDraw.Draw(image)
        for x, peak in enumerate(peaks):
            if speaks[side][x]:
                pen.line([x, 0, x, _HEIGHT], _SPEECH if all(each[x] for each in speaks.values()) else _DIFFERENT)
            pen.line([x, (1 - peak) * _HEIGHT / 2, x, (1 + peak) * _HEIGHT / 2], _SOUND)
        caption = f"{side}: {np.diff(segments).sum():.2f} s of speech in {seconds:.2f} s"
        pictures.append((caption, data_url(image, "PNG")))
    return pictures


_HEAD = SpeechProbability(SpeechOverlap())
TASK: Task = Task(
    "voice-activity",
    _HEAD,
    VoiceActivityRecognizer(_HEAD),
    Speech,
    printer=Printer(segment_lines, Path(__file__).with_name("answer.c")),
)
