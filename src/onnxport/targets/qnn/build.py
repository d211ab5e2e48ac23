"""Quantising a graph for Qualcomm's NPU, and compiling it into a context file."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.model import Model
from onnxport.core.running import Sample
from onnxport.core.target import Artifacts
from onnxport.formats.onnx import write_onnx
from onnxport.passes.precision.ranges import feeds_of, joins_tensors, measure_ranges, warn_of_mixed_scales
from onnxport.precision import Precision
from onnxport.program import Program
from onnxport.targets.qnn.options import QnnOptions
from onnxport.targets.qnn.runtime import (
    CONTEXT_SUFFIX,
    PACKAGE,
    QNN,
    Details,
    context_candidate,
    graph_candidate,
    graph_file,
    provider_options,
)
from onnxport.targets.shared.converting import converted, counted_cost, scratch_file
from onnxport.targets.shared.vendor import stored_feeds

_EMULATED_MACS, _FEWEST_SAMPLES = 8 * 10**9, 4
"""The emulator takes up to a minute for that many multiply-accumulates."""
_SAMPLES_FOR_RANGES = 8


def build_bundle(
    model: Model, options: QnnOptions, job: Job, folder: Path, precision: Precision, calibration: Sequence[Sample] = ()
) -> Artifacts:
    chip, interface, context = str(options.chip), model.interface(), folder / f"{options.name}{CONTEXT_SUFFIX}"
    feeds = stored_feeds(feeds_of(interface.inputs, calibration), job) if precision.is_quantized else []
    if precision is Precision.W8A8 and joins_tensors(model.onnx):
        ranges = measure_ranges(model.onnx, interface.inputs, calibration[:_SAMPLES_FOR_RANGES], job)
        warn_of_mixed_scales(model.onnx, ranges, job)

    def convert(onnx: ir.Model, into: Path) -> None:
        graph, out = (str((into / name).absolute()) for name in (graph_file(context.name), context.name))
        with QNN.start(Path(__file__).with_name("qnn_script.py"), job) as call:
            if precision.is_quantized:
                names = [str(value.name) for value in onnx.graph.inputs]
                some = [{name: feed[name] for name in names} for feed in (feeds if onnx is model.onnx else feeds[:1])]
                source = scratch_file(onnx, job)
                call("quantize", "quantise the model", onnx=source, out=graph, precision=str(precision), feeds=some)
            else:
                write_onnx(onnx, Path(graph))
            doing = f"put the whole model on the NPU of the {chip}"
            call("compile_context", doing, onnx=graph, out=out, provider_options=provider_options(chip))

    log.info("Compiling for the %s", chip)
    converted(model, job, folder, convert)
    binary = context.with_name(f"{context.stem}_qnn.bin")
    cost = counted_cost(model, [context, binary], "QNN").model_copy(update={"cpu_operators": {}})
    max_samples = max(_EMULATED_MACS // max(cost.macs or 0, 1), _FEWEST_SAMPLES)
    emulated = replace(context_candidate(context, interface, chip, precision, job), max_samples=max_samples)
    return Artifacts(
        Program(networks={context.name: interface, graph_file(context.name): interface}, body=[context.name]),
        context.name,
        [context.name, binary.name],
        [graph_candidate(context, interface, precision), emulated],
        details=Details(chip=chip, context_binary=binary.name, provider_options=provider_options(chip)),
        versions={PACKAGE: version(PACKAGE)},
        advice=[
            f"Keep {binary.name} beside {context.name}: it is the compiled model, for the {chip} only.",
            f"The device needs {PACKAGE} {version(PACKAGE)} or later, or a QNN SDK that is as new as its own.",
        ],
        cost=cost,
    )
