"""A program as a list of statements. Python executes these, and `onnxport code` prints the same ones."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxport.errors import RunError
from onnxport.processing import Array, Call, Derived, Key, Role, Tensors, Values, calls_of, run_calls
from onnxport.processing.image import fill_batch
from onnxport.processing.loops import carry_state, copy_of, join_rows, stack_rows, zeros
from onnxport.processing.streams import all_chunks, next_chunks
from onnxport.program.ports import Input, Interface, Port
from onnxport.program.program import Body, ForEach, Program, column_count


@dataclass(frozen=True)
class RunNetwork:
    network: str
    inputs: Mapping[str, Key]
    """For each input of the network, the value that it is fed."""
    outputs: Mapping[str, Key]
    """For each output of the network, the value that it sets."""


@dataclass(frozen=True)
class Loop:
    over: Mapping[str, Key]
    """For each value that a pass starts with, the value that it is a row of."""
    body: "Sequence[Statement]"
    collects: Sequence[str]
    """The values of the body that are kept from every pass, each under its key with `Role.ROWS`."""
    joins: Sequence[str]
    """Those of `collects` that have another number of rows in each pass."""


Statement = Call | RunNetwork | Loop
NetworkRunner = Callable[[str, Tensors], Tensors]
"""Takes the name of a network and its inputs, and gives its outputs."""


def statements_of(program: Program) -> list[Statement]:
    """From the program's inputs to its outputs. Labels and decoded answers come after these: see `answers`."""
    readers = Counter(port.key for interface in program.running.values() for port in interface.inputs)
    shared = {key for key, count in readers.items() if count > 1}
    return _body_statements(program, program.body, shared, in_loop=False)


def _body_statements(program: Program, body: Body, shared: set[str], *, in_loop: bool) -> list[Statement]:
    """`shared` has the keys that several inputs read."""
    statements: list[Statement] = []
    for item in body:
        if isinstance(item, ForEach):
            statements += _loop_statements(program, item, shared)
        else:
            interface = program.networks[item]
            read_again = {port.key for port in interface.inputs} if in_loop else shared
            statements += _network_statements(item, interface, read_again)
    return statements


def _network_statements(name: str, interface: Interface, read_again: set[str]) -> list[Statement]:
    """Preprocessing works in place, except on the values in `read_again`."""
    before: list[Call] = []
    inputs: dict[str, Key] = {}
    for port in interface.inputs:
        needs_own_value = port.preprocess and port.key in read_again
        inputs[port.name] = Derived(Role.FEED, port.name) if needs_own_value else port.key
        before += _preprocessing(port, inputs[port.name])
    after: list[Call] = []
    outputs: dict[str, Key] = {}
    for output in interface.outputs:
        outputs[output.name] = output.scores_key or output.key
        after += calls_of(output.score_steps, outputs[output.name], output.key)
    return [*before, RunNetwork(name, inputs, outputs), *after]


def _preprocessing(port: Input, result: Key) -> list[Call]:
    calls = calls_of(port.preprocess, port.key, result)
    batch = port.shape[0] if port.shape else None
    if port.kind == "image" and isinstance(batch, int) and batch > 1:
        calls.append(Call(fill_batch, (result,), (result,), {"batch": batch}))
    return calls


def _loop_statements(program: Program, loop: ForEach, shared: set[str]) -> list[Statement]:
    passes = _passes(program, loop, shared)
    if loop.stream is None:
        ends = [Call(copy_of, (state.input,), (state.output,)) for state in loop.state]
        return [*_fresh_state(program, loop), *passes, *ends]
    return [*_fresh_state(program, loop), *_cutting(loop, is_whole=True), *passes]


def feed_statements(program: Program) -> tuple[list[Call], list[Statement]]:
    """For a stream that comes in pieces: the calls that give its fresh state, and the statements for one piece.

    Those take the state beside the inputs, and leave the new state under the same keys.
    """
    loop = program.stream
    assert loop
    assert loop.stream
    fresh = _fresh_state(program, loop)
    if audio := loop.stream.audio:
        waiting = Derived(Role.WAITING, next(iter(loop.over)))
        fresh.append(Call(zeros, (), (waiting,), {"shape": [audio.context], "dtype": "float32"}))
    return fresh, [*_cutting(loop, is_whole=False), *_passes(program, loop, set())]


def _fresh_state(program: Program, loop: ForEach) -> list[Call]:
    ports = {port.key: port for port in program.interface_of(loop.body).inputs}
    calls = []
    for state in loop.state:
        settings = _type_of(ports[state.input])
        if loop.stream:
            settings["shape"] = loop.stream.shapes[state.input]
        calls.append(Call(zeros, (), (state.input,), settings, shared=True))
    return calls


