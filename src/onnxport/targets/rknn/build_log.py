"""What the toolkit says only in its log: where each layer runs and what it costs, and what went wrong."""

import math
import re
from dataclasses import dataclass

SPLITTING_RULE = "seperate_large_kernel_conv"
_TABLE = "Network Layer Information Table"
_ROW = re.compile(r"\] \d+ +(\w+) +(\w+) +(CPU|NPU|GPU) +(.*)")
_FIGURES = re.compile(r"(\S+) +(\S+) +\d+/\d+/(\d+) +(\d+)\b")
_HEADINGS = re.compile(r"InputShape +OutputShape +Cycles\(DDR/NPU/Total\) +RW\(KB\)")
_MEMORY = re.compile(r"Total (Internal|Weight) Memory Size: (\d+(?:\.\d+)?(?:e\+\d+)?)KB")
_FAILED_RULE = re.compile(r"add disable_rules=\['(\w+)'\]")
_NOT_LAYERS = ("InputOperator", "OutputOperator")
_ERROR = re.compile(r"^E (?:RKNN: \[[\d:.]+\] )?(.+)", re.MULTILINE)
# Builds that succeed print the first of these too.
_NO_CAUSE = ("Unkown op target", "rknn-toolkit2 version", "Traceback (most recent call last)", "=====")
# The toolkit stops applying a rewrite that goes round in a circle. The simulator runs the graph that is left.
_CIRCLING_RULE = "may fall into an infinite loop"


@dataclass(frozen=True)
class Layer:
    operator: str
    dtype: str
    device: str
    name: str


@dataclass(frozen=True)
class CompilerError:
    message: str
    count: int
    node: str | None = None
    """The first that brings errors, as a sentence names it."""
    remedy: str | None = None


@dataclass(frozen=True)
class LayerFigures:
    layer: Layer
    cycles: int
    constant_bytes: int
    """What it reads and writes beyond its first input and its output. The log lists only some constants."""


@dataclass(frozen=True)
class Figures:
    layers: list[LayerFigures]
    weight_memory: int
    working_memory: int


def _rows(log: str) -> list[tuple[Layer, str]]:
    """Those of the last layer table, each with the text after its device."""
    found = []
    for operator, dtype, device, rest in _ROW.findall(log.rpartition(_TABLE)[2] if _TABLE in log else ""):
        if operator not in _NOT_LAYERS:
            name = re.search(r"\w+:(\S.*?)\s*$", rest)
            found.append((Layer(operator, dtype, device, name[1] if name else ""), rest))
    return found


def layers(log: str) -> list[Layer]:
    return [layer for layer, _ in _rows(log)]


def figures(log: str) -> Figures | None:
    """None unless every figure is there, in the form that toolkits 2.3.2 and 2.5.0 print."""
    table, found = log.rpartition(_TABLE)[2], []
    memory = {kind: round(float(size) * 1024) for kind, size in _MEMORY.findall(table)}
    for layer, rest in _rows(log):
        if (row := _FIGURES.match(rest)) is None:
            return None
        values = sum(math.prod(map(int, re.findall(r"\d+", shapes.partition(")")[0]))) for shapes in row.group(1, 2))
        tensor_bytes = values * (1 if layer.dtype == "INT8" else 2)
        found.append(LayerFigures(layer, int(row[3]), max(int(row[4]) * 1024 - tensor_bytes, 0)))
    is_whole = found and len(memory) == 2 and _HEADINGS.search(table)
    return Figures(found, memory["Weight"], memory["Internal"]) if is_whole else None


def failed_rule(log: str) -> str | None:
    """The rewrite rule of the toolkit that raised an error."""
    return next(iter(_FAILED_RULE.findall(log)), None)


def split_convolution(log: str) -> str | None:
    """The first whose kernel was too large, so that the toolkit cut it into slices."""
    return next(iter(re.findall(rf"{SPLITTING_RULE}: remove node = \['([^']*)'", log)), None)


def _errors(log: str) -> list[str]:
    return [line.strip() for line in _ERROR.findall(log) if not any(noise in line for noise in _NO_CAUSE)]


def last_error(log: str) -> str | None:
    return next(reversed(_errors(log)), None)


def compiler_errors(log: str) -> list[CompilerError]:
    """Those of a build that went on and succeeded. Lines that differ only in their figures count as one kind."""
    kinds: dict[str, list[str]] = {}
    for line in _errors(log):
        if _CIRCLING_RULE not in line:
            kinds.setdefault(re.sub(r"0x[\da-f]+|\d+", "", line), []).append(line)
    return [CompilerError(lines[0][:300], len(lines)) for lines in kinds.values()]


def cause_of(message: str) -> str:
    """An exception's message is often a whole traceback, with the cause after the last frame."""
    lines = message.strip().splitlines()
    starts = [index for index, line in enumerate(lines) if re.match(r"[\w.]*(Error|Exception|Fail\w*)\b", line)]
    cause = " ".join(" ".join(lines[starts[-1] if starts else -1 :]).split())
    return cause.removeprefix("ValueError: ")[:600]
