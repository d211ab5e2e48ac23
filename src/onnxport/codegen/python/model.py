"""model.py: a bundle's constants, and its routines as methods."""

import builtins
import inspect
import json
import keyword
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from onnxport.codegen.deployment import Deployment, Feeding, Routine
from onnxport.codegen.printing import Variables, wrapped
from onnxport.data.points import grid_step
from onnxport.processing import Call, Cast, Derived, Role
from onnxport.processing.segmentation import INFER
from onnxport.processing.text import TOKENIZER, TokenizerFile
from onnxport.program.ports import Input
from onnxport.program.statements import Loop, RunNetwork, Statement

_BODY = " " * 8
_SAME_STEPS = """\
    # The steps and the runtime's settings are in this file, so a bundle with other ones would give wrong answers.
    manifest = bundle / "onnxport.json"
    digest = json.loads(manifest.read_bytes()).get("processing_sha256") if manifest.exists() else None
    if digest and PROCESSING_SHA256 and digest != PROCESSING_SHA256:
        raise ValueError(f"{bundle} has other processing or settings than this program. Run `onnxport code` for it.")"""
_FEEDING = '''\
    def feed(self, *inputs):
        """Take the next piece of a stream, of any length. Give the outputs, with a row for each step that it ends."""
        results = self.steps_from(*inputs, *self.state)
        self.state = results[{count}:]
        return results[:{count}]

    def reset(self):
        """Start a new stream for `feed`. `run` always starts one of its own."""
        self.state = self.fresh_state()'''


