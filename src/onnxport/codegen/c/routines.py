"""A routine as the body of a C function."""

import inspect
from dataclasses import dataclass
from typing import Any

from onnxport.codegen.c.library import Function, functions
from onnxport.codegen.c.literals import argument
from onnxport.codegen.flow import Routine, RunStage
from onnxport.codegen.program import NoCodeError, Variables, wrapped
from onnxport.processing import Call
from onnxport.processing.masks import INFER

_INDENT = " " * 4
_RESERVED = frozenset(
    """
    auto break case char const continue default do double else enum extern float for goto if inline int long register
    restrict return short signed sizeof static struct switch typedef union unsigned void volatile while asm typeof bool
    true false errno linux unix i386 mips math_errhandling model work inputs results infer context given run_stage
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class _Value:
    """A named value among the arguments of a call, where the others are settings."""

    name: str


class Body:
    def __init__(self, routine: Routine, inputs: list[str]) -> None:
        """`inputs` are C's expressions for what the routine takes."""
        self.functions: list[Function] = []
        self._variable = Variables(lambda name: name in _RESERVED or name.startswith("step_") or name.endswith("_t"))
        self._lines = [
            f"{_INDENT}Tensor {self._variable(v)} = {at};" for v, at in zip(routine.takes, inputs, strict=True)
        ]
        # A head skips the cells that the suppression after it would drop.
        calls = [each for each in routine.body if isinstance(each, Call)]
        thresholds = [call.settings["score_threshold"] for call in calls if "score_threshold" in call.settings]
        self._shared: dict[str, Any] = {"score_threshold": min(thresholds, default=0)}
        for each in routine.statements():
            if isinstance(each, RunStage):
                self._run(each)
            else:
                self._call(each)
        self.results = [self._variable(value) for value in routine.gives]

    @property
    def lines(self) -> list[str]:
        uses_work = any("work" in function.parameters for function in self.functions)
        return [f"{_INDENT}Workspace *work = &model->work;"] * uses_work + self._lines

    def _run(self, run: RunStage) -> None:
        takes = wrapped("TENSORS(", [*map(self._variable, run.takes)], ")")
        gives = wrapped("RESULTS(", self._addresses(run.gives), ")")
        self._lines.append(wrapped("run_stage(", ["model", str(run.index), takes, gives], ");", _INDENT))

    def _call(self, call: Call) -> None:
        if (function := functions().get(call.function.__name__)) is None:
            raise NoCodeError(f"the step {call.function.__name__}")
        self.functions.append(function)
        arguments, start = self._arguments(call, function), f"{function.name}("
        if function.returns != "void":
            (result,) = call.gives
            start = f"{'' if result in self._variable else f'{function.returns} '}{self._variable(result)} = {start}"
        elif "Tensor **" in function.parameters.values():
            arguments.append(wrapped("RESULTS(", self._addresses(call.gives), ")"))
        else:
            arguments += self._addresses(call.gives)
        self._lines.append(wrapped(start, arguments, ");", _INDENT))

    def _arguments(self, call: Call, function: Function) -> list[str]:
        bound = inspect.signature(call.function).bind(*map(_Value, call.takes), **call.settings)
        bound.apply_defaults()
        given, arguments = self._shared | bound.arguments, []
        for name, kind in function.parameters.items():
            if kind == "Workspace *":
                arguments.append("work")
            elif kind in ("Tensors", "Levels"):
                items = [self._variable(each.name) for each in given[name]]
                arguments.append(wrapped(f"{kind.upper()}(", items, ")") if items else f"({kind}){{0}}")
            elif kind == "Infer" and given[name] == _Value(INFER):
                arguments.append("(Infer){infer, model}")
            elif not kind.endswith("*"):
                value = given[name]
                arguments.append(
                    self._variable(value.name) if isinstance(value, _Value) else argument(kind, name, value)
                )
        return arguments

    def _addresses(self, values: tuple[str, ...]) -> list[str]:
        """Of tensors that a call sets. Those that are new are declared."""
        if new := [self._variable(value) for value in values if value not in self._variable]:
            self._lines.append(wrapped("Tensor ", new, ";", _INDENT).replace(" \n", "\n"))
        return [f"&{self._variable(value)}" for value in values]
