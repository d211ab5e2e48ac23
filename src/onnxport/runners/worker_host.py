"""The child's side of a worker: `python worker_host.py SCRIPT` serves the functions of SCRIPT.

It runs in other people's environments, so it needs only numpy and Python 3.8.
"""

from __future__ import annotations

import base64
import ctypes
import io
import json
import os
import runpy
import signal
import sys
import traceback
from typing import Any

import numpy as np

_ARRAY = "__npy__"
_SET_PARENT_DEATH_SIGNAL = 1


def encode(message: Any) -> bytes:
    """One line of JSON. Pickles do not travel between numpy versions, and .npy does."""

    def array(value: Any) -> dict[str, str]:
        buffer = io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        return {_ARRAY: base64.b64encode(buffer.getvalue()).decode()}

    return json.dumps(message, default=array).encode() + b"\n"


def decode(line: bytes) -> Any:
    def array(value: dict[str, Any]) -> Any:
        return np.load(io.BytesIO(base64.b64decode(value[_ARRAY]))) if _ARRAY in value else value

    return json.loads(line, object_hook=array)


def serve(script: str) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    # Native code prints to descriptor 1 too, so the replies need a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    functions: dict[str, Any] = {}
    for line in sys.stdin.buffer:
        request = decode(line)
        try:
            functions = functions or runpy.run_path(script)
            reply = encode({"result": functions[request["call"]](**request["arguments"])})
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            reply = encode({"error": str(error), "type": type(error).__name__})
        sys.stdout.flush()
        if sys.platform != "win32":
            ctypes.CDLL(None).fflush(None)
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
