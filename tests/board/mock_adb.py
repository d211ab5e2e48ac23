"""A mock of `adb`, for the one command line that onnxport gives it. The first argument enters the board.

The serial `old` is an adbd without the shell protocol: a terminal, one stream, and no end of the input.
"""

import os
import pty
import select
import sys

enter, *options, command = sys.argv[1:]
serial = options[1]
assert options == ["-s", serial, "shell", "-e", "none"], options
assert len(command) < 1000, "An old adbd takes no longer command."
if serial == "new":
    os.execv(enter, [enter, command])
if serial != "old":
    sys.exit(f"error: device '{serial}' not found")
child, terminal = pty.fork()
if child == 0:
    os.execv(enter, [enter, command])
os.set_blocking(terminal, False)
sources, waiting = [0, terminal], b""
while True:
    readable, writable, _ = select.select(sources, [terminal] if waiting else [], [])
    if 0 in readable:
        data = os.read(0, 1 << 16)
        waiting += data
        if not data:
            sources.remove(0)
    if writable:
        waiting = waiting[os.write(terminal, waiting) :]
    if terminal in readable:
        try:
            sys.stdout.buffer.write(os.read(terminal, 1 << 16))
            sys.stdout.buffer.flush()
        except OSError:
            break
