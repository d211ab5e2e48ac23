"""Help, completion, plain output, --show and Ctrl-C, as a shell meets them."""

import io
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete
from rich.console import Console

from onnxport import routes
from onnxport.cli import export, flags, onnxport
from onnxport.core.manifest import Budget, Transcript, Trial
from onnxport.keywords import all_options, parse_options
from onnxport.report.summary import print_summary
from onnxport.targets import TARGETS
from onnxport.targets.kneron.chips import CHIPS
from support import EXAMPLE, cli, environment

COMMAND = [sys.executable, "-m", "onnxport"]
QUICK = ["export", EXAMPLE, "--to", "onnx", "--no-verify", "-o"]


def test_each_route_has_its_examples_above_its_options():
    text = cli("export", "--help").stdout
    marks = ["--samples", "face.onnx --to rknn", "Cutting:", "model.pt2", "--dynamic", "stdc.pth", "--cfg-options"]
    places = [text.index(mark) for mark in (*marks, "second.pth", "--point-range", ".nemo", "--streaming")]
    assert places == sorted(places)


def test_the_examples_are_routes_with_options_that_they_take():
    sources = {source.name: source for source in routes.sources()}
    for name, (_, examples, _) in zip(
        ("onnx", "pytorch", "mmseg", "lidar", "nemo"), export.ROUTES.values(), strict=True
    ):
        for example in examples:
            with export.export_command.make_context("export", shlex.split(example)) as context:
                options = {
                    key: value for key, value in flags.given(context.params).items() if key in all_options().keywords()
                }
            routes.check_route(sources[name], routes.find_target(context.params["to"]), parse_options(options))
    assert f"One of: {', '.join(TARGETS)}." in " ".join(cli("export", "--help").stdout.split())


@pytest.mark.parametrize(
    ("before", "typed", "expected"),
    [
        ("", "ex", ["export"]),
        ("export m --to", "", list(TARGETS)),
        ("export m --to kneron --chip", "", list(CHIPS)),
        ("export m --to onnx --chip", "", []),
        ("export m --chip", "RK358", ["rk3588"]),
        ("check m --to rknn --chip", "rv112", ["rv1126b"]),
        ("export m --precision", "fp", ["fp32", "fp16"]),
        ("export m --to qnn --precision", "w", ["w8a16", "w8a8"]),
        ("export m --to ncnn --precision", "w", []),
        ("export m --to qnn --chip", "sm86", ["sm8635", "sm8650"]),
        ("export m", "--cut", ["--cut-l2-norm"]),
    ],
)
def test_completion(before, typed, expected):
    found = ShellComplete(onnxport, {}, "onnxport", "").get_completions(before.split(), typed)
    assert [each.value for each in found] == expected


def test_bash_completes_a_chip_without_heavy_imports(tmp_path):
    (tmp_path / "onnxport").write_text(f'#!/bin/sh\nexec "{sys.executable}" -X importtime -m onnxport "$@"')
    (tmp_path / "onnxport").chmod(0o755)
    script = f"""PATH="{tmp_path}:$PATH"
    eval "$(_ONNXPORT_COMPLETE=bash_source onnxport)"
    COMP_WORDS=(onnxport export m --to kneron --chip kl7); COMP_CWORD=6
    _onnxport_completion onnxport; echo "${{COMPREPLY[@]}}" """
    done = subprocess.run(["bash", "-c", script], env=environment(), capture_output=True, text=True, check=True)
    assert done.stdout == "kl720 kl730\n"
    assert "numpy" not in done.stderr


def test_a_route_that_does_not_exist_lists_those_that_do(out):
    done = cli("export", EXAMPLE, "--to", "sherpa-onnx", "-o", out)
    assert done.returncode == 2
    assert "can be exported to: onnx, rknn, kneron" in done.stderr


NOISY = """
import logging, warnings, click
from onnxport.cli.output import Outcome, reporting

@click.command
@reporting
def command():
    logging.warning("logged")
    logging.getLogger("vendor").error("logged by name")
    warnings.warn("warned")
    return Outcome({}, lambda console: None)

command()
"""


