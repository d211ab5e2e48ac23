"""From a program's outputs to its answers: the labels of a segmentation, or the boxes of a detector."""

from collections.abc import Mapping

import numpy as np

from onnxport.errors import RunError
from onnxport.processing import Array, Call, Key, Tensors, calls_of, run_calls
from onnxport.processing.image import PICTURE_SIZE, PLACEMENT, size_of
from onnxport.processing.segmentation import INPUT_SIZE
from onnxport.program.images import before_steps, fitting, image_axes, image_layout
from onnxport.program.ports import Interface, Output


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


def answer_of(results: Mapping[Key, Array], interface: Interface, values: Mapping[Key, Array]) -> Array:
    """What the interface's own `postprocess` makes of the outputs. `values` are the inputs."""
    calls = interface.answer_calls
    try:
        with np.errstate(all="ignore"):
            known = run_calls(calls, {**run_calls(size_calls(interface), values), **results})
    except (ValueError, IndexError) as error:
        raise RunError(f"Its outputs do not have the shapes that the processing steps take: {error}.") from None
    return np.asarray(known[calls[-1].gives[0]])


def with_labels(results: Tensors, interface: Interface, values: Mapping[Key, Array]) -> Tensors:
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
