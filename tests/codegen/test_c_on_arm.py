"""The programs, cross-compiled for ARM and run under qemu."""

import shutil
import subprocess

import pytest

import onnxport
from programs import cmake_application, make, new_program
from support import ROOT
from tests.codegen.frames import build_driver
from tests.targets.rknn.stand_in.board import HERE as STAND_IN

pytestmark = pytest.mark.sweep
RELEASED = ROOT / "tests/public/f870309/bundles"
# The toolchain, its flags, the emulator, and an instruction that only the NEON code has.
PROCESSORS = {
    "aarch64": ("aarch64-linux-gnu", "", "qemu-aarch64", "tbl"),
    "armhf with NEON": ("arm-linux-gnueabihf", "-mfpu=neon-vfpv4", "qemu-arm", "vtbl.8"),
    "armhf": ("arm-linux-gnueabihf", "", "qemu-arm", None),
}


def output_of(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def emulated(processor, *command, cwd=None):
    toolchain, _, emulator, _ = PROCESSORS[processor]
    return output_of(emulator, "-L", f"/usr/{toolchain}", *command, cwd=cwd)


def assert_selftest_passes(bundle, processor):
    (toolchain, flags, _, _), folder = PROCESSORS[processor], new_program(bundle, "c", prefix="net")
    make(folder, "run_selftest", f"CC={toolchain}-gcc", flags=f"-O3 -Werror -pedantic {flags}")
    assert "The self-test passed." in emulated(processor, "./run_selftest", cwd=folder)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_pass_gives_the_bytes_of_the_steps(tmp_path, processor):
    toolchain, flags, _, instruction = PROCESSORS[processor]
    driver = build_driver(tmp_path, f"-O3 -Werror {flags}", f"{toolchain}-gcc")
    words = set(output_of(f"{toolchain}-objdump", "-d", *driver).split())
    assert words & {"tbl", "vtbl.8"} == ({instruction} if instruction else set())
    assert emulated(processor, *driver, "compare", "1500") == "1500 cases\n"


@pytest.mark.parametrize("processor", ["aarch64", "armhf with NEON"])
@pytest.mark.parametrize("name", ["onnx", "rknn-int8", "lidar-onnx", "sherpa-onnx"])
def test_the_selftests_of_released_bundles_pass(tmp_path, processor, name):
    assert_selftest_passes(shutil.copytree(RELEASED / name, tmp_path / name), processor)


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("model", ["yunet_n_dynamic", "yolov8n"])
def test_the_selftests_of_trained_detectors_pass(data, out, processor, model):
    onnxport.export(data / f"models/{model}.onnx", to="onnx", out=out, task="detection", verify=False)
    assert_selftest_passes(out, processor)


@pytest.mark.parametrize(("processor", "folder"), [("aarch64", "aarch64"), ("armhf", "armhf")])
def test_cmake_takes_a_toolchain_file(tmp_path, processor, folder):
    """The stand-in for RKNN's library lies outside the toolchain's root, in the folders that Rockchip uses."""
    toolchain, vendor = PROCESSORS[processor][0], tmp_path / "librknn_api"
    shutil.copytree(STAND_IN, vendor / "include")
    (vendor / folder).mkdir()
    output_of(f"{toolchain}-gcc", "-shared", "-fPIC", STAND_IN / "rknn_api.c", "-o", vendor / folder / "librknnrt.so")
    settings = {"SYSTEM_NAME": "Linux", "C_COMPILER": f"{toolchain}-gcc", "CXX_COMPILER": f"{toolchain}-g++"}
    settings |= {"FIND_ROOT_PATH": f"/usr/{toolchain}"}
    settings |= {f"FIND_ROOT_PATH_MODE_{kind}": "ONLY" for kind in ("LIBRARY", "INCLUDE", "PACKAGE")}
    (tmp_path / "arm.cmake").write_text("".join(f"set(CMAKE_{name} {value})\n" for name, value in settings.items()))
    (tmp_path / "main.cpp").write_text(
        '#include "net.h"\nint main() { return net_create(nullptr, nullptr) != nullptr; }'
    )
    library = new_program(shutil.copytree(RELEASED / "rknn", tmp_path / "bundle"), "c", prefix="net")
    options = [f"-DCMAKE_TOOLCHAIN_FILE={tmp_path / 'arm.cmake'}", f"-DRKNN={vendor}"]
    emulated(processor, cmake_application(tmp_path, "main.cpp", {"net": library}, *options))
    output_of("cmake", "--build", tmp_path / "build", "--target", "net_selftest", "net_run")
    assert "The self-test passed." in emulated(processor, tmp_path / "build/net/net_selftest", cwd=library)
