"""A Python that has imported onnxport's libraries, and forks for each command. That saves a second a command."""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

PRELOADED = [
    "onnxruntime",
    "onnxport.cli",
    "onnxport.inspection",
    "onnxport.pipeline",
    "onnxport.report.summary",
    "onnxport.targets.onnx.target",
]


class ForkServer:
    """Starts the server with the environment `variables`, at the first command."""

    def __init__(self, variables):
        self._variables = variables
        self._process = None
        atexit.register(self.stop)

    def run(self, arguments, cwd, variables):
        """Run `python -m onnxport` with the arguments, and return what `subprocess.run` would."""
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._process = subprocess.Popen(
                [sys.executable, __file__], env=self._variables, start_new_session=True, **pipes
            )
        with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
            request = [arguments, os.path.abspath(cwd or "."), variables, stdout.name, stderr.name]
            try:
                print(json.dumps(request), file=self._process.stdin, flush=True)
                code = int(self._process.stdout.readline())
            except BaseException:  # After a timeout, the next test must not get this command's answer.
                self.stop()
                raise
            return subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())

    def stop(self):
        if self._process is not None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._process = None


def become_the_command(arguments, cwd, variables, stdout, stderr):
    for descriptor, path in enumerate((os.devnull, stdout, stderr)):
        with Path(path).open("r+b") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.path[0], sys.argv[1:] = cwd, arguments
    runpy.run_module("onnxport", run_name="__main__", alter_sys=True)


def serve():
    from onnxport.tasks import all_tasks

    for name in PRELOADED:
        importlib.import_module(name)
    all_tasks()
    gc.freeze()
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            become_the_command(*json.loads(line))
            return
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve()
