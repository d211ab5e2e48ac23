"""What the toolkit says only in its log: where each layer runs and what it costs, and what went wrong."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.messages import layer_text
from onnxport.core.names import source_name
from onnxport.core.records import Cost, LayerCost
from onnxport.passes.macs import count_macs
from onnxport.passes.precision.formats import weight_bytes

SPLITTING_RULE = "seperate_large_kernel_conv"
_TABLE = "Network Layer Information Table"
_ROW = re.compile(r"\] \d+ +(\w+) +(\w+) +(CPU|NPU|GPU) +(.*)")
_METRICS = re.compile(r"(\S+) +(\S+) +\d+/\d+/(\d+) +(\d+)\b")
_HEADINGS = re.compile(r"InputShape +OutputShape +Cycles\(DDR/NPU/Total\) +RW\(KB\)")
_MEMORY = re.compile(r"Total (Internal|Weight) Memory Size: (\d+(?:\.\d+)?(?:e\+\d+)?)KB")
_FAILED_RULE = re.compile(r"add disable_rules=\['(\w+)'\]")
_NOT_LAYERS = ("InputOperator", "OutputOperator")
_ERROR = re.compile(r"^E (?:RKNN: \[[\d:.]+\] )?(.+)", re.MULTILINE)
# Builds that succeed print the first of these too.
_NO_CAUSE = ("Unkown op target", "rknn-toolkit2 version", "Traceback (most recent call last)", "=====")
# The toolkit stops applying a rewrite that goes round in a circle. The simulator runs the graph that is left.
_CIRCLING_RULE = "may fall into an infinite loop"
CLOCK_MHZ = 1000
_HEAVIEST = 5
_MUCH_LARGER = 2
_NOTICEABLE_BYTES = 2_000_000


@dataclass(frozen=True)
class Layer:
    operator: str
    dtype: str
    device: str
    name: str

    def with_source_name(self, graph: ir.Graph) -> "Layer":
        """Return the layer under the source's name for it, which is empty for one that the compiler added."""
        return replace(self, name=source_name(self.name, graph))


@dataclass(frozen=True)
class CompilerError:
    message: str
    count: int
    node: str | None = None
    """The first that brings errors, as a sentence names it."""
    remedy: str | None = None


@dataclass(frozen=True)
class LayerMetrics:
    layer: Layer
    cycles: int
    constant_bytes: int
    """What it reads and writes beyond its first input and its output. The log lists only some constants."""


@dataclass(frozen=True)
class BuildMetrics:
    layers: list[LayerMetrics]
    weight_memory: int
    working_memory: int


def _rows(log: str) -> list[tuple[Layer, str]]:
    """Return the layers of the last layer table, each with the text after its device."""
    found = []
    for operator, dtype, device, rest in _ROW.findall(log.rpartition(_TABLE)[2] if _TABLE in log else ""):
        if operator not in _NOT_LAYERS:
            name = re.search(r"\w+:(\S.*?)\s*$", rest)
            found.append((Layer(operator, dtype, device, name[1] if name else ""), rest))
    return found


def layers(log: str) -> list[Layer]:
    """Return the layers of the last build in the log."""
    return [layer for layer, _ in _rows(log)]


def build_metrics(log: str) -> BuildMetrics | None:
    """Read the cycles and memory of the last build.

    Returns None unless every number is there, in the form that toolkits 2.3.2 and 2.5.0 print.
    """
    table = log.rpartition(_TABLE)[2]
    found = []
    memory = {kind: round(float(size) * 1024) for kind, size in _MEMORY.findall(table)}
    for layer, rest in _rows(log):
        if (row := _METRICS.match(rest)) is None:
            return None
        first_shapes = [shapes.partition(")")[0] for shapes in row.group(1, 2)]  # Of the inputs and of the outputs.
        values = sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in first_shapes)
        tensor_bytes = values * (1 if layer.dtype == "INT8" else 2)
        found.append(LayerMetrics(layer, int(row[3]), max(int(row[4]) * 1024 - tensor_bytes, 0)))
    is_whole = found and len(memory) == 2 and _HEADINGS.search(table)
    return BuildMetrics(found, memory["Weight"], memory["Internal"]) if is_whole else None


def failed_rule(log: str) -> str | None:
    """Return the toolkit's rewrite rule that raised an error, if any."""
    match = _FAILED_RULE.search(log)
    return match[1] if match else None


