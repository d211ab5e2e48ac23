"""Opening a model in its library, and what each kind of model then gives.

A model is read from safetensors, without code of its own, and with no download.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from onnxport.core.messages import some_of
from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.processing import Array, DecodingStep, PortStep, Tensors
from onnxport.program.ports import Input
from onnxport.sources.hub.kinds import needs_own_code
from onnxport.sources.hub.options import HubOptions
from onnxport.sources.pytorch.export import quiet
from onnxport.sources.torchvision_ops import prepare_torchvision

TorchTensors = Mapping[str, Any]
LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}
# A config may name an attention kernel on the Hub, which is code too.
PLAIN_MODEL = {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": "eager"}


@dataclass(frozen=True)
class Decoding:
    """From the model's outputs to the answer."""

    library: Callable[[Tensors, Array], Array]
    """The library's own decoding. It takes the outputs and the sample."""
    cases: Callable[[], list[tuple[Tensors, Array]]]
    """Outputs and samples on which to compare the two. Real ones seldom have every case."""
    answer_steps: list[DecodingStep] = field(default_factory=list)
    output_steps: list[PortStep] = field(default_factory=list)
    """Used in place of `answer_steps` where the only output itself becomes the answer."""


@dataclass
class Network:
    """A model that is open in its library: the module to export, our processing steps, and the library's own."""

    model: Any
    outputs: Callable[[Any, TorchTensors], TorchTensors]
    """Calls the model on its inputs, and keeps the outputs that the task needs."""
    examples: TorchTensors
    port: Callable[[Input, str], Input]
    """An input of the graph with our processing steps. It is also given the library's name for that input."""
    prepare: Callable[[Array], TorchTensors]
    """The library's processor, for one sample."""
    edge_cases: Callable[[list[Input]], list[Sample]]
    """Generated samples on which a wrong processing step shows."""
    samples: Callable[[list[Input]], list[Sample]] | None = None
    """Gives the samples, where the usual reader for its kind of data does not serve."""
    predict: Callable[[Array], TorchTensors] | None = None
    """The library's way from a sample to the outputs, where it is more than its processor and its model."""
    dynamic_axes: dict[int, str] = field(default_factory=dict)
    output_axes: dict[int, str] = field(default_factory=dict)
    classes: list[str] | None = None
    decoding: Decoding | None = None
    processing_files: list[Path] = field(default_factory=list)


class TaskOutputs(torch.nn.Module):  # type: ignore[misc]
    """The module that is exported. It returns only the outputs that the task needs."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model = network.model
        self._outputs = network.outputs
        self.training = False

    def forward(self, **inputs: Any) -> dict[str, Any]:
        return dict(self._outputs(self.model, inputs))


def logits(model: Any, inputs: TorchTensors) -> TorchTensors:
    return {"logits": model(**inputs).logits}


def class_names(config: Any) -> list[str] | None:
    """Return the names of the classes, or None if they are the LABEL_0 and so on that transformers makes up."""
    names = [str(config.id2label.get(index, index)) for index in range(config.num_labels)]
    return None if names == [f"LABEL_{index}" for index in range(len(names))] else names


def given_shape(folder: HubFolder, options: HubOptions, rank: int, example: str) -> list[int] | None:
    """Return --shape with `rank` axes, or None if it was not given. `example` is for the error message.

    All the model's inputs have that one shape. A batch that is left out is 1.
    """
    shapes = {tuple(sizes) for sizes in options.shape.values()}
    if not shapes:
        return None
    shape = list(shapes.pop())
    if rank == 4 and len(shape) == 2:
        shape = [1, 3, *shape]
    elif len(shape) == rank - 1:
        shape = [1, *shape]
    if shapes or len(shape) != rank or (rank == 4 and shape[1] != 3):
        raise OnnxportError(f"--shape does not fit the input of {folder.name}.", f"Give one, such as --shape {example}")
    return shape


@contextmanager
def reading(folder: HubFolder, library: str) -> Iterator[None]:
    """Turn whatever a library raises on a folder that it cannot read into an `OnnxportError`."""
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
    """Load the model with transformers' `auto_class`. Returns it, and whether it has all of its weights.

    Only weights with `optional` in their names may be missing.
    """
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
    """Raise unless the folder has one of the files `names`. `what` is the object that saves them."""
    if not any((folder.path / name).exists() for name in names):
        raise OnnxportError(
            f"{folder.name} has no {names[0]}, which says how the model takes its input.",
            f"Save the {what} into the model's folder with save_pretrained(FOLDER).",
        )
