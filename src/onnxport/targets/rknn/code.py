"""The runtimes on a Rockchip board."""

import re
from pathlib import Path

from onnxport.core.manifest import Manifest
from onnxport.core.target import Runtime, RuntimesByLanguage
from onnxport.errors import OnnxportError
from onnxport.targets.rknn.chips import INT8_ONLY_CHIPS, LITE_CHIPS, runtime_advice, runtime_library
from onnxport.targets.rknn.details import Details
from onnxport.targets.rknn.environment import PACKAGE, VERSIONS

_NOT_RUN = "This program has not run on a board."
_UCLIBC = (
    "The {chip} is a 32-bit ARM with uClibc, so an aarch64 or glibc compiler does not fit. "
    "Build with that of its SDK: make CC=arm-rockchip830-linux-uclibcgnueabihf-gcc"
)
_MAKEFILE = """
# The folder rknpu2/runtime/Linux/librknn_api of Rockchip's rknn-toolkit2.
RKNN ?= librknn_api
RKNN_LIB ?= $(RKNN)/{folder}
RUNTIME_FLAGS += -isystem $(RKNN)/include
RUNTIME_LIBS += -L$(RKNN_LIB) -l{library}
"""


def _toolkit_version(manifest: Manifest) -> str:
    """A board's runtime must be at least as new as the toolkit that built the file."""
    version = manifest.versions.get(PACKAGE, "")
    return version if re.fullmatch(r"\d+(\.\d+)+", version) else VERSIONS[0]


def _in_python(manifest: Manifest, file: str) -> Runtime:
    if (chip := manifest.target.details(Details).chip) not in LITE_CHIPS:
        raise OnnxportError(f"Rockchip has no Python runtime for the {chip}.", "Use --language c.")
    shapes = [
        port.shape if port.shape and all(isinstance(size, int) for size in port.shape) else None
        for port in manifest.program.networks[file].outputs
    ]
    source = Path(__file__).with_name("rknn_network.py")
    version = _toolkit_version(manifest)
    title, note = f"rknn-toolkit-lite2 {version} or newer", f"{runtime_advice(chip, version)} {_NOT_RUN}"
    return Runtime(source, title, f'"rknn-toolkit-lite2>={version}"', {"shapes": shapes}, note)


def _in_c(manifest: Manifest, file: str) -> Runtime:
    chip, version = manifest.target.details(Details).chip, _toolkit_version(manifest)
    library, has_uclibc = runtime_library(chip), chip in INT8_ONLY_CHIPS
    makefile = _MAKEFILE.format(folder="armhf-uclibc" if has_uclibc else "aarch64", library=library)
    notes = [runtime_advice(chip, version), _NOT_RUN]
    if has_uclibc:
        notes.append(_UCLIBC.format(chip=chip))
        makefile = f"# {notes[-1]}{makefile}"
    source, settings = Path(__file__).with_name("rknn_network.c"), {"zero_copy": chip not in LITE_CHIPS}
    return Runtime(source, f"lib{library} {version} or newer", makefile, settings, " ".join(notes))


CODE: RuntimesByLanguage = {"python": _in_python, "c": _in_c}
