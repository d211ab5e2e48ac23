"""One shell on a board, over one connection: commands, files, and a program that answers requests.

It needs no scp, and asks for a password once. All that the board sends is untrusted: it is limited in size and in
time, and no name in it is ever used on this machine.
"""

import math
import queue
import secrets
import shlex
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from onnxport.core.messages import Warn, log
from onnxport.errors import OnnxportError
from onnxport.runners.address import Address

_SCRIPT = Path(__file__).with_suffix(".sh")
_CHUNK = 1 << 20
_MAX_TEXT = 1 << 16
_SECONDS_TO_CLOSE = 5
_PLACES = ("/tmp", "/data/local/tmp", "/userdata", "/var/tmp")
_NEARLY_FULL = 1 << 16
_MAKE_ROOM = "Free some space there, or set TMPDIR on the board to a folder that has more."


class JobEnded(Exception):
    """The program on the board has ended. `output` is the end of what it printed."""

    def __init__(self, status: int, output: str) -> None:
        super().__init__(status, output)
        self.status, self.output = status, output


class JobHangs(Exception):
    """The board answers, and its program does not."""


class _Silence(Exception):
    """The deadline has passed."""


def last_lines(text: str, count: int = 8) -> str:
    """Return the end of what a program printed, indented for a message."""
    lines = [line.strip()[:300] for line in text.splitlines() if line.strip()]
    return "".join(f"\n    {line}" for line in lines[-count:])


@contextmanager
def open_shell(address: Address, timeout: float, warn: Warn) -> Iterator["Shell"]:
    """Connect to a board. Each answer may take `timeout` seconds. At the end, its folder and its program are gone."""
    address.require_program()
    with TemporaryFile() as errors:
        shell = Shell(address, timeout, errors)
        try:
            shell.greet()
            yield shell
        finally:
            if not shell.close():
                warn(f"The board did not confirm that it removed {shell.folder}. Check that the folder is gone.")


