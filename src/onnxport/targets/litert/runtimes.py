"""LiteRT on this PC, and in the programs that `onnxport code` writes."""

import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from onnxport.core.board import Library
from onnxport.core.job import Job
from onnxport.core.running import Candidate
from onnxport.core.target import Runtime, RuntimesByLanguage
from onnxport.precision import Precision
from onnxport.program.ports import Interface
from onnxport.targets.shared.vendor import Vendor

PACKAGE = "ai-edge-litert"
LIBRARY = Library("LiteRt", (), "LITERT")
_HERE = Path(__file__).parent
_IN_PYTHON = Runtime(_HERE / "litert_network.py", "LiteRT", PACKAGE, {"xnnpack": True}, module="ai_edge_litert")
_MAKEFILE = """
# The folder with libLiteRt.so, such as ai_edge_litert of LiteRT's Python package. No header is needed.
LITERT ?= /usr/local/lib
RUNTIME_LIBS += -L$(LITERT) -Wl,-rpath,$(abspath $(LITERT)) -lLiteRt
"""
_CMAKE = """
# LITERT is the folder with libLiteRt.so, such as ai_edge_litert of LiteRT's Python package. No header is needed.
find_library(LITERT_LIBRARY LiteRt HINTS "${LITERT}" CMAKE_FIND_ROOT_PATH_BOTH)
if(NOT LITERT_LIBRARY)
  message(FATAL_ERROR "libLiteRt was not found. Name its folder with -DLITERT=DIR.")
endif()
target_link_libraries(${LIBRARY} PRIVATE "${LITERT_LIBRARY}")
"""
_IN_C = Runtime(_HERE / "litert_network.c", "LiteRT 2.4 or newer", _MAKEFILE, cmake=_CMAKE, library=LIBRARY)
CODE: RuntimesByLanguage = {"python": lambda manifest, file: _IN_PYTHON, "c": lambda manifest, file: _IN_C}


def _cause(text: str, log: str) -> str:
    """Return the error's text without the places in LiteRT's source."""
    return re.sub(r"\S+\.(cc|h):\d+ ", "", text)


LITERT = Vendor("LiteRT", "litert.log", _cause)


def candidates(path: Path, interface: Interface, precision: Precision, job: Job) -> list[Candidate]:
    """Return the file in XNNPACK, which is LiteRT's default, and in the built-in kernels that it falls back on."""
    note = "On the CPU, LiteRT reads fp16 weights and computes in fp32." if precision is Precision.FP16 else ""
    found = []
    for xnnpack in (True, False):
        title = f"LiteRT {version(PACKAGE)} {'with' if xnnpack else 'without'} XNNPACK"
        runtime = replace(_IN_PYTHON, settings={"xnnpack": xnnpack})
        found.append(replace(LITERT.candidate(path, runtime, title, interface, precision, job), note=note))
    return found
