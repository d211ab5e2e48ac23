"""A routine as the body of a C function."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxport.codegen.c.library import Function, argument, functions, member
from onnxport.codegen.c.one_pass import OnePass
from onnxport.codegen.deployment import Routine
from onnxport.codegen.printing import NoCodeError, Variables, wrapped
from onnxport.processing import Call, Derived, Key, Role
from onnxport.processing.segmentation import INFER
from onnxport.program.statements import Loop, RunNetwork, Statement, calls_in

_INDENT = " " * 4
_RESERVED = frozenset(
    """
    auto break case char const continue default do double else enum extern float for goto if inline int long register
    restrict return short signed sizeof static struct switch typedef union unsigned void volatile while asm typeof bool
    true false errno linux unix i386 mips math_errhandling model work inputs results infer context given run_stage
    row_of append_row require_rows frame bundle_place append_table end_pass stage1 stage2 stage1_infer stage2_infer
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class _Value:
    """A named value among the arguments of a call, where the others are settings."""

    name: Key


def _is_reserved(name: str) -> bool:
    return name in _RESERVED or name.startswith(("step_", "pass_", "frame_")) or name.endswith("_t")


class Body:
    """The `lines` of a C function for a routine, and the variables that hold its `results`."""

    def __init__(
        self, routine: Routine, inputs: Sequence[str], networks: Sequence[str] = (), infer: str = "infer"
    ) -> None:
        """`inputs` are C's expressions for what the routine takes, and `networks` the files in their order.

        `infer` is the name of the function that stands for `INFER`.
        """
        self.headers: set[str] = set()
        """The headers that declare the steps which it calls."""
        self._networks = networks
        self._infer = infer
        self._uses_work = False
        self._variable = Variables(_is_reserved)
        self._indent = _INDENT
        self._lines: list[str] = []
        for value, expression in zip(routine.takes, inputs, strict=True):
            self._lines.append(f"{_INDENT}Tensor {self._variable.assign(value)} = {expression};")
        # A head skips the cells that the suppression after it would drop.
        settings = [call.settings for call in calls_in(routine.body)]
        thresholds = [each["score_threshold"] for each in settings if "score_threshold" in each]
        self._shared: dict[str, Any] = {"score_threshold": min(thresholds, default=0)}
        self._routine(routine)
        self.results = [self._variable(value) for value in routine.gives]

    @property
    def lines(self) -> list[str]:
        if self._uses_work:
            return [f"{_INDENT}Workspace *work = &model->work;", *self._lines]
        return self._lines

    def _routine(self, routine: Routine) -> None:
        self._statements(routine.body)

    def _statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, RunNetwork):
                self._run(statement)
            elif statement.is_needed(self._variable.assigned):
                self._call(statement)

    def _loop(self, loop: Loop) -> None:
        self.headers.add("steps/loops.h")
        self._uses_work = True
        indent = self._indent
        variable = self._variable
        index = f"pass_{len(indent) // len(_INDENT)}"
        tables = [variable(key) for key in loop.over.values()]
        count = f"{tables[0]}.shape[0]"
        self._lines.append(wrapped("require_rows(", ["work", wrapped("TENSORS(", tables, ")")], ");", indent))
        for key in loop.collects:
            self._lines.append(f"{indent}Tensor {variable.assign(Derived(Role.ROWS, key))} = {{0}};")
        self._lines.append(f"{indent}for (size_t {index} = 0; {index} < {count}; {index}++) {{")
        outer_variables = set(variable.assigned)
        self._indent = indent + _INDENT
        self._lines.append(f"{self._indent}size_t {index}_mark = work->used;")
        for item, table in zip(loop.over, tables, strict=True):
            declaration = "" if item in variable.assigned else "Tensor "
            self._lines.append(f"{self._indent}{declaration}{variable.assign(item)} = row_of({table}, {index});")
        self._statements(loop.body)
        collected = {key: variable(Derived(Role.ROWS, key)) for key in loop.collects}
        for key, rows in collected.items():
            start, place = ("append_table(", [index]) if key in loop.joins else ("append_row(", [count, index])
            self._lines.append(wrapped(start, ["work", f"&{rows}", *place, variable(key)], ");", self._indent))
        kept = wrapped("TENSORS(", [*collected.values()], ")") if collected else "(Tensors){0}"
        self._lines.append(wrapped("end_pass(", ["work", f"{index}_mark", kept], ");", self._indent))
        self._lines.append(f"{indent}}}")
        variable.assigned, self._indent = outer_variables, indent

    def _run(self, run: RunNetwork) -> None:
        if run.network not in self._networks:  # A stage of an application.
            (given,), (result,) = run.inputs.values(), run.outputs.values()
            call = f"{run.network}(model, {self._variable(given)})"
            self._lines.append(f"{self._indent}Tensor {self._variable.assign(result)} = {call};")
            return
        takes = wrapped("TENSORS(", [*map(self._variable, run.inputs.values())], ")")
        gives = wrapped("RESULTS(", self._addresses(run.outputs.values()), ")")
        position = str(self._networks.index(run.network))
        self._lines.append(wrapped("run_stage(", ["model", position, takes, gives], ");", self._indent))

    def _call(self, call: Call) -> None:
        if (function := functions().get(call.function.__name__)) is None:
            raise NoCodeError(f"the step {call.function.__name__}")
        self.headers.add(function.header)
        self._uses_work |= "work" in function.parameters
        arguments = self._arguments(call, function)
        start = f"{function.name}("
        if function.returns != "void":
            (result,) = call.gives
            declaration = "" if result in self._variable.assigned else f"{function.returns} "
            start = f"{declaration}{self._variable.assign(result)} = {start}"
        elif "Tensor **" in function.parameters.values():
            arguments.append(wrapped("RESULTS(", self._addresses(call.gives), ")"))
        else:
            arguments += self._addresses(call.gives)
        self._lines.append(wrapped(start, arguments, ");", self._indent))

    def _arguments(self, call: Call, function: Function) -> list[str]:
        bound = inspect.signature(call.function).bind(*map(_Value, call.takes), **call.settings)
        bound.apply_defaults()
        given = self._shared | bound.arguments
        arguments = []
        for name, kind in function.parameters.items():
            if kind == "Workspace *":
                arguments.append("work")
            elif kind in ("Tensors", "Levels"):
                items = [self._variable(each.name) for each in given[name]]
                arguments.append(wrapped(f"{kind.upper()}(", items, ")") if items else f"({kind}){{0}}")
            elif kind == "Infer" and given[name] == _Value(INFER):
                arguments.append(f"(Infer){{{self._infer}, model}}")
            elif not kind.endswith("*"):
                value = given[name]
                arguments.append(
                    self._variable(value.name) if isinstance(value, _Value) else argument(kind, name, value)
                )
        return arguments

    def _addresses(self, values: Iterable[Key]) -> list[str]:
        """Return the addresses of the tensors that a call sets. Those that are new are declared first."""
        keys = list(values)
        if new := [self._variable(key) for key in keys if key not in self._variable.assigned]:
            self._lines.append(wrapped("Tensor ", new, ";", self._indent).replace(" \n", "\n"))
        return [f"&{self._variable.assign(key)}" for key in keys]


