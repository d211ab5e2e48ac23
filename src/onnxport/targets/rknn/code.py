"""The runtimes on a Rockchip board."""

from pathlib import Path

from onnxport.core.errors import OnnxportError
from onnxport.core.manifest import Manifest
from onnxport.core.target import Runtime, RuntimesByLanguage
from onnxport.targets.rknn.chips import LITE_CHIPS, runtime_library
from onnxport.targets.rknn.details import Details

_NOT_RUN = "This program has not run on a board."
_MAKEFILE = """
# The folder rknpu2/runtime/Linux/librknn_api of Rockchip's rknn-toolkit2.
RKNN ?= librknn_api
RKNN_LIB ?= $(RKNN)/{folder}
RUNTIME_FLAGS += -isystem $(RKNN)/include
RUNTIME_LIBS += -L$(RKNN_LIB) -l{library}
"""


def _in_python(manifest: Manifest, file: str) -> Runtime:
    if (chip := manifest.target.details(Details).chip) not in LITE_CHIPS:
        raise OnnxportError(f"Rockchip has no Python runtime for the {chip}.", "Use --language c.")
    shapes = [
        port.shape if port.shape and all(isinstance(size, int) for size in port.shape) else None
        for port in manifest.interface_of(file).outputs
    ]
    source = Path(__file__).with_name("rknn_network.py")
    return Runtime(source, "rknn-toolkit-lite2 2.3 or newer", "rknn-toolkit-lite2", {"shapes": shapes}, _NOT_RUN)


def _in_c(manifest: Manifest, file: str) -> Runtime:
    chip, toolkit = manifest.target.details(Details).chip, manifest.versions.get("rknn-toolkit2")
    library = runtime_library(chip)
    makefile = _MAKEFILE.format(folder="armhf-uclibc" if library == "rknnmrt" else "aarch64", library=library)
    note = f"The board's lib{library} must read files of toolkit {toolkit}. " if toolkit else ""
    source, settings = Path(__file__).with_name("rknn_network.c"), {"zero_copy": chip not in LITE_CHIPS}
    return Runtime(source, f"lib{library} 2.3.2 or newer", makefile, settings, note + _NOT_RUN)


CODE: RuntimesByLanguage = {"python": _in_python, "c": _in_c}
