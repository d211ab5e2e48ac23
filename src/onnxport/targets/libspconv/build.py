"""Writing the file for libspconv, in fp16 or with int8 ranges."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.findings import grouped
from onnxport.core.job import Job
from onnxport.core.model import MAIN, Model
from onnxport.core.options import Precision
from onnxport.core.options.lidar import Order
from onnxport.core.running import Candidate, Sample, Tensors, chain
from onnxport.core.stages import feed_for, joined
from onnxport.core.target import Artifacts, QuantizationPlan, Scheme
from onnxport.data.points import PointsReader, voxelize_step
from onnxport.errors import RunError
from onnxport.formats.libspconv import read_libspconv, write_tensor
from onnxport.formats.onnx import write_onnx
from onnxport.formats.sparse import CONVOLUTION, COORDS, FEATURES, Grid, Network, Rulebook, from_graph, to_graph
from onnxport.processing import Cast
from onnxport.program.ports import Interface
from onnxport.runners.ort import ort_runner
from onnxport.runners.sparse import Executor, libspconv_runner
from onnxport.runners.sparse.int8 import rounded
from onnxport.targets.libspconv.check import LEAST_BOUND, missing_kernels, refused_transposes
from onnxport.targets.libspconv.int8 import with_int8
from onnxport.targets.libspconv.rewrite import USE_ONNX

_HEADROOM = 1.5
_GROWTH = 2
"""Sites for each voxel, where no sample shows it. A KITTI frame has 1.55 after its first strided convolution."""
_NOT_RUN = "libspconv itself did not run: onnxport's own executor read the file as NVIDIA's parser does, on the CPU."
_SIMULATED = "Its int8 is a simulation, which rounds inputs and weights to the ranges in the file."


_NO_TENSORRT = "TensorRT did not run either: the neck and the head ran in onnxruntime, in fp32."


class Details(BaseModel):
    grid: list[int]
    coordinate_order: Order
    output_bound: int
    most_sites: int | None


def write_bundle(
    model: Model, job: Job, folder: Path, quantize: Callable[[Network], Network] | None = None
) -> Artifacts:
    backbone, *heads = model.stages()
    artifacts = _write_backbone(backbone, job, folder, quantize)
    stages = {artifacts.main_file: artifacts.interface}
    for head in heads:
        file = f"{job.options.name}.head.onnx"
        head.onnx.metadata_props.update(job.options.meta)
        write_onnx(head.onnx, folder / file)
        head.inputs[0].preprocess.append(Cast(dtype="float32"))
        stages[file] = artifacts.other_parts[file] = head.interface()
        artifacts.stages = list(stages)
        job.warn(_NO_TENSORRT)
        artifacts.advice.append(
            f"Build {file} with TensorRT. With `trtexec --fp16 --inputIOFormats=fp16:chw --outputIOFormats=fp16:chw`, "
            "as in CUDA-CenterPoint, it takes the engine's output with no cast."
        )
    artifacts.candidates = [
        candidate(folder, stages, from_graph(backbone.onnx).grid, "int8" if quantize else "fp16", job)
    ]
    return artifacts


def _write_backbone(model: Model, job: Job, folder: Path, quantize: Callable[[Network], Network] | None) -> Artifacts:
    network, path = from_graph(model.onnx), folder / f"{job.options.name}.onnx"
    _refuse_overflow(network)
    step = voxelize_step(model.inputs)
    assert step is not None
    interface = _interface(model)
    samples = PointsReader(interface.inputs, job).given()
    counts = (max(Executor(network).site_counts(frame[COORDS])) for frame in _frames(interface, samples))
    most_sites = max(counts, default=None)
    bound = _output_bound(most_sites, step.max_voxels, job)

    complete = _with_rulebooks(network, bound)
    metadata = {**model.onnx.metadata_props, **job.options.meta}
    onnx = to_graph(quantize(complete) if quantize else complete, metadata, ir.DataType.FLOAT16)
    write_onnx(onnx, path)
    file = read_libspconv(path)
    written = file.network(network.grid)
    for refusal in grouped(list(refused_transposes(file))):
        raise RunError(refusal)
    for warning in grouped(list(missing_kernels(file))):
        job.warn(warning)
    job.warn(_NOT_RUN)

    advice = [f"Give the engine the grid {list(network.grid)}, and {COORDS} as its indices: they are no graph input."]
    if samples:
        _write_demo_files(Executor(written, half=True, before=rounded), next(_frames(interface, samples)), path)
        advice.append(f"{path.stem}.voxels, .coors and .info hold the first sample, and .output what it should give.")
    if any(map(network.has_own_coords, network.outputs)):
        advice.append("The engine gives each sparse output with its indices, in an order of its own.")
    if quantize:
        advice.append("Build the engine with int8 precision. An fp16 engine runs every layer in fp16.")
    interface = Model({MAIN: onnx}, interface.inputs, interface.outputs).interface()
    details = Details(
        grid=list(network.grid), coordinate_order=network.order, output_bound=bound, most_sites=most_sites
    )
    return Artifacts(path.name, interface, [], details=details, advice=advice)


def _interface(model: Model) -> Interface:
    interface = model.interface()
    interface.inputs[0].preprocess.append(Cast(dtype="float16"))
    return interface


def _frames(interface: Interface, samples: Iterable[Sample]) -> Iterator[Tensors]:
    for sample in samples:
        with np.errstate(over="ignore"):
            frame = feed_for(interface.inputs, sample.values)
        yield frame


def quantization_plan(model: Model, job: Job, calibration: Sequence[Sample]) -> QuantizationPlan:
    def int8(leading: int, folder: Path) -> Artifacts:
        frames = _frames(_interface(model), calibration)
        return write_bundle(model, job, folder, lambda network: with_int8(network, frames, leading))

    kept = [count for count in (3, 6, 11) if count + 1 < len([*from_graph(model.onnx).convolutions()])]
    mixed = [Scheme(f"int8-keep-{count}", "int8", partial(int8, count), mixed=True) for count in kept]
    return QuantizationPlan(
        [Scheme("int8", "int8", partial(int8, 1)), *mixed, Scheme("fp16", "fp16", partial(write_bundle, model, job))]
    )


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
    needed = -(-int(_GROWTH * max_voxels if most_sites is None else _HEADROOM * most_sites) // 1000) * 1000
    bound = job.options.output_bound or max(LEAST_BOUND, max_voxels, needed)
    if most_sites is None and not job.options.output_bound:
        job.warn(
            f"output_bound is {bound:,}, which was not measured on a real frame. Give a dense frame with --samples."
        )
    elif most_sites and most_sites > bound:
        job.doubt(
            f"A sample has {most_sites:,} active voxels in one layer, and --output-bound {bound} truncates them. "
            "Raise it, or leave it out."
        )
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


def candidate(folder: Path, stages: Mapping[str, Interface], grid: Grid, precision: Precision, job: Job) -> Candidate:
    """The first of the stages is the backbone."""
    backbone, *heads = stages

    def report_loss(message: str) -> None:
        job.warn(message)  # It explains a failure too, and `run` has no verdict.
        job.doubt(message)

    runners = [libspconv_runner(folder / backbone, grid, report_loss, int8=precision == "int8")]
    runners += [ort_runner(folder / file, optimize=True) for file in heads]
    note = " ".join([_NOT_RUN, *[_SIMULATED] * (precision == "int8"), *[_NO_TENSORRT] * bool(heads)])
    runner = chain(list(zip(runners, stages.values(), strict=True)))
    return Candidate(backbone, runner, precision, interface=joined(list(stages.values())), note=note)
