"""A bundle's ONNX files in onnxruntime, for the targets that write some: as a candidate, and as code."""

from dataclasses import replace
from pathlib import Path

from onnxport.core.board import Library
from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.core.running import Candidate, Runner, program_runner
from onnxport.core.target import Runtime, RuntimesByLanguage
from onnxport.formats.onnx import read_onnx
from onnxport.passes.precision.as_written import NOTE, as_written_runner
from onnxport.precision import Precision
from onnxport.program import Program
from onnxport.runners.ort import ort_runner

LIBRARY = Library("onnxruntime", ("onnxruntime_c_api.h",), "ONNXRUNTIME")
_MAKEFILE = """
# A release of onnxruntime, or the prefix where it is installed.
ONNXRUNTIME ?= /usr/local
RUNTIME_FLAGS += $(addprefix -isystem $(ONNXRUNTIME)/,include include/onnxruntime include/onnxruntime/core/session)
RUNTIME_LIBS += -L$(ONNXRUNTIME)/lib -Wl,-rpath,$(abspath $(ONNXRUNTIME))/lib -lonnxruntime
"""
_CMAKE = """
link_runtime(ONNXRUNTIME HEADER onnxruntime_c_api.h NAMES onnxruntime
  FOLDERS include include/onnxruntime include/onnxruntime/core/session lib lib64)
"""


def onnx_candidate(
    folder: Path, program: Program, main_file: str, precision: Precision = Precision.FP32, *, optimize: bool = False
) -> Candidate:
    """The program in onnxruntime. The names of its networks are those of ONNX files in `folder`."""
    # Only the optimiser turns a quantised graph into the integer kernels that applications run.
    optimize = optimize or precision is Precision.INT8
    runners = {file: ort_runner(folder / file, optimize=optimize) for file in program.order}
    return Candidate(main_file, program_runner(program, runners), precision, interface=program.interface)


def as_written_candidate(folder: Path, program: Program, main_file: str, job: Job) -> Candidate:
    """The program with every tensor rounded to fp16. The plain candidate cannot show an overflow."""

    def runner_of(file: str) -> Runner:
        return as_written_runner(lambda: read_onnx(folder / file).model, job.scratch)

    runner = program_runner(program, {file: runner_of(file) for file in program.order})
    return Candidate(main_file, runner, Precision.FP16, interface=program.interface, note=NOTE)


def load_onnx(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    """`Target.load`, for a bundle of ONNX files."""
    program, file, precision = manifest.program, str(manifest.target.file), manifest.target.precision
    candidates = [onnx_candidate(folder, program, file, precision)]
    if precision is Precision.FP16:
        candidates.append(as_written_candidate(folder, program, file, job))
    return candidates


def onnxruntime_in_python(manifest: Manifest, file: str) -> Runtime:
    source = Path(__file__).with_name("onnxruntime_network.py")
    settings = {"optimize": _optimizes(manifest, file)}
    return Runtime(source, "onnxruntime 1.24 or newer", "onnxruntime", settings, module="onnxruntime")


def onnxruntime_in_c(manifest: Manifest, file: str) -> Runtime:
    runtime = onnxruntime_in_python(manifest, file)
    return replace(runtime, source=runtime.source.with_suffix(".c"), needs=_MAKEFILE, cmake=_CMAKE, library=LIBRARY)


def _optimizes(manifest: Manifest, file: str) -> bool:
    """Whether the file may run with onnxruntime's optimiser on.

    The only check that can fail without failing the export is the one with the optimiser on.
    """
    return not any(check.file == file and check.verdict == "failed" and not check.decisive for check in manifest.checks)


ONNXRUNTIME_CODE: RuntimesByLanguage = {"python": onnxruntime_in_python, "c": onnxruntime_in_c}
