"""A bundle's ONNX files in onnxruntime, for the targets that write some: as a candidate, and as code."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.options import Precision
from onnxport.core.running import Candidate, Runner, chain
from onnxport.core.stages import joined
from onnxport.core.target import Runtime
from onnxport.formats.onnx import read_onnx
from onnxport.passes.precision.as_written import NOTE, as_written_runner
from onnxport.program.ports import Interface
from onnxport.runners.ort import ort_runner

_MAKEFILE = """
# A release of onnxruntime, or the prefix where it is installed.
ONNXRUNTIME ?= /usr/local
RUNTIME_FLAGS += $(addprefix -isystem $(ONNXRUNTIME)/,include include/onnxruntime include/onnxruntime/core/session)
RUNTIME_LIBS += -L$(ONNXRUNTIME)/lib -Wl,-rpath,$(abspath $(ONNXRUNTIME))/lib -lonnxruntime
"""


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


def onnxruntime_in_python(manifest: Manifest, file: str) -> Runtime:
    source = Path(__file__).with_name("onnxruntime_network.py")
    return Runtime(source, "onnxruntime 1.24 or newer", "onnxruntime", {"optimize": _optimizes(manifest, file)})


def onnxruntime_in_c(manifest: Manifest, file: str) -> Runtime:
    return replace(
        runtime := onnxruntime_in_python(manifest, file), source=runtime.source.with_suffix(".c"), needs=_MAKEFILE
    )


def _optimizes(manifest: Manifest, file: str) -> bool:
    """The only check that can fail without failing the export is the one with the optimiser on."""
    return not any(check.file == file and check.verdict == "failed" and not check.decisive for check in manifest.checks)
