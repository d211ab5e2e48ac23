"""How a module is called: its example inputs, and a wrapper with plain tensors on both sides."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from onnxport.errors import OnnxportError, nearest_names
from onnxport.options.dense import UNNAMED
from onnxport.options.pytorch import TracingOptions
from onnxport.sources.pytorch.failures import error_text
from onnxport.sources.pytorch.modules import as_tensor

_EXAMPLES = "From Python, pass example_inputs. A factory can return (module, example_inputs)."


class FlatCall(torch.nn.Module):  # type: ignore[misc]
    """Takes the tensors among the example inputs, in order, and returns a tuple. Other arguments stay as given."""

    def __init__(self, model: Any, given: Any, options: TracingOptions) -> None:
        super().__init__()
        self.model = model
        self.training = False
        parameters = _parameter_names(model)
        arguments = _from_shapes(model, parameters, options) if given is None else _as_arguments(given, parameters)
        located, self._structure = pytree.tree_flatten_with_path(arguments)
        self._leaves = [as_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf for _, leaf in located]
        self._places = [place for place, leaf in enumerate(self._leaves) if isinstance(leaf, torch.Tensor)]
        if not self._places:
            raise OnnxportError("The example inputs hold no tensor.", "Give a tensor, or a tuple or dict of them.")
        own_names = [_input_name(located[place][0], parameters) for place in self._places]
        self.input_names = chosen_names(own_names, options.input_names, "input")
        if given is not None:
            for name, sizes in options.shape.items():
                place = self._places[index_of_input(name, self.input_names, "--shape")]
                self._leaves[place] = _refitted(self._leaves[place], sizes)
        self.output_names = chosen_names(self._own_output_names(), options.output_names, "output", self.input_names)

    def examples(self) -> tuple[Any, ...]:
        # Copies: a module may write to them, and the exporter takes one tensor given twice for one input.
        return tuple(self._leaves[place].detach().cpu().clone() for place in self._places)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(tensor for _, tensor in self._results(tensors))

    def _results(self, tensors: Sequence[Any]) -> list[tuple[str, Any]]:
        leaves = list(self._leaves)
        for place, tensor in zip(self._places, tensors, strict=True):
            leaves[place] = tensor
        arguments, keywords = pytree.tree_unflatten(leaves, self._structure)
        return list(_named_tensors(self.model(*arguments, **keywords), ""))

    def _own_output_names(self) -> list[str]:
        try:
            with torch.no_grad():
                results = self._results(self.examples())
        except Exception as error:
            shapes = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in self.examples())
            raise OnnxportError(
                f"The module does not run on {shapes}. {error_text(error)}",
                f"Give a --shape that it takes, or inputs of the right type. {_EXAMPLES}",
            ) from None
        if not results:
            raise OnnxportError("The module returns no tensor.", "Return a tensor, or a tuple, list or dict of them.")
        return ["output" if len(results) == 1 and not name else name for name, _ in results]


def chosen_names(own: list[str], given: list[str], what: str, taken: Sequence[str] = ()) -> list[str]:
    """Return distinct names for the inputs or outputs: the `given` ones, or else the model's `own`.

    `what` is "input" or "output", and `taken` holds the names that are in use already.
    """
    if given and len(given) != len(own):
        raise OnnxportError(
            f"--{what}-names has {len(given)} name(s), and the model has {len(own)} {what}(s): {', '.join(own)}.",
            "Give one name each, with commas between.",
        )
    if shared := set(given) & set(taken):
        raise OnnxportError(f"{min(shared)!r} names both an input and an output.", "Give each its own name.")
    names: list[str] = []
    for name in given or own:
        name = f"{what}_{name}" if name[:1].isdigit() and not given else name
        while name in names or name in taken:
            name += f"_{what}"
        names.append(name)
    return names


def index_of_input(name: str, names: list[str], flag: str) -> int:
    """Return the position of the input that the option `flag` names. Raises if there is none."""
    if name in names or (name == UNNAMED and len(names) == 1):
        return names.index(name) if name else 0
    if name == UNNAMED:
        raise OnnxportError(
            f"{flag} needs a name, because the model has {len(names)} inputs: {', '.join(names)}.",
            f"Write it as {flag} {names[0]}=...",
        )
    raise OnnxportError(f"{flag} {name}=...: the model has no such input.", nearest_names(name, names))


def _parameter_names(model: Any) -> list[str]:
    if isinstance(model, torch.jit.ScriptModule) and hasattr(model.forward, "schema"):
        return [argument.name for argument in model.forward.schema.arguments[1:]]
    parameters = inspect.signature(model.forward).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _as_arguments(given: Any, parameters: list[str]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(given, Mapping):
        order = sorted(given, key=lambda name: parameters.index(name) if name in parameters else len(parameters))
        return (), {name: given[name] for name in order}
    return tuple(given) if isinstance(given, tuple | list) else (given,), {}


def _from_shapes(model: Any, parameters: list[str], options: TracingOptions) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Make random arguments for `forward` from --shape."""
    if not options.shape:
        raise OnnxportError("The shape of the module's input is unknown.", f"Give --shape 1x3x224x224. {_EXAMPLES}")
    dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    first = next((part for part in model.modules() if isinstance(part, torch.nn.Conv2d | torch.nn.Linear)), None)
    random = torch.Generator().manual_seed(0)
    tensors = {}
    for name, sizes in options.shape.items():
        if len(sizes) == 2 and isinstance(first, torch.nn.Conv2d) and name == UNNAMED:
            sizes = [1, first.in_channels or 3, *sizes]
        tensors[name] = torch.rand(sizes, generator=random).to(dtype)
    if len(tensors) == 1 and UNNAMED in tensors:
        return (tensors[UNNAMED],), {}
    if options.input_names or not parameters:
        names = options.input_names or list(tensors)
        return tuple(tensors[name] for name in sorted(tensors, key=lambda n: index_of_input(n, names, "--shape"))), {}
    for name in tensors:
        index_of_input(name, parameters, "--shape")
    return _as_arguments(tensors, parameters)


def _refitted(example: Any, sizes: list[int]) -> Any:
    """Repeat or cut the example's values to fill another shape. They may be indices that must stay valid."""
    shape = [*example.shape[:2], *sizes] if len(sizes) == 2 and example.ndim == 4 else sizes
    values = example.detach().cpu().flatten()
    return values[torch.arange(int(np.prod(shape))) % max(1, len(values))].reshape(shape)


def _input_name(path: Sequence[Any], parameters: list[str]) -> str:
    first, *rest = (getattr(entry, "key", getattr(entry, "idx", getattr(entry, "name", ""))) for entry in path[1:])
    if isinstance(first, int) and first < len(parameters):
        first = parameters[first]
    elif isinstance(first, int):
        first = f"input_{first}" if first else "input"
    return "_".join(map(str, (first, *rest)))


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each tensor in a nested result, with a name made of the keys that lead to it."""
    if isinstance(value, torch.Tensor):
        yield name, value
        return
    if isinstance(value, Mapping):
        parts = dict(value)
    elif dataclasses.is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple | list):
        keys = getattr(value, "_fields", range(len(value)) if len(value) != 1 else [""])
        parts = dict(zip(keys, value, strict=True))
    else:
        return
    for key, part in parts.items():
        yield from _named_tensors(part, "_".join(filter(None, (name, str(key)))))
