"""The runtime of a speech bundle. It is loaded with the call that was checked, and fed in the same way."""

from dataclasses import replace
from pathlib import Path

from onnxport.core.manifest import TRANSCRIPTS, Manifest
from onnxport.core.target import Runtime, RuntimesByLanguage
from onnxport.targets.sherpa.bundle import Details

_MAKEFILE = """
# A release of sherpa-onnx with its shared libraries. The folder of its Python package has them too.
SHERPA_ONNX ?= /usr/local
RUNTIME_FLAGS += -isystem $(SHERPA_ONNX)/include
RUNTIME_LIBS += -L$(SHERPA_ONNX)/lib -Wl,-rpath,$(abspath $(SHERPA_ONNX))/lib -lsherpa-onnx-c-api
"""


def _in_python(manifest: Manifest, file: str) -> Runtime:
    family = manifest.target.details(Details).family
    constructor, least = family.constructor(manifest.target.precision), family.least_version().version
    settings = {
        "constructor": constructor.name,
        "files": constructor.files,
        "settings": constructor.settings,
        "rate": family.recognizer.inputs[0].sample_rate,
        "feed": family.feeding(),
    }
    source, title = Path(__file__).with_name("sherpa_network.py"), f"sherpa-onnx {least} or newer"
    return Runtime(source, title, f'"sherpa-onnx>={least}"', settings, interface=family.recognizer, part=TRANSCRIPTS)


def _in_c(manifest: Manifest, file: str) -> Runtime:
    runtime, family = _in_python(manifest, file), manifest.target.details(Details).family
    constructor = family.constructor(manifest.target.precision)
    settings = {"streaming": constructor.name.startswith("Online"), "rate": runtime.settings["rate"]}
    settings |= constructor.files | constructor.settings | family.feeding().keywords
    return replace(runtime, source=runtime.source.with_suffix(".c"), needs=_MAKEFILE, settings=settings)


CODE: RuntimesByLanguage = {"python": _in_python, "c": _in_c}
