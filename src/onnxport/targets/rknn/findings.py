"""What a build shows of the board: where layers run, and the errors that the simulator hides."""

from collections import Counter

from onnxport.core.job import Job
from onnxport.core.records import Finding, finding_sentences
from onnxport.targets.rknn.build_log import CompilerError, Layer
from onnxport.targets.rknn.chips import CPU_LIST_VERSION, cpu_operators
from onnxport.targets.rknn.details import Details

_ON_A_BOARD = "Test it on a board: `onnxport export --save-samples`, then `onnxport verify --device-outputs`."


def findings_of(details: Details) -> list[Finding]:
    placements = [_placement(layer, details.chip) for layer in details.cpu_operators]
    return [*map(_error_finding, details.compiler_errors), *placements]


def report_findings(details: Details, job: Job) -> None:
    """What only slows the board down is a warning. What may stop it or change its answers is a doubt."""
    raise_doubts(details, job)
    if not details.layers:
        job.doubt(f"The toolkit printed no layer table, so the board may lack some of the operators. {_ON_A_BOARD}")
    counts = Counter(layer.operator for layer in details.cpu_operators)
    if counts:
        job.warn(
            "These operators run on the CPU, not the NPU: " + ", ".join(f"{n} {op}" for op, n in counts.items()) + "."
        )


def raise_doubts(details: Details, job: Job) -> None:
    """For the compiler's errors, and for the operators that the board's runtime lacks."""
    lacking = [_placement(layer, details.chip) for layer in details.cpu_operators if _is_lacking(layer, details.chip)]
    for reason in finding_sentences([*map(_error_finding, details.compiler_errors), *lacking]):
        job.doubt(reason)


def _is_lacking(layer: Layer, chip: str) -> bool:
    return layer.device == "CPU" and layer.operator not in cpu_operators(chip)


def _placement(layer: Layer, chip: str) -> Finding:
    problem = f"It runs on the {layer.device}."
    remedy = "If it is near the end, cut it off with `onnxport export --outputs`."
    if _is_lacking(layer, chip):
        problem += (
            f" Rockchip's list of CPU operators for the {chip} (runtime {CPU_LIST_VERSION}) lacks it, "
            'so the board may refuse it with "Unsupport CPU op".'
        )
        remedy += " Otherwise replace it in the model."
    return Finding(node=layer.name, operator=layer.operator, problem=problem, remedy=remedy)


def _error_finding(error: CompilerError) -> Finding:
    where = f", first at {error.node}," if error.node else ""
    problem = (
        f'Rockchip\'s compiler logged {error.count} error(s){where} but still built the model: "{error.message}". '
        "The simulator does not show them, and the board may give wrong answers."
    )
    remedy = error.remedy or _ON_A_BOARD
    if "REGTASK" in error.message:
        problem += " A size, kernel or stride is too large for a register of the NPU."
        remedy = f"If that is in a detector's head, --task detection cuts it off. {remedy}"
    return Finding(problem=problem, remedy=remedy)
