"""What goes wrong between this machine and a board. Each case ends with a message, and leaves the board clean."""

import os
import shutil
import signal
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import onnxport
from boards import ONNXRUNTIME, wait_for
from converted import PICTURES, small_network
from onnxport import OnnxportError
from onnxport.runners.address import parse_address
from onnxport.runners.shell import open_shell
from support import environment, sweep_except

HANG = "open('/home', 'w').close(); import time; time.sleep(600)"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    return onnxport.export(
        small_network(folder / "m.onnx"), to="onnx", out=folder / "b", save_samples=True, **PICTURES
    ).path


def wait_until_it_hangs(board):
    wait_for((board.root / "home").exists)
    (folder,) = board.tmp.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 16}
    assert files == {"bundle/model.onnx", "model.py", "onnxruntime_network.py", "serve.py", "steps.py"}  # No sample.


def test_a_crash_fails(board, stored):
    board.add_altered_runtime("print('last words', flush=True); os.kill(os.getpid(), 11)")
    result = onnxport.verify(stored, on=board.ssh, language="python")
    assert (result.verdict, result.warnings) == ("failed", [])
    assert "crashed with a segmentation fault while it ran a sample.\n    last words" in result.reason
    board.assert_is_left_clean()


def test_a_hang_fails(board, stored):
    board.add_altered_runtime(HANG)
    result = onnxport.verify(stored, on=board.ssh, timeout=8, language="python")
    assert (result.verdict, result.warnings) == ("failed", [])
    assert "The program hung while it ran a sample" in result.reason
    board.assert_is_left_clean()


@pytest.mark.parametrize(
    ("on", "how"),
    sweep_except([("ssh", "Ctrl-C"), ("ssh", "kill"), ("ssh", "kill -9"), ("adb://old", "Ctrl-C")], ("ssh", "Ctrl-C")),
)
def test_an_interrupt_ends_a_program_that_hangs(board, stored, on, how):
    board.add_altered_runtime(HANG)
    command = [sys.executable, "-m", "onnxport", "verify", stored, "--on", board.ssh if on == "ssh" else on]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), start_new_session=True, **pipes) as process:
        wait_until_it_hangs(board)
        if how == "Ctrl-C":  # A terminal sends it to ssh too.
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.send_signal(signal.SIGTERM if how == "kill" else signal.SIGKILL)
        printed, errors = process.communicate()
    assert printed == ""
    assert how == "kill -9" or (process.returncode, errors.splitlines()[-1]) == (130, "error: Interrupted.")
    board.assert_is_left_clean()


def test_a_lost_connection_is_an_error(board, stored):
    board.add_altered_runtime(HANG)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(onnxport.verify, stored, on=board.ssh)
        wait_until_it_hangs(board)
        os.kill(board.ssh_pid(), signal.SIGKILL)
        with pytest.raises(OnnxportError, match=r"(?s)was lost.*removes /tmp/onnxport-\w+ by itself"):
            result.result()
    board.assert_is_left_clean()


@pytest.mark.sweep
def test_a_board_waits_for_a_machine_that_is_busy(board):
    with open_shell(parse_address(board.ssh), 4, pytest.fail) as shell:
        shell.make_folder(0)
        shell.start(["sleep", "600"])
        time.sleep(10)
        assert shell.ask("ls pid") == "pid"


def test_a_board_cleans_up_by_itself_after_a_pulled_cable(board):
    warnings = []
    with open_shell(parse_address(board.ssh), 4, warnings.append) as shell:
        shell.make_folder(0)
        shell.start(["sleep", "600"])
        wait_for(lambda: list(board.tmp.glob("*/pid")))
        os.kill(board.ssh_pid(), signal.SIGSTOP)  # The connection stays open, and nothing passes.
        with pytest.raises(OnnxportError, match=r"was lost\. It gave no answer for 4 s"):
            shell.ask("true")
        wait_for(lambda: not list(board.tmp.iterdir()))
    assert "did not confirm that it removed /tmp/onnxport-" in warnings[0]
    board.assert_is_left_clean()


@pytest.mark.parametrize("name", sweep_except(["bash", "dash", "mksh"], "bash"))
def test_no_line_is_lost_where_a_program_starts_or_ends(board, name):
    """On a terminal, bash reads ahead, and writes each line by itself."""
    (board.root / "bin/sh").unlink()
    shutil.copy(shutil.which(name), board.root / "bin/sh")
    for _ in range(10):
        with open_shell(parse_address("adb://old"), 30, pytest.fail) as shell:
            shell.make_folder(0)
            end = shell.finish(["sh", "-c", "echo last words; exit 3"], 30)
            assert (end.status, end.output, shell.ask("echo next")) == (3, "last words\n", "next")
            shell.start(["sh", "-c", "while read -r line; do echo $line >&3; done"])
            shell.send(b"abc")
            assert shell.receive(4, time.monotonic() + 30) == b"abc\n"
    board.assert_is_left_clean()


def with_small_disk(board, size):
    """Returns a function that gives what was left on it at the end of the session."""
    board.mounts += ["--size", size, "--tmpfs", "/tmp"]
    board.write("session", 'sh -c "$1"; ls -A /tmp > /listing; mv /listing /left')
    board.shell = ["/bin/sh", "/session"]
    board.configure()
    left = board.root / "left"
    return lambda: wait_for(left.exists) and left.read_text()


