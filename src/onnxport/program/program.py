"""A program: networks that share one set of named values.

Each network has ports, which carry its pre- and postprocessing steps. An input is fed from the value with its key, and
an output sets the value with its key. That is all that connects two networks.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self, TypeVar

from pydantic import BaseModel, NonNegativeInt, PositiveInt, model_validator

from onnxport.processing import DecodingStep
from onnxport.processing.base import optional
from onnxport.program.ports import Input, Interface, Output, Port

AnyPort = TypeVar("AnyPort", bound=Port)


class State(BaseModel):
    """An output that becomes an input of the next pass of a for-each. Both are named by their keys."""

    input: str
    """It starts as zeros, unless the caller gives it a value."""
    output: str
    """After the for-each, it holds the value of the last pass."""


class AudioChunks(BaseModel):
    """How a recording is cut. Each chunk has the last `context` samples of the one before, and `hop` new ones."""

    sample_rate: PositiveInt
    hop: PositiveInt
    context: NonNegativeInt


class Stream(BaseModel):
    """Makes a for-each the whole of a model with state. Its input can come in pieces, and its state is no output."""

    shapes: dict[str, list[PositiveInt]]
    """Of each input in one step, before any preprocessing."""
    audio: AudioChunks | None = optional()
    """Without it, the caller gives each input with one more axis, for the steps."""
    postprocess: list[DecodingStep] = optional([])
    """From the outputs of a whole sequence to the answer."""


class ForEach(BaseModel):
    """Runs its body once for each region of a picture or each chunk of a recording, as ONNX's Scan does.

    The outputs of the body are stacked along a new first axis.
    """

    over: dict[str, str]
    """For the key of an input of the body: the value that has one row for each pass."""
    body: "list[str | ForEach]"
    state: list[State] = optional([])
    keeps_rows: bool = optional(False)
    """Whether the values that it runs over stay outputs, as the boxes beside an answer for each box."""
    joins: list[str] = optional([])
    """Outputs of [rows, columns] with other rows in each pass. They become one table, after a column for the pass."""
    stream: Stream | None = optional()

    @model_validator(mode="after")
    def _require_a_whole_stream(self) -> Self:
        if self.stream is None:
            return self
        shapes, audio = self.stream.shapes, self.stream.audio
        if not shapes.keys() >= {*self.over, *(state.input for state in self.state)}:
            raise ValueError("a stream needs the shape of each input")
        if audio and [math.prod(shapes[key]) for key in self.over] != [audio.context + audio.hop]:
            raise ValueError("a stream of audio needs one input that holds a chunk")
        return self

    def answers(self, outputs: Sequence[Output]) -> list[Output]:
        """The outputs of the body that are kept from every pass. A stream's state is, if it gives nothing else."""
        fed_back = {state.output for state in self.state}
        others = [port for port in outputs if port.key not in fed_back]
        return list(outputs) if self.stream and not others else others


Body = Sequence[str | ForEach]


