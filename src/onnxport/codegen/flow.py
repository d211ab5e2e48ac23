"""The way from files to the answer, around the lines that depend on the runtime."""

from collections.abc import Callable, Iterable, Sequence

from onnxport.codegen.script import Script
from onnxport.core.interface import Input, Interface
from onnxport.core.manifest import Manifest
from onnxport.core.stages import StagePlan, joined, label_calls, plan_stages, size_calls
from onnxport.data.points import grid_step
from onnxport.processing import Call
from onnxport.processing.masks import INFER
from onnxport.tasks import find_task
from onnxport.tasks.choice import task_of_bundle

RunLine = Callable[[list[str]], str]
"""From the variables that hold a file's inputs to an expression for the list of its outputs."""


def add_flow(script: Script, manifest: Manifest, stages: Sequence[tuple[Interface, RunLine]]) -> None:
    interfaces = [interface for interface, _ in stages]
    ends, plans = joined(interfaces), plan_stages(interfaces)
    wrapping = find_task(task_of_bundle(manifest, ends).name).wrapping(ends)
    labels = [call for port in ends.outputs for call in label_calls(port)]
    labels += ends.answer_calls
    around = [*wrapping.inside, *wrapping.calls] if wrapping else [*size_calls(ends), *labels]
    for call in [*(call for plan in plans for call in _calls_in(plan)), *around]:
        script.define(call.function)

    def add_stages() -> None:
        for plan, (_, run_line) in zip(plans, stages, strict=True):
            _add_calls(script, plan.before)
            fed, results = ([*map(script.variable, names.values())] for names in (plan.inputs, plan.outputs))
            script.add(f"[{', '.join(results)}] = {run_line(fed)}")
            _add_calls(script, [call for calls in plan.after.values() for call in calls])

    _add_reading(script, ends.inputs)
    if wrapping:
        script.add("", "")
        with script.block(f"def {script.variable(INFER)}({script.variable(ends.inputs[0].key)}):"):
            add_stages()
            _add_calls(script, wrapping.inside)
            script.add(f"return {script.variable(wrapping.output.key)}")
        script.add("", "")
        _add_calls(script, wrapping.calls)
        shown = list(wrapping.calls[-1].gives)
    else:
        _add_calls(script, size_calls(ends))
        add_stages()
        _add_calls(script, labels)
        outputs = [port.labels_key if port.label_steps else port.key for port in ends.outputs]
        shown = list(labels[-1].gives) if ends.postprocess else outputs
    script.add(f"print({', '.join(map(script.variable, shown))})")


def add_inputs(script: Script, interface: Interface) -> dict[str, str]:
    """Only the steps before the model. Returns the variable for each input."""
    (plan,) = plan_stages([interface])
    for call in plan.before:
        script.define(call.function)
    _add_reading(script, interface.inputs)
    _add_calls(script, plan.before)
    return {port: script.variable(value) for port, value in plan.inputs.items()}


def _calls_in(plan: StagePlan) -> list[Call]:
    return [*plan.before, *(call for calls in plan.after.values() for call in calls)]


def _add_calls(script: Script, calls: Iterable[Call]) -> None:
    for call in calls:
        script.call(call)


def _add_reading(script: Script, inputs: Sequence[Input]) -> None:
    ports = list({port.key: port for port in inputs}.values())
    for port in ports:
        name = script.variable(port.key)
        if port.kind == "image":
            script.require("import cv2")
            file = f"{name}.jpg" if ports[1:] else "picture.jpg"
            script.add(f'{name} = cv2.imread("{file}")[None, ..., ::-1]  # a batch of one, in RGB')
        elif port.kind == "audio":
            script.require("import soundfile")
            script.add(f'{name}, _ = soundfile.read("speech.wav", dtype="float32")  # mono, at {port.sample_rate} Hz')
        elif port.kind == "text":
            script.require("from tokenizers import Tokenizer")
            script.add(f'{name} = np.array(["A text to try."])')
        elif step := grid_step([port]):
            read = f'np.fromfile("cloud.bin", np.float32).reshape(-1, {step.width})'
            script.add(f"{name} = {read}  # or as many columns as your file has")
        else:
            script.add(f'{name} = np.load("{name}.npy")')
