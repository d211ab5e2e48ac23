"""Writing the file for libspconv, in fp16 or with int8 ranges."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.records import finding_sentences
from onnxport.core.running import Candidate, Sample, program_runner
from onnxport.core.target import Artifacts, QuantizationPlan, Scheme
from onnxport.data.points import PointsReader, voxelize_step
from onnxport.errors import RunError
from onnxport.formats.libspconv import read_libspconv, write_tensor
from onnxport.formats.onnx import write_onnx
from onnxport.formats.sparse import CONVOLUTION, COORDS, FEATURES, Grid, Layer, Network, Rulebook, from_graph, to_graph
from onnxport.options.lidar import Order
from onnxport.precision import Precision
from onnxport.processing import Array, Cast, Tensors
from onnxport.program import Program
from onnxport.program.ports import Interface
from onnxport.program.statements import feed_for
from onnxport.runners.ort import ort_runner
from onnxport.runners.sparse import Executor, libspconv_runner, round_to_int8
from onnxport.targets.libspconv.check import MIN_OUTPUT_BOUND, missing_kernels, refused_transposes
from onnxport.targets.libspconv.options import LibspconvOptions
from onnxport.targets.libspconv.rewrite import USE_ONNX

_HEADROOM = 1.5
_GROWTH = 2
"""Sites for each voxel, where no sample shows it. A KITTI frame has 1.55 after its first strided convolution."""
_NOT_RUN = "libspconv itself did not run: onnxport's own executor read the file as NVIDIA's parser does, on the CPU."
_SIMULATED = "Its int8 is a simulation, which rounds inputs and weights to the ranges in the file."


_NO_TENSORRT = "TensorRT did not run either: the neck and the head ran in onnxruntime, in fp32."
_QUANTIZED = (CONVOLUTION, "Add")
_MIN_RANGE = 1e-6
"""The engine divides by a range."""


class Details(BaseModel):
    grid: list[int]
    coordinate_order: Order
    output_bound: int
    most_sites: int | None
    """The largest number of active sites that a sample has in one layer."""


def write_bundle(
    model: Model,
    options: LibspconvOptions,
    job: Job,
    folder: Path,
    quantize: Callable[[Network], Network] | None = None,
) -> Artifacts:
    """Write the backbone for libspconv, and a detector's neck and head as an ONNX file for TensorRT."""
    backbone, *heads = map(model.part, model.program.order)
    artifacts = _write_backbone(backbone, options, job, folder, quantize)
    for head in heads:
        file = f"{options.name}.head.onnx"
        head.onnx.metadata_props.update(options.meta)
        write_onnx(head.onnx, folder / file)
        head.inputs[0].preprocess.append(Cast(dtype="float32"))
        artifacts.program = Program.chain(artifacts.program.networks | {file: head.interface()})
        artifacts.device_files.append(file)
        job.warn(_NO_TENSORRT)
        artifacts.advice.append(
            f"Build {file} with TensorRT. With `trtexec --fp16 --inputIOFormats=fp16:chw --outputIOFormats=fp16:chw`, "
            "as in CUDA-CenterPoint, it takes the engine's output with no cast."
        )
    precision = Precision.INT8 if quantize else Precision.FP16
    artifacts.candidates = [
        executor_candidate(folder, artifacts.program, from_graph(backbone.onnx).grid, precision, job)
    ]
    return artifacts


