"""What is compared: the encoder, the decoder behind it, the tokens, and the transcripts of whole recordings."""

from functools import cache

import numpy as np

from onnxport.core.job import Job
from onnxport.core.manifest import TRANSCRIPTS
from onnxport.core.running import Reference, Sample
from onnxport.data.audio import AudioReader, pieces_of
from onnxport.formats.speech import AUDIO
from onnxport.formats.speech_whisper import FRAMES, TOKENS_PART, Whisper, WhisperDetails
from onnxport.processing import Array
from onnxport.sources.listening import listening_reference
from onnxport.sources.whisper.library import Library

_MOST_CLIPS = 4
"""Of the recordings, for the graphs' checks. Transcripts are of all of them, whole."""
_SINGLE_STEPS = 8


def references(model: WhisperDetails, library: Library | None, job: Job) -> list[Reference]:
    whisper = model.whisper
    (port,) = whisper.recognizer.inputs
    recordings = cache(AudioReader([port], job).samples)

    @cache
    def real_features() -> dict[str, Array]:
        openings = (next(pieces_of(clip, port), None) for clip in recordings()[:_MOST_CLIPS])
        return {clip.name: library.features(clip.values[AUDIO]) for clip in openings if clip and library}

    def features() -> list[Sample]:
        sizes = {"noise": (1, FRAMES), "a batch of short clips": (2, 300)}
        generated = {name: _noise(whisper, *size) for name, size in sizes.items()}
        return [Sample(name, {"mel": mel}) for name, mel in (real_features() | generated).items()]

    def steps() -> list[Sample]:
        cases = [(name, mel, 0) for name, mel in real_features().items()]
        cases += [("a batch", _noise(whisper, 2, 300), 0), ("every position", _noise(whisper, 1, 200), whisper.context)]
        return [_steps(name, mel, length, model, seed) for seed, (name, mel, length) in enumerate(cases)]

    def tokens() -> list[Sample]:
        """In two orders: a byte that is no character beside one neighbour makes one with another."""
        text = sorted(model.spellings)
        shuffled = np.random.default_rng(0).permutation(text)
        return [Sample("every token", {"tokens": np.array(text)}), Sample("shuffled", {"tokens": shuffled})]

    listens = bool(job.data.samples)
    found = [
        Reference(
            samples,
            library.runner(part, last=part == TOKENS_PART and not listens) if library else None,
            part,
            fixed_outputs=frozenset({"special"}),
        )
        for part, samples in {"encoder": features, "decoder": steps, TOKENS_PART: tokens}.items()
    ]
    heard = library.runner(TRANSCRIPTS, last=True) if library else None
    return [*found, listening_reference(recordings, heard, whisper.recognizer, job)]


def _noise(whisper: Whisper, batch: int, frames: int) -> Array:
    """In the range of Whisper's features."""
    return np.random.default_rng(frames).standard_normal((batch, whisper.features, frames), np.float32) / 2


def _steps(name: str, mel: Array, length: int, model: WhisperDetails, seed: int) -> Sample:
    """`ends` says how many tokens the decoder has had after each call: the prompt, and then one at a time.

    Up to a `length`, it gets all but the last of the others at once.
    """
    prompt = [*model.whisper.prompt, model.whisper.special.no_timestamps]
    ends = [*range(len(prompt), len(prompt) + _SINGLE_STEPS + 1), *([length - 1, length] if length else [])]
    tokens = np.random.default_rng(seed).choice(sorted(model.spellings), (len(mel), ends[-1]))
    tokens[:, : len(prompt)] = prompt
    return Sample(name, {"mel": mel, "tokens": tokens, "ends": np.array(ends)})
