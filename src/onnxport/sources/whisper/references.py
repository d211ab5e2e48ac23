"""Whisper in transformers as the reference for the encoder, the decoder, the tokens and whole transcripts."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

import numpy as np

from onnxport.core.job import Job
from onnxport.core.manifest import TRANSCRIPTS
from onnxport.core.messages import log
from onnxport.core.running import Reference, Run, Runner, Sample
from onnxport.data.audio import AudioReader, join_texts, pieces_of
from onnxport.data.utterances import utterances
from onnxport.errors import RunError
from onnxport.formats.hub import HubFolder
from onnxport.formats.speech import AUDIO, TEXT
from onnxport.formats.speech_whisper import CROSS, FRAMES, SAMPLE_RATE, TOKENS_PART, Whisper, WhisperDetails
from onnxport.processing import Array, Tensors
from onnxport.sources.speech import transcript_reference
from onnxport.sources.torchvision_ops import prepare_torchvision

_LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}
_MAX_CLIPS = 4
"""How many of the recordings the graphs' checks use. Transcripts are of all of them, whole."""
_SINGLE_STEPS = 8


class Library:
    """The model in transformers, with its own processor. Each part is loaded when it is first needed.

    Arguments and results are named as the samples' values are.
    """

    def __init__(self, folder: HubFolder, whisper: Whisper) -> None:
        self._folder, self._whisper = folder, whisper
        self._name = f"transformers {version('transformers')}"
        self.versions: dict[str, str] = {}
        """Filled in once it has had a part in the export."""

    def runner(self, function: str, *, last: bool = False) -> Runner:
        """Return a runner for the method `_function`.

        After the `last` one, the library's copy of the weights makes room for the candidates'.
        """

        def run(values: Tensors) -> Tensors:
            with self._working():
                return dict(getattr(self, f"_{function}")(**{str(name): value for name, value in values.items()}))

        @contextmanager
        def open_library() -> Iterator[Run]:
            with self._working():
                _ = self._processor, self._model
            yield run
            if last:
                del self._model
                gc.collect()

        return Runner(self._name, open_library)

    def features(self, audio: Array) -> Array:
        """Return the features of the first 30 s, [1, mels, 3000]."""
        with self._working():
            found = self._processor.feature_extractor(audio, sampling_rate=SAMPLE_RATE, return_tensors="np")
        return np.asarray(found.input_features)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Silence transformers, and turn whatever it raises on files that it cannot use into `RunError`."""
        import torch
        from transformers.utils import logging

        prepare_torchvision()
        level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity(logging.CRITICAL)
        logging.disable_progress_bar()
        try:
            with torch.no_grad():
                yield
        except (RunError, MemoryError):
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise RunError(f"{self._name} cannot run {self._folder.name}: {type(error).__name__}: {cause}") from None
        finally:
            logging.set_verbosity(level)
            if had_bars:
                logging.enable_progress_bar()

    @cached_property
    def _processor(self) -> Any:
        from transformers import WhisperProcessor

        return WhisperProcessor.from_pretrained(self._folder.path, **_LOCAL_ONLY)

    @cached_property
    def _model(self) -> Any:
        import torch
        from transformers import WhisperForConditionalGeneration

        log.info("Loading the model in %s", self._name)
        self.versions |= {name: version(name) for name in ("transformers", "torch")}
        # A config may name an attention kernel on the Hub, which is code too.
        plain = {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": "sdpa"}
        return WhisperForConditionalGeneration.from_pretrained(self._folder.path, **_LOCAL_ONLY, **plain).eval()

    def _encoded(self, mel: Array) -> Any:
        """Run the encoder.

        The encoder takes only as many frames as its table has positions, so it is shown a shorter table.
        """
        import torch

        encoder, positions = self._model.get_encoder(), mel.shape[2] // 2
        whole = encoder.embed_positions
        encoder.embed_positions = torch.nn.Embedding.from_pretrained(whole.weight[:positions])
        encoder.config.max_source_positions = positions
        try:
            return encoder(torch.tensor(mel))
        finally:
            encoder.embed_positions, encoder.config.max_source_positions = whole, whole.num_embeddings

    def _encoder(self, mel: Array) -> Tensors:
        encoded = self._encoded(mel).last_hidden_state
        modules = [layer.encoder_attn for layer in self._model.get_decoder().layers]
        return {
            name: np.stack([getattr(module, projection)(encoded).numpy() for module in modules])
            for name, projection in zip(CROSS, ("k_proj", "v_proj"), strict=True)
        }

    def _decoder(self, mel: Array, tokens: Array, ends: Array) -> Tensors:
        """Run all the tokens at once, with no cache. Returns the logits of the token before each of `ends`."""
        import torch

        found = self._model(encoder_outputs=self._encoded(mel), decoder_input_ids=torch.tensor(tokens), use_cache=False)
        return {"logits": found.logits.numpy()[:, ends - 1]}

    def _tokens(self, tokens: Array) -> Tensors:
        """Return the text of the tokens, and the ids of the special tokens that `generate` uses."""
        text = self._processor.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False)
        settings = self._model.generation_config
        special = [settings.decoder_start_token_id, np.ravel(settings.eos_token_id)[0], settings.no_timestamps_token_id]
        if getattr(settings, "is_multilingual", hasattr(settings, "lang_to_id")):
            by_code = sorted(settings.lang_to_id, key=lambda token: token.strip("<|>"))
            special += [settings.task_to_id["transcribe"], settings.task_to_id["translate"]]
            special += [settings.lang_to_id[token] for token in by_code]
        return {"spelling": np.frombuffer(text.encode(), np.uint8), "special": np.array(special, np.int64)}

    def _transcripts(self, audio: Array) -> Tensors:
        return {TEXT: np.array(join_texts(self._transcribe(piece) for _, piece in utterances([audio], SAMPLE_RATE)))}

    def _transcribe(self, audio: Array) -> str:
        """Decode greedily and without timestamps, whatever the model was saved with."""
        import torch

        whisper = self._whisper
        settings = {"num_beams": 1, "do_sample": False, "return_timestamps": False}
        self._model.generation_config.language = None  # Or None below would mean the saved one.
        prompt = {"language": whisper.language or None, "task": whisper.task} if whisper.languages else {}
        tokens = self._model.generate(torch.tensor(self.features(audio)), **settings, **prompt)
        return str(self._processor.tokenizer.decode(tokens[0], skip_special_tokens=True)).strip()


def references(model: WhisperDetails, library: Library | None, job: Job) -> list[Reference]:
    """Return a reference for each graph, for the tokens and for the transcripts.

    Without `library`, none has a runner.
    """
    whisper = model.whisper
    (port,) = whisper.recognizer.inputs
    recordings = cache(AudioReader([port], job).samples)

    @cache
    def real_features() -> dict[str, Array]:
        openings = (next(pieces_of(clip, port)) for clip in recordings()[:_MAX_CLIPS])
        return {clip.name: library.features(clip.values[AUDIO]) for clip in openings if library}

    def features() -> list[Sample]:
        sizes = {"noise": (1, FRAMES), "a batch of short clips": (2, 300)}
        generated = {name: _noise(whisper, *size) for name, size in sizes.items()}
        return [Sample(name, {"mel": mel}) for name, mel in (real_features() | generated).items()]

    def steps() -> list[Sample]:
        cases = [(name, mel, 0) for name, mel in real_features().items()]
        cases += [("a batch", _noise(whisper, 2, 300), 0), ("every position", _noise(whisper, 1, 200), whisper.context)]
        return [_steps(name, mel, length, model, seed) for seed, (name, mel, length) in enumerate(cases)]

    def tokens() -> list[Sample]:
        """List every token in two orders: a byte that is no character beside one neighbour makes one with another."""
        text = sorted(model.spellings)
        shuffled = np.random.default_rng(0).permutation(text)
        return [Sample("every token", {"tokens": np.array(text)}), Sample("shuffled", {"tokens": shuffled})]

    has_recordings = bool(job.data.samples)
    found = [
        Reference(
            samples,
            library.runner(part, last=part == TOKENS_PART and not has_recordings) if library else None,
            part,
            fixed_outputs=frozenset({"special"}),
        )
        for part, samples in {"encoder": features, "decoder": steps, TOKENS_PART: tokens}.items()
    ]
    transcriber = library.runner(TRANSCRIPTS, last=True) if library else None
    return [*found, transcript_reference(recordings, transcriber, whisper.recognizer, job)]


def _noise(whisper: Whisper, batch: int, frames: int) -> Array:
    """Return random values in the range of Whisper's features."""
    return np.random.default_rng(frames).standard_normal((batch, whisper.features, frames), np.float32) / 2


def _steps(name: str, mel: Array, length: int, model: WhisperDetails, seed: int) -> Sample:
    """Make a sample for the decoder, with random tokens after the prompt.

    Its `ends` say how many tokens the decoder has had after each call: the prompt, and then one at a time. Up to a
    `length`, it gets all but the last of the others at once.
    """
    prompt = [*model.whisper.prompt, model.whisper.special.no_timestamps]
    ends = list(range(len(prompt), len(prompt) + _SINGLE_STEPS + 1))
    if length:
        ends += [length - 1, length]
    tokens = np.random.default_rng(seed).choice(sorted(model.spellings), (len(mel), ends[-1]))
    tokens[:, : len(prompt)] = prompt
    return Sample(name, {"mel": mel, "tokens": tokens, "ends": np.array(ends)})
