"""Our .tflite files beside those of onnx2tf and of Google's ai-edge-quantizer, all in the same LiteRT."""

import os
import shutil
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import onnxport
from benchmarks.harness import measure, table
from benchmarks.quantization import agreement_between, agreement_of, model_and_options, split_samples
from onnxport.core.job import temporary_job
from onnxport.core.manifest import Exported
from onnxport.precision import Precision
from onnxport.program.statements import feed_for
from onnxport.targets.litert.runtimes import candidates

QUANTIZED = ("YOLOv8n", "YOLOX-nano", "MobileNetV3-small", "ResNet-18", "MobileFaceNet")
_TIMED_RUNS = 100
_QUANTIZE = """
import sys, numpy
from ai_edge_quantizer import quantizer, recipe
source, name, samples, result = sys.argv[1:]
tool = quantizer.Quantizer(source)
tool.load_quantization_recipe(recipe.static_wi8_ai8())
ranges = tool.calibrate({"serving_default": [{name: each} for each in numpy.load(samples)]}, num_threads=2)
tool.quantize(ranges).export_model(result)
"""


def _program(environment: str, name: str) -> Path:
    """Each of the two peers pins its own LiteRT, so `make bench` gives each an environment."""
    return Path(sys.prefix, environment, "bin", name)


def milliseconds(*files: Path) -> list[float]:
    """Return the median time of each file on one thread. They take turns."""
    from ai_edge_litert.interpreter import Interpreter

    interpreters = [Interpreter(str(file), num_threads=1) for file in files]
    times: list[list[float]] = [[] for _ in files]
    for interpreter in interpreters:
        interpreter.allocate_tensors()
        (port,) = interpreter.get_input_details()
        interpreter.set_tensor(port["index"], np.random.default_rng(0).random(port["shape"]).astype(port["dtype"]))
    for _ in range(_TIMED_RUNS):
        for interpreter, own in zip(interpreters, times, strict=True):
            start = time.process_time()
            interpreter.invoke()
            own.append(1000 * (time.process_time() - start))
    return [statistics.median(own) for own in times]


def float_speed(folder: Path) -> list[float]:
    source = Path(shutil.copyfile(model_and_options("YOLOv8n")[0], folder / "yolo.onnx"))
    onnxport.export(source, to="litert", out=folder / "float", verify=False)
    path = f"PATH={_program('onnx2tf', '')}{os.pathsep}{os.environ['PATH']}"  # It calls onnxsim.
    measure(["env", path, "onnx2tf", "-n", "-i", source, "-o", folder / "onnx2tf"], 1)
    return milliseconds(folder / "float/model.tflite", folder / "onnx2tf/yolo_float32.tflite")


def _float_file(name: str, ours: Exported, out: Path) -> Path:
    """Return the model in fp32 with the outputs of our int8, so that the peer gains from the cut head too."""
    source, options = model_and_options(name)
    cut = {"outputs": [port.name for port in ours.outputs]} if ours.postprocess else {}
    onnxport.export(source, to="litert", out=out, verify=False, shape=options.get("shape"), **cut)
    return out / "model.tflite"


def row(name: str, folder: Path) -> list[object]:
    source, options = model_and_options(name)
    ours = onnxport.export(source, to="litert", out=folder / "int8", precision="int8", min_agreement=0.001, **options)
    interface, theirs = ours.program.interface, folder / f"{name}.tflite"
    in_float, port = _float_file(name, ours, folder / "cut"), interface.inputs[0]
    with temporary_job() as job:
        calibration, test = split_samples(name, ours, interface, job)
        np.save(folder / "samples.npy", [feed_for([port], sample.values)[port.name] for sample in calibration])
        arguments = in_float, port.name, folder / "samples.npy", theirs
        measure([_program("ai-edge-quantizer", "python"), "-c", _QUANTIZE, *arguments], 1)
        runners = [candidates(file, interface, Precision.INT8, job)[0].runner for file in (in_float, theirs)]
        peer = agreement_between(*runners, interface, test, ours.task, job)
    check = next(check for check in ours.checks if check.precision is Precision.INT8)
    own_time, peer_time = milliseconds(ours.path / "model.tflite", theirs)
    assert ours.accuracy
    accuracies = f"{ours.accuracy.source:.3f}", f"{ours.accuracy.bundle:.3f}"
    return [name, *accuracies, f"{agreement_of(check):.4f}", f"{peer:.4f}", f"{own_time / peer_time:.2f}"]


def run(folder: Path) -> str:
    ours, theirs = float_speed(folder)
    headings = ["Model", "Float accuracy", "Our accuracy", "Our agreement", "ai-edge-quantizer's", "Our time over its"]
    return f"""## LiteRT

In fp32, our YOLOv8n takes **{ours / theirs:.2f}** times the time of onnx2tf's: {ours:.0f} ms against {theirs:.0f} ms.
A time is the median of {_TIMED_RUNS} runs in XNNPACK, on one thread.

{table(headings, [row(name, folder) for name in QUANTIZED])}

Both int8 files come from the same float graph, in which a detector's head is cut off. ai-edge-quantizer uses its recipe
`static_wi8_ai8`. The samples and the agreement are those of [int8](#int8)."""