def test_libraries_are_heard_only_with_verbose():
    def said(*flags):
        command = [sys.executable, "-c", NOISY, *flags]
        return subprocess.run(command, env=environment(), capture_output=True, text=True, check=True).stderr

    assert said() == ""
    assert said("-v").splitlines()[:3] == ["logged", "logged by name", "<string>:10: UserWarning: warned"]


def on_a_terminal(out, **variables):
    ours, theirs = pty.openpty()
    settings = environment(TERM="xterm-256color", **variables)
    with (
        subprocess.Popen([*COMMAND, *QUICK, out], stdout=theirs, stderr=theirs, env=settings),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How a terminal says that the other side has gone.
            while chunk := screen.read(4096):
                shown += chunk
    assert b"unchecked" in shown
    return shown


def test_only_a_terminal_that_wants_them_gets_escape_codes(out):
    assert b"\x1b[" in on_a_terminal(out, NO_COLOR="")
    assert b"\x1b" not in on_a_terminal(out, NO_COLOR="1")
    piped = cli(*QUICK, out, TERM="xterm-256color")
    assert "\x1b" not in piped.stdout + piped.stderr


def test_a_name_that_the_terminal_cannot_encode_is_spelt_out(out):
    done = cli(*QUICK, out, "--name", "模型", PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stderr
    assert "\\u6a21\\u578b.onnx" in done.stdout


def test_the_summary_has_trials_and_differing_transcripts_as_text(exported):
    manifest = exported("speech").model_copy(deep=True)
    manifest.checks[-1].outputs[0].transcripts = [Transcript(sample="a", reference="one", candidate="[red]\x1b[2Jwon")]
    trials = [
        Trial(recipe="all int8", precision="int8", size=None, agreement=None, seconds=1, reason="not built"),
        Trial(recipe="fp16", precision="fp16", size=2_000_000, agreement=0.9999999, seconds=1, kept=True),
    ]
    manifest.budget = Budget(min_agreement=0.99, measure="word agreement", calibration_samples=[], trials=trials)
    print_summary(Console(file=(text := io.StringIO())), manifest)
    lines = [" ".join(line.split()) for line in text.getvalue().splitlines()]
    assert 'Words a: "[red]\\x1b[2Jwon", but the source has "one"' in lines
    start = lines.index("Trials (threshold: word agreement of at least 0.99)")
    assert lines[start + 1 : start + 4] == [
        "Scheme Size Agreement Outcome",
        "all int8 - - not built",
        "fp16 2.0 MB > 0.999999 kept",
    ]


def test_show_opens_the_report_and_keeps_json_clean(out):
    done = cli(*QUICK, out, "--show", "--json", BROWSER="echo opened %s")
    assert json.loads(done.stdout)["verdict"] == "unchecked"
    assert done.stderr == f"opened {(out / 'report.html').as_uri()}\n"


def test_show_without_a_browser_names_the_file(out):
    done = cli(*QUICK, out, "--show", "-q", BROWSER="", PATH="", DISPLAY="", WAYLAND_DISPLAY="")
    assert done.returncode == 0
    assert f"open {out / 'report.html'} yourself" in done.stderr


def workers_in(folder):
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            found += [link.parent] * (".onnxport" in str(where := link.readlink()) and where.is_relative_to(folder))
    return found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_an_interrupt_stops_the_worker_and_leaves_nothing(tmp_path, number):
    (tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [*COMMAND, "export", EXAMPLE, "--to", "rknn", "--chip", "rk3588", "-o", tmp_path / "new/out"],
        env=environment(TMPDIR=tmp_path / "tmp"),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # A test run in the background ignores some.
    ) as process:
        while not workers_in(tmp_path):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        while process.poll() is None:  # Again and again, as an impatient user does.
            process.send_signal(number)
            time.sleep(0.002)
        said = process.stderr.read()
    assert process.returncode == 130
    assert said.endswith("error: Interrupted.\n")
    assert "Traceback" not in said
    assert not workers_in(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["tmp"]