def _write_backbone(
    model: Model, options: LibspconvOptions, job: Job, folder: Path, quantize: Callable[[Network], Network] | None
) -> Artifacts:
    """Write the sparse network. `quantize` gives it int8 ranges; without it, all layers are in fp16."""
    network = from_graph(model.onnx)
    path = folder / f"{options.name}.onnx"
    _refuse_overflow(network)
    step = voxelize_step(model.inputs)
    assert step is not None
    interface = _interface(model)
    samples = PointsReader(interface.inputs, job).given()
    counts = (max(Executor(network).site_counts(frame[COORDS])) for frame in _frames(interface, samples))
    max_sites = max(counts, default=None)
    bound = _output_bound(max_sites, step.max_voxels, options.output_bound, job)

    complete = _with_rulebooks(network, bound)
    metadata = {**model.onnx.metadata_props, **options.meta}
    onnx = to_graph(quantize(complete) if quantize else complete, metadata, ir.DataType.FLOAT16)
    write_onnx(onnx, path)
    file = read_libspconv(path)
    written = file.network(network.grid)
    if refusals := finding_sentences(list(refused_transposes(file))):
        raise RunError(refusals[0])
    for warning in finding_sentences(list(missing_kernels(file))):
        job.warn(warning)
    job.warn(_NOT_RUN)

    advice = [
        f"Give the engine the grid {list(network.grid)}, and {COORDS} as its indices: they are not a graph input."
    ]
    if samples:
        _write_demo_files(Executor(written, half=True, before=round_to_int8), next(_frames(interface, samples)), path)
        advice.append(f"{path.stem}.voxels, .coors and .info hold the first sample, and .output what it should give.")
    if any(map(network.has_own_coords, network.outputs)):
        advice.append("The engine gives each sparse output with its indices, in an order of its own.")
    if quantize:
        advice.append("Build the engine with int8 precision. An fp16 engine runs every layer in fp16.")
    interface = Model.of(onnx, interface.inputs, interface.outputs).interface()
    details = Details(grid=list(network.grid), coordinate_order=network.order, output_bound=bound, most_sites=max_sites)
    return Artifacts(Program.chain({path.name: interface}), path.name, [path.name], [], details=details, advice=advice)


def _interface(model: Model) -> Interface:
    interface = model.interface()
    interface.inputs[0].preprocess.append(Cast(dtype="float16"))
    return interface


def _frames(interface: Interface, samples: Iterable[Sample]) -> Iterator[Tensors]:
    """Yield the preprocessed inputs of each sample."""
    for sample in samples:
        with np.errstate(over="ignore"):
            frame = feed_for(interface.inputs, sample.values)
        yield frame


def quantization_plan(model: Model, options: LibspconvOptions, job: Job) -> QuantizationPlan:
    def int8(leading: int, folder: Path, calibration: Sequence[Sample]) -> Artifacts:
        """Build in int8, with the first `leading` convolutions in fp16."""
        frames = _frames(_interface(model), calibration)
        return write_bundle(model, options, job, folder, lambda network: with_int8(network, frames, leading))

    def fp16(folder: Path, calibration: Sequence[Sample]) -> Artifacts:
        return write_bundle(model, options, job, folder)

    convolutions = len(list(from_graph(model.onnx).convolutions()))
    kept = [count for count in (3, 6, 11) if count + 1 < convolutions]
    mixed = [Scheme(f"int8-keep-{count}", Precision.INT8, partial(int8, count), mixed=True) for count in kept]
    return QuantizationPlan(
        [Scheme("int8", Precision.INT8, partial(int8, 1)), *mixed, Scheme("fp16", Precision.FP16, fp16)]
    )


def _refuse_overflow(network: Network) -> None:
    for layer in network.convolutions():
        for role, values in zip(("weight", "bias"), layer.weights, strict=True):
            largest = np.abs(values).max()
            if not largest <= np.finfo(np.float16).max:  # Also true for NaN.
                raise RunError(
                    f"The {role} of {layer.name!r} reaches {largest:.3g} with BatchNorm folded in, and overflows fp16.",
                    USE_ONNX,
                )


def _output_bound(max_sites: int | None, max_voxels: int, asked: int | None, job: Job) -> int:
    """Choose how many active sites libspconv keeps in a layer.

    `max_sites` is the most that a sample has, and `asked` is --output-bound. Sites can multiply at a strided
    convolution, so the voxel limit alone is no bound.
    """
    expected = _GROWTH * max_voxels if max_sites is None else _HEADROOM * max_sites
    needed = math.ceil(int(expected) / 1000) * 1000
    bound = asked or max(MIN_OUTPUT_BOUND, max_voxels, needed)
    if max_sites is None and not asked:
        job.warn(
            f"output_bound is {bound:,}, which was not measured on a real frame. Give a dense frame with --samples."
        )
    elif max_sites and max_sites > bound:
        job.doubt(
            f"A sample has {max_sites:,} active voxels in one layer, and --output-bound {bound} truncates them. "
            "Raise it, or leave it out."
        )
    return bound


