"""The code in the report. It loads the bundle with the call that was checked."""

import json

from onnxport.codegen.script import Script
from onnxport.core.manifest import Manifest
from onnxport.core.target import Snippet
from onnxport.targets.sherpa.bundle import Details


def snippets(manifest: Manifest) -> list[Snippet]:
    family = manifest.target.details(Details).family
    script = Script(f"import sherpa_onnx  # {family.least_version().version} or newer", "import soundfile")
    constructor = family.constructor(manifest.target.precision)
    with script.block(f"recognizer = sherpa_onnx.{constructor.name}("):
        script.add(
            *(f"{key}={json.dumps(value)}," for key, value in (constructor.files | constructor.settings).items())
        )
    script.add(
        ")",
        "",
        'audio, rate = soundfile.read("speech.wav", dtype="float32", always_2d=True)',
        "audio = audio.mean(axis=1)  # mono; sherpa-onnx resamples it",
        *family.decoding_code(),
    )
    return [Snippet("In sherpa-onnx", str(script))]
