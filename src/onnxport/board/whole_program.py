"""The whole program on the board, from a user's input to the answer: whether its steps are right, and its time.

Its networks are judged elsewhere. Here onnxport's own steps get the very outputs that the board's networks gave, so
nothing but the preparation and the decoding can differ.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np

from onnxport.board.serving import BoardProgram, NetworkCall, as_text
from onnxport.codegen.deployment import Deployment
from onnxport.core.board import Duration, Timing
from onnxport.core.manifest import Manifest
from onnxport.core.messages import counted, with_progress
from onnxport.core.running import Run, Runner, Sample, program_runner
from onnxport.inference.project import program_results
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Input
from onnxport.tasks.regions.stages import Stage, application_runner
from onnxport.verification.device.mistakes import Mistake, source_normalization, wrong_feedings

_INPUT_ERROR = 5e-3
"""The relative L2 error that rounding gives: C and NumPy may put an interpolated pixel on either side of a level."""
_RESULT_ERROR, _RESULT_ERROR_IN_FP16 = 1e-3, 1e-2
_TIES = 1000
"""One label in so many may differ, where two scores are equal but for rounding."""
_RUNS, _MILLISECONDS_A_SAMPLE = 100, 1000


class StepsDiffer(Exception):
    """The board's preparation or decoding gives something else than onnxport's."""

    def __init__(self, reason: str, mistakes: Sequence[Mistake] = ()) -> None:
        if mistakes:
            reason += f"\n  The cause: {', and '.join(mistake.words for mistake in mistakes)}."
        super().__init__(reason)
        self.mistakes = [mistake.name for mistake in mistakes]


def compare_steps(program: BoardProgram, samples: Sequence[Sample], manifests: Mapping[str, Manifest]) -> None:
    """Raise `StepsDiffer` unless the board's steps give what ours do. `manifests` has the one of each network."""
    deployment = program.deployment
    for sample in with_progress("Running the whole program on the board", samples):
        values = sample.values
        calls, results = program.trace([values[port.key] for port in deployment.inputs])
        if calls:
            _require_the_networks_answer(program, calls[0], sample.name)
        replay = partial(_replay, calls, deployment, manifests, sample.name)
        with np.errstate(all="ignore"):
            expected = _results(deployment, values, {file: partial(replay, file) for file in deployment.networks})
            if calls:
                raise StepsDiffer(f"For {sample.name}, the board's program runs {calls[0].network} too often.")
            if not _same_results(results, expected):
                raise StepsDiffer(
                    f"For {sample.name}, the board's postprocessing gives another answer than onnxport's does, from "
                    "the same outputs of the network."
                )


def _require_the_networks_answer(program: BoardProgram, call: NetworkCall, sample: str) -> None:
    """A frame may reach the runtime in another way than the tensors that were judged, such as a shared buffer."""
    alone = program.run_network(call.network, call.fed)
    if not all(_same_tensor(call.returned[name], value) for name, value in alone.items()):
        raise StepsDiffer(
            f"For {sample}, {call.network} gives other outputs within the board's program than by itself, on the same "
            "input. The runtime may be reading a stale buffer."
        )


def require_steady_answers(program: BoardProgram) -> None:
    """Raise `StepsDiffer` if a network no longer gives the outputs that were judged. Call it after all other runs."""
    for call in program.first_calls.values():
        again = program.run_network(call.network, call.fed)
        if not all(_same_tensor(again[name], value) for name, value in call.returned.items()):
            raise StepsDiffer(
                f"After the timed runs, {call.network} gives other outputs for its first input than it did at first. "
                "Check the board's cooling and power, and the versions of its runtime and driver."
            )


def _results(deployment: Deployment, values: Tensors, runs: Mapping[str, Run]) -> list[Array]:
    def replaying(file: str) -> Runner:
        return Runner("the board", lambda: nullcontext(runs[file]))

    def runner(stage: Deployment) -> Runner:
        return program_runner(stage.program, {file: replaying(file) for file in stage.networks})

    if not deployment.stages:
        with runner(deployment).open() as run:
            return program_results(run, values, deployment)
    stages = [Stage(stage.task, stage.program.interface, runner(stage)) for stage in deployment.stages.values()]
    with application_runner(deployment.program, stages).open() as run:
        results = run(values)
    return [results[key] for key in deployment.answer.gives]


def _replay(
    calls: list[NetworkCall],
    deployment: Deployment,
    manifests: Mapping[str, Manifest],
    sample: str,
    network: str,
    feeds: Tensors,
) -> Tensors:
    """Take the board's run on these inputs out of `calls`, and return its outputs. Regions that tie have any order."""
    for at, call in enumerate(calls):
        if call.network == network and all(_same_tensor(call.fed[name], value) for name, value in feeds.items()):
            return calls.pop(at).returned
    fed = next((call.fed for call in calls if call.network == network), None)
    if fed is None:
        raise StepsDiffer(f"For {sample}, the board's program runs {network} too few times.")
    port = next(p for p in deployment.networks[network].inputs if not _same_tensor(fed[p.name], feeds[p.name]))
    raise StepsDiffer(
        f"For {sample}, the board's preprocessing gives {network} another input {port.name!r} than onnxport's does.",
        _mistakes(port, manifests[network], fed[port.name], feeds[port.name]),
    )


