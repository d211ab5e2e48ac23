"""The model in transformers, with its own processor. Arguments and results are named as the samples' values are."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np

from onnxport.core.messages import log
from onnxport.core.running import Run, Runner
from onnxport.data.audio import cut_at_pauses, join_texts
from onnxport.errors import RunError
from onnxport.formats.hub import HubFolder
from onnxport.formats.speech import TEXT
from onnxport.formats.speech_whisper import CROSS, SAMPLE_RATE, Whisper
from onnxport.processing import Array, Tensors
from onnxport.sources.torchvision_ops import prepare_torchvision

_LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}


class Library:
    """Loads each part when it is first needed, which takes seconds."""

    def __init__(self, folder: HubFolder, whisper: Whisper) -> None:
        self._folder, self._whisper = folder, whisper
        self._name = f"transformers {version('transformers')}"
        self.versions: dict[str, str] = {}
        """Filled in once it has had a part in the export."""

    def runner(self, function: str, *, last: bool = False) -> Runner:
        """After the `last` one, its copy of the weights makes room for the candidates'."""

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
        """[1, mels, 3000], of the first 30 s."""
        with self._working():
            found = self._processor.feature_extractor(audio, sampling_rate=SAMPLE_RATE, return_tensors="np")
        return np.asarray(found.input_features)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Without its advice to programmers. It raises every kind of error on files that it cannot use."""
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
        """The encoder takes only as many frames as its table has positions, so it is shown a shorter table."""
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
        """All the tokens at once, with no cache."""
        import torch

        found = self._model(encoder_outputs=self._encoded(mel), decoder_input_ids=torch.tensor(tokens), use_cache=False)
        return {"logits": found.logits.numpy()[:, ends - 1]}

    def _tokens(self, tokens: Array) -> Tensors:
        """The ids are those that `generate` uses."""
        text = self._processor.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False)
        settings = self._model.generation_config
        special = [settings.decoder_start_token_id, np.ravel(settings.eos_token_id)[0], settings.no_timestamps_token_id]
        if getattr(settings, "is_multilingual", hasattr(settings, "lang_to_id")):
            by_code = sorted(settings.lang_to_id, key=lambda token: token.strip("<|>"))
            special += [settings.task_to_id["transcribe"], settings.task_to_id["translate"]]
            special += [settings.lang_to_id[token] for token in by_code]
        return {"spelling": np.frombuffer(text.encode(), np.uint8), "special": np.array(special, np.int64)}

    def _transcripts(self, audio: Array) -> Tensors:
        return {TEXT: np.array(join_texts(map(self._heard, cut_at_pauses([audio], SAMPLE_RATE))))}

    def _heard(self, audio: Array) -> str:
        """Greedy, and without timestamps, whatever the model was saved with."""
        import torch

        whisper, settings = self._whisper, {"num_beams": 1, "do_sample": False, "return_timestamps": False}
        self._model.generation_config.language = None  # Or None below would mean the saved one.
        prompt = {"language": whisper.language or None, "task": whisper.task} if whisper.languages else {}
        tokens = self._model.generate(torch.tensor(self.features(audio)), **settings, **prompt)
        return str(self._processor.tokenizer.decode(tokens[0], skip_special_tokens=True)).strip()
