"""From a module to its network, with the module itself as the reference."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import spconv
import torch
from pydantic import BaseModel
from spconv.pytorch import SparseConvTensor
from spconv.pytorch.conv import SparseConvolution

from onnxport.core.job import Job
from onnxport.core.messages import some_of
from onnxport.core.running import Runner
from onnxport.core.source import ImportedModel
from onnxport.errors import OnnxportError, RunError
from onnxport.formats.checkpoint import StoredTensor, read_checkpoint, state_dict_of
from onnxport.formats.sparse import COORDS, FEATURES, Dense, Grid, Network, coords_of
from onnxport.formats.sparse.network import LAYOUTS, shape_under
from onnxport.processing import Tensors
from onnxport.sources.lidar.weights import Weights, under
from onnxport.sources.pytorch.failures import error_text
from onnxport.sources.pytorch.modules import as_tensor, load_weights, private_copy
from onnxport.sources.sparse import choose_voxels, fitted, load_sparse, network_grid
from onnxport.sources.spconv.calling import OPENPCDET_OUTPUT, Call, convolve, likely_styles, on_cpu, stated_grid
from onnxport.sources.spconv.options import SpconvOptions
from onnxport.sources.spconv.tracer import Tracer


class _Details(BaseModel):
    backbone: str
    called_with: str


def load_module(given: Any, files: list[Path], options: SpconvOptions, job: Job) -> ImportedModel:
    """Record the module's network, with the module itself as the reference. `files` are those it was read from."""
    module = private_copy(given).float()
    name = type(module).__name__
    for path, part in module.named_modules():
        if isinstance(part, SparseConvolution) and part.ndim != 3:
            raise OnnxportError(f"{path or name} is a {part.ndim}-D convolution.", "Write it as 3-D, with depth 1.")
        if type(part).__module__ == "spconv.pytorch.pool":
            raise OnnxportError(
                f"{path} is a {type(part).__name__}, which is not supported.", "End the module before it."
            )
    checkpoint = None
    if options.checkpoint:
        checkpoint = _load_checkpoint(module, options.checkpoint)
        files = [*files, options.checkpoint]
    elif files:
        job.warn("There is no --checkpoint, so the weights are those that the factory gave the module.")

    call, channels = _find_call(module, options, job)
    step = fitted(choose_voxels(name, options, job, channels, call.grid), call.grid, name, ("zyx", "xyz"))
    network, left_out = _trace(call, Network(call.grid, step.order, channels))
    if left_out:
        job.warn(
            f"The bundle ends at {', '.join(network.outputs)}. Left out of {name}: {some_of(left_out)}. "
            "For a whole detector, export its checkpoint with --config FILE --task detection."
        )
    if checkpoint:
        shape = network.shapes.get("bev")
        map_channels = shape.shape[1] if isinstance(shape, Dense) and len(shape.shape) == 4 else None
        checkpoint.account_for_all_but_the_backbone(map_channels, job)
    imported = load_sparse(network, step, _reference(call, network), options, job, files, {"backbone": name})
    imported.details = _Details(backbone=name, called_with=call.style)
    imported.versions |= {"torch": str(torch.__version__), "spconv": spconv.__version__}
    return imported


def _example_voxels(grid: Grid | None, channels: int) -> tuple[Any, Any]:
    """Return the features and coordinates of a few voxels that fit any grid and outlast any stride.

    They are in no order, so that an edit of them shows.
    """
    random = np.random.default_rng(0)
    cells = random.permutation(np.argwhere(np.ones((1, *(min(size, 6) for size in grid or (6, 6, 6))))))
    return as_tensor(random.random((len(cells), channels), np.float32)), as_tensor(cells.astype(np.int32))


def _find_call(module: Any, options: SpconvOptions, job: Job) -> tuple[Call, int]:
    """Return the first call that runs, with the grid that the module then uses, and its number of input channels."""
    name = type(module).__name__
    errors = []
    grids = []

    def note_grid(conv: Any, x: Any) -> Any:
        grids.append(tuple(map(int, x.spatial_shape)))
        return convolve(conv, x)

    widths = (getattr(part, key, None) for part in module.modules() for key in ("in_channels", "in_features"))
    for channels in dict.fromkeys(width for width in widths if isinstance(width, int)):
        for style in likely_styles(module):
            grid = stated_grid(module)
            try:
                if not grid and style in ("sparse tensor", "arguments and grid"):
                    grid = network_grid(choose_voxels(name, options, job, channels))
                call = Call(module, style, grid or ())
                grids.clear()
                with on_cpu(note_grid):
                    call(*_example_voxels(grid, channels))
                return replace(call, grid=grids[0]), channels
            except Exception as error:
                errors.append(error)
    if isinstance(errors[0], OnnxportError):
        raise errors[0]
    raise OnnxportError(
        f"{name} does not run on the CPU. {error_text(errors[0])}",
        "Its forward must take a SparseConvTensor, (features, coords, batch_size), or what OpenPCDet or det3d pass.",
    )


