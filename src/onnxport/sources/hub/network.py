"""What each kind of model gives: the module to export, our processing steps, and its library's own prediction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.processing import Array, DecodingStep, PortStep, Tensors
from onnxport.program.ports import Input
from onnxport.sources.hub.options import HubOptions

TorchTensors = Mapping[str, Any]


@dataclass(frozen=True)
class Decoding:
    """From the model's outputs to the answer."""

    library: Callable[[Tensors, Array], Array]
    """The library's own, from the outputs and the sample."""
    cases: Callable[[], list[tuple[Tensors, Array]]]
    """Outputs and samples on which to compare the two. Real ones seldom have every case."""
    answer_steps: list[DecodingStep] = field(default_factory=list)
    output_steps: list[PortStep] = field(default_factory=list)
    """In their place, where the only output itself becomes the answer."""


@dataclass
class Network:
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
    """In place of those that the reader of its kind of data gives."""
    predict: Callable[[Array], TorchTensors] | None = None
    """The library's way from a sample to the outputs, where it is more than its processor and its model."""
    open_axes: dict[int, str] = field(default_factory=dict)
    output_axes: dict[int, str] = field(default_factory=dict)
    classes: list[str] | None = None
    decoding: Decoding | None = None
    processing_files: list[Path] = field(default_factory=list)


class TaskOutputs(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self._outputs, self.training = network.model, network.outputs, False

    def forward(self, **inputs: Any) -> dict[str, Any]:
        return dict(self._outputs(self.model, inputs))


def logits(model: Any, inputs: TorchTensors) -> TorchTensors:
    return {"logits": model(**inputs).logits}


def class_names(config: Any) -> list[str] | None:
    """transformers makes up LABEL_0 and so on where a model has none."""
    names = [str(config.id2label.get(index, index)) for index in range(config.num_labels)]
    return None if names == [f"LABEL_{index}" for index in range(len(names))] else names


def given_shape(folder: HubFolder, options: HubOptions, rank: int, example: str) -> list[int] | None:
    """--shape, for a model whose inputs all have one. Without a batch, that is 1."""
    shapes = {tuple(sizes) for sizes in options.shape.values()}
    if not shapes:
        return None
    sizes = [*shapes.pop()]
    shape = [1, 3, *sizes] if rank == 4 and len(sizes) == 2 else [1, *sizes] if len(sizes) == rank - 1 else sizes
    if shapes or len(shape) != rank or (rank == 4 and shape[1] != 3):
        raise OnnxportError(f"--shape does not fit the input of {folder.name}.", f"Give one, such as --shape {example}")
    return shape
