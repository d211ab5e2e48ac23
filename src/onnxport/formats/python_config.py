"""The config that an OpenMMLab or det3d checkpoint holds is Python text. It is read as data here, and never run."""

import ast
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxport.errors import OnnxportError

Config = dict[str, Any]
USE_CONFIG = "If you trust the model, give its config file with --config, which runs it."
_MAX_STEPS = 500_000
"""Variables that refer to one another can describe far more than the text's length."""
_ARITHMETIC: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class Code:
    """An expression that only running it could give a value. It does no harm where nothing needs it."""

    line: int


def read_literal_config(text: str, path: Path, next_step: str = USE_CONFIG) -> Config:
    """Return the variables that a config's text assigns. `path` and `next_step` are for the error message."""
    reader = _Reader()
    try:
        for statement in ast.parse(text).body:
            reader.read(statement)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise OnnxportError(f"The config inside {path} cannot be read as data: {error}.", next_step) from None
    if reader.variables.get("_base_"):
        raise OnnxportError(f"The config inside {path} builds on other files, through _base_.", next_step)
    return reader.variables


def walk(value: Any) -> Iterator[Any]:
    """Yield a value, and everything inside it."""
    yield value
    if isinstance(value, dict):
        for part in value.values():
            yield from walk(part)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from walk(part)


def require_data(value: Any, path: Path) -> None:
    """Raise an error if any part of a config's value is `Code`."""
    for part in walk(value):
        if isinstance(part, Code):
            raise OnnxportError(f"Line {part.line} of the config inside {path} is code, not data.", USE_CONFIG)


class _Reader:
    def __init__(self) -> None:
        self.variables: Config = {}
        self._steps = 0

    def read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                self.variables[name] = self._value(value)
            case ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant()):
                pass
            case _:
                raise ValueError(f"line {statement.lineno} is code")

    def _value(self, node: ast.expr) -> Any:
        try:
            return self._evaluate(node)
        except (TypeError, LookupError, ArithmeticError):
            return Code(node.lineno)

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self._copy(self.variables[name])
            case ast.List(elts=items):
                return [self._value(item) for item in items]
            case ast.Tuple(elts=items):
                return tuple(self._value(item) for item in items)
            case ast.Dict(keys=keys, values=values):
                return self._mapping([None if key is None else self._evaluate(key) for key in keys], values)
            case ast.Call(func=ast.Name(id="dict"), args=[] | [_] as first, keywords=keywords):
                names = [None for _ in first] + [each.arg for each in keywords]
                return self._mapping(names, [*first, *(each.value for each in keywords)])
            case ast.Subscript(value=value, slice=index):
                return self._evaluate(value)[self._evaluate(index)]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self._evaluate(operand)
            case ast.BinOp(left=left, op=op, right=right):
                pair = self._evaluate(left), self._evaluate(right)
                if all(isinstance(each, int | float) and abs(each) < 1e18 for each in pair):
                    return _ARITHMETIC[type(op)](*pair)
        raise TypeError

    def _mapping(self, keys: list[Any], values: list[ast.expr]) -> Config:
        """Build a dict. A key of None stands for `**value`."""
        mapping: Config = {}
        for key, value in zip(keys, values, strict=True):
            mapping |= {**self._value(value)} if key is None else {key: self._value(value)}
        return mapping

    def _copy(self, value: Any) -> Any:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise ValueError("it is too large")
        if isinstance(value, dict):
            return {key: self._copy(part) for key, part in value.items()}
        return type(value)(map(self._copy, value)) if isinstance(value, list | tuple) else value
