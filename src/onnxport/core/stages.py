"""A model is a chain of stages. Each is a file with host steps on both sides, and all share one set of named values.

An input whose key is that of an earlier stage's output is fed from it. Most models have one stage.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxport.errors import RunError
from onnxport.processing import Array, Call, calls_of, run_calls
from onnxport.processing.image import PICTURE_SIZE, PLACEMENT, fill_batch, size_of
from onnxport.processing.segmentation import INPUT_SIZE
from onnxport.program.images import before_steps, fitting, image_axes, image_layout
from onnxport.program.ports import Input, Interface, Output


@dataclass(frozen=True)
class StagePlan:
    """What happens around one stage. It is run in verification and written out by `onnxport code`."""

    before: list[Call]
    inputs: dict[str, str]
    """For each of the file's inputs, the named value that it is fed."""
    outputs: dict[str, str]
    """For each of the file's outputs, the named value that it becomes."""
    after: dict[str, list[Call]]
    """For each of the file's outputs, the calls that lead on to the source's own output."""


def plan_stages(stages: Sequence[Interface]) -> list[StagePlan]:
    readers = Counter(port.key for stage in stages for port in stage.inputs)
    plans = []
    for stage in stages:
        # Steps work in place, unless another input starts from the same value.
        inputs = {p.name: f"{p.name} input" if p.preprocess and readers[p.key] > 1 else p.key for p in stage.inputs}
        before = [call for port in stage.inputs for call in _input_calls(port, inputs[port.name])]
        after = {port.name: calls_of(port.score_steps, port.key, port.key) for port in stage.outputs}
        plans.append(StagePlan(before, inputs, {port.name: port.key for port in stage.outputs}, after))
    return plans


def _input_calls(port: Input, result: str) -> list[Call]:
    calls, batch = calls_of(port.preprocess, port.key, result), (port.shape or [None])[0]
    if port.kind == "image" and isinstance(batch, int) and batch > 1:
        calls.append(Call(fill_batch, (result,), (result,), {"batch": batch}))
    return calls


def joined(stages: Sequence[Interface]) -> Interface:
    """The two ends of a chain: the inputs that no earlier stage feeds, and the outputs that no later one reads."""
    inputs, outputs = list[Input](), list[Output]()
    for stage in stages:
        made, read = {port.key for port in outputs}, {port.key for port in stage.inputs}
        inputs += [port for port in stage.inputs if port.key not in made]
        outputs = [port for port in outputs if port.key not in read] + stage.outputs
    return Interface(inputs=inputs, outputs=outputs, postprocess=stages[-1].postprocess)


def feed_for(ports: Sequence[Input], values: Mapping[str, Array]) -> dict[str, Array]:
    """What a file with these inputs is given for a sample."""
    (plan,) = plan_stages([Interface(inputs=list(ports), outputs=[])])
    known = run_calls(plan.before, values)
    return {port: known[name] for port, name in plan.inputs.items()}


def label_calls(port: Output) -> list[Call]:
    return calls_of(port.label_steps, port.key, port.labels_key)


def size_calls(interface: Interface) -> list[Call]:
    """What the steps after the model need to know of its first input. They come before all other calls."""
    later = [*(call for port in interface.outputs for call in label_calls(port)), *interface.answer_calls]
    if not (needed := {INPUT_SIZE, PICTURE_SIZE, PLACEMENT} & {name for call in later for name in call.takes}):
        return []
    first = before_steps(interface.inputs[0])
    axes = image_axes("NHWC" if first.kind == "image" else image_layout(first))[:2]
    calls = [Call(size_of, (first.key,), (name,), {"axes": axes}) for name in sorted(needed - {PLACEMENT})]
    fit = fitting(first)
    return [*calls, fit.placement(first.key, PLACEMENT)] if fit and PLACEMENT in needed else calls


def answer_of(results: Mapping[str, Array], interface: Interface, values: Mapping[str, Array]) -> Array:
    """What the interface's own `postprocess` makes of the outputs. `values` are the inputs."""
    calls = interface.answer_calls
    try:
        with np.errstate(all="ignore"):
            known = run_calls(calls, {**run_calls(size_calls(interface), values), **results})
    except (ValueError, IndexError) as error:
        raise RunError(f"Its outputs do not have the shapes that the host steps take: {error}.") from None
    return np.asarray(known[calls[-1].gives[0]])


def with_labels(results: dict[str, Array], interface: Interface, values: Mapping[str, Array]) -> dict[str, Array]:
    """`results` with the labels and the answer that it lacks, under their keys. `values` are the inputs."""
    results, key = dict(results), interface.answer_key
    # A candidate whose outputs were matched by position leaves this to the reference's steps, which know the names.
    made = {name for call in [*size_calls(interface), *interface.answer_calls] for name in call.gives}
    taken = {name for call in interface.answer_calls for name in call.takes}
    if key and key not in results and taken <= made | results.keys():
        results[key] = answer_of(results, interface, values)
    for port in interface.outputs:
        if port.label_steps and port.labels_key not in results and np.ndim(results.get(port.key, 0)) == 4:
            sizes = run_calls(size_calls(interface), values)
            results[port.labels_key] = run_calls(label_calls(port), sizes | results)[port.labels_key]
    return results
