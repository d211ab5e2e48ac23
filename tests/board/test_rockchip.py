"""RKNN bundles on a board that has Rockchip's files, and a library that replays the simulator's outputs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnxport
from boards import script
from detectors import HEIGHT, WIDTH, square_detector, write_squares
from onnxport import OnnxportError
from onnxport.formats.bundle import read_manifest, write_manifest
from onnxport.targets.rknn.build_log import CompilerError
from onnxport.targets.rknn.compiler import findings_of
from onnxport.targets.rknn.details import Details
from support import ROOT, cli
from tests.targets.rknn.stand_in.board import HERE, Form, form_of, write_replay

RELEASED = ROOT / "tests/public/f870309/bundles/rknn"
RK3588 = ["radxa,rock-5b", "rockchip,rk3588"]
RV1106 = ["rockchip,rv1103g-38x38-ipc-v10", "rockchip,rv1106g3"]
PIXELS = Form((1, 3, HEIGHT, WIDTH), "NHWC", spare_columns=8)
ANY_LIBC = ["-nostdlib", "-Wl,--hash-style=both", "-w", "-D_GNU_SOURCE", "-D__STDC_VERSION__=199409L"]
"""With these, the stand-in itself asks for no version of a function, and for the plain fscanf."""
OLD_SYSTEMS = Path(os.environ.get("OLD_SYSTEMS", Path(sys.prefix, "old-systems"))).resolve()


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """An int8 detector for the RV1106, and the simulator's outputs for each of its stored samples."""
    folder = tmp_path_factory.mktemp("rv1106")
    options = {"chip": "rv1106", "recipe": "int8-toolkit", "task": "detection", "save_samples": True}
    samples = write_squares(folder, 24)["samples"]
    made = onnxport.export(square_detector(folder / "m.onnx"), to="rknn", out=folder / "b", samples=samples, **options)
    fed = [np.load(made.path / f"sample{number}.input0.npy") for number in range(12)]
    with onnxport.load(made.path) as bundle:
        runs = [[bundle.run(pixels[0]).outputs[port.key] for port in made.outputs] for pixels in fed]
    return made.path, fed, runs


def set_up(board, simulated, folder, monkeypatch, chip, compiler=("cc",)):
    """Returns a copy of the bundle for this chip. The stand-in reads nothing of the model file."""
    bundle, fed, runs = simulated
    is_small = chip == "rv1106"
    shutil.copytree(bundle.parent, folder, dirs_exist_ok=True)
    manifest = read_manifest(folder / "b")
    manifest.target.model_extra["chip"] = chip
    write_manifest(folder / "b", manifest)
    replay = write_replay(board.root / "replay", [PIXELS], [form_of(each) for each in zip(*runs, strict=True)], runs)
    for number, pixels in enumerate(fed):
        rows = PIXELS.packed(pixels.transpose(0, 3, 1, 2), padding=0) if is_small else pixels
        (replay / f"run{number}.expects").write_bytes(rows.tobytes())
    library = board.write("oem/usr/lib/librknnmrt.so" if is_small else "usr/lib/librknnrt.so", "")
    flags = ["-shared", "-fPIC", *["-DSMALL_CHIP"] * is_small]
    subprocess.run([*compiler, *flags, HERE / "rknn_api.c", "-o", library], check=True)
    board.add_rockchip(RV1106 if is_small else RK3588)
    board.configure(REPLAY="/replay", BY_INPUT=1)
    monkeypatch.setenv("RKNN", str(HERE))
    return folder / "b"


