"""Ctrl-C in the moments before a worker's clean-up is in place."""

import os
import subprocess
import sys

import pytest

from support import environment

_DRIVER = """
import signal, subprocess, threading, sys
from pathlib import Path
from onnxport.runners.worker import Worker

def interrupt_after(owner, name):
    original = getattr(owner, name)
    def interrupted(self, *arguments, **keywords):
        original(self, *arguments, **keywords)
        print(getattr(self, "pid", ""), flush=True)
        signal.raise_signal(signal.SIGINT)
    setattr(owner, name, interrupted)

interrupt_after({moment})
try:
    with Worker("tool", Path("script.py"), Path.cwd(), "tool.log", Path("slow").absolute()) as worker:
        worker.call("work")
except KeyboardInterrupt:
    sys.exit(130)
"""


def interrupted(folder, moment):
    (folder / "slow").write_text("#!/bin/sh\nexec sleep 100\n")
    (folder / "slow").chmod(0o755)
    command = [sys.executable, "-c", _DRIVER.format(moment=moment)]
    return subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=60)


def test_a_worker_that_is_still_starting_is_stopped(tmp_path):
    done = interrupted(tmp_path, "subprocess.Popen, '__init__'")
    assert done.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(done.stdout), 0)


def test_the_time_limit_does_not_keep_the_command_alive(tmp_path):
    assert interrupted(tmp_path, "threading.Timer, 'start'").returncode == 130
