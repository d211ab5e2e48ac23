"""model.py: a bundle's constants, and its routines as methods."""

import builtins
import inspect
import json
import keyword
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from onnxport.codegen.flow import Flow, Routine, RunStage, Stage
from onnxport.codegen.program import Variables, wrapped
from onnxport.data.points import grid_step
from onnxport.processing import Call, Cast
from onnxport.processing.masks import INFER
from onnxport.processing.text import TOKENIZER, TokenizerFile
from onnxport.program.ports import Input

_BODY = " " * 8


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def _is_reserved(name: str) -> bool:
    return keyword.iskeyword(name) or name in ("self", "steps") or (name != "input" and hasattr(builtins, name))


class ModelFile:
    def __init__(self, flow: Flow) -> None:
        self.functions: list[Callable[..., Any]] = []
        """Those that it needs from steps.py."""
        self.has_tokenizer = False
        self._flow = flow
        methods = [self._method("run", flow.answer, "From the inputs to the results, in the order of RESULTS.")]
        if flow.infer:
            methods.append(self._method("infer", flow.infer, "One pass of the model.", alone=True))
        methods.append(self._method("check", flow.check, "From a stored sample to the outputs that onnxport judges."))
        loading = self._loading()
        parts = [self._head(), loading, "class Model:\n" + "\n\n".join([self._constructor(), *methods])]
        self.text = "\n\n\n".join(parts) + "\n"

    def _head(self) -> str:
        flow = self._flow
        constants = {
            "INPUTS": [_input_record(port) for port in flow.inputs],
            "RESULTS": flow.answer.gives,
            "ANSWER": flow.form,
            "CLASSES": flow.classes,
            "STORED": {"prefix": flow.stored_prefix, "role": flow.stored_role, "inputs": len(flow.check.takes)},
        }
        imports = ["from functools import partial"] * any(
            isinstance(value, partial) for stage in flow.stages for value in stage.runtime.settings.values()
        )
        imports += ["from pathlib import Path", ""]
        imports += ["from tokenizers import Tokenizer", ""] * self.has_tokenizer + ["import steps"]
        return "\n".join(
            [
                '"""The constants of one bundle, and the order of its steps. Written by `onnxport code`."""',
                "",
                *imports,
                "",
                *(f"{name} = {self._value(value)}" for name, value in constants.items()),
            ]
        )

    def _loading(self) -> str:
        modules = [f"    import {runtime.source.stem}" for runtime in self._flow.runtimes]
        lines = ["def load_networks(bundle):", *modules, ""]
        return "\n".join([*lines, wrapped("return [", [*map(self._network, self._flow.stages)], "]", "    ")])

    def _network(self, stage: Stage) -> str:
        names = [
            self._value([port.name for port in ports]) for ports in (stage.interface.inputs, stage.interface.outputs)
        ]
        arguments = [f"bundle / {literal(stage.file)}", *names, *self._keywords(stage.runtime.settings)]
        return wrapped(f"{stage.runtime.source.stem}.Network(", arguments, ")")

    def _constructor(self) -> str:
        lines = ["    def __init__(self, bundle, load=load_networks):", f"{_BODY}self.networks = load(Path(bundle))"]
        if self.has_tokenizer:
            lines.append(f'{_BODY}self.tokenizer = Tokenizer.from_file(str(Path(bundle) / "{TOKENIZER}"))')
        closing = ["    def close(self):", f"{_BODY}for network in self.networks:", f"{_BODY}    network.close()"]
        return "\n".join([*lines, "", *closing])

    def _method(self, name: str, routine: Routine, summary: str, *, alone: bool = False) -> str:
        variable = Variables(_is_reserved)
        lines = [
            wrapped(f"def {name}(", ["self", *map(variable, routine.takes)], "):", "    "),
            f'{_BODY}"""{summary}"""',
        ]
        for each in routine.statements():
            takes = [
                "self.infer" if value == INFER and value not in variable else variable(value) for value in each.takes
            ]
            gives = [variable(value) for value in each.gives]
            lines.append(
                self._run(each, takes, gives) if isinstance(each, RunStage) else self._call(each, takes, gives)
            )
        results = [variable(value) for value in routine.gives]
        lines.append(f"{_BODY}return {results[0]}" if alone else wrapped("return [", results, "]", _BODY))
        return "\n".join(lines)

    def _run(self, run: RunStage, takes: list[str], gives: list[str]) -> str:
        ports = self._flow.stages[run.index].interface.inputs
        feeds = [f"{literal(port.name)}: {name}" for port, name in zip(ports, takes, strict=True)]
        *above, last = wrapped("[", gives, "]", _BODY).split("\n")
        return "\n".join([*above, wrapped(f"{last.strip()} = self.networks[{run.index}].run({{", feeds, "})", _BODY)])

    def _call(self, call: Call, takes: list[str], gives: list[str]) -> str:
        start = f"{', '.join(gives)} = {self._value(call.function)}("
        return wrapped(start, takes + self._keywords(call.settings), ")", _BODY)

    def _keywords(self, settings: Mapping[str, Any]) -> list[str]:
        return [f"{name}={self._value(value)}" for name, value in settings.items()]

    def _value(self, value: Any) -> str:
        if isinstance(value, str):
            return literal(value)
        if isinstance(value, list):
            return wrapped("[", [*map(self._value, value)], "]")
        if isinstance(value, tuple):
            return wrapped("(", [*map(self._value, value)], ",)" if len(value) == 1 else ")")
        if isinstance(value, dict):
            return wrapped("{", [f"{literal(key)}: {self._value(each)}" for key, each in value.items()], "}")
        if isinstance(value, partial):
            return wrapped("partial(", [self._value(value.func), *self._keywords(value.keywords)], ")")
        if inspect.isfunction(value):
            self.functions.append(value)
            return f"steps.{value.__name__}"
        if isinstance(value, TokenizerFile):
            self.has_tokenizer = True
            return "self.tokenizer"
        return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _input_record(port: Input) -> dict[str, Any]:
    record: dict[str, Any] = {"name": port.key, "kind": port.kind}
    if step := grid_step([port]):
        record["columns"] = port.point_columns or step.width
    elif port.kind == "audio":
        record["rate"] = port.sample_rate
    elif port.kind == "tensor" and port.dtype and not any(isinstance(step, Cast) for step in port.preprocess):
        record["dtype"] = port.dtype
    return record
