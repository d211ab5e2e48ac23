"""What a Whisper model's own files say: its sizes, its tokens and its language."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from onnxport.errors import OnnxportError
from onnxport.formats.hub import CONFIG, HubFolder
from onnxport.formats.speech_whisper import FRAMES, SAMPLE_RATE, SpecialTokens, Whisper

Size = Annotated[int, Field(gt=0, le=1 << 20)]
_FRONT_END = {"sampling_rate": SAMPLE_RATE, "hop_length": 160, "n_fft": 400, "chunk_length": 30}
_AGAIN = "Download or save the model again."
_SAVE_PROCESSOR = "Save the model's processor into its folder with save_pretrained(FOLDER)."


class Config(BaseModel):
    """Whisper's sizes, with the defaults of transformers' WhisperConfig."""

    vocab_size: Size = 51865
    num_mel_bins: Size = 80
    d_model: Size = 384
    encoder_layers: Size = 4
    encoder_attention_heads: Size = 6
    encoder_ffn_dim: Size = 1536
    decoder_layers: Size = 4
    decoder_attention_heads: Size = 6
    decoder_ffn_dim: Size = 1536
    max_source_positions: Literal[1500] = 1500
    max_target_positions: Annotated[int, Field(ge=16, le=1 << 20)] = 448
    activation_function: Literal["gelu"] = "gelu"
    tie_word_embeddings: bool = True


@dataclass(frozen=True)
class Settings:
    config: Config
    whisper: Whisper
    spellings: dict[int, bytes]


def read_settings(folder: HubFolder, language: str | None) -> Settings:
    """Read the model's sizes, tokens and task from its folder. `language` is that of --language."""
    config = _config(folder)
    _check_front_end(folder, config)
    try:
        pieces, added = _vocabulary(folder)
        spellings = _spellings(pieces, added)
        ids = pieces | added
        generation = folder.settings("generation_config.json")
        special = _special_tokens(ids)
        multilingual = generation.get("is_multilingual", config.vocab_size >= Config().vocab_size)
        between = {text[2:-2]: token for text, token in ids.items() if special.start < token < special.translate}
        languages = between if multilingual else {}
        forced = dict(generation.get("forced_decoder_ids") or [])
        saved = generation.get("language") or next((code for code in languages if languages[code] == forced.get(1)), "")
        translates = (
            generation.get("task") == "translate" if generation.get("task") else forced.get(2) == special.translate
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise OnnxportError(f"{folder.name} does not have Whisper's tokenizer: {cause}.", _SAVE_PROCESSOR) from None
    if max(*spellings, special.no_timestamps) >= config.vocab_size:
        raise OnnxportError(f"The tokenizer of {folder.name} has more tokens than the model.", _SAVE_PROCESSOR)
    whisper = Whisper(
        features=config.num_mel_bins,
        layers=config.decoder_layers,
        width=config.d_model,
        context=config.max_target_positions,
        vocab_size=config.vocab_size,
        special=special,
        languages=languages,
        language=_language(language, str(saved), languages, folder),
        task="translate" if translates and languages else "transcribe",
    )
    return Settings(config, whisper, spellings)


def _config(folder: HubFolder) -> Config:
    if heads := [name for name in map(str, folder.config.get("architectures") or []) if "Classification" in name]:
        raise OnnxportError(f"{folder.name} is a {heads[0]}.", "onnxport exports Whisper's speech recognisers.")
    try:
        config = Config.model_validate(folder.config)
    except ValidationError as error:
        problem = error.errors()[0]
        raise OnnxportError(
            f"{folder.name} has {problem['loc'][0]} = {str(problem['input'])[:80]} in its {CONFIG}. {problem['msg']}.",
            f"onnxport exports Whisper's own architecture, which takes {FRAMES // 100} s. Any size will do.",
        ) from None
    if config.d_model % config.encoder_attention_heads or config.d_model % config.decoder_attention_heads:
        raise OnnxportError(f"In the {CONFIG} of {folder.name}, the attention heads do not divide d_model.", _AGAIN)
    return config


def _check_front_end(folder: HubFolder, config: Config) -> None:
    if not (own := folder.feature_extractor()):
        raise OnnxportError(f"{folder.name} has no preprocessor_config.json.", _SAVE_PROCESSOR)
    if (mels := own.get("feature_size", 80)) != config.num_mel_bins:
        raise OnnxportError(
            f"The processor of {folder.name} makes {mels} mel bands, and the model takes {config.num_mel_bins}.",
            _SAVE_PROCESSOR,
        )
    for key, fixed in _FRONT_END.items():
        if own.get(key, fixed) != fixed:
            raise OnnxportError(
                f"The processor of {folder.name} has {key} = {own[key]}, and Whisper's runtimes always use {fixed}.",
                "Fine-tune the model with Whisper's own setting.",
            )


def _vocabulary(folder: HubFolder) -> tuple[dict[str, int], dict[str, int]]:
    """The pieces of the byte-pair encoding, and the tokens that were added to them."""
    if tokenizer := folder.settings("tokenizer.json"):
        return dict(tokenizer["model"]["vocab"]), {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    if not (pieces := folder.settings("vocab.json")):
        raise OnnxportError(f"{folder.name} has neither tokenizer.json nor vocab.json.", _SAVE_PROCESSOR)
    return pieces, folder.settings("added_tokens.json")


def _spellings(pieces: dict[str, int], added: dict[str, int]) -> dict[int, bytes]:
    """Return the bytes of each token that is text.

    GPT-2 writes each byte as a letter: the printable ones as themselves, and the others from U+0100 on.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}
    return {
        int(token): bytes(byte_of[letter] for letter in text) if set(text) <= byte_of.keys() else text.encode()
        for text, token in (pieces | added).items()
        if text and not re.fullmatch(r"<\|.+\|>", text)
    }


def _special_tokens(ids: dict[str, Any]) -> SpecialTokens:
    return SpecialTokens(
        start=ids["<|startoftranscript|>"],
        end=ids["<|endoftext|>"],
        space=ids["\u0120"],
        translate=ids["<|translate|>"],
        transcribe=ids["<|transcribe|>"],
        no_speech=ids.get("<|nocaptions|>") or ids["<|nospeech|>"],
        no_timestamps=ids["<|notimestamps|>"],
    )


def _language(wanted: str | None, saved: str, languages: dict[str, int], folder: HubFolder) -> str:
    """Return the code of the language to decode, or "" to detect it. `wanted` is that of --language.

    `saved` is the one that a fine-tuned model was saved with: a code, its token, or its English name.
    """
    if not languages:
        if wanted not in (None, "en", "auto"):
            raise OnnxportError(f"--language {wanted}: {folder.name} knows only English.", "Leave it out.")
        return "en"
    code = wanted or _code_of(saved.lower().strip("<|>"))
    if code not in ("", "auto", *languages):
        cause = (
            f"--language {wanted}: {folder.name} has no such code" if wanted else f"{folder.name} was saved for {saved}"
        )
        raise OnnxportError(f"{cause}.", f"Give --language auto, or one of: {', '.join(sorted(languages))}")
    return "" if code == "auto" else code


def _code_of(language: str) -> str:
    if len(language) <= 3 and language != "lao":
        return language
    try:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE
    except ImportError:
        return language
    return str(TO_LANGUAGE_CODE.get(language, language))
