"""The library as the reference: for the whole way to the outputs, and for each of our processing steps alone."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch

from onnxport.core.running import Candidate, Reference, Run, Runner, Sample
from onnxport.errors import RunError
from onnxport.processing import Array, Tensors, apply_steps
from onnxport.program.answers import answer_of
from onnxport.program.ports import Input, Interface
from onnxport.program.statements import feed_for
from onnxport.sources.hub.network import Decoding, Network
from onnxport.sources.pytorch.export import quiet
from onnxport.sources.pytorch.failures import error_text

_PREPARATION, _DECODING, _MOST_SAMPLES = "preparation", "decoding", 16
_GIVEN = "the sample"


def library_runner(network: Network, interface: Interface, module: Runner, library: str) -> Runner:
    """`module` takes what our processing steps give. It serves for an array that is the network's own input already."""
    port, first = interface.inputs[0], interface.outputs[0]
    keys = [output.scores_key or output.key for output in interface.outputs]

    def run(values: Tensors) -> Tensors:
        given = values[port.key]
        if not _is_raw(given, port):
            with module.through(interface).open() as run_module:
                return run_module(values)
        given = _whole_batch(given, port)
        found = network.predict(given) if network.predict else network.outputs(network.model, network.prepare(given))
        outputs = {key: each.numpy(force=True).copy() for key, each in zip(keys, found.values(), strict=True)}
        if network.decoding and first.scores_key:
            return {first.key: network.decoding.library(outputs, given)} | outputs
        return outputs

    return _in_library(library, run)


def preparation_check(
    network: Network, ports: list[Input], samples: Callable[[], list[Sample]], library: str
) -> tuple[Reference, Candidate]:
    first, names = ports[0], dict(zip((port.name for port in ports), network.examples, strict=True))

    def chosen() -> list[Sample]:
        real = [each for each in samples() if not each.generated][:_MOST_SAMPLES]
        return [each for each in real if _is_raw(each.values[first.key], first)] + network.edge_cases(ports)

    def theirs(values: Tensors) -> Tensors:
        prepared = network.prepare(_whole_batch(values[first.key], first))
        return {ours: prepared[name].numpy() for ours, name in names.items()}

    # A mask may well be all ones, and the types all zeros.
    reference = Reference(chosen, _in_library(library, theirs), _PREPARATION, fixed_outputs=frozenset([*names][1:]))
    return reference, Candidate(
        "the preparation", _on_the_host(lambda values: feed_for(ports, values)), part=_PREPARATION
    )


def decoding_check(decoding: Decoding, interface: Interface, library: str) -> tuple[Reference, Candidate]:
    interface, key = interface.model_copy(update={"postprocess": decoding.answer_steps}), interface.inputs[0].key
    name = interface.answer_key or interface.outputs[0].key

    def samples() -> list[Sample]:
        return [
            Sample(f"generated: outputs {number}", {**outputs, _GIVEN: given}, generated=True)
            for number, (outputs, given) in enumerate(decoding.cases(), 1)
        ]

    def by_steps(outputs: Tensors, given: Array) -> Array:
        if decoding.output_steps:
            return apply_steps(decoding.output_steps, next(iter(outputs.values())))
        return answer_of(outputs, interface, {key: given})

    def run_of(decode: Callable[[Tensors, Array], Array]) -> Run:
        def run(values: Tensors) -> Tensors:
            outputs = {port: value for port, value in values.items() if port != _GIVEN}
            # With an axis, made-up words are not shown as a transcript.
            return {name: np.atleast_1d(decode(outputs, values[_GIVEN]))}

        return run

    theirs, ours = _in_library(library, run_of(decoding.library)), _on_the_host(run_of(by_steps))
    return Reference(samples, theirs, _DECODING), Candidate("the decoding", ours, part=_DECODING)


def _is_raw(given: Array, port: Input) -> bool:
    return port.kind != "image" or given.dtype == np.uint8


def _whole_batch(given: Array, port: Input) -> Array:
    batch = (port.shape or [None])[0]
    return given.repeat(batch, 0) if port.kind == "image" and isinstance(batch, int) and len(given) == 1 else given


def _on_the_host(run: Run) -> Runner:
    return Runner("the processing steps", lambda: nullcontext(run))


def _in_library(library: str, run: Run) -> Runner:
    def guarded(values: Tensors) -> Tensors:
        try:
            with torch.no_grad(), quiet():
                return run(values)
        except RunError:
            raise
        except Exception as error:
            raise RunError(f"{library} cannot run it. {error_text(error)}") from None

    return Runner(library, lambda: nullcontext(guarded))
