"""NVIDIA's sparse convolution library as a target."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport.core.errors import OnnxportError, RunError
from onnxport.core.findings import grouped
from onnxport.core.interface import Interface
from onnxport.core.manifest import Manifest
from onnxport.core.model import MAIN, Model
from onnxport.core.route import Built, Job, Target
from onnxport.core.running import Candidate, Tensors
from onnxport.core.steps import Cast, apply_steps
from onnxport.formats.libspconv import read_libspconv, write_tensor
from onnxport.formats.onnx import write_onnx
from onnxport.formats.samples.points import given_samples, voxelize_step
from onnxport.formats.sparse import CONVOLUTION, COORDS, FEATURES, Grid, Network, Rulebook, from_graph, to_graph
from onnxport.runtimes.sparse import Executor, libspconv_runner
from onnxport.targets.libspconv.check import LEAST_BOUND, check_file, missing_kernels, refused_transposes
from onnxport.targets.libspconv.rewrite import KNOWN_OPERATORS, SWAP_ON_HOST, USE_ONNX

_HEADROOM = 1.5
_NOT_RUN = "libspconv itself did not run: onnxport's own executor read the file as NVIDIA's parser does, on the CPU."


def _build(model: Model, job: Job, folder: Path) -> Built:
    network, path = from_graph(model.onnx), folder / f"{job.options.name}.onnx"
    _refuse_overflow(network)
    step = voxelize_step(model.inputs)
    assert step is not None
    model.inputs[0].preprocess.append(Cast(dtype="float16"))
    with np.errstate(over="ignore"):
        frames = [
            {port.name: apply_steps(port.preprocess, sample.values[port.key]) for port in model.inputs}
            for sample in given_samples(step, job)
        ]
    most_sites = max((max(Executor(network).site_counts(frame[COORDS])) for frame in frames), default=None)
    bound = _output_bound(most_sites, step.max_voxels, job)

    model.graphs[MAIN] = to_graph(_with_rulebooks(network, bound), model.onnx.metadata_props, ir.DataType.FLOAT16)
    model.onnx.metadata_props.update(job.options.meta)
    write_onnx(model.onnx, path)
    file = read_libspconv(path)
    written = file.network(network.grid)
    for refusal in grouped(list(refused_transposes(file))):
        raise RunError(refusal)
    for warning in grouped(list(missing_kernels(file))):
        job.warn(warning)
    job.warn(_NOT_RUN)

    advice = [f"Give the engine the grid {list(network.grid)}, and {COORDS} as its indices: they are no graph input."]
    if frames:
        _write_demo_files(Executor(written, half=True), frames[0], path)
        advice.append(f"{path.stem}.voxels, .coors and .info hold the first sample, and .output what it should give.")
    if any(map(network.has_own_coords, network.outputs)):
        advice.append("The engine gives each sparse output with its indices, in an order of its own.")
    interface = model.interface()
    details = {"grid": list(network.grid), "coordinate_order": network.order, "output_bound": bound}
    candidates = [_candidate(path, network.grid, interface, job)]
    return Built(path.name, interface, candidates, details=details | {"most_sites": most_sites}, advice=advice)


def _refuse_overflow(network: Network) -> None:
    for layer in network.convolutions():
        for role, values in zip(("weight", "bias"), layer.weights, strict=True):
            if not (largest := np.abs(values).max()) <= np.finfo(np.float16).max:
                raise RunError(
                    f"The {role} of {layer.name!r} reaches {largest:.3g} with BatchNorm folded in, and overflows fp16.",
                    USE_ONNX,
                )


def _output_bound(most_sites: int | None, max_voxels: int, job: Job) -> int:
    """Sites can multiply at a strided convolution, so the voxel limit alone is no bound."""
    needed = -(-int(_HEADROOM * (most_sites or 0)) // 1000) * 1000
    bound = job.options.output_bound or max(LEAST_BOUND, max_voxels, needed)
    if most_sites is None and not job.options.output_bound:
        job.warn(f"output_bound is {bound:,}, without a real frame to count sites on. Give --samples a dense one.")
    elif most_sites and most_sites > bound:
        job.warn(f"A sample has {most_sites:,} sites in one layer, and --output-bound {bound} truncates them.")
    return bound


def _with_rulebooks(network: Network, bound: int) -> Network:
    """libspconv reuses a rulebook by its name alone, so convolutions share one exactly when they pair the same rows."""
    names: dict[Rulebook, str] = {}
    layers = []
    for layer in network.layers:
        if layer.op == CONVOLUTION:
            book = network.rulebook(layer)
            book = Rulebook(book.target, book.source, book.window) if book.inverse else book
            name = names.setdefault(book, f"{'subm' if layer.kind == 'submanifold' else 'spconv'}{len(names) + 1}")
            layer = layer.with_attributes(rulebook=name, output_bound=bound)
        if layer.op in (CONVOLUTION, "Add"):
            kept = {key: value for key, value in layer.attributes.items() if "dynamic_range" not in key}
            layer = replace(layer, attributes=kept | {"precision": "fp16", "output_precision": "fp16"})
        layers.append(layer)
    return network.with_layers(layers)


def _write_demo_files(executor: Executor, frame: Tensors, model: Path) -> None:
    network = executor.network
    tensors = {
        ".voxels": frame[FEATURES],
        ".coors": frame[COORDS],
        ".output": executor(frame)[network.outputs[0]].astype(np.float16),
        ".info": np.array([1, *network.grid], np.int32),
    }
    for suffix, values in tensors.items():
        write_tensor(model.with_suffix(suffix), values)


def _candidate(path: Path, grid: Grid, interface: Interface, job: Job) -> Candidate:
    return Candidate(path.name, libspconv_runner(path, grid, job.warn).through(interface), "fp16", note=_NOT_RUN)


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    file, grid = str(manifest.target.file), getattr(manifest.target, "grid", None)
    if not isinstance(grid, list) or not all(type(size) is int for size in grid):
        raise OnnxportError(f"The manifest in {folder} has no grid.", "Restore it, or export again.")
    return [_candidate(folder / file, tuple(grid), manifest.interface_of(file), job)]


TARGET = Target(
    name="libspconv",
    options=frozenset({"meta", "name", "output_bound", "samples"}),
    precisions=("fp16",),
    passes=lambda job: [KNOWN_OPERATORS, SWAP_ON_HOST],
    build=_build,
    reopen=_reopen,
    check=check_file,
)
