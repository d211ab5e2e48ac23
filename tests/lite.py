"""A graph through the LiteRT target's rewrites and converter, and into LiteRT, all in this process."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxport.core.job import Constraints, temporary_job
from onnxport.core.model import Model
from onnxport.core.running import Sample
from onnxport.formats.onnx import read_onnx, write_onnx
from onnxport.processing import apply_steps
from onnxport.program.statements import feed_for
from onnxport.quantization.stage import Stage
from onnxport.targets.litert.converter import convert_graph, float_operators
from onnxport.targets.litert.flatbuffer import write_tflite
from onnxport.targets.litert.graph import operators_behind
from onnxport.targets.litert.litert_network import Network
from onnxport.targets.litert.options import LitertOptions
from onnxport.targets.litert.ports import Ports, nhwc_inputs
from onnxport.targets.litert.target import RULES, TARGET


@dataclass
class Lite:
    path: Path
    ports: Ports

    @property
    def operators(self):
        return Counter(operator.code for operator in operators_behind(list(self.ports.outputs.values())))

    @property
    def in_float(self):
        return [operator.code for operator in float_operators(list(self.ports.outputs.values()))]

    def run(self, *arrays, xnnpack):
        """Takes and gives the source's tensors."""
        inputs, outputs = self.ports.interface.inputs, self.ports.interface.outputs
        network = Network(self.path, [], [port.name for port in outputs], xnnpack)
        results = network.run(feed_for(inputs, {port.key: array for port, array in zip(inputs, arrays, strict=True)}))
        return [
            apply_steps(port.postprocess, np.asarray(result)) for port, result in zip(outputs, results, strict=True)
        ]


def to_lite(source, calibration=(), io_type="float32", **options):
    """With `calibration`, a list of inputs for each sample, it is int8, and the QDQ graph is written beside it."""
    model = Model.of(read_onnx(source).model)
    with temporary_job(constraints=Constraints("litert", static_shapes=True)) as job:
        for step in TARGET.passes(LitertOptions(**options), job):
            step.run(model, job)
        if calibration:
            keys = [port.key for port in model.inputs]
            samples = [Sample(str(at), dict(zip(keys, each, strict=True))) for at, each in enumerate(calibration)]
            model = Model.of(Stage(model, RULES, job).quantized(samples).onnx)
            write_onnx(model.onnx, source.with_suffix(".qdq.onnx"))
        ports = Ports.of(model, convert_graph(model.onnx, nhwc_inputs(model)), io_type)
        write_tflite(ports.inputs, ports.outputs, source.with_suffix(".tflite"))
    return Lite(source.with_suffix(".tflite"), ports)
