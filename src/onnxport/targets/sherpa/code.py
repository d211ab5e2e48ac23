"""The runtime of a speech bundle. It is loaded with the call that was checked, and fed in the same way."""

from collections.abc import Callable
from pathlib import Path

from onnxport.core.manifest import Manifest
from onnxport.core.running import TRANSCRIPTS
from onnxport.core.target import Language, Runtime
from onnxport.targets.sherpa.bundle import Details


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


CODE: dict[Language, Callable[[Manifest, str], Runtime]] = {"python": _in_python}