def _cutting(loop: ForEach, *, is_whole: bool) -> list[Call]:
    """The calls that give a stream's inputs a row for each step. `is_whole` says that no more audio will follow."""
    assert loop.stream
    if loop.stream.audio is None:
        return [Call(copy_of, (key,), (Derived(Role.STEPS, key),)) for key in loop.over]
    (key,) = loop.over
    steps, waiting = Derived(Role.STEPS, key), Derived(Role.WAITING, key)
    settings = {"hop": loop.stream.audio.hop, "shape": loop.stream.shapes[key]}
    if is_whole:
        return [Call(all_chunks, (key,), (steps,), settings)]
    return [Call(next_chunks, (waiting, key), (steps, waiting), settings)]


def _passes(program: Program, loop: ForEach, shared: set[str]) -> list[Statement]:
    """The loop itself, and the calls that make outputs of what it has collected."""
    collected = loop.answers(program.interface_of(loop.body).outputs)
    body = _body_statements(program, loop.body, shared, in_loop=True)
    body += [Call(carry_state, (state.input, state.output), (state.input,)) for state in loop.state]
    over: Mapping[str, Key] = {key: Derived(Role.STEPS, key) for key in loop.over} if loop.stream else loop.over
    return [Loop(over, body, [port.key for port in collected], loop.joins), *(_collecting(p, loop) for p in collected)]


def _collecting(port: Port, loop: ForEach) -> Call:
    rows = Derived(Role.ROWS, port.key)
    if port.key in loop.joins:
        return Call(join_rows, (rows,), (port.key,), {"columns": column_count(port)})
    return Call(stack_rows, (rows,), (port.key,), _type_of(port))


def _type_of(port: Port) -> dict[str, object]:
    """A dynamic dimension counts as 1, which is right for a batch."""
    shape = [size if isinstance(size, int) else 1 for size in port.shape or []]
    return {"shape": shape, "dtype": port.dtype or "float32"}


def calls_in(statements: Sequence[Statement]) -> Iterator[Call]:
    """The calls of processing steps, also those inside loops."""
    for statement in statements:
        if isinstance(statement, Loop):
            yield from calls_in(statement.body)
        elif isinstance(statement, Call):
            yield statement


def execute(statements: Sequence[Statement], values: Mapping[Key, Array], run_network: NetworkRunner) -> Values:
    """The given values, and all that the statements make of them.

    A broken build may lack an output. That value and all that follows from it are then left out, so that the
    comparison can name it.
    """
    execution = _Execution(dict(values), run_network)
    execution.run(statements)
    return execution.values


class _Execution:
    def __init__(self, values: Values, run_network: NetworkRunner) -> None:
        self.values = values
        self._run_network = run_network
        self._missing: set[Key] = set()

    def run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, RunNetwork):
                self._network(statement)
            elif isinstance(statement, Loop):
                self._loop(statement)
            elif self._missing.intersection(statement.takes):
                self._leave_out(*statement.gives)
            else:
                self.values = run_calls([statement], self.values)

    def _network(self, run: RunNetwork) -> None:
        feeds: Tensors = {port: self._value(key, port) for port, key in run.inputs.items()}
        results = self._run_network(run.network, feeds)
        for port, key in run.outputs.items():
            if port in results:
                self.values[key] = results[port]
            else:
                self._leave_out(key)
        # A framework may hand in labels that it made in its own way, to be held against ours.
        self.values |= {key: value for key, value in results.items() if isinstance(key, Derived)}

    def _loop(self, loop: Loop) -> None:
        tables = {item: self._value(key, item) for item, key in loop.over.items()}
        counts = {len(table) if table.ndim else None for table in tables.values()}
        if len(counts) > 1 or None in counts:
            raise RunError(f"A for-each needs the same number of rows in {', '.join(map(str, loop.over.values()))}.")
        rows: dict[str, list[Array]] = {key: [] for key in loop.collects}
        for items in zip(*tables.values(), strict=True):
            self.values |= dict(zip(tables, items, strict=True))
            self.run(loop.body)
            for key in rows.keys() - self._missing:
                rows[key].append(copy_of(self.values[key]))
        for key, collected in rows.items():
            if key in self._missing:
                self._leave_out(Derived(Role.ROWS, key))
            else:
                self.values[Derived(Role.ROWS, key)] = collected

    def _value(self, key: Key, port: str) -> Array:
        if key not in self.values:
            raise RunError(f"Nothing gives the input {port!r} a value.")
        value: Array = self.values[key]
        return value

    def _leave_out(self, *keys: Key) -> None:
        for key in keys:
            self._missing.add(key)
            self.values.pop(key, None)


def feed_for(ports: Sequence[Input], values: Mapping[Key, Array]) -> Tensors:
    """What a network with these inputs is given for a sample: each value after its preprocessing."""
    *calls, run = statements_of(Program.chain({"": Interface(inputs=list(ports), outputs=[])}))
    assert isinstance(run, RunNetwork)
    known = run_calls(calls_in(calls), values)
    return {port: known[key] for port, key in run.inputs.items()}