class Shell:
    def __init__(self, address: Address, timeout: float, errors: IO[bytes]) -> None:
        """`errors` takes the messages of ssh or adb."""
        self.address, self.timeout = address, timeout
        self.folder: str | None = None
        self._errors = errors
        self._token = secrets.token_hex(8)
        self._marker = f"@{self._token} ".encode()
        self._script = f"token={self._token} patience={math.ceil(timeout) + 2}\n".encode() + _SCRIPT.read_bytes()
        self._buffer = bytearray()
        self._incoming = queue.Queue[bytes](64)
        self._outgoing = queue.Queue[bytes]()
        self._expects_data = True
        self._is_connected = self._is_removed = self._has_job = False
        # stty is for an adbd that gives a terminal. The login shell may be any, so this has no backslash.
        # The quotes keep the marker out of a message that repeats this command.
        start = f'stty raw -echo 2>/dev/null; echo "@"{self._token} ready; eval "$(head -c {len(self._script)})"'
        pipes = subprocess.PIPE
        command = address.command(f"sh -c '{start}'")
        self._process = subprocess.Popen(command, stdin=pipes, stdout=pipes, stderr=errors, bufsize=0)
        for work in (self._read_all, self._write_all):
            threading.Thread(target=work, daemon=True).start()

    def greet(self) -> None:
        """Start the board's side, and make sure that bytes pass unchanged."""
        log.info("Connecting to %s", self.address, extra={"may_prompt": True})
        with self._answering():
            self._await("ready")
            self._outgoing.put(self._script)
            self._await("done")
            self._is_connected = True
            if self._send_chunk(bytes(range(256)), ">&3")[1] != bytes(range(256)):
                raise OnnxportError(
                    f"The connection to {self.address} changes the bytes that pass through it.",
                    "The board needs stty and a head that takes -c, as BusyBox has them. Or connect with ssh.",
                )

    def ask(self, command: str) -> str:
        """Run one line in the board's shell, and return what it prints. Quote all that comes from outside."""
        return self._run(f"{{ {command}; }} 2>/dev/null")[1].decode(errors="replace").strip()

    def make_folder(self, size: int) -> None:
        """Make the one folder in which all else happens, in the first place that has `size` bytes free."""
        own = self.ask('echo "$TMPDIR"; echo .; echo "$HOME"').split("\n")
        places = [each for each in dict.fromkeys([own[0], *_PLACES, own[-1]]) if each.startswith("/")]
        found = []
        for place in places:
            free = self._free_bytes(place)
            if free is not None and free < size:
                found.append(f"{place} has {free / 1e6:,.1f} MB")
                continue
            self.folder = f"{place.rstrip('/')}/onnxport-{secrets.token_hex(6)}"
            if self._run(f"settle {shlex.quote(self.folder)}")[0] == 0:
                return
            self.folder = None
        raise OnnxportError(
            f"The board has no folder with {size / 1e6:,.1f} MB free in which programs can be written and run. "
            f"{', '.join(found) or 'Tried: ' + ', '.join(places)}.",
            _MAKE_ROOM,
        )

    def upload(self, name: str, content: Path | bytes) -> None:
        """Write a file into the folder. `name` is its path there."""
        path = shlex.quote(f"./{name}")
        status, said = self._run(f"mkdir -p {shlex.quote('./' + name.rpartition('/')[0])} && true >{path}")
        for chunk in _chunks(content):
            if status == 0:
                status, said = self._send_chunk(chunk, f">>{path}")
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        if status or self.ask(f"wc -c <{path}") != str(size):
            said_last = last_lines(said.decode(errors="replace"))
            raise OnnxportError(f"The board could not store {name}. Its disk may be full.{said_last}", _MAKE_ROOM)

    def require_room(self, output: str) -> None:
        """Raise if a full disk explains why a program has failed with this output."""
        free = self._free_bytes(str(self.folder))
        if "No space left on device" in output or (free is not None and free < _NEARLY_FULL):
            raise OnnxportError(f"The board's disk is full, at {self.folder}.{last_lines(output)}", _MAKE_ROOM)

    def start(self, command: Sequence[str]) -> None:
        """Start a program in the folder. It reads what `send` sends, and writes to descriptor 3 for `receive`."""
        with self._answering():
            self._command(f"job {shlex.join(command)}")
            self._await("done")
        self._has_job = True

    def finish(self, command: Sequence[str], timeout: float) -> JobEnded:
        """Run a program that takes no input to its end."""
        self.start(command)
        try:
            with self._answering():
                self._await("nothing", time.monotonic() + timeout)
        except JobEnded as end:
            return end
        raise self.nonsense()

    def send(self, request: bytes) -> None:
        """Give the program these bytes, and then a newline. It must not answer before that, as the shell does."""
        for chunk in _chunks(request):
            self._send_chunk(chunk, "")
        self._command("echo")

    def receive(self, count: int, deadline: float) -> bytes:
        """Return the program's next `count` bytes. `deadline` is a time of `time.monotonic`."""
        searched = 0
        with self._answering():
            while self._buffer.find(self._marker, searched, count + len(self._marker) - 1) < 0:
                if len(self._buffer) >= count:
                    return self._take(count)
                searched = max(len(self._buffer) - len(self._marker), 0)
                self._fill(deadline)
            del self._buffer[: self._buffer.find(self._marker)]
            self._await("nothing")
        raise self.nonsense()

    def nonsense(self) -> OnnxportError:
        return OnnxportError(
            f"{self.address} sent something that is no answer to what it was asked.",
            "Check that nothing else on the board writes into the connection, and try again.",
        )

    def close(self) -> bool:
        """End the connection. Return whether the board is known to hold no folder of ours."""
        self._outgoing.put(b"\n\n\n")  # An old adbd does not pass on the end of the input.
        self._outgoing.put(b"")
        deadline = time.monotonic() + min(self.timeout, _SECONDS_TO_CLOSE)
        try:
            with suppress(_Silence, OnnxportError):
                while self.folder and not self._is_removed:
                    self._next_line(deadline)
        finally:
            self._process.kill()
            self._process.wait()
            with suppress(queue.Empty):
                while True:
                    self._incoming.get_nowait()  # The reader may be waiting for room.
        return self._is_removed or self.folder is None

    def _free_bytes(self, place: str) -> int | None:
        columns = self.ask(f"df -Pk {shlex.quote(place)} | tail -n 1").split()
        return 1024 * int(columns[3]) if len(columns) > 5 and columns[3].isdecimal() and len(columns[3]) < 20 else None

    def _command(self, line: str) -> None:
        if "\n" in line or "\0" in line:
            raise OnnxportError(f"A name with a line break cannot go to a board: {line!r}.", "Rename it.")
        self._outgoing.put(f"{self._token} {line}\n".encode())

    def _run(self, command: str) -> tuple[int, bytes]:
        with self._answering():
            self._command(f"{{ {command}; }} </dev/null >&3; say done $?")
            return self._await("done")

    def _send_chunk(self, chunk: bytes, redirection: str) -> tuple[int, bytes]:
        # head may read more than it is asked for, so nothing follows the chunk until it has ended.
        self._expects_data = True
        with self._answering():
            self._command(f"say ready; head -c {len(chunk)} {redirection}; say done $?")
            self._await("ready")
            self._outgoing.put(chunk)
            answer = self._await("done")
        self._expects_data = False
        return answer

    @contextmanager
    def _answering(self) -> Iterator[None]:
        """After a silence, tell a program that hangs from a board that is gone."""
        try:
            yield
        except _Silence:
            if self._has_job and not self._expects_data:
                self._command("say alive")
                deadline = time.monotonic() + min(self.timeout, _SECONDS_TO_CLOSE)
                with suppress(_Silence):
                    while self._next_line(deadline)[0] != "alive":
                        pass
                    raise JobHangs from None
            if self._has_job and self._expects_data:  # The shell is busy with the sample, so it cannot be asked.
                raise OnnxportError(
                    f"{self.address} has taken no input for {self.timeout:g} s. Its program is frozen, or the "
                    "connection is lost.",
                    f"If `{self.address.login_command}` works, it was the program. The board removes {self.folder} "
                    "by itself, unless it has lost power.",
                ) from None
            raise self._lost(f"It gave no answer for {self.timeout:g} s.") from None

    def _await(self, word: str, deadline: float | None = None) -> tuple[int, bytes]:
        """Wait for the shell to say this word. Return the number after it, and what came before it."""
        said, number, before = self._next_line(deadline or time.monotonic() + self.timeout)
        if said == "ending":
            deadline = time.monotonic() + self.timeout
            while said != "ended":
                said, _, before = self._next_line(deadline)
            self._has_job = False
            self._command("return")
            while said != "returned" and not self._expects_data:  # Within a sample, head may take this line.
                said = self._next_line(deadline)[0]
            raise JobEnded(number, before.decode(errors="replace"))
        if said != word:
            raise self._lost("The board has ended the session.") if self._is_removed else self.nonsense()
        return number, before

    def _next_line(self, deadline: float) -> tuple[str, int, bytes]:
        """Return the shell's next word, the number after it, and the end of what came before."""
        while (start := self._buffer.find(self._marker)) < 0 or (end := self._buffer.find(b"\n", start + 1)) < 0:
            del self._buffer[:-_MAX_TEXT]
            self._fill(deadline)
        line = self._take(end + 1)
        word, _, number = line[start + len(self._marker) :].decode(errors="replace").strip().partition(" ")
        self._is_removed |= word == "removed"
        return word, int(number) if number.isdecimal() and len(number) < 4 else -1, line[:start][-_MAX_TEXT:]

    def _take(self, count: int) -> bytes:
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken

    def _fill(self, deadline: float) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            raise _Silence
        try:
            chunk = self._incoming.get(timeout=left)
        except queue.Empty:
            raise _Silence from None
        if not chunk:
            self._incoming.put(chunk)
            raise self._lost("")
        self._buffer += chunk

    def _lost(self, cause: str) -> OnnxportError:
        self._errors.seek(max(self._errors.seek(0, 2) - _MAX_TEXT, 0))
        said = self._errors.read(_MAX_TEXT) + (b"" if self._is_connected else b"\n" + self._buffer[-_MAX_TEXT:])
        details = f" {cause}".rstrip() + last_lines(said.decode(errors="replace"))
        if not self._is_connected:
            return OnnxportError(
                f"{self.address} cannot be reached.{details}", f"Make this work first: {self.address.login_command}"
            )
        hint = "Check the board's cable and power, and try again."
        if self.folder:
            hint += f" The board removes {self.folder} by itself, unless it has lost power."
        return OnnxportError(f"The connection to {self.address} was lost.{details}", hint)

    def _read_all(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            while chunk := stream.read(_MAX_TEXT):
                self._incoming.put(chunk)
        self._incoming.put(b"")

    def _write_all(self) -> None:
        """Write what is queued, up to an empty item. In a pause, tell the board that this side is still there."""
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as stream:
            while True:
                try:
                    data = memoryview(self._outgoing.get(timeout=self.timeout / 4))
                    if not data:
                        return
                except queue.Empty:
                    data = memoryview(b"" if self._expects_data else f"{self._token} :\n".encode())
                while data:
                    data = data[stream.write(data) :]


def _chunks(content: Path | bytes) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield from (content[start : start + _CHUNK] for start in range(0, len(content), _CHUNK))
        return
    with content.open("rb") as file:
        while chunk := file.read(_CHUNK):
            yield chunk