class FrameBody(Body):
    """The body of `bundle_run_frame`, where one pass over `frame` replaces the first steps."""

    def __init__(self, one_pass: OnePass, networks: Sequence[str]) -> None:
        self._pass = one_pass
        routine = Routine([one_pass.picture], [*one_pass.before, *one_pass.after], one_pass.gives)
        super().__init__(routine, ["frame_outline(work, frame)"], networks)

    def _routine(self, routine: Routine) -> None:
        one_pass, variable = self._pass, self._variable
        self._uses_work = True
        self._statements(one_pass.before)

        order, table = member("Order", one_pass.order), Derived(Role.PICTURE, "levels")
        self._lines.append(f"{_INDENT}Tensor {variable.assign(table)} = frame_levels(work, {order});")
        self._statements([replace(call, takes=(table,), gives=(table,)) for call in one_pass.on_levels])
        rows = "(InputRows){0}"
        if reader := one_pass.only_reader:
            rows = f"model->input_rows[{self._networks.index(reader[0])}][{reader[1]}]"
        placement = f"bundle_place(work, {variable(one_pass.picture)})"
        arguments = ["work", "frame", placement, order, variable(table), member("Layout", one_pass.layout), rows]
        declaration = "" if one_pass.tensor in variable.assigned else "Tensor "
        start = f"{declaration}{variable.assign(one_pass.tensor)} = frame_input("
        self._lines.append(wrapped(start, arguments, ");", _INDENT))
        self._statements(one_pass.after)