def _trace(call: Call, network: Network) -> tuple[Network, list[str]]:
    """Record the call into `network`. Returns the result, and the parts of the module that no output depends on."""
    inputs = _example_voxels(network.grid, network.channels)
    tracer = Tracer(network, call.module, *inputs)
    with tracer.recording():
        results = call(*inputs)
    names: dict[str, str] = {}
    for output, value in results.items():
        layer = tracer.name_of(value)
        if output == OPENPCDET_OUTPUT:
            layer, output = network.compress_height(layer, network.unused_name("bev")), "bev"
        if layer in (FEATURES, *names):
            raise OnnxportError(f"The output {output!r} repeats the input or another output.", "Leave it out.")
        if network.has_own_coords(layer) and not isinstance(value, SparseConvTensor):
            raise OnnxportError(
                f"The output {output!r} has rows whose order only spconv knows.",
                "Return the SparseConvTensor, and not its features.",
            )
        names[layer] = output
    if not names:
        raise OnnxportError(f"{type(call.module).__name__} returns no tensor.", "Return the map or the sparse tensor.")
    network.outputs = list(names)
    in_the_way = {name: network.unused_name(f"{name}.layer") for name in names.values() if name in network.shapes}
    used = tracer.weights_behind({layer.name for layer in network.with_layers(network.layers).layers})
    return network.with_layers(network.layers, in_the_way | names), list(_unused_parts(call.module, "", used))


def _unused_parts(module: Any, path: str, used: set[int]) -> Iterator[str]:
    """The largest parts with parameters of which none is used."""
    for name, part in module.named_children():
        parameters = {id(parameter) for parameter in part.parameters()}
        if parameters & used:
            yield from _unused_parts(part, f"{path}{name}.", used)
        elif parameters:
            yield f"{path}{name}"


def _reference(call: Call, network: Network) -> Runner:
    def answers(results: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in results.items():
            if name == OPENPCDET_OUTPUT:
                dense = value.dense()
                yield "bev", (dense.permute(0, 1, 4, 2, 3) if network.order == "xyz" else dense).flatten(1, 2)
            elif network.has_own_coords(name):
                order = torch.from_numpy(np.lexsort(value.indices.numpy().T[::-1]))
                yield name, value.features[order]
                yield coords_of(name), value.indices[order]
            else:
                yield name, value.features if isinstance(value, SparseConvTensor) else value

    def run(values: Tensors) -> Tensors:
        try:
            with on_cpu():
                results = call(as_tensor(values[FEATURES]), as_tensor(values[COORDS]))
                return {name: value.numpy().copy() for name, value in answers(results)}
        except Exception as error:
            raise RunError(f"spconv cannot run it. {error_text(error)}") from None

    return Runner(f"spconv {spconv.__version__}, one CPU thread", lambda: nullcontext(run))


def _load_checkpoint(module: Any, path: Path) -> Weights:
    """Load the module's part of a checkpoint, from any version of spconv. Returns the whole detector's weights."""
    weights, own = state_dict_of(read_checkpoint(path)), module.state_dict()
    first = next(iter(own))
    prefixes = [key.removesuffix(first) for key in weights if f".{key}".endswith(f".{first}")]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + key in weights for key in own), default="")
    whole = Weights(path, weights, prefix)
    weights = under(prefix, weights)

    named = ((f"{name}.weight".lstrip("."), part) for name, part in module.named_modules())
    convs = {key: part for key, part in named if isinstance(part, SparseConvolution) and key in weights}
    for layout, axes in LAYOUTS.items():
        if all(shape_under(layout, weights[key].shape) == tuple(own[key].shape) for key in convs):
            weights |= {key: _converted(weights[key], axes, conv) for key, conv in convs.items()}
            break
    load_weights(module, weights, path, "Build the module with the settings it was trained with.")
    return whole


def _converted(stored: StoredTensor, axes: tuple[int, ...], conv: Any) -> StoredTensor:
    shape = tuple(stored.shape[axis] for axis in axes)
    if conv.conv1x1:  # Every version reads this weight's memory as (in, out), so the memory must stay as it is.
        return replace(stored, shape=shape, strides=(shape[-1], 0, 0, 0, 1))
    return replace(stored, shape=shape, strides=tuple(stored.strides[axis] for axis in axes))
