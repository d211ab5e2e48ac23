"""What torch's exporter assumed about the dynamic dimensions. It calls these conditions guards, and ONNX keeps none."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

Axes = Mapping[str, Mapping[int, str]]
"""For each input, a name for each dynamic axis."""
Sizes = Mapping[str, int]
Shapes = dict[str, tuple[int, ...]]


class Formula:
    """An expression in the dynamic dimensions. sympy itself is too slow to evaluate one thousands of times."""

    def __init__(self, expression: Any) -> None:
        expression = sympy.sympify(expression, strict=True)
        symbols = sorted(expression.free_symbols, key=str)
        self.names = tuple(map(str, symbols))
        self.numbers = sorted({abs(int(each)) for each in expression.atoms(sympy.Number) if each.is_finite})
        self.text = re.sub(r"(\.\d+?)0+\b", r"\1", PythonPrinter().doprint(expression))
        plain = {symbol: sympy.Symbol(f"s{index}", integer=True) for index, symbol in enumerate(symbols)}
        code = f"lambda {', '.join(map(str, plain.values()))}: {PythonPrinter().doprint(expression.xreplace(plain))}"
        self._function: Callable[..., Any] = eval(code, dict(SYMPY_INTERP))  # As torch runs its own guards.

    def __call__(self, sizes: Sizes) -> int:
        try:
            return int(self._function(*(sizes[name] for name in self.names)))
        except (ArithmeticError, ValueError):
            return 0


@dataclass(frozen=True)
class DynamicDimensions:
    """The dynamic dimensions of an exported module, and the guards on them."""

    example: dict[str, int]
    """Each size that can change on its own, with its value in the example."""
    formulas: dict[str, list[Formula]]
    """The shape of each input."""
    guards: list[Formula]

    def shapes(self, sizes: Sizes) -> Shapes:
        """Return the shape of each input at these sizes."""
        return {name: tuple(size(sizes) for size in shape) for name, shape in self.formulas.items()}

    def broken(self, sizes: Sizes) -> int:
        """Count the guards that fail at these sizes."""
        return sum(not guard(sizes) for guard in self.guards)


def without_guards(examples: Shapes, axes: Axes) -> DynamicDimensions:
    """Describe the dynamic dimensions of a trace, which records no guards."""
    symbols = _Symbols()
    shapes = {
        name: [
            symbols.of(axes[name][axis], size) if axis in axes.get(name, {}) else size
            for axis, size in enumerate(shape)
        ]
        for name, shape in examples.items()
    }
    return DynamicDimensions(symbols.example, {name: list(map(Formula, shape)) for name, shape in shapes.items()}, [])


def read_guards(program: Any, input_names: Sequence[str], axes: Axes) -> DynamicDimensions:
    """Read the guards of a program that was exported in this process, from a module that takes only tensors."""
    placeholders = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"]
    tensors = dict(zip(input_names, placeholders[-len(input_names) :], strict=True))
    symbols = _Symbols()
    renamed = {}
    environment = None
    for name, tensor in tensors.items():
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.expr not in renamed:
                renamed[size.node.expr] = symbols.of(axes[name][axis], size.node.hint)
                environment = size.node.shape_env
    if environment is None:
        return without_guards({name: tuple(map(_hint, each.shape)) for name, each in tensors.items()}, axes)
    conditions = [environment.replace(each) for each in _conditions(program, environment)]
    for condition in conditions:  # Sizes that must be equal change together.
        if isinstance(condition, sympy.Eq) and {*condition.args} <= renamed.keys():
            kept, other = (renamed[side] for side in condition.args)
            renamed = {old: kept if new == other else new for old, new in renamed.items()}

    def formula(size: Any) -> Formula:
        is_dynamic = isinstance(size, torch.SymInt) and size.node.expr.free_symbols <= renamed.keys()
        return Formula(size.node.expr.xreplace(renamed) if is_dynamic else _hint(size))

    # Any other symbol is a size that depends on a tensor's values.
    known = [each.xreplace(renamed) for each in conditions if each.free_symbols <= renamed.keys()]
    parts = dict.fromkeys(part for each in known for part in sympy.And.make_args(sympy.sympify(each)))
    example = {name: size for name, size in symbols.example.items() if name in map(str, renamed.values())}
    guards = [guard for guard in map(Formula, parts) if guard.names and guard(example)]
    return DynamicDimensions(example, {name: list(map(formula, each.shape)) for name, each in tensors.items()}, guards)


def _hint(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def _conditions(program: Any, environment: Any) -> Iterator[Any]:
    """Yield every guard. torch keeps one in one of three places, depending on its form."""
    for size, limits in program.range_constraints.items():
        if limits.lower.is_Integer:
            yield sympy.Ge(size, limits.lower, evaluate=False)
        if limits.upper.is_Integer:
            yield sympy.Le(size, limits.upper, evaluate=False)
    for assertions in environment.deferred_runtime_asserts.values():
        yield from (assertion.expr for assertion in assertions)
    # Those of `fake_impls` only choose a convolution's kernel and memory format.
    yield from (guard.expr for guard in environment.guards if "fake_impls.py" not in str(guard.sloc))


class _Symbols:
    """Axes that have the same name change together."""

    def __init__(self) -> None:
        self.example: dict[str, int] = {}

    def of(self, name: str, size: int) -> Any:
        self.example[name] = size
        return sympy.Symbol(name, integer=True)