def _with_rulebooks(network: Network, bound: int) -> Network:
    """Give each convolution a rulebook name and the output bound, and mark the layers as fp16.

    libspconv reuses a rulebook by its name alone, so convolutions share one exactly when they pair the same rows.
    """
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
    """Write one frame and its expected output beside `model`, as NVIDIA's demo reads them."""
    network = executor.network
    tensors = {
        ".voxels": frame[FEATURES],
        ".coors": frame[COORDS],
        ".output": executor(frame)[network.outputs[0]].astype(np.float16),
        ".info": np.array([1, *network.grid], np.int32),
    }
    for suffix, values in tensors.items():
        write_tensor(model.with_suffix(suffix), values)


def executor_candidate(folder: Path, program: Program, grid: Grid, precision: Precision, job: Job) -> Candidate:
    """The written files in our executor and onnxruntime. The program's first network is the backbone."""
    backbone, *heads = program.order

    def report_loss(message: str) -> None:
        job.warn(message)  # It explains a failure too, and `run` has no verdict.
        job.doubt(message)

    runners = {file: ort_runner(folder / file, optimize=True) for file in heads}
    runners[backbone] = libspconv_runner(folder / backbone, grid, report_loss, int8=precision.is_quantized)
    notes = [_NOT_RUN]
    if precision.is_quantized:
        notes.append(_SIMULATED)
    if heads:
        notes.append(_NO_TENSORRT)
    runner = program_runner(program, runners)
    return Candidate(backbone, runner, precision, interface=program.interface, note=" ".join(notes))


def with_int8(network: Network, frames: Iterable[Tensors], leading: int) -> Network:
    """Mark layers as int8, and give them the ranges that they have on `frames`.

    Everything up to convolution number `leading` stays in fp16, and so does each last convolution. The file keeps fp16
    weights, which the engine quantises by their ranges.
    """
    largest = _largest_inputs(network, frames)
    last_in_fp16 = list(network.convolutions())[:leading][-1]
    first = [layer.name for layer in network.layers].index(last_in_fp16.name)
    readers = {layer.name: _computing_readers(network, layer) for layer in network.layers}
    in_int8 = {layer.name for layer in network.layers[first + 1 :] if layer.op in _QUANTIZED and readers[layer.name]}
    layers = []
    for layer in network.layers:
        if layer.op in _QUANTIZED:
            feeds_int8 = (
                readers[layer.name] and in_int8.issuperset(readers[layer.name]) and layer.name not in network.outputs
            )
            layer = layer.with_attributes(
                precision="int8" if layer.name in in_int8 else "fp16",
                output_precision="int8" if feeds_int8 else "fp16",
                **_ranges(layer, largest[layer.name]),
            )
        layers.append(layer)
    return network.with_layers(layers)


def _ranges(layer: Layer, largest: float) -> dict[str, float | list[float]]:
    if layer.op != CONVOLUTION:
        return {"input0_dynamic_range": largest, "input1_dynamic_range": largest}
    weight = layer.weights[0].astype(np.float16)
    per_channel = np.abs(weight).reshape(len(weight), -1).max(1).astype(float)
    return {"input_dynamic_range": largest, "weight_dynamic_ranges": np.maximum(per_channel, _MIN_RANGE).tolist()}


def _largest_inputs(network: Network, frames: Iterable[Tensors]) -> dict[str, float]:
    """Return the largest magnitude that each convolution and sum reads, by the name of the layer."""
    largest: dict[str, float] = defaultdict(lambda: _MIN_RANGE)

    def observe(layer: Layer, operands: list[Array]) -> list[Array]:
        if layer.op in _QUANTIZED:
            for tensor in operands[: len(layer.inputs)]:
                largest[layer.name] = max(largest[layer.name], float(np.abs(tensor).max(initial=0)))
        return operands

    for frame in frames:
        Executor(network, half=True, before=observe)(frame)
    return largest


def _computing_readers(network: Network, layer: Layer) -> list[str]:
    """The convolutions and sums that read the layer, perhaps through a Relu. Empty if anything else does."""
    found = []
    for reader in (each for each in network.layers if layer.name in each.inputs):
        if reader.op == "Relu":
            names = _computing_readers(network, reader)
        else:
            names = [reader.name] if reader.op in _QUANTIZED else []
        if not names:
            return []
        found += names
    return found
