"""A bundle's program on the board, as runners. Samples pass through its input, and never reach the board's disk.

A tensor is a header and its bytes. A request is the tensor [number, kind, argument, count] and that many more. A
reply is a list of records, each the tensor [number, what, count] and that many more, up to a record with `_END`.
"""

import math
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxport.codegen.deployment import Deployment
from onnxport.core.running import Runner, program_runner
from onnxport.core.target import Language
from onnxport.errors import OnnxportError, RunError
from onnxport.processing import Array, Tensors
from onnxport.program.ports import Output, shape_text
from onnxport.runners.shell import JobEnded, JobHangs, Shell, last_lines
from onnxport.verification.saving import as_fed

_RUN_NETWORK, _TRACE, _TIME = range(3)
_END, _ANSWER = -1, -2
_HEADER = struct.Struct("<4s10I")
"""NumPy's code for the type or "U" for texts, the bytes, the rank and eight sizes."""
_MAX_RANK = 8
_TYPES = frozenset({"f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1"})
_MAX_REPLY_BYTES = 1 << 30
_MAX_TEXT_BYTES = 1 << 20
_MAX_TEXTS = 256
_BYTES_OF_AN_ARRAY = 256
"""What even an empty one costs here."""
_Record = tuple[int, list[Array]]


class DidNotStart(Exception):
    """The program did not get as far as its main, so this says nothing of the bundle. The argument is its output."""


@dataclass(frozen=True)
class NetworkCall:
    """One run of a network inside the whole program."""

    network: str
    fed: Tensors
    returned: Tensors


class BoardProgram:
    """Its methods raise `RunError` where the program crashes or hangs, and `OnnxportError` where the board is lost."""

    def __init__(self, shell: Shell, deployment: Deployment, language: Language, runtime: str) -> None:
        self.deployment, self.runtime = deployment, runtime
        self._shell, self._language = shell, language
        self._files = list(deployment.networks)
        self._number = 0
        self._bytes_left = 0
        self._deadline = 0.0
        self.failure: RunError | None = None
        """Why it no longer runs."""
        self.first_calls: dict[str, NetworkCall] = {}
        """The first run of each network by itself."""

    def start(self, command: Sequence[str]) -> None:
        """Start the program, and wait until it has loaded the model or has failed to. Raises `DidNotStart`."""
        self._shell.start(command)
        try:
            self._reply()
        except JobEnded as end:
            self._shell.require_room(end.output)
            raise DidNotStart(end.output or _ending_text(end.status)) from None
        except JobHangs:
            self.failure = self._hang("at its start")
            return
        try:
            with self._running("while it loaded the model"):
                self._reply()
        except RunError as error:
            self.failure = error

    def runner(self, stage: Deployment) -> Runner:
        """Return the deployment, or a stage of it, with its networks on the board and its steps on this machine."""

        def on_board(file: str) -> Runner:
            return Runner(self.runtime, lambda: nullcontext(partial(self.run_network, file)))

        return program_runner(stage.program, {file: on_board(file) for file in stage.networks})

    def trace(self, inputs: Sequence[Array]) -> tuple[list[NetworkCall], list[Array]]:
        """Run the whole program on the board. Return each run of a network, and the results."""
        *records, (_, results) = self._request(_TRACE, 0, inputs)
        if len(records) % 2 or len(results) != len(self.deployment.answer.gives):
            raise self._shell.nonsense()
        calls = []
        for (index, fed), (again, returned) in zip(records[::2], records[1::2], strict=True):
            if index != again or not 0 <= index < len(self._files):
                raise self._shell.nonsense()
            file = self._files[index]
            names = [port.name for port in self.deployment.networks[file].inputs]
            if len(names) != len(fed):
                raise self._shell.nonsense()
            calls.append(NetworkCall(file, dict(zip(names, fed, strict=True)), self._outputs(file, returned)))
        return calls, results

    def time(self, inputs: Sequence[Array], runs: int) -> Array:
        """Run the whole program several times in a row.

        Each row has the milliseconds of preparation, network and all, and then the calls of each network.
        """
        tables = self._request(_TIME, runs, inputs)[-1][1]
        if [(table.dtype, table.shape) for table in tables] != [(np.dtype(np.float64), (runs, 3 + len(self._files)))]:
            raise self._shell.nonsense()
        if not (np.abs(tables[0]) < 1e9).all():
            raise self._shell.nonsense()
        return tables[0].clip(0)

    def run_network(self, file: str, feeds: Tensors) -> Tensors:
        """Run one of the files on inputs that were prepared here."""
        ports = self.deployment.networks[file].inputs
        inputs = [as_fed(port, feeds[port.name]) for port in ports]
        if self._language == "python":
            inputs.insert(0, np.array([port.name for port in ports]))
        outputs = self._outputs(file, self._request(_RUN_NETWORK, self._files.index(file), inputs)[-1][1])
        if file not in self.first_calls:
            self.first_calls[file] = deepcopy(NetworkCall(file, feeds, outputs))
        return outputs

    def _outputs(self, file: str, arrays: Sequence[Array]) -> Tensors:
        ports = self.deployment.networks[file].outputs
        if len(arrays) != len(ports):
            raise RunError(f"It gives {len(arrays)} outputs, and {file} has {len(ports)}.")
        return {port.name: _fitting(array, port) for port, array in zip(ports, arrays, strict=True)}

    def _request(self, kind: int, argument: int, inputs: Sequence[Array]) -> list[_Record]:
        if self.failure:
            raise self.failure
        self._number += 1
        tensors = [np.array([self._number, kind, argument, len(inputs)], np.int32), *inputs]
        with self._running("while it ran a sample"):
            self._shell.send(b"".join(map(_encoded, tensors)))
            records = self._reply()
        if not records or records[-1][0] != _ANSWER:
            raise self._shell.nonsense()
        return records

    @contextmanager
    def _running(self, when: str) -> Iterator[None]:
        try:
            yield
        except JobEnded as end:
            self.failure = RunError(f"The program {_ending_text(end.status)} {when}.{last_lines(end.output)}")
            raise self.failure from None
        except JobHangs:
            self.failure = self._hang(when)
            raise self.failure from None

    def _hang(self, when: str) -> RunError:
        return RunError(
            f"The program hung {when}: the board answers, and the program has not for {self._shell.timeout:g} s.",
            "If the model is only slow, raise --timeout.",
        )

    def _reply(self) -> list[_Record]:
        self._bytes_left, self._deadline = _MAX_REPLY_BYTES, time.monotonic() + self._shell.timeout
        records: list[_Record] = []
        while True:
            head = self._read_tensor()
            if (head.dtype, head.shape) != (np.dtype(np.int32), (3,)) or head[0] != self._number:
                raise self._shell.nonsense()
            if head[1] == _END:
                return records
            records.append((int(head[1]), [self._read_tensor() for _ in range(head[2])]))

    def _read_tensor(self) -> Array:
        raw_code, size, rank, *sizes = _HEADER.unpack(self._shell.receive(_HEADER.size, self._deadline))
        code, shape = raw_code.rstrip(b"\0").decode("latin-1"), sizes[:rank]
        count = math.prod(shape)
        if code == "U":
            is_valid = size <= _MAX_TEXT_BYTES and 0 < count <= _MAX_TEXTS
        else:
            is_valid = code in _TYPES and size == count * np.dtype(code).itemsize
        # An empty array may still claim sizes whose product NumPy cannot hold.
        if not is_valid or rank > _MAX_RANK or math.prod(filter(None, shape)) >> 40:
            raise self._shell.nonsense()
        self._bytes_left -= _BYTES_OF_AN_ARRAY + (4 * count * size if code == "U" else size)
        if self._bytes_left < 0:
            raise OnnxportError(
                f"The board's answer to one sample is larger than {_MAX_REPLY_BYTES >> 30} GiB.",
                "Give smaller samples.",
            )
        data = self._shell.receive(size, self._deadline)
        if code != "U":
            return np.frombuffer(bytearray(data), code).reshape(shape)
        texts = data.decode(errors="replace").split("\0")
        if len(texts) != count:
            raise self._shell.nonsense()
        return np.array(texts).reshape(shape)


