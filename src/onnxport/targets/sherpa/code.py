"""The code in the report. It loads the bundle with the call that was checked."""

import json

from onnxport.codegen.script import Script
from onnxport.core.manifest import Manifest
from onnxport.core.target import Snippet
from onnxport.targets.sherpa.bundle import Details
from onnxport.targets.sherpa.recognizer import constructor, silence


def snippets(manifest: Manifest) -> list[Snippet]:
    speech = manifest.target.details(Details).speech
    script = Script("import sherpa_onnx", "import soundfile")
    name, files, settings = constructor(speech, manifest.target.precision)
    with script.block(f"recognizer = sherpa_onnx.{name}("):
        script.add(*(f"{key}={json.dumps(value)}," for key, value in (files | settings).items()))
    script.add(
        ")",
        "",
        'audio, rate = soundfile.read("speech.wav", dtype="float32", always_2d=True)',
        "audio = audio.mean(axis=1)  # mono; sherpa-onnx resamples it",
    )
    if speech.streaming:
        before, after = (samples / speech.sample_rate for samples in silence(speech))
        script.add(
            f"audio = np.pad(audio, (round({before:g} * rate), round({after:g} * rate)))  # or the ends are not heard",
            "",
            "stream = recognizer.create_stream()",
            "for start in range(0, len(audio), rate // 10):  # as it would come from a microphone",
            "    stream.accept_waveform(rate, audio[start : start + rate // 10])",
            "    while recognizer.is_ready(stream):",
            "        recognizer.decode_stream(stream)",
            "stream.input_finished()",
            "while recognizer.is_ready(stream):",
            "    recognizer.decode_stream(stream)",
            "print(recognizer.get_result(stream))",
        )
    else:
        script.add(
            "",
            "stream = recognizer.create_stream()",
            "stream.accept_waveform(rate, audio)",
            "recognizer.decode_stream(stream)",
            "print(stream.result.text)",
        )
    return [Snippet("In sherpa-onnx", str(script))]
