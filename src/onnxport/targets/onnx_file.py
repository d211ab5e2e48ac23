"""A bundle's ONNX files in onnxruntime, for the targets that write some: as a candidate, and as code."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from onnxport.codegen.flow import add_flow
from onnxport.codegen.script import Script, literal
from onnxport.core.interface import Interface
from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.options import Precision
from onnxport.core.running import Candidate, Runner, chain
from onnxport.core.stages import joined
from onnxport.core.target import Snippet
from onnxport.formats.onnx import read_onnx
from onnxport.passes.precision.as_written import NOTE, as_written_runner
from onnxport.runtimes.ort import ort_runner


def onnx_candidate(
    path: Path, interface: Interface, precision: Precision = "fp32", *, optimize: bool = False
) -> Candidate:
    return chain_candidate(path.parent, {path.name: interface}, path.name, precision, optimize=optimize)


def chain_candidate(
    folder: Path,
    stages: Mapping[str, Interface],
    main_file: str,
    precision: Precision = "fp32",
    *,
    optimize: bool = False,
) -> Candidate:
    # Only the optimiser turns a quantised graph into the integer kernels that applications run.
    optimize = optimize or precision == "int8"
    runner = chain([(ort_runner(folder / file, optimize=optimize), interface) for file, interface in stages.items()])
    return Candidate(main_file, runner, precision, interface=joined(list(stages.values())))


def as_written_candidate(folder: Path, stages: Mapping[str, Interface], main_file: str, job: Job) -> Candidate:
    """A build in fp16 needs this beside the plain one, which cannot show an overflow."""

    def runner_of(file: str) -> Runner:
        return as_written_runner(lambda: read_onnx(folder / file).model, job.scratch)

    runner = chain([(runner_of(file), interface) for file, interface in stages.items()])
    return Candidate(main_file, runner, "fp16", interface=joined(list(stages.values())), note=NOTE)


def reopen_onnx(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    stages, file, precision = manifest.chain, str(manifest.target.file), manifest.target.precision
    candidate = chain_candidate(folder, stages, file, precision)
    return [candidate, as_written_candidate(folder, stages, file, job)] if precision == "fp16" else [candidate]


def onnxruntime_snippets(manifest: Manifest) -> list[Snippet]:
    return [Snippet("In onnxruntime", onnxruntime_code(manifest, manifest.chain))]


def onnxruntime_code(manifest: Manifest, stages: Mapping[str, Interface]) -> str:
    script, settings = Script("import onnxruntime"), ""
    # The only check that can fail without failing the export is the one with the optimiser on.
    if any(check.file in stages and check.verdict == "failed" and not check.decisive for check in manifest.checks):
        settings = ", settings"
        script.add(
            "settings = onnxruntime.SessionOptions()  # With its optimiser on, onnxruntime failed the check.",
            "settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL",
        )
    sessions = [f"session[{index}]" for index in range(len(stages))] if len(stages) > 1 else ["session"]
    loads = ", ".join(f"onnxruntime.InferenceSession({literal(file)}{settings})" for file in stages)
    script.add(f"session = [{loads}]" if len(stages) > 1 else f"session = {loads}", "")

    def run_line(session: str, interface: Interface, fed: list[str]) -> str:
        wanted = ", ".join(literal(port.name) for port in interface.outputs)
        feeds = ", ".join(f"{literal(port.name)}: {name}" for port, name in zip(interface.inputs, fed, strict=True))
        return f"{session}.run([{wanted}], {{{feeds}}})"

    pairs = zip(sessions, stages.values(), strict=True)
    add_flow(script, manifest, [(interface, partial(run_line, session, interface)) for session, interface in pairs])
    return str(script)
