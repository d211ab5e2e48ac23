"""Opening a model in its library: from safetensors, without code of its own, and without the network."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from onnxport.core.messages import some_of
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.sources.hub.kinds import needs_own_code
from onnxport.sources.pytorch.export import quiet
from onnxport.sources.torchvision_ops import prepare_torchvision

LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}
# A config may name an attention kernel on the Hub, which is code too.
PLAIN_MODEL = {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": "eager"}


@contextmanager
def reading(folder: HubFolder, library: str) -> Iterator[None]:
    """The libraries raise every kind of error on a folder that they cannot read."""
    try:
        with quiet():
            prepare_torchvision()
            yield
    except (OnnxportError, MemoryError):
        raise
    except Exception as error:
        files = ("config.json", "preprocessor_config.json", "tokenizer_config.json")
        if any("auto_map" in folder.settings(file) for file in files):
            raise needs_own_code(folder) from None
        cause = " ".join(str(error).split())[:300]
        raise OnnxportError(
            f"{library} cannot read {folder.name}: {type(error).__name__}: {cause}",
            f"Check that all its files are there and whole. A new architecture may need a newer {library}.",
        ) from None


def open_model(folder: HubFolder, auto_class: str, *, optional: str | None = None) -> tuple[Any, bool]:
    """The model, and whether it has the weights of its `optional` part."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder.path, **LOCAL_ONLY)
    folder.weights()
    model, report = getattr(transformers, auto_class).from_pretrained(
        folder.path, config=config, output_loading_info=True, **LOCAL_ONLY, **PLAIN_MODEL
    )
    missing = sorted(report["missing_keys"])
    # transformers fills them with random numbers, and both sides of a comparison would have those.
    if needed := [name for name in missing if not (optional and optional in name)]:
        raise OnnxportError(
            f"{folder.name} has no weights for {some_of(needed)}, which {type(model).__name__} needs.",
            "Check that its config.json and its weights belong together.",
        )
    return model.eval(), not missing


def require_file(folder: HubFolder, names: tuple[str, ...], what: str) -> None:
    if not any((folder.path / name).exists() for name in names):
        raise OnnxportError(
            f"{folder.name} has no {names[0]}, which says how the model takes its input.",
            f"Save the {what} into the model's folder with save_pretrained(FOLDER).",
        )
