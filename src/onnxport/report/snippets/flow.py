"""The way from files to results, around the one line that depends on the runtime."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxport.core.images import pixels_for
from onnxport.core.interface import Input, Interface, Output, Scale
from onnxport.core.steps import Resize
from onnxport.core.steps.points import Voxelize
from onnxport.core.steps.segmentation import ResizeLogits
from onnxport.report.snippets.script import Script
from onnxport.report.snippets.steps import add_steps, add_voxels

Call = Callable[[list[str]], str]
"""From the variables that hold the inputs to an expression for the list of outputs."""
_READ_PICTURE = '{} = cv2.imread("{}.jpg")[None, ..., ::-1]  # a batch of one, in RGB'


def add_flow(script: Script, interface: Interface, call: Call) -> None:
    inputs, outputs = interface.inputs, interface.outputs
    if len(inputs) == len(outputs) == 1 and inputs[0].kind == "image" and inputs[0].window and outputs[0].label_steps:
        return _add_sliding_window(script, inputs[0], outputs[0], call)
    fed = add_inputs(script, inputs)
    results = [script.name(port.key) for port in outputs]
    script.add("", f"[{', '.join(results)}] = {call(fed)}", "")
    resizes = [step for port in outputs for step in port.postprocess if isinstance(step, ResizeLogits)]
    if not all(step.height and step.width for step in resizes):
        script.add(f"height, width = {fed[0]}.shape[{'1:3' if inputs[0].layout == 'NHWC' else '2:'}]")
    shown = []
    for port, name in zip(outputs, results, strict=True):
        add_steps(script, name, [step for step in port.postprocess if step in port.score_steps])
        shown.append(script.name("labels") if port.label_steps else name)
        add_steps(script, shown[-1], [step for step in port.postprocess if step in port.label_steps], name)
    return script.add(f"print({', '.join(shown)})")


def add_inputs(script: Script, ports: Sequence[Input]) -> list[str]:
    """Returns the variables, in the order of the ports."""
    names, has_voxels = [], False
    for port in ports:
        names.append(name := script.name(port.name))
        voxelize = next((step for step in port.preprocess if isinstance(step, Voxelize)), None)
        if port.kind == "image":
            script.add(_READ_PICTURE.format(name, "picture" if len(ports) == 1 else name))
            if port.scale and not any(isinstance(step, Resize) for step in port.preprocess):
                _add_scaling(script, name, port.scale)
        elif voxelize and not has_voxels:
            points, has_voxels = script.name("points"), True
            read = f'np.fromfile("cloud.bin", np.float32).reshape(-1, {max(voxelize.channels, 3)})'
            script.add(f"{points} = {read}  # or as many columns as your file has")
            add_voxels(script, voxelize, points)
        elif not voxelize:
            script.add(f'{name} = np.load("{name}.npy")')
        add_steps(script, name, port.preprocess)
        _fill_batch(script, name, port)
    return names


def _fill_batch(script: Script, name: str, port: Input) -> None:
    batch = port.shape[0] if port.shape else None
    if port.kind == "image" and isinstance(batch, int) and batch > 1:
        script.add(f"{name} = {name}.repeat({batch}, 0)  # the model takes {batch} pictures at once")


def _add_scaling(script: Script, name: str, scale: Scale) -> None:
    script.add("# The size at which the model was tested.")
    size = f"{scale.width}, {scale.height}"
    if scale.keep_ratio:
        long, short = sorted((scale.height, scale.width), reverse=True)
        script.add(
            f"height, width = {name}.shape[1:3]",
            f"factor = min({long} / max(height, width), {short} / min(height, width))",
        )
        size = "int(width * factor + 0.5), int(height * factor + 0.5)"
    script.add(f"{name} = cv2.resize({name}[0], ({size}))[None]")


def _add_sliding_window(script: Script, source: Input, result: Output, call: Call) -> None:
    assert source.window
    (high, wide), (down, across) = source.window, source.stride or source.window
    script.add(_READ_PICTURE.format("picture", "picture"))
    if source.scale:
        _add_scaling(script, "picture", source.scale)
    filling = pixels_for(np.zeros((1, 1, 1, 1)), source.model_copy(update={"layout": "NHWC"})).ravel().tolist()
    kind = "np.float32" if any(filling) else "np.uint8"
    script.add(
        "height, width = picture.shape[1:3]",
        f"canvas = np.full((max(height, {high}), max(width, {wide}), 3), {filling}, {kind})",
        "canvas[:height, :width] = picture[0]  # A picture that is smaller than the window is filled up.",
        "",
        "total, visits = None, np.zeros(canvas.shape[:2], np.float32)",
    )
    fed, scores, labels = script.name(source.name), script.name(result.key), script.name("labels")
    steps = [step.for_input(high, wide) if isinstance(step, ResizeLogits) else step for step in result.postprocess]
    with (
        script.block(f"for top in [*range(0, height - {high}, {down}), max(height - {high}, 0)]:"),
        script.block(f"for left in [*range(0, width - {wide}, {across}), max(width - {wide}, 0)]:"),
    ):
        script.add(f"window = np.s_[top : top + {high}, left : left + {wide}]", f"{fed} = canvas[window][None]")
        add_steps(script, fed, [step for step in source.preprocess if not isinstance(step, Resize)])
        _fill_batch(script, fed, source)
        script.add(f"[{scores}] = {call([fed])}")
        add_steps(script, scores, steps[:-1])
        script.add(
            "if total is None:",
            f"    total = np.zeros((*{scores}.shape[:2], *visits.shape), np.float32)",
            f"total[..., window[0], window[1]] += {scores}",
            "visits[window] += 1",
        )
    script.add("", f"{scores} = (total / visits)[..., :height, :width]")
    add_steps(script, labels, steps[-1:], scores)
    script.add(f"print({labels})")
