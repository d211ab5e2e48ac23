"""What the toolkit says only in its log: where each layer runs, what went wrong, and why it gave up."""

import re
from dataclasses import dataclass

_TABLE = "Network Layer Information Table"
_ROW = re.compile(r"\] \d+ +(\w+) +(\w+) +(CPU|NPU|GPU) +(.*)")
_NOT_LAYERS = ("InputOperator", "OutputOperator")
_ERROR = re.compile(r"^E (?:RKNN: \[[\d:.]+\] )?(.+)", re.MULTILINE)
# Builds that succeed print the first of these too.
_NO_CAUSE = ("Unkown op target", "rknn-toolkit2 version", "Traceback (most recent call last)", "=====")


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


def layers(log: str) -> list[Layer]:
    """The rows of the last layer table."""
    found = []
    for operator, dtype, device, rest in _ROW.findall(log.rpartition(_TABLE)[2] if _TABLE in log else ""):
        if operator not in _NOT_LAYERS:
            name = re.search(r"\w+:(\S.*?)\s*$", rest)
            found.append(Layer(operator, dtype, device, name[1] if name else ""))
    return found


def _errors(log: str) -> list[str]:
    return [line.strip() for line in _ERROR.findall(log) if not any(noise in line for noise in _NO_CAUSE)]


def last_error(log: str) -> str | None:
    return next(reversed(_errors(log)), None)


def compiler_errors(log: str) -> list[CompilerError]:
    """Those of a build that went on and succeeded. Lines that differ only in their figures count as one kind."""
    kinds: dict[str, list[str]] = {}
    for line in _errors(log):
        kinds.setdefault(re.sub(r"0x[\da-f]+|\d+", "", line), []).append(line)
    return [CompilerError(lines[0][:300], len(lines)) for lines in kinds.values()]


def cause_of(message: str) -> str:
    """An exception's message is often a whole traceback, with the cause after the last frame."""
    lines = message.strip().splitlines()
    starts = [index for index, line in enumerate(lines) if re.match(r"[\w.]*(Error|Exception|Fail\w*)\b", line)]
    cause = " ".join(" ".join(lines[starts[-1] if starts else -1 :]).split())
    return cause.removeprefix("ValueError: ")[:600]
