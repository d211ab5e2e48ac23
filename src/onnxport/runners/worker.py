"""Vendor code in a process of its own, where it may pin old libraries, crash or hang."""

import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from onnxport.core.messages import log
from onnxport.errors import OnnxportError, RunError
from onnxport.runners import worker_host

TIME_LIMIT_VARIABLE = "ONNXPORT_WORKER_TIMEOUT"
_DEFAULT_SECONDS = 900.0
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_BEFORE_PACKAGES = re.compile(r"(?<![^\s\"'(])/[^\s\"']*/(?=(?:site|dist)-packages/)")


class WorkerRaised(RunError):
    """The called function raised. The worker is still alive."""

    def __init__(self, kind: str, text: str, log: Path) -> None:
        super().__init__(f"{kind}: {text}", log=log)
        self.kind = kind
        self.text = text


class WorkerTimedOut(RunError):
    """The call took too long, and the worker was stopped."""


class Worker:
    """Calls the functions of `script` with JSON values and arrays. Whatever it litters goes to `folder`."""

    def __init__(self, title: str, script: Path, folder: Path, log_name: str, python: Path | None = None) -> None:
        self.title = title
        self.folder = folder
        self.log = folder / log_name
        self._seconds = _time_limit()
        self._echoed = 0
        self._timed_out = False
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        settings = {"TMPDIR": str(folder / "tmp"), "ORT_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
        with _signals_held(), self.log.open("ab") as output:
            self._process = subprocess.Popen(
                [python or sys.executable, worker_host.__file__, script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=folder,
                env=os.environ | settings,
                start_new_session=True,
            )
            # An interrupt may come before the caller's `with` has begun.
            weakref.finalize(self, _stop, self._process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        _stop(self._process)

    def call(self, function: str, /, **arguments: Any) -> Any:
        """Call a function of the script, and return its result.

        Raise `RunError` if it raises, dies or takes too long.
        """
        assert self._process.stdin
        assert self._process.stdout
        watchdog = threading.Timer(self._seconds, self._time_out)
        watchdog.daemon = True  # An interrupt may come before it can be cancelled.
        watchdog.start()
        try:
            self._process.stdin.write(worker_host.encode({"call": function, "arguments": arguments}))
            self._process.stdin.flush()
            # Start-up scripts of the environment may have printed something first.
            line = next((line for line in self._process.stdout if line.startswith(b'{"')), b"")
        except BrokenPipeError:
            line = b""
        finally:
            watchdog.cancel()
        self._echo()
        if not line.endswith(b"\n"):
            raise self._died()
        reply = worker_host.decode(line)
        if "error" in reply:
            raise WorkerRaised(reply["type"], _COLOURS.sub("", reply["error"]), self.log)
        return reply["result"]

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def output(self) -> str:
        """Return all that the worker has printed, as `plain_log` does."""
        return plain_log(self.log)

    def _echo(self) -> None:
        with self.log.open("rb") as file:
            file.seek(self._echoed)
            fresh = file.read()
        self._echoed += len(fresh)
        if fresh.strip():
            log.debug(_COLOURS.sub("", fresh.decode(errors="replace")).rstrip())

    def _died(self) -> RunError:
        if self._timed_out:
            return WorkerTimedOut(
                f"{self.title} did not answer within {self._seconds:g} s, and was stopped.",
                f"Set {TIME_LIMIT_VARIABLE} to more seconds if the model is large.",
                log=self.log,
            )
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        _kill(self._process)
        code = self._process.wait()
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        last = self.output().strip().splitlines()[-1:] or ["nothing"]
        hint = "The system may have run out of memory." if code == -9 else ""
        return RunError(f'{self.title} {how}. It last printed: "{last[0][-400:]}".', hint, log=self.log)

    def _time_out(self) -> None:
        self._timed_out = True
        _kill(self._process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    if sys.platform != "win32" and process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _stop(process: subprocess.Popen[bytes]) -> None:
    _kill(process)
    with suppress(BrokenPipeError):
        process.__exit__(None, None, None)
    process.wait()


@contextmanager
def _signals_held() -> Iterator[None]:
    """Python's signal handlers run when the block has ended. A signal mask would be inherited by a child."""
    arrived: list[int] = []
    try:
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in signal.valid_signals():
                    if callable(handler := signal.getsignal(number)):
                        restore.callback(signal.signal, number, handler)
                        signal.signal(number, lambda number, frame: arrived.append(number))
            yield
    finally:
        for caught in arrived:
            signal.raise_signal(caught)


def plain_log(path: Path) -> str:
    """Read a worker's log without colours, redrawn progress bars or this machine's folders. People pass logs on."""
    text = _COLOURS.sub("", path.read_bytes().decode(errors="replace"))
    for folder in (os.path.realpath(path.parent), os.path.abspath(path.parent)):
        text = text.replace(f"{folder}{os.sep}", "")
    text = _BEFORE_PACKAGES.sub("", text)
    for home in {os.path.expanduser("~"), os.path.realpath(os.path.expanduser("~"))} - {os.sep}:
        text = re.sub(rf"(?<![\w./-]){re.escape(home)}(?![\w.-])", "~", text)
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def _time_limit() -> float:
    text = os.environ.get(TIME_LIMIT_VARIABLE) or _DEFAULT_SECONDS
    try:
        return float(text)
    except ValueError:
        raise OnnxportError(f"{TIME_LIMIT_VARIABLE}={text} is not a number.", "Give seconds.") from None
