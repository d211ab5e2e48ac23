"""bundle.c and bundle.h: a bundle's constants, and its routines as functions."""

from collections.abc import Sequence

from onnxport.codegen.c.answers import application_macros
from onnxport.codegen.c.library import functions, member, scalar, string
from onnxport.codegen.c.one_pass import OnePass, find_one_pass, takes_frames
from onnxport.codegen.c.routines import Body, FrameBody
from onnxport.codegen.deployment import Deployment, Routine
from onnxport.codegen.printing import NoCodeError, wrapped
from onnxport.data.points import grid_step
from onnxport.processing.base import AnswerStep
from onnxport.program.ports import Input, Port

_MAX_RANK = 8
_RUN_FRAME = "void bundle_run_frame(Model *model, const onnxport_frame *frame, Tensor *results)"
_PLACE = "onnxport_placement bundle_place(Workspace *work, Tensor outline)"
_NO_FRAMES = [
    "    (void)frame;",
    "    (void)results;",
    '    work_fail(&model->work, "This model does not take one picture. Give it tensors.");',
]
_WHOLE_FRAME = [
    "    Tensor picture = frame_pixels(&model->work, frame); /* The steps need all of it in RGB. */",
    "    bundle_run(model, &picture, results);",
]
_NO_PLACE = [
    "    (void)outline;",
    '    work_fail(work, "This model\'s input is not one bilinear resize of a picture, so it has no placement.");',
]


class BundleFiles:
    """The text of bundle.c as `source`, and that of bundle.h as `header`."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._headers = set[str]()
        self._require_steps()
        self._one_pass = find_one_pass(deployment) if takes_frames(deployment) else None
        parts = [self._constants(), *self._routines(), *self._frame_routines()]
        top = "/* The constants of one bundle, and the order of its steps. Written by `onnxport code`. */"
        includes = "\n".join(f'#include "{name}"' for name in ["model.h", *sorted(self._headers)])
        self.source = "\n\n".join([f"{top}\n#include <math.h>", includes, *parts]) + "\n"

    def _require_steps(self) -> None:
        for step in self._deployment.steps:
            calls = step.answer_calls() if isinstance(step, AnswerStep) else step.calls("source", "result")
            if any(call.function.__name__ not in functions() for call in calls):
                raise NoCodeError(f"the step {getattr(step, 'op', type(step).__name__)} ({step.describe()})")
        settings: dict[str, object] = {}
        for runtime in self._deployment.runtimes.values() if self._deployment.stages else ():
            for name, value in runtime.settings.items():
                if settings.setdefault(name, value) != value:  # In C, they are macros.
                    raise NoCodeError(f"two stages in {runtime.title} that differ in {name}")
        if not self._deployment.inputs:
            raise NoCodeError("a model without inputs")

    @property
    def header(self) -> str:
        deployment = self._deployment
        networks = deployment.networks.values()
        printer = deployment.printer
        counts = {
            "STAGE_COUNT": len(networks),
            "MOST_PORTS": max(max(len(each.inputs), len(each.outputs)) for each in networks),
            "INPUT_COUNT": len(deployment.inputs),
            "RESULT_COUNT": len(deployment.answer.gives),
            "ANSWER_IS_TEXT": scalar(printer.is_text),
            "ANSWER_IS_RANKED": scalar(printer.score_column is not None),
            "SCORE_COLUMN": f"({printer.score_column or 0})",
            "PROCESSING_SHA256": string(deployment.processing_sha256),
            "STORED_PREFIX": string(deployment.stored_prefix),
            "STORED_ROLE": string(deployment.stored_role),
            "STORED_INPUT_COUNT": len(deployment.check.takes),
            "STORED_OUTPUT_COUNT": len(deployment.check.gives),
            "BUNDLE_CLASS_COUNT": len(deployment.classes),
            "BUNDLE_TAKES_FRAMES": int(takes_frames(deployment)),
            "BUNDLE_HAS_ONE_PASS": int(self._one_pass is not None),
            "STATE_COUNT": len(deployment.feeding.fresh.gives) if deployment.feeding else 0,
            **application_macros(deployment),
        }
        lines = ["/* The sizes of one bundle, and the settings of its runtime. Written by `onnxport code`. */"]
        lines += ["#ifndef BUNDLE_H", "#define BUNDLE_H", "", *(f"#define {k} {v}" for k, v in counts.items()), ""]
        for runtime in deployment.distinct_runtimes:
            lines += [f"#define {name.upper()} {scalar(value)}" for name, value in runtime.settings.items()]
            lines.append(f"extern const struct Runtime {runtime.source.stem};")
        listed = ", ".join(f"&{runtime.source.stem}" for runtime in deployment.runtimes.values())
        lines += ["#ifdef __cplusplus", f"static const struct Runtime *const RUNTIMES[] = {{{listed}}};", "#else"]
        lines += [f"#define RUNTIMES ((const Runtime *[]){{{listed}}})", "#endif"]
        return "\n".join([*lines, "", "#endif", ""])

    def _constants(self) -> str:
        deployment = self._deployment
        lines = []
        stages = []
        for index, (file, interface) in enumerate(deployment.networks.items()):
            fields = [string(file)]
            sides: dict[str, Sequence[Port]] = {"INPUTS": interface.inputs, "OUTPUTS": interface.outputs}
            for side, ports in sides.items():
                lines.append(_array(f"static const Port STAGE{index}_{side}[]", [*map(_port, ports)]))
                fields += [str(len(ports)), f"STAGE{index}_{side}"]
            stages.append(wrapped("{", fields, "}"))
        lines.append(_array("const Stage STAGES[]", stages))
        lines.append(_array("const Input INPUTS[]", [*map(_input, deployment.inputs)]))
        lines.append(_array("const char *const RESULT_NAMES[]", [string(str(key)) for key in deployment.answer.gives]))
        classes = [name for each in deployment.stages.values() or [deployment] for name in each.classes]
        lines.append(_array("const char *const CLASS_NAMES[]", [*map(string, classes), "NULL"]))
        return "\n".join(lines)

    def _routines(self) -> list[str]:
        routines = self._infer_function(self._deployment, "infer")
        for name, stage in self._deployment.stages.items():
            routines += self._infer_function(stage, f"{name}_infer")
            body = self._body(stage.answer, ["given"], f"{name}_infer")
            declaration = f"static Tensor {name}(Model *model, Tensor given)"
            routines.append(_function(declaration, [*body.lines, f"    return {body.results[0]};"]))
        named = {"run": self._deployment.answer, "check": self._deployment.check}
        if feeding := self._deployment.feeding:
            named |= {"fresh_state": feeding.fresh, "feed": feeding.piece}
        for name, routine in named.items():
            body = self._body(routine, [f"inputs[{at}]" for at in range(len(routine.takes))])
            inputs = "const Tensor *inputs, " if routine.takes else ""
            declaration = f"void bundle_{name}(Model *model, {inputs}Tensor *results)"
            routines.append(_function(declaration, _with_results(body)))
        return routines

    def _infer_function(self, deployment: Deployment, name: str) -> list[str]:
        """Return the function that a task's steps call for each pass of the model, if they need one."""
        if deployment.infer is None:
            return []
        body = self._body(deployment.infer, ["given"])
        lines = ["    Model *model = context;", *body.lines, f"    return {body.results[0]};"]
        return [
            "/* One pass of the model. */\n" + _function(f"static Tensor {name}(void *context, Tensor given)", lines)
        ]

    def _frame_routines(self) -> list[str]:
        if not takes_frames(self._deployment):
            return [_function(_PLACE, _NO_PLACE), _function(_RUN_FRAME, _NO_FRAMES)]
        self._headers.add("steps/frames.h")
        if self._one_pass is None:
            return [_function(_PLACE, _NO_PLACE), _function(_RUN_FRAME, _WHOLE_FRAME)]
        body = FrameBody(self._one_pass, self._deployment.program.order)
        return [_function(_PLACE, _placing(self._one_pass)), _function(_RUN_FRAME, _with_results(body))]

    def _body(self, routine: Routine, inputs: list[str], infer: str = "infer") -> Body:
        body = Body(routine, inputs, list(self._deployment.networks), infer)
        self._headers |= body.headers
        return body