def test_the_npus_answers_pass_and_settle_the_compilers_errors(board, simulated, tmp_path, monkeypatch):
    bundle = set_up(board, simulated, tmp_path, monkeypatch, "rv1106")
    manifest = read_manifest(bundle)
    (finding,) = findings_of(Details(chip="rv1106", compiler_errors=[CompilerError(message="REGTASK", count=1)]))
    manifest.doubt([doubt := f"{finding.problem} {finding.remedy}"])
    manifest.board_doubts = [doubt]
    write_manifest(bundle, manifest)
    assert "onnxport verify BUNDLE --on" in doubt

    result = onnxport.verify(bundle, on=board.ssh)
    assert (result.verdict, result.reason, result.settled) == ("passed", None, [doubt])
    assert (result.board.chip, result.board.npu_runtime, result.board.npu_driver) == ("rv1106g3", "2.5.0", "0.9.8")
    assert (list(result.files), result.step_samples) == (["model.rknn"], 9)
    assert result.timing.estimated_ms == round(manifest.cost.estimated_ms, 3)
    assert "runtime 2.5.0, driver 0.9.8" in Path(result.report).read_text()
    assert onnxport.load(bundle).run(tmp_path / "images/0.png").boxes.size  # The private folder still serves.
    board.assert_is_left_clean()


@pytest.mark.sweep
def test_samples_that_calibrated_do_not_judge_and_a_wrong_npu_fails(board, simulated, tmp_path, monkeypatch):
    bundle = set_up(board, simulated, tmp_path, monkeypatch, "rk3588")
    given = {"on": board.ssh, "samples": tmp_path / "images", "labels": tmp_path / "labels"}
    result = onnxport.verify(bundle, **given)
    assert (result.verdict, result.accuracy.samples) == ("passed", 12), result.reason
    assert result.checks[0].reference.startswith("model.onnx on this machine")
    assert "Left out: 12 files of --samples" in str(result.warnings)
    for file in (board.root / "replay").glob("*.expects"):  # It now gives one answer to every input.
        file.unlink()
    assert onnxport.verify(bundle, **given).verdict == "failed"


@pytest.mark.sweep
def test_rknnlite_serves_without_a_header(board, simulated, tmp_path, monkeypatch):
    bundle = set_up(board, simulated, tmp_path, monkeypatch, "rk3588")
    monkeypatch.setenv("RKNN", str(tmp_path))
    board.add_python()
    shutil.copytree(HERE / "rknnlite", board.root / "site/rknnlite")
    result = onnxport.verify(bundle, on=board.ssh)
    assert (result.verdict, result.program[:6]) == ("passed", "Python"), result.reason
    assert "Set RKNN to the folder" in result.warnings[0]


def refusal(board, address=None):
    changed = board.tmp.stat().st_mtime_ns
    with pytest.raises(OnnxportError) as error:
        onnxport.verify(RELEASED, on=address or board.ssh, samples=RELEASED.parent.parent / "inputs/pictures")
    assert board.tmp.stat().st_mtime_ns == changed  # Nothing was made there.
    return str(error.value)


def test_a_pc_is_not_told_to_install_the_runtime_of_an_npu(board):
    assert "so it has no Rockchip NPU" in refusal(board)