def split_convolution(log: str) -> str | None:
    """Return the name of the first Conv that the toolkit cut into slices because its kernel was too large."""
    match = re.search(rf"{SPLITTING_RULE}: remove node = \['([^']*)'", log)
    return match[1] if match else None


def _errors(log: str) -> list[str]:
    return [line.strip() for line in _ERROR.findall(log) if not any(noise in line for noise in _NO_CAUSE)]


def last_error(log: str) -> str | None:
    return next(reversed(_errors(log)), None)


def compiler_errors(log: str) -> list[CompilerError]:
    """Return the errors of a build that went on and succeeded. Lines that differ only in numbers count as one."""
    kinds: dict[str, list[str]] = {}
    for line in _errors(log):
        if _CIRCLING_RULE not in line:
            kinds.setdefault(re.sub(r"0x[\da-f]+|\d+", "", line), []).append(line)
    return [CompilerError(lines[0][:300], len(lines)) for lines in kinds.values()]


def cause_of(message: str) -> str:
    """Return the cause in an exception's message, on one line.

    An exception's message is often a whole traceback, with the cause after the last frame.
    """
    lines = message.strip().splitlines()
    starts = [index for index, line in enumerate(lines) if re.match(r"[\w.]*(Error|Exception|Fail\w*)\b", line)]
    start = starts[-1] if starts else -1
    cause = " ".join(" ".join(lines[start:]).split())
    return cause.removeprefix("ValueError: ")[:600]


@dataclass(frozen=True)
class Compiled:
    """One .rknn, with the graph that it was built from and the log of that build."""

    path: Path
    graph: ir.Model
    log: str


def cost_of(files: Sequence[Compiled], job: Job) -> Cost | None:
    """Add up what the files cost on the NPU. Returns None, with a warning, if a log cannot be read."""
    parts = [found for file in files if (found := build_metrics(file.log))]
    if len(parts) < len(files):
        job.warn("The toolkit's log is in a form that onnxport does not know, so the cost on the NPU is left out.")
        return None
    rows: list[LayerMetrics] = []
    for file, part in zip(files, parts, strict=True):
        own_rows = [replace(row, layer=row.layer.with_source_name(file.graph.graph)) for row in part.layers]
        _warn_of_growth(file, own_rows, job)
        rows += own_rows
    rows.sort(key=lambda row: -row.cycles)
    cycles = sum(row.cycles for row in rows)
    uncounted = sum(row.cycles == 0 for row in rows)
    return Cost(
        basis=(
            f"From the log of Rockchip's compiler, for one NPU core. It gives no cycles for {uncounted} of "
            f"{len(rows)} layers, so a board will be slower than the estimate. onnxport counted the "
            "multiply-accumulates in the ONNX graph."
        ),
        file_size=sum(file.path.stat().st_size for file in files),
        weight_memory=sum(part.weight_memory for part in parts),
        working_memory=sum(part.working_memory for part in parts),
        macs=sum(count_macs(file.graph) for file in files),
        cycles=cycles,
        clock_mhz=CLOCK_MHZ,
        estimated_ms=cycles / CLOCK_MHZ / 1000,
        heaviest_layers=[
            LayerCost(name=row.layer.name, operator=row.layer.operator, cycles=row.cycles)
            for row in rows[:_HEAVIEST]
            if row.cycles
        ],
        cpu_operators=dict(Counter(row.layer.operator for row in rows if row.layer.device != "NPU").most_common()),
    )


def _warn_of_growth(file: Compiled, rows: Sequence[LayerMetrics], job: Job) -> None:
    """Warn if the file is much larger than the model's weights, and name the layers that store the most.

    The compiler does some Concat, Slice and Transpose layers with a matrix of its own, which can be huge.
    """
    size, source = file.path.stat().st_size, weight_bytes(file.graph).total()
    if size < max(_MUCH_LARGER * source, source + _NOTICEABLE_BYTES):
        return
    largest, *others = sorted(rows, key=lambda row: -row.constant_bytes)
    named = [largest, *(row for row in others[:2] if 2 * row.constant_bytes > largest.constant_bytes)]
    listed = ", ".join(
        f"{layer_text(row.layer.operator, row.layer.name)} ({row.constant_bytes / 1e6:.1f} MB)" for row in named
    )
    job.warn(
        f"{file.path.name} takes {size / 1e6:.1f} MB, and the model's weights only {source / 1e6:.1f} MB. "
        f"The compiler stores the most for {listed}. If that is in a detector's head, --task detection cuts it off. "
        "Otherwise end the graph before it with --outputs."
    )