class Program(BaseModel):
    networks: dict[str, Interface]
    """By the name of the graph, or in a bundle by the name of the file.

    One that `body` does not name is run by the runtime itself, as a transducer's decoder is. Or it is another form of
    a network, such as the ONNX file that a .rknn was built from.
    """
    body: list[str | ForEach]
    """What runs, in order."""

    @model_validator(mode="after")
    def _require_known_names(self) -> Self:
        if not self.order:
            raise ValueError("the program runs no network")
        if len(set(self.order)) < len(self.order):
            raise ValueError("the program runs a network in two places")
        for name in self.order:
            if name not in self.networks:
                raise ValueError(f"the program runs {name!r}, which is not one of its networks")
        for loop in _loops_in(self.body):
            inner = self.interface_of(loop.body)
            inputs = {*loop.over, *(state.input for state in loop.state)}
            outputs = {state.output for state in loop.state}
            unknown = (inputs - _keys(inner.inputs)) | (outputs - _keys(inner.outputs))
            if unknown or not loop.over:
                raise ValueError(f"a for-each needs ports of its body, and has {sorted(unknown)}")
        return self

    @classmethod
    def chain(cls, networks: Mapping[str, Interface]) -> Self:
        """The networks, one after the other."""
        return cls(networks=dict(networks), body=list(networks))

    @property
    def order(self) -> list[str]:
        """The names of the networks that the body runs."""
        return list(_networks_in(self.body))

    @property
    def running(self) -> dict[str, Interface]:
        """The networks that the body runs, in order."""
        return {name: self.networks[name] for name in self.order}

    @property
    def has_loops(self) -> bool:
        return any(isinstance(item, ForEach) for item in self.body)

    @property
    def stream(self) -> ForEach | None:
        """The loop of a model with state, which is all of its body."""
        first = self.body[0]
        return first if isinstance(first, ForEach) and first.stream else None

    def in_stream(self, loop: ForEach) -> "Program":
        """This program as the body of a stream's loop. State that a target has found unused is left out."""
        inputs = _keys(self.interface.inputs)
        over = {key: value for key, value in loop.over.items() if key in inputs}
        state = [each for each in loop.state if each.input in inputs]
        changes = {"body": self.body, "over": over, "state": state}
        return Program(networks=self.networks, body=[loop.model_copy(update=changes)])

    @property
    def interface(self) -> Interface:
        """What the caller feeds and reads."""
        return self.interface_of(self.body)

    def interface_of(self, body: Body) -> Interface:
        """The inputs of `body` that nothing in it gives, and the outputs that nothing in it reads."""
        inputs: list[Input] = []
        outputs: list[Output] = []
        parts = [self.networks[item] if isinstance(item, str) else self._loop_interface(item) for item in body]
        for item, part in zip(body, parts, strict=True):
            given, read = _keys(outputs), _keys(part.inputs)
            if isinstance(item, ForEach) and item.keeps_rows:
                read -= set(item.over.values())
            inputs += [port for port in part.inputs if port.key not in given]
            outputs = [port for port in outputs if port.key not in read] + part.outputs
        return Interface(inputs=inputs, outputs=outputs, postprocess=parts[-1].postprocess if parts else [])

    def _loop_interface(self, loop: ForEach) -> Interface:
        inner = self.interface_of(loop.body)
        if loop.stream:
            return _stream_interface(loop, loop.stream, inner)
        inputs = []
        for port in inner.inputs:
            if port.key in loop.over:
                inputs.append(_with_rows(port, loop.over[port.key]))
            elif all(port.key != state.input for state in loop.state):
                inputs.append(port)
        last_only = {state.output for state in loop.state}
        outputs = [port if port.key in last_only else _with_rows(port, port.key) for port in inner.outputs]
        for outer, own in zip(outputs, inner.outputs, strict=True):
            if outer.key in loop.joins:
                outer.shape, outer.dtype = [None, 1 + column_count(own)], "float32"
        # The state comes last, since the first output is taken for the answer.
        return Interface(inputs=inputs, outputs=sorted(outputs, key=lambda port: port.key in last_only))

    def renamed(self, new_name: Callable[[str], str]) -> "Program":
        """The same program with other names for its networks, such as those of their files."""
        networks = {new_name(name): interface for name, interface in self.networks.items()}
        return Program(networks=networks, body=_renamed(self.body, new_name))

    def in_other_form(self, name_of_form: Callable[[str], str]) -> "Program":
        """The program that runs, in place of each network, the network called `name_of_form(name)`."""
        return Program(networks=self.networks, body=_renamed(self.body, name_of_form))

    def with_networks(self, networks: Mapping[str, Interface]) -> "Program":
        """A copy in which these networks are added, or replace those of the same name."""
        return Program(networks={**self.networks, **networks}, body=self.body)


def column_count(port: Port) -> int:
    """Return the columns of a port that holds a table."""
    if not port.shape or len(port.shape) != 2 or not isinstance(port.shape[1], int):
        raise ValueError(f"a for-each can only join tables with fixed columns, and {port.key!r} is none")
    return port.shape[1]


def _stream_interface(loop: ForEach, stream: Stream, step: Interface) -> Interface:
    inputs = [
        Input(name=port.key, shape=[None, *stream.shapes[port.key]], dtype=port.dtype, hop=1)
        for port in step.inputs
        if port.key in loop.over
    ]
    if audio := stream.audio:
        heard = {"kind": "audio", "shape": [None], "dtype": "float32", "sample_rate": audio.sample_rate}
        inputs = [inputs[0].model_copy(update=heard | {"hop": audio.hop})]
    answers = loop.answers(step.outputs)
    outputs = [_with_rows(port, port.key).model_copy(update={"task": port.task}) for port in answers]
    return Interface(inputs=inputs, outputs=outputs, postprocess=stream.postprocess)


def _keys(ports: Sequence[Port]) -> set[str]:
    return {port.key for port in ports}


def _with_rows(port: AnyPort, key: str) -> AnyPort:
    """The port as it is seen from outside a for-each, with one row for each pass."""
    shape = None if port.shape is None else [None, *port.shape]
    return type(port)(name=key, shape=shape, dtype=port.dtype)


def _networks_in(body: Body) -> Iterator[str]:
    for item in body:
        if isinstance(item, str):
            yield item
        else:
            yield from _networks_in(item.body)


def _loops_in(body: Body) -> Iterator[ForEach]:
    for item in body:
        if isinstance(item, ForEach):
            yield item
            yield from _loops_in(item.body)


def _renamed(body: Body, new_name: Callable[[str], str]) -> list[str | ForEach]:
    return [
        new_name(item) if isinstance(item, str) else item.model_copy(update={"body": _renamed(item.body, new_name)})
        for item in body
    ]