def test_an_old_runtime_is_reported_before_anything_is_copied(board):
    board.add_rockchip(["rockchip,rk3588s-orangepi-5", "rockchip,rk3588s"])
    assert "The board has no librknnrt.so" in refusal(board)
    board.write("usr/lib/librknnrt.so", b"\0\xfflibrknnrt version: 1.4.0 (a10f100eb@2022-09-09T09:07:14)\0")
    said = refusal(board, "adb://new")
    assert "librknnrt.so is version 1.4.0" in said
    assert "adb -s new push rknpu2/runtime/Linux/librknn_api/aarch64/librknnrt.so /usr/lib/librknnrt.so" in said

    done = cli("doctor", "--on", board.ssh, "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["board"]["npu_runtime"], found["board"]["npu_driver"]) == (0, "1.4.0", "0.9.8")
    assert "is version 1.4.0" in found["problems"][0]

    board.write("usr/lib/librknnrt.so", b"\0librknnrt version: 2.3.2 (429f97ae6b@2025-04-09T09:11:49)\0")
    printed = cli("doctor", "--on", board.ssh).stdout
    assert "runtime 2.3.2, driver 0.9.8" in printed
    assert "onnxport setup rknn --version 2.3.2" in printed


def test_the_command_that_replaces_the_runtime_works(board, tmp_path):
    board.add_rockchip(RK3588)
    old = board.write("usr/lib/librknnrt.so", b"librknnrt version: 1.6.0 (")
    new = tmp_path / "rknpu2/runtime/Linux/librknn_api/aarch64/librknnrt.so"
    new.parent.mkdir(parents=True)
    new.write_bytes(b"librknnrt version: 2.10.0 (")
    subprocess.run(refusal(board).partition("run: ")[2], shell=True, cwd=tmp_path, check=True)
    assert old.read_bytes() == new.read_bytes()
    assert json.loads(cli("doctor", "--on", board.ssh, "--json").stdout)["problems"] == []


@pytest.mark.parametrize(
    ("compatible", "words"),
    [
        (RV1106, "--chip rv1106."),
        (["rockchip,rv1126b-evb1-v10", "rockchip,rv1126b"], "--chip rv1126b."),
        (["rockchip,rv1126"], "older NPU"),
    ],
)
def test_a_bundle_for_another_chip_stops(board, compatible, words):
    board.add_rockchip(compatible)
    assert words in refusal(board)


def emulate(board, processor, libraries):
    """Let the board run programs for ARM, through a binfmt_misc of its own. That takes Linux 6.7."""
    machine = {"aarch64": r"\xb7", "arm": r"\x28"}[processor]
    rule = rf":{processor}:M:18:{machine}\x00::{shutil.which(f'qemu-{processor}')}:F"
    register = f"mount -t binfmt_misc none /mnt && printf %s '{rule}' > /mnt/register"
    board.prelude = "unshare -Urm " + str(script(board.tools / "binfmt", f'{register} && exec "$@"'))
    (board.root / "lib").mkdir(exist_ok=True)
    for file in Path(libraries).glob("*.so*"):
        shutil.copy(file, board.root / "lib")
    board.configure()


@pytest.mark.sweep
@pytest.mark.parametrize("system", ["glibc 2.17", "uClibc 1.0", "glibc of the compiler"])
def test_debians_cross_compilers_serve_older_boards(board, simulated, tmp_path, monkeypatch, system):
    monkeypatch.delenv("CC")
    assert OLD_SYSTEMS.is_dir(), "Run: make old-systems"
    chip, processor, compiler, libraries = "rv1106", "arm", ["arm-linux-gnueabihf-gcc"], "/usr/arm-linux-gnueabihf/lib"
    if system == "glibc 2.17":
        libraries = OLD_SYSTEMS / "glibc/aarch64-conda-linux-gnu/sysroot/lib64"
        chip, processor, compiler = "rk3588", "aarch64", ["aarch64-linux-gnu-gcc"]
        board.variables["LD_LIBRARY_PATH"] = "/lib"
    elif system == "uClibc 1.0":
        libraries = OLD_SYSTEMS / "uclibc/lib"
    bundle = set_up(board, simulated, tmp_path, monkeypatch, chip, [*compiler, *ANY_LIBC])
    emulate(board, processor, libraries)
    result = onnxport.verify(bundle, on=board.ssh)
    assert (result.verdict, result.reason, result.warnings) == ("passed", None, [])
    assert (result.board.processor, result.board.libc) == (processor, system.split()[0])
    assert "of the compiler" in system or result.board.libc_version.startswith(system.split()[1])
    assert result.program.startswith(f"C, built here by {compiler[0]}")
    board.assert_is_left_clean()


@pytest.mark.sweep
def test_a_compiler_for_glibc_serves_a_board_with_musl(board, simulated, tmp_path, monkeypatch):
    bundle = set_up(board, simulated, tmp_path, monkeypatch, "rk3588", ["cc", *ANY_LIBC])
    (loader,) = Path("/lib").glob("ld-musl-*")
    board.write(f"lib/{loader.name}", loader.read_bytes()).chmod(0o755)
    board.mounts = ["--bind", board.tmp, "/tmp"]
    board.configure()
    result = onnxport.verify(bundle, on=board.ssh)
    assert (result.verdict, result.board.libc, result.board.libc_version[:3]) == ("passed", "musl", "1.2")