def literal(text: str) -> str:
    """Return a Python string literal for the text."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def _is_reserved(name: str) -> bool:
    return keyword.iskeyword(name) or name in ("self", "steps") or (name != "input" and hasattr(builtins, name))


class ModelFile:
    """The `text` of model.py, and what it needs."""

    def __init__(self, deployment: Deployment) -> None:
        self.functions: list[Callable[..., Any]] = []
        """The functions that it needs from steps.py."""
        self.has_tokenizer = False
        self._deployment = deployment
        self._infer = "infer"
        """The method that stands for `INFER` in the one that is being written."""
        methods = [self._method("run", deployment.answer, "From the inputs to the results, in the order of RESULTS.")]
        if deployment.infer:
            methods.append(self._method("infer", deployment.infer, "One pass of the model.", returns_list=False))
        for name, stage in deployment.stages.items():
            methods.append(self._method(name, stage.answer, "From a picture to its answer.", returns_list=False))
            if stage.infer:
                methods.append(self._method(f"{name}_infer", stage.infer, "One pass of the model.", returns_list=False))
        summary = "From a stored sample to the outputs that onnxport compares."
        methods.append(self._method("check", deployment.check, summary))
        if deployment.feeding:
            methods += self._feeding(deployment.feeding)
        loading = self._loading()
        parts = [self._head(), loading, "class Model:\n" + "\n\n".join([self._constructor(), *methods])]
        self.text = "\n\n\n".join(parts) + "\n"

    def _head(self) -> str:
        deployment = self._deployment
        stored = {"prefix": deployment.stored_prefix, "role": deployment.stored_role}
        constants = {
            "INPUTS": [_input_record(port) for port in deployment.inputs],
            "RESULTS": [str(key) for key in deployment.answer.gives],
            "CLASSES": deployment.classes,
            "SCORE_COLUMN": deployment.printer.score_column,
            "PROCESSING_SHA256": deployment.processing_sha256,
            "STORED": stored | {"inputs": len(deployment.check.takes)},
            "answer_lines": deployment.printer.python,
        }
        lines = ['"""The constants of one bundle, and the order of its steps. Written by `onnxport code`."""', ""]
        lines.append("import json")
        settings = [value for runtime in deployment.runtimes.values() for value in runtime.settings.values()]
        if any(isinstance(value, partial) for value in [*settings, deployment.printer.python]):
            lines.append("from functools import partial")
        lines += ["from pathlib import Path", ""]
        if self.has_tokenizer:
            lines += ["from tokenizers import Tokenizer", ""]
        lines += ["import steps", ""]
        lines += [f"{name} = {self._value(value)}" for name, value in constants.items()]
        return "\n".join(lines)

    def _loading(self) -> str:
        modules = [f"    import {runtime.source.stem}" for runtime in self._deployment.distinct_runtimes]
        networks = [self._network(file) for file in self._deployment.networks]
        return "\n".join(
            ["def load_networks(bundle):", *modules, "", _SAME_STEPS, wrapped("return [", networks, "]", "    ")]
        )

    def _network(self, file: str) -> str:
        interface, runtime = self._deployment.networks[file], self._deployment.runtimes[file]
        inputs = self._value([port.name for port in interface.inputs])
        outputs = self._value([port.name for port in interface.outputs])
        arguments = [f"bundle / {literal(file)}", inputs, outputs, *self._keywords(runtime.settings)]
        return wrapped(f"{runtime.source.stem}.Network(", arguments, ")")

    def _constructor(self) -> str:
        lines = ["    def __init__(self, bundle, load=load_networks):", f"{_BODY}self.networks = load(Path(bundle))"]
        if self.has_tokenizer:
            lines.append(f'{_BODY}self.tokenizer = Tokenizer.from_file(str(Path(bundle) / "{TOKENIZER}"))')
        if self._deployment.feeding:
            lines.append(f"{_BODY}self.reset()")
        closing = ["    def close(self):", f"{_BODY}for network in self.networks:", f"{_BODY}    network.close()"]
        return "\n".join([*lines, "", *closing])

    def _feeding(self, feeding: Feeding) -> list[str]:
        return [
            _FEEDING.format(count=feeding.output_count),
            self._method("fresh_state", feeding.fresh, "The state at the start of a stream."),
            self._method("steps_from", feeding.piece, "From the inputs and a state to the outputs and the new state."),
        ]

    def _method(self, name: str, routine: Routine, summary: str, *, returns_list: bool = True) -> str:
        self._infer = f"{name}_infer" if name in self._deployment.stages else "infer"
        variables = Variables(_is_reserved)
        lines = [wrapped(f"def {name}(", ["self", *map(variables.assign, routine.takes)], "):", "    ")]
        lines.append(f'{_BODY}"""{summary}"""')
        lines += self._statements(routine.body, variables, _BODY)
        results = [variables(value) for value in routine.gives]
        lines.append(wrapped("return [", results, "]", _BODY) if returns_list else f"{_BODY}return {results[0]}")
        return "\n".join(lines)

    def _statements(self, statements: Sequence[Statement], variables: Variables, indent: str) -> Iterator[str]:
        for statement in statements:
            if isinstance(statement, Loop):
                yield from self._loop(statement, variables, indent)
            elif isinstance(statement, RunNetwork):
                yield self._run(statement, variables, indent)
            elif statement.is_needed(variables.assigned):
                yield self._call(statement, variables, indent)

    def _loop(self, loop: Loop, variables: Variables, indent: str) -> Iterator[str]:
        lists = {key: variables.assign(Derived(Role.ROWS, key)) for key in loop.collects}
        for rows in lists.values():
            yield f"{indent}{rows} = []"
        tables = ", ".join(variables(key) for key in loop.over.values())
        items = ", ".join(variables.assign(item) for item in loop.over)
        yield f"{indent}for {items} in {tables if len(loop.over) == 1 else f'zip({tables})'}:"
        yield from self._statements(loop.body, variables, f"{indent}    ")
        for key, rows in lists.items():
            yield f"{indent}    {rows}.append({variables(key)}.copy())"

    def _run(self, run: RunNetwork, variables: Variables, indent: str) -> str:
        if run.network in self._deployment.stages:
            (given,), (result,) = run.inputs.values(), run.outputs.values()
            return f"{indent}{variables.assign(result)} = self.{run.network}({variables(given)})"
        feeds = [f"{literal(port)}: {variables(key)}" for port, key in run.inputs.items()]
        *above, last = wrapped("[", [*map(variables.assign, run.outputs.values())], "]", indent).split("\n")
        start = f"{last.strip()} = self.networks[{self._deployment.position_of(run)}].run({{"
        return "\n".join([*above, wrapped(start, feeds, "})", indent)])

    def _call(self, call: Call, variables: Variables, indent: str) -> str:
        takes = [
            f"self.{self._infer}" if key == INFER and key not in variables.assigned else variables(key)
            for key in call.takes
        ]
        start = f"{', '.join(map(variables.assign, call.gives))} = {self._value(call.function)}("
        return wrapped(start, takes + self._keywords(call.settings), ")", indent)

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
