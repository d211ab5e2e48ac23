"""Writing a bundle's program, and running it where onnxport is not installed."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from onnxport.inference.project import write_project

BOARD_PACKAGES = ["numpy", "numpy.libs", "PIL", "pillow.libs", "onnxruntime"]
STRICT = "-Werror -pedantic -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
PLAIN = "-DONNXPORT_NO_SIMD"
"""For the frames' code without intrinsics, which also compiles faster."""
DRIVERS = Path(__file__).parent / "codegen/drivers"


def new_program(bundle, language, **options):
    folder = Path(mkdtemp(prefix=language, dir=Path(bundle).parent))
    write_project(Path(bundle), language, folder, **options)
    return folder


def run_python(folder, *arguments, packages=(), check=True):
    """In a Python that has the standard library, `BOARD_PACKAGES`, `packages`, and nothing else."""
    site = folder / "site"
    site.mkdir(exist_ok=True)
    for name in [*BOARD_PACKAGES, *packages]:
        if not (site / name).is_symlink():
            (site / name).symlink_to(Path(sysconfig.get_path("platlib"), name))
    command = [sys.executable, "-S", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True, check=False
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def saved_results(folder):
    return [np.load(folder / f"input0.result{at}.npy") for at in range(len(list(folder.glob("input0.result*"))))]


def python_results(bundle, *inputs, packages=()):
    """What the bundle's Python program makes of the inputs. It passes its self-test first."""
    folder = new_program(bundle, "python")
    assert "The self-test passed." in run_python(folder, "selftest.py", packages=packages).stdout
    run_python(folder, "main.py", Path(bundle).absolute(), *inputs, "-o", "results", packages=packages)
    return saved_results(folder / "results")


def make(folder, *arguments, flags=STRICT):
    done = subprocess.run(
        ["make", "-s", f"CFLAGS={flags}", *arguments], cwd=folder, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_with_driver(folder, *arguments, flags=STRICT):
    """Builds `run`, and `from_memory` of drivers/, which calls the library. The sources are compiled only once."""
    (folder / "driver.mk").write_text(
        "include Makefile\nboth: library\n"
        f"\tfor pair in main.c:run {DRIVERS}/from_memory.c:from_memory; do $(CC) $(FLAGS) $${{pair%:*}} libmodel.a "
        "$(RUNTIME_LIBS) -lm -pthread -o $${pair#*:} || exit 1; done\n"
    )
    make(folder, "-f", "driver.mk", "both", *arguments, flags=flags)
    return folder


def cmake_application(folder, source, libraries, *options):
    """Builds `source` as C++17, with each of `libraries` (target: folder) as a subdirectory. Returns the program."""
    lines = [
        "cmake_minimum_required(VERSION 3.13)",
        "project(application CXX)",
        f"add_executable(application {source})",
    ]
    lines += [f"add_subdirectory({path} {name})" for name, path in libraries.items()]
    lines += [
        "set_target_properties(application PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)",
        "target_compile_options(application PRIVATE -Wall -Wextra -Wshadow -Werror -pedantic)",
        f"target_link_libraries(application PRIVATE {' '.join(libraries)})",
    ]
    folder.mkdir(exist_ok=True)
    (folder / "CMakeLists.txt").write_text("\n".join(lines))
    for command in (["-S", folder, "-B", folder / "build", *options], ["--build", folder / "build"]):
        done = subprocess.run(["cmake", *command], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder / "build/application"


def run_c(folder, *arguments, check=True, program="./run", **variables):
    """Vendors' libraries keep memory until the process ends, which the sanitiser would report as a leak."""
    variables = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"} | {name: str(each) for name, each in variables.items()}
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    assert not (check and done.returncode), done.stdout + done.stderr
    assert "Sanitizer" not in done.stderr, done.stderr
    return done


def with_onnxruntime():
    """The argument for make."""
    prefix = Path(os.environ.get("ONNXRUNTIME", Path(sys.prefix, "onnxruntime-c")))
    assert (prefix / "lib/libonnxruntime.so").exists(), "Run: make onnxruntime-c"
    return f"ONNXRUNTIME={prefix}"
