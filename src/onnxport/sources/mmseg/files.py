"""MMSegmentation's checkpoints and config files, as far as they can be read without the library."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import StoredTensor, looks_like_checkpoint, read_checkpoint, state_dict_of
from onnxport.formats.files import head
from onnxport.formats.python_config import Config, read_literal_config
from onnxport.sources.mmseg.testing import read_test_setup

_CONFIG = re.compile(rb"^_base_\s*=|^with read_base\(|^model\s*=\s*(dict\(|\{)[\s\S]*decode_head", re.MULTILINE)
_FOR_TRAINING = ("auxiliary_head.", "decode_head.loss_decode.")


@dataclass(frozen=True)
class Checkpoint:
    """0.x and 1.x keep the same facts under different keys."""

    path: Path
    weights: dict[str, StoredTensor]
    config_text: str | None
    classes: Any
    palette: Any

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        content = read_checkpoint(path)
        meta = section(content, "meta")
        text, dataset = meta.get("cfg", meta.get("config")), section(meta, "dataset_meta")
        return cls(
            path,
            {name: weight for name, weight in state_dict_of(content).items() if not name.startswith(_FOR_TRAINING)},
            text if isinstance(text, str) else None,
            dataset.get("classes", meta.get("CLASSES")),
            dataset.get("palette", meta.get("PALETTE")),
        )

    def config(self) -> Config:
        if not self.config_text:
            raise OnnxportError(f"{self.path} does not hold its config.", "Give the config file with --config.")
        return read_literal_config(self.config_text, self.path)


def section(parent: Any, key: str) -> Mapping[str, Any]:
    found = parent.get(key) if isinstance(parent, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def is_checkpoint(path: Path) -> bool:
    if not looks_like_checkpoint(path):
        return False
    try:
        parts = {name.partition(".")[0] for name in state_dict_of(read_checkpoint(path))}
    except OnnxportError:
        return False  # The PyTorch source says what is wrong with it.
    return {"backbone", "decode_head"} <= parts


def is_config(path: Path) -> bool:
    return path.suffix == ".py" and path.is_file() and bool(_CONFIG.search(head(path, 1 << 20)))


def describe(path: Path) -> dict[str, Any]:
    if is_config(path):
        return {"form": "config, which is run when it is exported", "next_step": "Give its weights with --checkpoint."}
    checkpoint = Checkpoint.read(path)
    facts: dict[str, Any] = {
        "form": "checkpoint",
        "size": path.stat().st_size,
        "parameters": sum(math.prod(weight.shape) for weight in checkpoint.weights.values()),
    }
    if isinstance(checkpoint.classes, list | tuple):
        facts["classes"] = [name for name in checkpoint.classes if isinstance(name, str)]
    with suppress(OnnxportError):
        config = checkpoint.config()
        setup = read_test_setup(config, path)
        return facts | architecture(config) | setup.model_dump(mode="json", exclude_defaults=True)
    return facts | {"next_step": "It holds no config that can be read as data. Give the config file with --config."}


def architecture(config: Config) -> dict[str, str]:
    def names(part: Any) -> str:
        kinds = [each.get("type") for each in (part if isinstance(part, list) else [part]) if isinstance(each, dict)]
        return ", ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)

    model = section(config, "model")
    return {key: names(model[key]) for key in ("backbone", "neck", "decode_head") if model.get(key)}
