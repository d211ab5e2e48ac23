"""Models for text: transformers' classifiers, and sentence-transformers' encoders with their pooling in the graph."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxport.core.job import Job
from onnxport.data.text import TextReader
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.processing import Array
from onnxport.processing.text import TOKENIZER, Tokenize, TokenPart
from onnxport.program.ports import Input
from onnxport.sources.hub.kinds import sentence_modules
from onnxport.sources.hub.network import (
    LOCAL_ONLY,
    PLAIN_MODEL,
    Network,
    TorchTensors,
    class_names,
    given_shape,
    logits,
    open_model,
    require_file,
)
from onnxport.sources.hub.options import HubOptions

_PARTS: dict[str, TokenPart] = {"input_ids": "ids", "attention_mask": "mask", "token_type_ids": "types"}
_FILES = (TOKENIZER, "vocab.txt", "vocab.json", "spiece.model", "spm.model", "sentencepiece.bpe.model")
_STATIC_TOKENS = 128


def classifier(folder: HubFolder, options: HubOptions, job: Job) -> Network:
    """Open one of transformers' text classifiers."""
    from transformers import AutoTokenizer

    require_file(folder, _FILES, "tokeniser")
    tokenizer = AutoTokenizer.from_pretrained(folder.path, **LOCAL_ONLY)
    model, _ = open_model(folder, "AutoModelForSequenceClassification")
    if model.config.num_labels < 2:
        raise OnnxportError(
            f"{folder.name} gives one score, as a model for pairs of texts does, and onnxport takes single texts.",
            "Load it in a function that returns (module, example_inputs), and export file.py:function.",
        )
    max_tokens = min(tokenizer.model_max_length, _positions(model) or tokenizer.model_max_length)
    shape = _fixed_shape(folder, options, job, max_tokens)

    def prepare(texts: Array) -> TorchTensors:
        padding, length = ("max_length", shape[1]) if shape else (True, max_tokens)
        return dict(tokenizer(texts.tolist(), padding=padding, truncation=True, max_length=length, return_tensors="pt"))

    network = _network(model, logits, prepare, tokenizer, "", max_tokens, shape, job)
    network.classes = class_names(model.config)
    return network


def encoder(folder: HubFolder, options: HubOptions, job: Job) -> Network:
    """Open a text model in sentence-transformers, with its pooling as a part of the graph."""
    from sentence_transformers import SentenceTransformer

    require_file(folder, _FILES, "tokeniser")
    modules = sentence_modules(folder)
    if not modules:
        job.warn(
            "The model's files name no pooling, so the mean of its tokens is taken, as sentence-transformers does."
        )
    open_model(folder, "AutoModel", optional="pooler.")  # sentence-transformers does not say which weights it missed.
    for path, has_weights in modules:
        if has_weights:
            folder.weights(path)
    model = SentenceTransformer(str(folder.path), device="cpu", model_kwargs=dict(PLAIN_MODEL), **LOCAL_ONLY).eval()
    prefix = model.prompts.get(model.default_prompt_name) or ""
    max_tokens = min(model.max_seq_length, _positions(model[0].auto_model) or model.max_seq_length)
    shape = _fixed_shape(folder, options, job, max_tokens)
    model.max_seq_length = shape[1] if shape else max_tokens
    padding = {"processing_kwargs": {"text": {"padding": "max_length"}}} if shape else {}
    # Besides the tensors, its modules are told such things as the length of the prompt.
    settings = {name: value for name, value in model.preprocess(["a"], prefix).items() if name not in _PARTS}

    def embedding(model: Any, inputs: TorchTensors) -> TorchTensors:
        return {"embedding": model({**settings, **inputs})["sentence_embedding"][:, : model.truncate_dim]}

    def prepare(texts: Array) -> TorchTensors:
        return {
            name: each for name, each in model.preprocess(texts.tolist(), prefix, **padding).items() if name in _PARTS
        }

    network = _network(model, embedding, prepare, model.tokenizer, prefix, max_tokens, shape, job)
    network.predict = lambda texts: {
        "embedding": model.encode(texts.tolist(), convert_to_tensor=True, show_progress_bar=False)
    }
    return network


def _positions(model: Any) -> int | None:
    """Return how many tokens the model has positions for, or None if there is no limit.

    RoBERTa and its kin count positions from after the padding's.
    """
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    count = getattr(model.config, "max_position_embeddings", None)
    if not count or count < 0:
        return None
    padding = getattr(table, "padding_idx", None)
    return int(count if padding is None else count - padding - 1)


def _fixed_shape(folder: HubFolder, options: HubOptions, job: Job, max_tokens: int) -> list[int] | None:
    """Return the [batch, tokens] that --shape or the target fixes, or None if both stay dynamic."""
    shape = given_shape(folder, options, 2, f"1x{min(max_tokens, _STATIC_TOKENS)}")
    if shape and not 2 < shape[1] <= max_tokens:
        raise OnnxportError(
            f"--shape gives {shape[1]} tokens, and {folder.name} takes 3 to {max_tokens}.", "Change it."
        )
    if not shape and job.constraints.static_shapes:
        shape = [1, min(max_tokens, _STATIC_TOKENS)]
        job.warn(
            f"{job.constraints.target} needs one size, so each text is cut or padded to {shape[1]} tokens. See --shape."
        )
    return shape


def _network(
    model: Any,
    outputs: Callable[[Any, TorchTensors], TorchTensors],
    prepare: Callable[[Array], TorchTensors],
    tokenizer: Any,
    prefix: str,
    max_tokens: int,
    shape: list[int] | None,
    job: Job,
) -> Network:
    """Describe a model for text. `prefix` is the prompt before each text, and `shape` is that of `_fixed_shape`."""
    length = shape[1] if shape else max_tokens
    _save_tokenizer(tokenizer, length, padded=bool(shape), job=job)
    # With padding, or the library leaves the mask out of the graph.
    texts = ["a b", "a b c d e f"] * (shape[0] if shape else 1)
    found = prepare(np.array(texts[: shape[0]] if shape else texts))
    # A tokeniser may give type ids to a model that has no use for them.
    taken = inspect.signature(next(each for each in model.modules() if hasattr(each, "base_model")).forward).parameters
    examples = {name: found[name] for name in _PARTS if name in found and name in taken}

    def port(port: Input, name: str) -> Input:
        settings = {"part": _PARTS[name], "max_tokens": length, "padded": bool(shape), "prefix": prefix}
        step = Tokenize.model_validate(settings, context=job.scratch)
        return port.model_copy(update={"kind": "text", "source_name": "text", "preprocess": [step]})

    return Network(
        model,
        outputs,
        examples,
        port,
        prepare,
        lambda ports: TextReader(ports, job).generated(),
        dynamic_axes={} if shape else {0: "batch", 1: "tokens"},
        processing_files=[job.scratch / TOKENIZER],
    )


def _save_tokenizer(tokenizer: Any, length: int, *, padded: bool, job: Job) -> None:
    """Save the tokeniser with its truncation and padding, so that the file alone gives the right tokens anywhere."""
    from tokenizers import Tokenizer

    own = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    own.enable_truncation(length, direction=tokenizer.truncation_side)
    own.enable_padding(
        direction=tokenizer.padding_side,
        pad_id=tokenizer.pad_token_id,
        pad_type_id=tokenizer.pad_token_type_id,
        pad_token=tokenizer.pad_token,
        length=length if padded else None,
    )
    own.save(str(job.scratch / TOKENIZER), pretty=False)
