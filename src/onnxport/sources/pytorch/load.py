"""Loading each form of a PyTorch model."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.running import Runner
from onnxport.core.source import ImportedModel
from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import read_checkpoint, state_dict_of
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.sources.dense import apply_image_options, load_traced
from onnxport.sources.factory import call_factory, factory_parts, forget_factory
from onnxport.sources.pytorch.call import FlatCall, chosen_names
from onnxport.sources.pytorch.dynamic_dimensions import SizeChecks, export_checked, state_ranges
from onnxport.sources.pytorch.export import export_program, quiet
from onnxport.sources.pytorch.modules import VERSIONS, load_weights, private_copy, torch_runner
from onnxport.sources.pytorch.options import PytorchOptions
from onnxport.sources.pytorch.program import read_program


def load(given: Any, options: PytorchOptions, job: Job) -> ImportedModel:
    """Export a module, a factory's result or an exported program, with PyTorch as its reference."""
    network, examples, files = _open(given)
    if isinstance(network, torch.export.ExportedProgram):
        return _load_program(network, files, options, job)
    module = private_copy(network)
    if options.checkpoint:
        weights = state_dict_of(read_checkpoint(options.checkpoint))
        load_weights(module, weights, options.checkpoint, "Build the module with the settings it was trained with.")
        files.append(options.checkpoint)
    elif files and module.state_dict():
        job.warn("There is no --checkpoint, so the weights are those that the factory gave the module.")
    call = FlatCall(module, examples if options.example_inputs is None else options.example_inputs, options)
    reference = torch_runner(call, call.input_names, call.output_names)
    model, size_checks = export_checked(call, reference, options, job)
    shapes = [list(example.shape) for example in call.examples()]
    return size_checks.added_to(_imported_model(model, reference, shapes, files, options, job), call.input_names)


def describe(given: Any) -> dict[str, Any]:
    network, _, _ = _open(given)
    parameters = sum(weight.numel() for weight in network.parameters() if not torch.nn.parameter.is_lazy(weight))
    if isinstance(network, torch.export.ExportedProgram):
        operators = Counter(str(node.target) for node in network.graph.nodes if node.op == "call_function")
        inputs = [
            {"name": name, "dtype": str(value.dtype).removeprefix("torch."), "shape": list(map(_size, value.shape))}
            for name, value in _user_inputs(network).items()
            if isinstance(value, torch.Tensor)
        ]
        found = {"inputs": inputs, "operators": dict(operators.most_common())}
        return {"form": "exported program", "parameters": parameters, **found}
    layers = Counter(type(part).__name__ for part in network.modules() if not list(part.children()))
    return {"form": type(network).__name__, "parameters": parameters, "operators": dict(layers.most_common())}


def knows_its_inputs(given: Any) -> bool:
    """Whether the model comes with its input shapes, so that it needs no --shape."""
    network, example, _ = _open(given)
    return isinstance(network, torch.export.ExportedProgram) or example is not None


def _size(size: Any) -> int | str:
    return size if isinstance(size, int) else str(size)


def _open(given: Any) -> tuple[Any, Any, list[Path]]:
    """The module or program, the example inputs that came with it, and the files that it was read from."""
    if not isinstance(given, Path):
        return given, None, []
    parts = factory_parts(given)
    if parts is None:
        with quiet():
            return read_program(given), None, [given]
    try:
        made = call_factory(given)
    finally:
        forget_factory()
    network, examples = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(network, torch.nn.Module | torch.export.ExportedProgram):
        raise OnnxportError(
            f"{given} gives a {type(network).__name__}, not a PyTorch module.",
            "Return the module, or (module, example_inputs).",
        )
    return network, examples, [parts[0]]


def _load_program(program: Any, files: list[Path], options: PytorchOptions, job: Job) -> ImportedModel:
    if misplaced := sorted(options.given().keys() & {"checkpoint", "example_inputs", "dynamic"}):
        raise OnnxportError(
            f"{options.flag(misplaced[0])} does not apply to an exported program, which has its weights and shapes.",
            "Leave it out, or export the module itself.",
        )
    arguments = _user_inputs(program)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    inputs = chosen_names(list(tensors), options.input_names, "input")
    outputs = chosen_names(_output_names(program), options.output_names, "output", inputs)
    module = program.module(check_guards=False)

    def run(*fed: Any) -> list[Any]:
        leaves = list((arguments | dict(zip(tensors, fed, strict=True))).values())
        positional, keywords = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        return [leaf for leaf in pytree.tree_leaves(module(*positional, **keywords)) if leaf is not None]

    model = Model.of(export_program(program, inputs, outputs))
    if change := fix_shapes(model, options.shape, job):
        job.record("shape", change)
    state_ranges(model, program, list(tensors.values()), job)
    shapes = [[size if isinstance(size, int) else size.node.hint for size in each.shape] for each in tensors.values()]
    return SizeChecks().added_to(
        _imported_model(model, torch_runner(run, inputs, outputs), shapes, files, options, job), inputs
    )


def _user_inputs(program: Any) -> dict[str, Any]:
    """A fake tensor for each tensor, and the value of each argument that was fixed."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    given = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    return {each.name: getattr(each, "value", values.get(each.name)) for each in given}


def _output_names(program: Any) -> list[str]:
    results, structure = program.graph_signature.user_outputs, program.call_spec.out_spec
    keyed = isinstance(structure.context, list) and len(structure.context) == len(results)
    keys = range(len(results)) if len(results) > 1 else ["output"]
    if keyed:
        keys = structure.context
    return [str(key) for key, result in zip(keys, results, strict=True) if result is not None]


def _imported_model(
    model: Model, reference: Runner, shapes: list[list[int]], files: list[Path], options: PytorchOptions, job: Job
) -> ImportedModel:
    if not options.inputs:  # They describe the inputs after the cut.
        apply_image_options(model, options, job)
    traced = {port.name: shape for port, shape in zip(model.inputs, shapes, strict=True)}
    return replace(load_traced(model, reference, files, options, job, traced), versions=VERSIONS)
