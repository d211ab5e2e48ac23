"""What a build shows of the board: where layers run, and the errors that the simulator hides."""

from collections import Counter

from onnxport.core.findings import Finding, grouped
from onnxport.core.job import Job
from onnxport.targets.rknn.build_log import CompilerError, Layer
from onnxport.targets.rknn.chips import CPU_LIST_VERSION, cpu_operators
from onnxport.targets.rknn.details import Details


def findings_of(details: Details) -> list[Finding]:
    placements = [_placement(layer, details.chip) for layer in details.cpu_operators]
    return [*map(_error_finding, details.compiler_errors), *placements]


def warn_of_findings(details: Details, job: Job) -> None:
    for warning in grouped([*map(_error_finding, details.compiler_errors)]):
        job.warn(warning)
    if not details.layers:
        job.warn("The toolkit printed no layer table, so it is unknown which operators run on the CPU.")
    counts = Counter(layer.operator for layer in details.cpu_operators)
    if counts:
        job.warn(
            "These operators run on the CPU, not the NPU: " + ", ".join(f"{n} {op}" for op, n in counts.items()) + "."
        )
    if unlisted := sorted(counts.keys() - cpu_operators(details.chip)):
        job.warn(
            f"Rockchip's list of CPU operators for the {details.chip} (runtime {CPU_LIST_VERSION}) lacks "
            f'{", ".join(unlisted)}. The board may stop with "Unsupport CPU op", whatever the simulator says.'
        )


def _placement(layer: Layer, chip: str) -> Finding:
    problem = f"It runs on the {layer.device}."
    if layer.operator not in cpu_operators(chip):
        problem += (
            f" Rockchip's list of CPU operators (runtime {CPU_LIST_VERSION}) lacks it, so the board may refuse it."
        )
    remedy = "If it is near the end, cut it off with `onnxport export --outputs`."
    return Finding(node=layer.name, operator=layer.operator, problem=problem, remedy=remedy)


def _error_finding(error: CompilerError) -> Finding:
    problem = (
        f'Rockchip\'s compiler logged {error.count} error(s) but still built the model: "{error.message}". '
        "The simulator does not show them, and the board may give wrong answers."
    )
    cause = "A size, kernel or stride is too large for a register of the NPU. " if "REGTASK" in error.message else ""
    remedy = "Test it on a board: `onnxport export --save-samples`, then `onnxport verify --device-outputs`."
    return Finding(problem=problem, remedy=cause + remedy)
