"""NVIDIA's sparse convolution library. Generated code runs the backbone in it, and a head in onnxruntime."""

from collections.abc import Iterable
from pathlib import Path

from onnxport.core.job import Job, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model, ModelKind
from onnxport.core.records import Findings
from onnxport.core.running import Candidate
from onnxport.core.target import Artifacts, CheckingTarget, QuantizationPlan, Runtime, RuntimesByLanguage
from onnxport.data.points import voxelize_step
from onnxport.errors import OnnxportError
from onnxport.options.dense import ShapeOptions
from onnxport.precision import Precision
from onnxport.targets.libspconv.build import Details, executor_candidate, quantization_plan, write_bundle
from onnxport.targets.libspconv.check import check_file
from onnxport.targets.libspconv.options import LibspconvOptions
from onnxport.targets.libspconv.rewrite import KNOWN_OPERATORS, SWAP_IN_POSTPROCESSING
from onnxport.targets.onnx_file import onnxruntime_in_c

_MAKEFILE = """
# The folder libraries/3DSparseConvolution of NVIDIA's Lidar_AI_Solution. Its parser needs protobuf 3.21.
# With another version, first run: bash $(SPCONV)/src/onnx/make_pb.sh
SPCONV ?= 3DSparseConvolution
SPCONV_LIB ?= $(SPCONV)/libspconv/lib/aarch64_cuda12.8
CUDA_HOME ?= /usr/local/cuda
CXXFLAGS ?= -O2
SPCONV_FLAGS = -std=c++14 -I. -isystem $(SPCONV)/src -isystem $(SPCONV)/libspconv/include -isystem $(CUDA_HOME)/include
RUNTIME_FILES += onnx-parser.o onnx-ml.pb.o onnx-operators-ml.pb.o
RUNTIME_LIBS += -L$(SPCONV_LIB) -Wl,-rpath,$(abspath $(SPCONV_LIB)) -lspconv
RUNTIME_LIBS += -L$(CUDA_HOME)/lib64 -Wl,-rpath,$(abspath $(CUDA_HOME))/lib64 -lcudart -lprotobuf -lstdc++ -pthread
vpath %.cpp $(SPCONV)/src $(SPCONV)/src/onnx
libspconv_network.o: bundle.h
%.o: %.cpp
\t$(CXX) $(SPCONV_FLAGS) -fPIC $(CPPFLAGS) $(CXXFLAGS) -c $< -o $@
"""
_CMAKE = """
# SPCONV is the folder libraries/3DSparseConvolution of NVIDIA's Lidar_AI_Solution. Its parser needs protobuf 3.21.
enable_language(CXX)
set(SPCONV_LIB libspconv/lib/aarch64_cuda12.8 CACHE STRING "The folder of libspconv.so inside SPCONV")
set(CUDA_HOME /usr/local/cuda CACHE PATH "The folder of CUDA")
link_runtime(SPCONV HEADER spconv/engine.hpp NAMES spconv FOLDERS libspconv/include ${SPCONV_LIB})
link_runtime(CUDA_HOME HEADER cuda_runtime.h NAMES cudart FOLDERS include lib64)
target_include_directories(${LIBRARY} SYSTEM PRIVATE "${SPCONV}/src")
target_link_libraries(${LIBRARY} PRIVATE protobuf)
foreach(file onnx-parser.cpp onnx/onnx-ml.pb.cpp onnx/onnx-operators-ml.pb.cpp)
  target_sources(${LIBRARY} PRIVATE "${SPCONV}/src/${file}")
endforeach()
"""


def _in_c(manifest: Manifest, file: str) -> Runtime:
    if file != manifest.target.file:
        return onnxruntime_in_c(manifest, file)
    for port in manifest.outputs:
        if not port.shape or not all(isinstance(size, int) for size in port.shape):
            raise OnnxportError(
                f"onnxport has no C code for the sparse output {port.name!r}.",
                "Export the dense map that the backbone makes of it.",
            )
    step, grid = voxelize_step(manifest.inputs), manifest.target.details(Details).grid
    assert step is not None
    settings = {"int8_engine": manifest.target.precision is Precision.INT8, "max_voxels": step.max_voxels}
    return Runtime(
        Path(__file__).with_name("libspconv_network.cpp"),
        "libspconv 1.3",
        _MAKEFILE,
        settings | {"channels": step.channels} | {f"grid_{axis}": size for axis, size in enumerate(grid)},
        "Unless `protoc --version` gives 3.21, first run src/onnx/make_pb.sh in NVIDIA's 3DSparseConvolution. "
        "This program needs an NVIDIA GPU, and has not run on one.",
        cmake=_CMAKE,
    )


CODE: RuntimesByLanguage = {"c": _in_c}


class Libspconv(CheckingTarget[LibspconvOptions]):
    name = "libspconv"
    options = LibspconvOptions
    accepts = (ModelKind.SPARSE,)
    reads_samples = True
    checked_in = "our executor, which reads them as NVIDIA's parser does. libspconv does not run."
    caveats = ("libspconv itself, which needs an NVIDIA GPU.",)
    code = CODE

    def passes(self, options: LibspconvOptions, job: Job) -> Iterable[Pass]:
        return (KNOWN_OPERATORS, SWAP_IN_POSTPROCESSING)

    def compile(self, model: Model, options: LibspconvOptions, job: Job, folder: Path) -> Artifacts:
        return write_bundle(model, options, job, folder)

    def quantization_plan(self, model: Model, options: LibspconvOptions, job: Job) -> QuantizationPlan:
        return quantization_plan(model, options, job)

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        grid = tuple(manifest.target.details(Details).grid)
        return [executor_candidate(folder, manifest.program, grid, manifest.target.precision, job)]

    def check(self, path: Path, options: LibspconvOptions, shapes: ShapeOptions, job: Job) -> Findings:
        return check_file(path)


TARGET = Libspconv()