def _mistakes(port: Input, manifest: Manifest, found: Array, expected: Array) -> tuple[Mistake, ...]:
    feedings = wrong_feedings(port, expected.shape, source_normalization(manifest, port))
    return min(
        (mistakes for mistakes, change in feedings if _same_tensor(found, change(expected))), key=len, default=()
    )


def _same_tensor(found: Array, expected: Array) -> bool:
    if found.shape != expected.shape or "U" in (found.dtype.kind, expected.dtype.kind):
        return np.array_equal(found, expected)
    if expected.dtype.kind != "f" and expected.itemsize > 1:  # Tokens or cells, and no pixels.
        return np.array_equal(found, expected)
    ours, theirs = (np.nan_to_num(each.astype(np.float32)).astype(np.float64) for each in (expected, found))
    return bool(np.linalg.norm(theirs - ours) <= _INPUT_ERROR * np.linalg.norm(ours))


def _same_results(found: Sequence[Array], expected: Sequence[Array]) -> bool:
    if all(map(_same_result, found, expected)):
        return True
    # Two rows may change places where their scores are equal but for rounding.
    rows, wanted = found[0], expected[0]
    if rows.shape != wanted.shape or rows.ndim != 2 or (rows.dtype.kind, wanted.dtype.kind) != ("f", "f"):
        return False
    order = [int(np.abs(rows - row).sum(axis=1).argmin()) for row in wanted]
    sorted_alike = [each[order] if each.shape[:1] == rows.shape[:1] else each for each in found]
    return len(set(order)) == len(order) and all(map(_same_result, sorted_alike, expected))


def _same_result(found: Array, expected: Array) -> bool:
    if expected.dtype.kind in "UO":
        return bool(as_text(found).ravel().tolist() == expected.ravel().tolist())
    if found.dtype.kind == "U" or found.size != expected.size:
        return False
    found = found.reshape(expected.shape)
    if expected.dtype.kind != "f":
        return int(np.count_nonzero(found != expected)) <= expected.size // _TIES
    share = _RESULT_ERROR_IN_FP16 if expected.dtype == np.float16 else _RESULT_ERROR
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(found, expected, share, share * largest / 100, equal_nan=True)


def measure_time(program: BoardProgram, samples: Sequence[Sample], manifests: Mapping[str, Manifest]) -> Timing:
    """Time each sample several times in a row. The first run of each is left out, as the board has been idle."""
    deployment = program.deployment
    tables = []
    for sample in with_progress("Timing the program on the board", samples):
        values = sample.values
        inputs = [values[port.key] for port in deployment.inputs]
        table = program.time(inputs, 1)
        runs = min(-(-_RUNS // len(samples)), int(_MILLISECONDS_A_SAMPLE / max(table[0, 2], 1)))
        # `compare_steps` has warmed it up, and the pause hardly counts in a run that takes so long.
        tables.append(program.time(inputs, runs + 1)[1:] if runs > 1 else table)
    table = np.concatenate(tables)
    preparation, network, total = table[:, :3].T
    return Timing(
        runs=len(table),
        input=_inputs_text(samples, deployment.inputs[0]),
        preparation=_duration(preparation),
        network=_duration(network),
        decoding=_duration((total - preparation - network).clip(0)),
        total=_duration(total),
        estimated_ms=_estimate(deployment, manifests, table[:, 3:]),
    )


def _duration(milliseconds: Array) -> Duration:
    median, p95 = np.percentile(milliseconds, [50, 95]).round(3).tolist()
    return Duration(median_ms=median, p95_ms=p95)


def _estimate(deployment: Deployment, manifests: Mapping[str, Manifest], calls: Array) -> float | None:
    """Return the compiler's estimate for as many runs of each stage as the board made."""
    files, total = list(deployment.networks), np.zeros(len(calls))
    for stage in deployment.stages.values() or [deployment]:
        file = next(iter(stage.networks))  # A cost is that of all the files of a chain.
        cost = manifests[file].cost
        if cost is None or cost.estimated_ms is None:
            return None
        total += cost.estimated_ms * calls[:, files.index(file)]
    return round(float(np.median(total)), 3)


def _inputs_text(samples: Sequence[Sample], port: Input) -> str:
    generated = "generated " if all(sample.generated for sample in samples) else ""
    values = [sample.values[port.key] for sample in samples]
    if port.kind == "image":
        height, width = sorted((value.shape[1:3] for value in values), key=np.prod)[len(values) // 2]
        return f"{counted(len(samples), f'{generated}RGB picture')} of about {width}x{height}"
    if port.kind == "audio" and port.sample_rate:
        seconds = np.median([len(value) for value in values]) / port.sample_rate
        return f"{counted(len(samples), f'{generated}recording')} of about {seconds:.1f} s"
    return counted(len(samples), f"{generated}input")
