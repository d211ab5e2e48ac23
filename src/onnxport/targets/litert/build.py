"""Writing one .tflite, and saying what it holds."""

from collections import Counter
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir
from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.messages import log, some_of
from onnxport.core.model import MAIN, Model
from onnxport.core.records import Finding
from onnxport.core.target import Artifacts
from onnxport.precision import Precision
from onnxport.processing.base import optional
from onnxport.program import Program
from onnxport.targets.litert import vela
from onnxport.targets.litert.converter import convert_graph, float_operators
from onnxport.targets.litert.graph import operators_behind
from onnxport.targets.litert.options import LitertOptions
from onnxport.targets.litert.ports import TO_NCHW, IntegerPort, Ports, nhwc_inputs
from onnxport.targets.litert.runtimes import LITERT, PACKAGE, candidates
from onnxport.targets.litert.vela import EthosU
from onnxport.targets.shared.converting import converted, counted_cost


class Details(BaseModel):
    operators: dict[str, int]
    """How many of each built-in operator the file has."""
    float_nodes: list[str] | None = optional()
    """In int8: the nodes that compute in float."""
    integer_ports: dict[str, IntegerPort] = optional({})
    chip: str | None = optional()
    vela: EthosU | None = optional()

    @property
    def findings(self) -> list[Finding]:
        if self.vela:
            return self.vela.on_the_cpu
        remedy = "For an NPU, replace it in the model, or end the graph before it with --outputs."
        return [Finding(node=node, problem="It computes in float.", remedy=remedy) for node in self.float_nodes or ()]


def build(model: Model, options: LitertOptions, job: Job, precision: Precision, folder: Path) -> Artifacts:
    """Write the model into `folder`. For int8, it is a QDQ graph."""
    path = folder / f"{options.name}.tflite"
    log.info("Writing the file for LiteRT")
    ports = write_file(model, options, job, precision, path)
    outputs = list(ports.outputs.values())
    details = Details(
        operators=dict(Counter(operator.code for operator in operators_behind(outputs)).most_common()),
        integer_ports=ports.in_integers,
    )
    if precision is Precision.INT8:
        details.float_nodes = list(dict.fromkeys(each.node or each.code for each in float_operators(outputs)))
    artifacts = Artifacts(
        Program.chain({path.name: ports.interface}),
        path.name,
        [path.name],
        candidates(path, ports.interface, precision, job),
        details=details,
        versions={PACKAGE: version(PACKAGE)},
        advice=_advice(details, ports),
        precision=precision,
        cost=counted_cost(model, [path], "LiteRT"),
    )
    if options.chip:
        compiled = vela.compile_with_vela(path, options, job)
        details.chip, details.vela = options.chip, compiled.record
        artifacts.device_files, artifacts.cost = [compiled.record.file], compiled.cost
        artifacts.versions[vela.PACKAGE] = version(vela.PACKAGE)
        artifacts.advice.append(
            f"On the {options.chip}, load {compiled.record.file} in LiteRT for Microcontrollers. That file did not "
            f"run. Vela compiled it from {path.name}, which has the same inputs and outputs, and which was checked."
        )
    return artifacts


def write_file(model: Model, options: LitertOptions, job: Job, precision: Precision, path: Path) -> Ports:
    """Convert the model, and let LiteRT run the file once. An error names the node, and a cut that avoids it."""
    from onnxport.targets.litert.flatbuffer import write_tflite  # It needs the extra.

    io_type = options.io_type or ("int8" if options.chip else "float32")

    def convert(onnx: ir.Model, into: Path) -> Ports:
        part = replace(model, graphs={MAIN: onnx}) if onnx is model.onnx else Model.of(onnx)
        graph = convert_graph(onnx, nhwc_inputs(part), half_weights=precision is Precision.FP16)
        ports = Ports.of(part, graph, io_type)
        write_tflite(ports.inputs, ports.outputs, into / path.name)
        with LITERT.start(Path(__file__).with_name("litert_script.py"), job) as call:
            call("run_once", "run the file", path=str((into / path.name).absolute()))
        return ports

    return converted(model, job, path.parent, convert)


def _advice(details: Details, ports: Ports) -> list[str]:
    lines = []
    if maps := [port.name for port in ports.interface.outputs if TO_NCHW in port.postprocess[:1]]:
        lines.append(f"These outputs are NHWC, where the source has NCHW: {some_of(maps)}.")
    for name, port in details.integer_ports.items():
        if name in ports.inputs:
            rule = f"round(value / {port.scale:.7g}) {port.zero_point:+}, clipped to that type"
            lines.append(f"The file takes {name} as {port.dtype}: {rule}.")
    if outputs := [port for name, port in details.integer_ports.items() if name in ports.outputs]:
        lines.append(
            f"The file gives {outputs[0].dtype}: value = (integer - zero_point) * scale. Each output has its own two "
            "numbers, in the file and in the manifest's target.integer_ports."
        )
    if nodes := details.float_nodes:
        lines.append(f"These nodes compute in float, so an NPU leaves them to the CPU: {some_of(nodes)}.")
    return lines