def as_text(array: Array) -> Array:
    """Return a text of either program as NumPy holds one. In C, it is a row of bytes."""
    if array.dtype == np.uint8 and array.ndim == 1:
        return np.array(array.tobytes()[:_MAX_TEXT_BYTES].decode(errors="replace"))
    return array


def _fitting(array: Array, port: Output) -> Array:
    """Return an output that the steps after the network can take, or raise."""
    if port.dtype is None and port.task == "transcript":
        array = as_text(array)
        fits = array.dtype.kind == "U" and array.ndim == 0
    else:
        shape = array.shape if port.shape is None else port.shape
        sizes = [found for size, found in zip(shape, array.shape, strict=False) if size == found or not _is_fixed(size)]
        kinds = "f" if "float" in str(port.dtype) else "fiubU"
        fits = len(sizes) == len(shape) == array.ndim and array.dtype.kind in kinds
    if not fits:
        raise RunError(
            f"Its output {port.name!r} is {array.dtype} {shape_text(array.shape)}, and must be "
            f"{port.dtype or 'text'} {shape_text(port.shape)}."
        )
    return array


def _is_fixed(size: object) -> bool:
    return isinstance(size, int)


def _encoded(array: Array) -> bytes:
    if array.ndim > _MAX_RANK:
        raise OnnxportError(f"A tensor with {array.ndim} axes cannot go to a board.", f"The limit is {_MAX_RANK}.")
    is_text = array.dtype.kind in "UO"
    data = "\0".join(array.ravel()).encode() if is_text else array.tobytes()
    code = b"U" if is_text else array.dtype.str[1:].encode()
    return _HEADER.pack(code, len(data), array.ndim, *array.shape, *[0] * (_MAX_RANK - array.ndim)) + data


_SIGNALS: Mapping[int, str] = {
    4: "crashed with an illegal instruction",
    6: "aborted",
    7: "crashed with a bus error",
    9: "was killed, as when the board runs out of memory,",
    11: "crashed with a segmentation fault",
}
"""By their numbers on Linux, whatever this machine is."""


def _ending_text(status: int) -> str:
    return _SIGNALS.get(status - 128, f"ended with status {status}")
