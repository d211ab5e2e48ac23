"""Models with state. A source gives one step and a target builds it, and here both get their loop over a stream."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxport.core.manifest import STEP
from onnxport.core.model import MAIN
from onnxport.core.running import Candidate, Reference, Run, Runner, Sample, evenly, program_runner
from onnxport.core.target import Artifacts, MixedSchemes, QuantizationPlan, Scheme
from onnxport.errors import RunError
from onnxport.processing import Tensors
from onnxport.program import ForEach, Input, Interface, Output, Program
from onnxport.program.statements import execute, statements_of

_CALIBRATION_STEPS = 400


def around_a_step(step: Interface, loop: ForEach) -> Program:
    """Return the loop as a program whose only network is a runner with the ports of `step`, and their processing."""
    inputs = [Input(name=port.key, dtype=port.dtype) for port in step.inputs]
    outputs = [Output(name=port.key, shape=port.shape, dtype=port.dtype, task=port.task) for port in step.outputs]
    return Program.chain({MAIN: Interface(inputs=inputs, outputs=outputs)}).in_stream(loop)


def over_stream(runner: Runner, step: Interface, loop: ForEach | None) -> Runner:
    """Return a runner of whole sequences, from one of single steps. Without a loop, it is `runner` itself."""
    return program_runner(around_a_step(step, loop), {MAIN: runner}) if loop else runner


def streamed(candidate: Candidate, loop: ForEach | None) -> Candidate:
    """Return the candidate of single steps as one of whole sequences, which carries its own state."""
    if loop is None:
        return candidate
    return replace(
        candidate,
        runner=over_stream(candidate.runner, candidate.interface, loop),
        interface=around_a_step(candidate.interface, loop).interface,
        step=replace(candidate, part=STEP),
    )


def streamed_artifacts(artifacts: Artifacts, loop: ForEach | None) -> Artifacts:
    """Return the files of one step as those of the whole model."""
    if loop is None:
        return artifacts
    program = artifacts.program.in_stream(loop)
    candidates = [streamed(each, loop) for each in artifacts.candidates]
    return replace(artifacts, program=program, candidates=candidates, advice=[*_advice(loop), *artifacts.advice])


def _advice(loop: ForEach) -> list[str]:
    assert loop.stream
    lines = []
    if audio := loop.stream.audio:
        earlier = (
            f"the last {audio.context} samples of the previous chunk (zeros at first), then " if audio.context else ""
        )
        lines.append(
            f"Input {str(next(iter(loop.over)))!r} takes mono audio at {audio.sample_rate} Hz, from -1 to 1. "
            f"Each chunk is {earlier}{audio.hop} new samples."
        )
    lines += [
        f"Feed output {str(each.output)!r} back to input {str(each.input)!r}. Start with zeros." for each in loop.state
    ]
    if lines_after := [step.describe() for step in loop.stream.postprocess]:
        lines.append(f"Postprocessing: {'; '.join(lines_after)}.")
    return lines


def streamed_plan(plan: QuantizationPlan, references: Sequence[Reference], loop: ForEach) -> QuantizationPlan:
    """Return the plan for one step as one that calibrates on sequences, with the state that the source has in them."""
    source = next((each for each in references if each.part == STEP), None)
    known: dict[tuple[str, ...], list[Sample]] = {}

    def steps(samples: Sequence[Sample]) -> list[Sample]:
        names = tuple(sample.name for sample in samples)
        # Each scheme asks again, and the quantiser keeps its work for the same samples.
        if names not in known and source and source.runner:
            known[names] = steps_of(samples, source.runner, source.interface, loop, _CALIBRATION_STEPS)
        return known.get(names, [])

    def build(own: Scheme, folder: Path, samples: Sequence[Sample]) -> Artifacts | None:
        artifacts = own.build(folder, steps(samples))
        return artifacts and streamed_artifacts(artifacts, loop)

    def scheme(own: Scheme) -> Scheme:
        return replace(own, build=partial(build, own))

    def mixed(own: MixedSchemes) -> MixedSchemes:
        return MixedSchemes(
            own.precision,
            lambda count: scheme(own.scheme(count)),
            lambda samples: own.counts(steps(samples)),
            lambda count, samples: streamed(own.simulated(count, steps(samples)), loop),
        )

    return replace(plan, schemes=[scheme(each) if isinstance(each, Scheme) else mixed(each) for each in plan.schemes])


def steps_of(samples: Sequence[Sample], runner: Runner, step: Interface, loop: ForEach, max_count: int) -> list[Sample]:
    """Return about `max_count` steps from all parts of these sequences, each with the state that `runner` has there."""
    program = around_a_step(step, loop)
    chosen = evenly(samples, max_count)
    with runner.open() as run:
        return [each for sample in chosen for each in _steps(sample, program, run, max_count // len(chosen))]


def _steps(sample: Sample, program: Program, run: Run, count: int) -> list[Sample]:
    values, port = sample.values, program.interface.inputs[0]
    length = -(-len(values[port.key]) // (port.hop or 1))
    # The middle of each part: with the start, a short list would hold little but fresh states.
    wanted = {(2 * part + 1) * length // (2 * count) for part in range(count)}
    steps = []
    numbers = iter(range(length))

    def note_and_run(network: str, feeds: Tensors) -> Tensors:
        if (number := next(numbers)) in wanted:
            own = {key: value.copy() for key, value in feeds.items()}
            steps.append(replace(sample, name=f"{sample.name}[{number}]", content=own, nudged=None))
        return run(feeds)

    with suppress(RunError):  # The check of the whole sequence reports it.
        execute(statements_of(program), values, note_and_run)
    return steps