def _function(declaration: str, lines: Sequence[str]) -> str:
    return "\n".join([f"{declaration} {{", *lines, "}"])


def _with_results(body: Body) -> list[str]:
    return [*body.lines, *(f"    results[{at}] = {result};" for at, result in enumerate(body.results))]


def _placing(one_pass: OnePass) -> list[str]:
    """Return the lines of `bundle_place`."""
    settings, function = one_pass.fit.settings, functions()[one_pass.placement]
    height, width = settings["height"], settings["width"]
    known = {
        "work": "work",
        "pixels": "outline",
        "height": height,
        "width": width,
        "centered": scalar(one_pass.centered),
    }
    arguments = ", ".join(str(known[name]) for name in function.parameters)
    unused = [] if "pixels" in function.parameters else ["    (void)work;", "    (void)outline;"]
    return [
        *unused,
        f"    Placement placement = {function.name}({arguments});",
        f"    return frame_placement(placement, (Size){{{height}, {width}}}, {settings.get('pad_value', 0)});",
    ]


def _array(declaration: str, items: list[str]) -> str:
    return wrapped(f"{declaration} = {{", items, "};")


def _port(port: Port) -> str:
    if len(port.shape or ()) > _MAX_RANK:
        raise NoCodeError(f"a tensor with more than {_MAX_RANK} axes")
    sizes = [str(size) if isinstance(size, int) else "-1" for size in port.shape or [0]]
    rank = -1 if port.shape is None else len(port.shape)
    return f"{{{string(port.name)}, {member('Type', port.dtype or 'float32')}, {rank}, {{{', '.join(sizes)}}}}}"


def _input(port: Input) -> str:
    step = grid_step([port])
    extra = f", .columns = {port.point_columns or step.width}" if step else ""
    if port.kind == "audio":
        extra += f", .rate = {port.sample_rate}"
    return f"{{.kind = INPUT_{port.kind.upper()}{extra}}}"