def test_too_little_space_is_reported_before_anything_is_copied(board, stored):
    board.add_python("onnxruntime")
    left = with_small_disk(board, 500_000)
    with pytest.raises(OnnxportError, match=r"no folder with 2\.1 MB free.*/tmp has 0\.5 MB"):
        onnxport.verify(stored, on=board.ssh)
    assert left() == ""


def test_another_place_serves_where_tmp_is_small(board):
    (board.root / "userdata").mkdir()
    with_small_disk(board, 500_000)
    with open_shell(parse_address(board.ssh), 30, pytest.fail) as shell:
        shell.make_folder(1_000_000)
        assert shell.folder.startswith("/userdata/onnxport-")
    board.assert_is_left_clean()


def test_a_disk_that_fills_up_in_a_copy_runs_none_of_the_rest(board):
    left = with_small_disk(board, 500_000)
    with open_shell(parse_address(board.ssh), 30, pytest.fail) as shell:
        shell.make_folder(0)
        with pytest.raises(OnnxportError, match=r"could not store model\. Its disk may be full"):
            shell.upload("model", b"\ntouch /ran\n" * 200_000)
    assert (left(), (board.root / "ran").exists()) == ("", False)


def test_a_disk_that_fills_up_in_the_build_is_named(board, stored, monkeypatch):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(board.tools))
    board.add_library(ONNXRUNTIME / "lib")
    board.add_compiler(before="cat /dev/zero > filler 2> /dev/null")
    left = with_small_disk(board, 4_000_000)
    with pytest.raises(OnnxportError, match="The board's disk is full"):
        onnxport.verify(stored, on=board.ssh)
    assert left() == ""


def header(code, size, *shape):
    return struct.pack("<4s10I", code, size, len(shape), *shape, *[0] * (8 - len(shape)))


def record(number, what, count):
    return header(b"i4", 12, 3) + struct.pack("<3i", number, what, count)


REPLIES = {
    "an earlier request's": (record(0, -2, 0) + record(0, -1, 0), "no answer to what it was asked"),
    "too large": (record(1, -2, 1) + header(b"u1", 2**32 - 1, 2**32 - 1), "larger than 1 GiB"),
    "objects": (record(1, -2, 1) + header(b"O", 8, 1), "no answer to what it was asked"),
    "a wrong size": (record(1, -2, 1) + header(b"f4", 8, 1, 12), "no answer to what it was asked"),
    "no answer in it": (record(1, -1, 0), "no answer to what it was asked"),
}


@pytest.mark.parametrize("name", sweep_except(REPLIES, "an earlier request's"))
def test_a_reply_that_is_not_in_order_is_refused(board, stored, name):
    reply, words = REPLIES[name]
    board.add_altered_runtime(f"os.write(3, {reply!r}); {HANG}")
    with pytest.raises(OnnxportError, match=words):
        onnxport.verify(stored, on=board.ssh)
    board.assert_is_left_clean()


@pytest.mark.sweep
def test_a_program_that_ends_within_its_reply_fails(board, stored):
    half = record(1, -2, 1) + header(b"f4", 48, 1, 12) + bytes(24)
    board.add_altered_runtime(f"os.write(3, {half!r}); os._exit(0)")
    result = onnxport.verify(stored, on=board.ssh)
    assert (result.verdict, "ended with status 0" in result.reason) == ("failed", True)


def test_an_unknown_host_key_is_not_accepted(board, stored):
    board.known_hosts.write_text("")
    with pytest.raises(OnnxportError, match=r"(?s)cannot be reached.*Host key verification failed"):
        onnxport.verify(stored, on=board.ssh)
    assert board.known_hosts.read_text() == ""
    with pytest.raises(OnnxportError, match=r"(?s)device 'other' not found.*adb -s other shell"):
        onnxport.verify(stored, on="adb://other")


def test_names_of_files_stay_names(board):
    names = ["-rf", "a b", "$(touch ran)", "`touch ran`;'\"", "é\\n*"]
    with open_shell(parse_address(board.ssh), 30, pytest.fail) as shell:
        shell.make_folder(0)
        for name in names:
            shell.upload(f"bundle/{name}", name.encode())
        (folder,) = board.tmp.iterdir()
        assert {path.name: path.read_text() for path in (folder / "bundle").iterdir()} == {name: name for name in names}
        assert not (folder / "ran").exists()
        with pytest.raises(OnnxportError, match="line break"):
            shell.upload("a\nb", b"")


@pytest.mark.parametrize(
    ("text", "end"),
    [
        (" SSH://root@board.local/ ", ["-l", "root", "--", "board.local", "true"]),
        ("ssh://my_alias:2222", ["-p", "2222", "--", "my_alias", "true"]),
        ("ssh://a.b@[::1]:22", ["-l", "a.b", "-p", "22", "--", "::1", "true"]),
        ("adb://board:5555", ["adb", "-s", "board:5555", "shell", "-e", "none", "true"]),
    ],
)
def test_an_address_becomes_plain_arguments(text, end):
    command = parse_address(text).command("true")
    assert command[-len(end) :] == end
    assert "Host" not in " ".join(command)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "root@board",
        "ssh://-oProxyCommand=x",
        "ssh://-l@board",
        "ssh://a;b",
        "ssh://$(x)@b",
        "ssh://a\nb",
        "ssh://b:0",
        "ssh://b:70000",
        "ssh://b/tmp",
        "adb://-d",
        "adb://",
        "http://b",
        "ssh://root:secret@board",
    ],
)
def test_any_other_address_is_refused(text):
    with pytest.raises(OnnxportError, match=r"ssh://USER@HOST|takes no password") as error:
        parse_address(text)
    assert "secret" not in str(error.value)
