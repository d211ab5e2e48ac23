"""Turning torch's errors, which run to pages, into the operator and the line of the user's code."""

import re
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx_ir
import onnxscript
import torch

_NOT_THE_MODEL = {
    Path(__file__).parents[2],
    *(Path(str(each.__file__)).parent for each in (torch, onnxscript, onnx_ir)),
}
_STANDARD_LIBRARY = Path(traceback.__file__).parent
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in \S+(?:\n +(?!File ")(\S.*))?')


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and its causes, from the outermost to the root."""
    yield error
    if error.__cause__:
        yield from causes(error.__cause__)


def source_line(frames: Iterable[tuple[str, Any, str | None]]) -> str | None:
    """The innermost frame that belongs to the model."""
    for file, number, code in reversed(list(frames)):
        path = Path(file)
        if path.suffix == ".py" and path.parent != _STANDARD_LIBRARY and not set(path.parents) & _NOT_THE_MODEL:
            return f"{file}, line {number}" + (f": {code.strip()}" if code else "")
    return None


def frames_of(stack: traceback.StackSummary) -> list[tuple[str, Any, str | None]]:
    return [(frame.filename, frame.lineno, frame.line) for frame in stack]


def error_text(error: BaseException) -> str:
    """The root cause in one line, and where in the model it arose."""
    chain = list(causes(error))
    first_line = next((line.strip() for line in str(chain[-1]).splitlines() if line.strip()), "")
    text = f'The error is "{type(chain[-1]).__name__}: ' + first_line[:300].rstrip(".") + '".'
    lines = (source_line(frames_of(traceback.extract_tb(cause.__traceback__))) for cause in reversed(chain))
    where = next(filter(None, lines), None)
    return f"{text} At {where}" if where else text


def export_failure(error: BaseException) -> str:
    """Say which operator the exporter failed on, and where the model calls it.

    The exporter fails on a node of its graph long after the model's code ran, so the line comes from the node.
    """
    for cause in reversed(list(causes(error))):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            node = frame.f_locals.get("node")
            if isinstance(node, torch.fx.Node) and node.op == "call_function":
                where = source_line(_FRAME.findall(node.meta.get("stack_trace") or ""))
                missing = "No ONNX function found" in str(cause)
                what = "has no ONNX form." if missing else f"cannot be converted. {error_text(error)}"
                return f"The operator {node.target} {what}" + (f" It is called at {where}" if where else "")
    return error_text(error)
