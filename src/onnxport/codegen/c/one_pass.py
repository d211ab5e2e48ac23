"""Finds the preprocessing steps that one pass over a camera's frame can replace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxport.codegen.deployment import Deployment, Routine
from onnxport.processing import Call, Key
from onnxport.program.statements import Loop, RunNetwork, Statement

_FITS = {"letterbox": "letterbox_placement", "resize": "stretch_placement", "center_crop": "crop_placement"}
"""The steps that bring a picture to the input's size, each with the step that says where it lies."""
_NEED_ONLY_THE_SIZE = {"size_of", *_FITS.values()}


@dataclass(frozen=True)
class OnePass:
    """A routine for a picture, cut around the steps that the pass replaces."""

    picture: Key
    before: Sequence[Statement]
    """None of these reads a pixel."""
    fit: Call
    placement: str
    """The name of the step that places the picture."""
    centered: bool | None
    order: str
    on_levels: Sequence[Call]
    """The steps that treat each value by itself, and so can run on a table of the 256 levels."""
    layout: str
    after: Sequence[Statement]
    gives: Sequence[Key]

    @property
    def tensor(self) -> Key:
        """The value that the pass gives."""
        return self.fit.gives[0]

    @property
    def only_reader(self) -> tuple[str, int] | None:
        """The network and the position of its input, if that takes the tensor as it is and nothing else reads it."""
        run, *later = self.after
        if not isinstance(run, RunNetwork) or _reads(later, self.tensor) or self.tensor in self.gives:
            return None
        fed = list(run.inputs.values())
        return (run.network, fed.index(self.tensor)) if fed.count(self.tensor) == 1 else None


def takes_frames(deployment: Deployment) -> bool:
    """Whether the program's only input is a picture."""
    return [port.kind for port in deployment.inputs] == ["image"]


def find_one_pass(deployment: Deployment) -> OnePass | None:
    """Return the pass for a program that takes frames. It is None where the steps need the whole picture in RGB."""
    routine = _with_model_inlined(deployment.answer, deployment.infer)
    (picture,) = routine.takes
    start = next(at for at, statement in enumerate(routine.body) if _reads([statement], picture))
    before, (fit, *after) = list(routine.body[:start]), routine.body[start:]
    if not isinstance(fit, Call) or _name(fit) not in _FITS:
        return None
    tensor = fit.gives[0]
    if tensor != picture and (_reads(after, picture) or picture in routine.gives):
        return None

    centered = None
    if _name(fit) == "letterbox":  # The pass places the picture itself.
        placing = before.pop()
        assert isinstance(placing, Call)
        centered = placing.settings["centered"]
    order, layout = "rgb", "NHWC"
    on_levels: list[Call] = []
    while isinstance(call := after[0], Call) and call.takes == call.gives == (tensor,):
        name, has_channels_last = _name(call), layout == "NHWC"
        if name == "order_channels" and order == "rgb" and has_channels_last and not on_levels:
            order = call.settings["order"]
        elif name == "convert" or (name == "normalize" and has_channels_last):
            on_levels.append(call)
        elif name == "to_layout" and has_channels_last and call.settings["layout"] == "NCHW":
            layout = "NCHW"
        else:
            break
        del after[0]
    placement = _FITS[fit.function.__name__]
    return OnePass(picture, before, fit, placement, centered, order, on_levels, layout, after, routine.gives)


def _name(statement: Statement) -> str | None:
    return statement.function.__name__ if isinstance(statement, Call) else None


def _reads(statements: Sequence[Statement], value: Key) -> bool:
    """Whether any of the statements needs more of the value than its size."""

    def reads(statement: Statement) -> bool:
        if isinstance(statement, Loop):
            return value in statement.over.values() or _reads(statement.body, value)
        if isinstance(statement, RunNetwork):
            return value in statement.inputs.values()
        return value in statement.takes and _name(statement) not in _NEED_ONLY_THE_SIZE

    return any(map(reads, statements))


def _with_model_inlined(answer: Routine, infer: Routine | None) -> Routine:
    """Return the routine with the model's own statements in place of a step that only calls it once."""
    names = [*map(_name, answer.body)]
    if infer is None or "infer_once" not in names:
        return answer
    at = names.index("infer_once")
    once, *later = answer.body[at:]
    assert isinstance(once, Call)
    calls = [call for call in later if isinstance(call, Call) and answer.takes[0] not in call.takes]
    if len(calls) < len(later):  # The model's steps would replace the picture that a later one takes.
        return answer
    scores = {once.gives[0]: infer.gives[0]}
    calls = [replace(call, takes=tuple(scores.get(key, key) for key in call.takes)) for call in calls]
    return replace(answer, body=[*answer.body[:at], *infer.body, *calls])
