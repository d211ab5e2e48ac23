"""The words of a recording. It goes through the model piece by piece, without its stretches of steady noise."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from onnxport.core.running import Run, Sample
from onnxport.data.audio import blocks_of, join_texts
from onnxport.data.utterances import syllable_places, utterances
from onnxport.formats.speech import TimedOutputs, Word
from onnxport.processing import Array, Call, Tensors
from onnxport.processing.segmentation import INFER
from onnxport.program import Interface, Output
from onnxport.tasks.parts import Wrapping
from onnxport.tasks.results import Result, ResultFile, Summary
from onnxport.tasks.speech.subtitles import as_srt, as_vtt, cues_of
from onnxport.tasks.speech.words import estimated_words, fitted_to_sound, words_from_tokens


@dataclass(frozen=True, kw_only=True)
class Transcription(Result):
    text: str
    words: list[Word] = field(default_factory=list, repr=False)
    """Each word with its times. Where the runtime has no times, each entry is a whole piece of the recording."""
    cues: list[Word] = field(default_factory=list, repr=False)
    """The subtitles. Where the runtime has no times, those inside a piece are estimates."""

    @classmethod
    def predict(cls, name: str, run: Run, values: Tensors, interface: Interface, port: Output | None) -> Self:
        outputs, source = run(values), interface.inputs[0]
        text = str(outputs[interface.outputs[0].key].item())
        if not text.strip() or not _takes_a_recording(interface):
            return cls(name, text=text)
        audio, rate = values[source.key], source.sample_rate
        assert rate
        tokens = outputs.tokens if isinstance(outputs, TimedOutputs) else ()
        if words := words_from_tokens(text, tokens):
            words = fitted_to_sound(words, audio, rate)
            return cls(name, text=text, words=words, cues=cues_of(text, words))
        places = syllable_places(audio, rate)
        sounding = (places if len(places) > 1 else np.array([0, len(audio)])) / rate
        words = fitted_to_sound([Word(text, sounding[0], sounding[-1])], audio, rate)
        return cls(name, text=text, words=words, cues=cues_of(text, estimated_words(text, sounding)))

    @classmethod
    def of_sample(cls, sample: Sample, predict: Callable[[Sample], Self], interface: Interface) -> Self:
        if not _takes_a_recording(interface):
            return predict(sample)
        (port,) = interface.inputs
        assert port.sample_rate
        texts, words, cues = [], [], []
        for position, audio in utterances(blocks_of(sample, port), port.sample_rate):
            piece = predict(Sample(sample.name, {port.key: audio}))
            texts.append(piece.text)
            words += _later(piece.words, position / port.sample_rate)
            cues += _later(piece.cues, position / port.sample_rate)
        return cls(sample.name, text=join_texts(texts), words=words, cues=cues)

    def summary(self) -> Summary:
        return Summary({"text": self.text, "words": [asdict(word) for word in self.words]}, f'"{self.text}"')

    def files(self) -> list[ResultFile]:
        contents = {".txt": f"{self.text}\n", ".srt": as_srt(self.cues), ".vtt": as_vtt(self.cues)}
        return [
            ResultFile("transcript", suffix, partial(Path.write_text, data=content, encoding="utf-8"))
            for suffix, content in contents.items()
        ]


def _later(words: Sequence[Word], seconds: float) -> list[Word]:
    return [Word(word.text, round(word.start + seconds, 3), round(word.end + seconds, 3)) for word in words]


def _takes_a_recording(interface: Interface) -> bool:
    return [port.kind for port in interface.inputs] == ["audio"]


def in_pieces(interface: Interface) -> Wrapping | None:
    """Return the calls that cut a recording into pieces in a generated program, as `of_sample` does here."""
    if not _takes_a_recording(interface):
        return None
    source, port = interface.inputs[0], interface.outputs[0]
    call = Call(transcribe_in_pieces, (source.key, INFER), (port.key,), {"rate": source.sample_rate})
    return Wrapping(port, [], [call])


def transcribe_in_pieces(audio: Array, infer: Callable[[Array], Array], rate: int) -> Array:
    return np.array(join_texts(str(infer(piece).item()) for _, piece in utterances([audio], rate)))


def transcript_lines(results: list[Array], names: list[str], classes: list[str]) -> list[str]:
    return [str(results[0].item())]
