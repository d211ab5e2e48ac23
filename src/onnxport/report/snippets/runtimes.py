"""How each runtime loads a file and runs it."""

import json
import re

from onnxport.core.manifest import Manifest
from onnxport.core.speech import SPEECH, Speech
from onnxport.report.snippets.flow import add_flow, add_inputs
from onnxport.report.snippets.script import Script, literal

_LOADING_CALL = re.compile(r"^ *(sherpa_onnx\.[\w.]+)\((.*)\)$", re.MULTILINE)


def in_onnxruntime(manifest: Manifest, file: str) -> str:
    script, interface, settings = Script("import onnxruntime"), manifest.interface_of(file), ""
    if any(
        (check.file, check.verdict) == (file, "failed") and "optimiser on" in check.runtime for check in manifest.checks
    ):
        settings = ", settings"
        script.add(
            "settings = onnxruntime.SessionOptions()  # With its optimiser on, onnxruntime failed the check.",
            "settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL",
        )
    script.add(f"session = onnxruntime.InferenceSession({literal(file)}{settings})", "")

    def call(fed: list[str]) -> str:
        wanted = ", ".join(literal(port.name) for port in interface.outputs)
        feeds = ", ".join(f"{literal(port.name)}: {name}" for port, name in zip(interface.inputs, fed, strict=True))
        return f"session.run([{wanted}], {{{feeds}}})"

    add_flow(script, interface, call)
    return str(script)


def in_rknn_lite(manifest: Manifest) -> str:
    script, file = Script("from rknnlite.api import RKNNLite"), str(manifest.target.file)
    script.add(
        "rknn = RKNNLite()",
        f"if rknn.load_rknn({literal(file)}) or rknn.init_runtime():",
        '    raise SystemExit("The NPU could not load the model.")',
        "",
    )

    def call(fed: list[str]) -> str:
        return f"rknn.inference([{', '.join(f'np.ascontiguousarray({name})' for name in fed)}])"

    add_flow(script, manifest.interface_of(file), call)
    script.add("rknn.release()")
    return str(script)


def in_sherpa(manifest: Manifest) -> str:
    """The loading call is the one in the advice, as that is the one that was checked."""
    speech, script = (
        Speech.model_validate(getattr(manifest.target, SPEECH)),
        Script("import sherpa_onnx", "import soundfile"),
    )
    constructor, arguments = _LOADING_CALL.findall("\n".join(manifest.advice))[0]
    with script.block(f"recognizer = {constructor}("):
        script.add(*(f"{argument}," for argument in re.split(r", (?=\w+=)", arguments)))
    script.add(
        ")",
        "",
        'audio, rate = soundfile.read("speech.wav", dtype="float32", always_2d=True)',
        "audio = audio.mean(axis=1)  # mono; sherpa-onnx resamples it",
    )
    if streaming := speech.streaming:
        before, after = (
            frames * speech.front_end["window_stride"] for frames in (streaming.past, streaming.window - streaming.past)
        )
        script.add(
            f"audio = np.pad(audio, (round({before:g} * rate), round({after:g} * rate)))  # or the ends are not heard"
        )
    script.add("", "stream = recognizer.create_stream()")
    if speech.streaming:
        script.add(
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
            "stream.accept_waveform(rate, audio)", "recognizer.decode_stream(stream)", "print(stream.result.text)"
        )
    return str(script)


def inputs_only(manifest: Manifest) -> str:
    script = Script()
    script.add(*(f'{name}.tofile("{name}.raw")' for name in add_inputs(script, manifest.inputs)))
    return str(script)


def in_libspconv(manifest: Manifest) -> str:
    grid = ", ".join(str(int(size)) for size in getattr(manifest.target, "grid", ()))
    step = next(step for port in manifest.inputs for step in port.preprocess if step.op == "voxelize")
    file = json.dumps(manifest.target.file)
    precision = "Int8" if manifest.target.precision == "int8" else "Float16"
    lines = [
        '#include "onnx-parser.hpp"',
        '#include "spconv/engine.hpp"',
        "",
        f"auto engine = spconv::load_engine_from_onnx({file}, spconv::Precision::{precision});",
        "",
        "// features and coords point to the two arrays from above, in GPU memory. They have `count` rows.",
        f"engine->input(0)->features().reference(features, {{count, {step.channels}}}, spconv::DataType::Float16);",
        "engine->input(0)->indices().reference(coords, {count, 4}, spconv::DataType::Int32);",
        f"engine->input(0)->set_grid_size({{{grid}}});",
        "engine->forward(stream);",
        "",
        "auto& result = engine->output(0)->features();  // float16, in GPU memory",
        *(f"// Then {step.describe()}." for port in manifest.outputs[:1] for step in port.postprocess),
    ]
    return "\n".join(lines) + "\n"
