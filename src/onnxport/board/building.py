"""The ways to get a bundle's program onto a board: a compiler here, the board's compiler, or the board's Python."""

import os
import posixpath
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

from onnxport.board.facts import LOADERS
from onnxport.codegen.printing import GeneratedCode
from onnxport.core.board import Board, Library
from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.target import Language
from onnxport.errors import OnnxportError
from onnxport.runners.shell import JobHangs, Shell, last_lines

MODEL_FOLDER = "bundle"
_HERE = Path(__file__).parent
_FLAGS = ["-std=c99", "-O3", "-ffp-contract=off", "-I.", "-isystem", "vendor"]
_OTHER_MAINS = {"main.c", "selftest.c", "identify.c", "answer.c", "context.c", "pool.c", "gallery.c"}
_HEADER_FOLDERS = ("", "include", "include/onnxruntime", "include/onnxruntime/core/session", "include/ncnn")
_PREFIXES = ("/usr/local", "/usr")
_LIBC_IN_TARGET = {"uclibc": "uClibc", "musl": "musl", "android": "bionic", "linux": "glibc"}
_DEBIAN_PACKAGES = {"aarch64": "gcc-aarch64-linux-gnu", "arm": "gcc-arm-linux-gnueabihf", "x86_64": "gcc"}
_COMPILING_IS_SLOWER = 5

# With these, code from glibc's headers calls only functions that the older glibcs, uClibc and musl have too.
_PORTABLE = ["-U_FORTIFY_SOURCE", "-U_TIME_BITS", "-U_FILE_OFFSET_BITS", "-D__NO_CTYPE", "-fno-stack-protector"]
_SYSTEM_LIBRARIES = {"glibc": ["libm.so.6", "libc.so.6"], "uClibc": ["libc.so.0"], "musl": ["libc.so"]}
_PORTABLE_UCLIBC = (1, 0, 18), (1, 0, 46)
"""From the first that has libm inside libc, up to the first whose time_t may have 64 bits."""
_UCLIBC_START = """
void __uClibc_main(void *, int, char **, void *, void *, void *, void *);
void __wrap___libc_start_main(void *main, int count, char **arguments, void *init, void *fini, void *end, void *stack) {
    __uClibc_main(main, count, arguments, init, fini, end, stack);
}
"""


class CannotInstall(Exception):
    """One way has failed, and the next may work. The argument says why."""


@dataclass(frozen=True)
class Way:
    code: GeneratedCode
    title: str
    runtime: str
    """The runtime on the board, with its version where that is known."""
    install: Callable[[], list[str]]
    """Puts the program into the board's folder, and returns the command that starts it."""


@dataclass(frozen=True)
class _Compiler:
    command: list[str]
    libc: str


@dataclass
class Builder:
    shell: Shell
    board: Board
    job: Job

    def ways(self, generate: Callable[[Language], GeneratedCode], languages: Sequence[Language]) -> list[Way]:
        """Return the ways that may work, the best first. Raise if there is none, with what each one lacks."""
        ways: list[Way] = []
        lacks: list[str] = []
        for language in languages:
            try:
                code = generate(language)
                ways += self._in_c(code) if language == "c" else [self._in_python(code)]
            except OnnxportError as error:
                lacks.append(f"For {language.capitalize()}: {error.message} {error.hint}".strip())
        if not ways:
            raise OnnxportError("There is no way to run this bundle on the board.", "\n  ".join(lacks))
        for lack in lacks if ways[0].code.language != languages[0] else []:
            self.job.warn(f"The board runs the Python program, whose steps are slower than those in C. {lack}")
        return ways

    def _in_c(self, code: GeneratedCode) -> list[Way]:
        libraries: list[Library] = []
        for runtime in code.deployment.distinct_runtimes:
            if runtime.library is None:
                raise OnnxportError(
                    f"--on cannot build a program for {runtime.title}.",
                    "Build the one from `onnxport code` on the board, and use --device-outputs.",
                )
            if runtime.library.name not in self.board.libraries:
                raise OnnxportError(
                    f"The board has no lib{runtime.library.name}.so.",
                    f"Get it from a release of {runtime.title} for the board's processor, and copy it to /usr/lib.",
                )
            libraries.append(runtime.library)
        paths = [self.board.libraries[each.name] for each in libraries]
        sources = {name: text.encode() for name, text in code.files.items() if name.endswith((".c", ".h"))}
        sources = {name: text for name, text in sources.items() if name not in _OTHER_MAINS}
        sources["serve.c"] = (_HERE / "serve.c").read_bytes()
        here = {each: _headers_here(each) for each in libraries if each.headers}
        sources |= {f"vendor/{name}": text for headers in here.values() for name, text in headers.items()}
        way = partial(Way, code, runtime=" and ".join(map(self._library_title, paths)))
        ways = []
        compiler = self._cross_compiler()
        lacking = [each for each in libraries if each.headers and not here[each]]
        if compiler and not lacking:
            title = f"C, built here by {Path(compiler.command[0]).name}"
            ways.append(way(title, install=partial(self._cross_compile, compiler, sources, paths)))
        folders = [self._header_on_board(each) for each in lacking]
        if self.board.compiler and all(folders):
            install = partial(self._compile_on_board, sources, paths, list(map(str, folders)))
            ways.append(way(f"C, built on the board by {self.board.compiler}", install=install))
        if ways:
            return ways
        steps = [] if compiler or self.board.compiler else [self._compiler_advice()]
        for each in lacking:
            steps.append(f"Set {each.variable} to the folder on this machine that has include/{each.headers[0]}.")
        raise OnnxportError("It cannot be compiled.", " ".join(steps))

    def _library_title(self, path: str) -> str:
        """Name a library after the file that its link leads to, which has the version."""
        name = posixpath.basename(self.shell.ask(f"readlink -f {shlex.quote(path)}"))
        return name if re.fullmatch(r"[\w.+-]{1,80}", name, re.ASCII) else posixpath.basename(path)

    def _header_on_board(self, library: Library) -> str | None:
        folders = [f"{prefix}/{folder}" for prefix in _PREFIXES for folder in _HEADER_FOLDERS if folder]
        found = self.shell.ask(
            f'for d in {shlex.join(folders)}; do [ -f "$d/{library.headers[0]}" ] && echo "$d"; done'
        )
        return next((folder for folder in folders if folder in found.splitlines()), None)

    def _cross_compiler(self) -> _Compiler | None:
        """Return a compiler for the board's processor. One for its own C library comes before one for glibc."""
        processor = str(self.board.processor)
        if processor not in LOADERS:
            return None
        folders = [Path(folder) for folder in os.get_exec_path()]
        named = sorted(str(path) for folder in folders for path in folder.glob(f"{processor}*-linux-*-gcc"))
        found = []
        for command in [shlex.split(os.environ.get("CC", "")), *([name] for name in named), ["cc"]]:
            if not command or not shutil.which(command[0]):
                continue
            asked = subprocess.run([*command, "-dumpmachine"], capture_output=True, text=True, check=False)
            target = asked.stdout.strip()
            libc = next((libc for word, libc in _LIBC_IN_TARGET.items() if word in target), None)
            has_our_floats = processor != "arm" or libc == "bionic" or target.endswith("hf")
            if libc and re.match(rf"{processor}(v\w+)?-", target) and has_our_floats:
                found.append(_Compiler(command, libc))
        fitting = [each for each in found if each.libc == self.board.libc]
        portable = [each for each in found if each.libc == "glibc" and self._takes_portable_code()]
        return next(iter(fitting + portable), None)

    def _takes_portable_code(self) -> bool:
        if self.board.libc == "uClibc":
            oldest, too_new = _PORTABLE_UCLIBC
            return oldest <= tuple(map(int, (self.board.libc_version or "0").split("."))) < too_new
        return self.board.libc in _SYSTEM_LIBRARIES

    def _compiler_advice(self) -> str:
        package = _DEBIAN_PACKAGES.get(str(self.board.processor))
        if package and self._takes_portable_code():
            return f"Install a compiler on this machine, on Debian with: apt install {package}."
        libc = self.board.libc or "a C library that onnxport does not know"
        return f"Set CC to the compiler of the board's SDK, for {self.board.processor} with {libc}."

    def _cross_compile(self, compiler: _Compiler, sources: Mapping[str, bytes], libraries: list[str]) -> list[str]:
        """Link against stubs that only have the names of the board's libraries and functions.

        The runtime's library is then not needed here. And the program asks for no version of a function, where the
        compiler's own glibc would make it ask for versions that an older board lacks.
        """
        log.info("Compiling the program with %s", Path(compiler.command[0]).name)
        folder = Path(mkdtemp(dir=self.job.scratch))
        for name, text in sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)

        def run(*command: str) -> str:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
            if done.returncode:
                raise CannotInstall(f"{Path(command[0]).name} failed.{last_lines(done.stderr)}")
            return done.stdout

        cc = partial(run, *compiler.command)
        is_portable = compiler.libc == "glibc"
        flags = [*_FLAGS, *self._processor_flags(), "-fPIC", *(_PORTABLE if is_portable else [])]
        cc(*flags, "-r", "-nostdlib", *(name for name in sources if name.endswith(".c")), "-lgcc", "-o", "all.o")
        needed = run(cc("-print-prog-name=nm").strip(), "-u", "-P", "all.o").splitlines()
        functions = {line.split()[0] for line in needed if not line.startswith(("__aeabi", "_GLOBAL"))}
        names = [posixpath.basename(path) for path in libraries]
        link = ["-lm"]
        if is_portable:
            assert self.board.libc
            names += _SYSTEM_LIBRARIES[self.board.libc]
            functions |= {"abort", "raise", "__uClibc_main" if self.board.libc == "uClibc" else "__libc_start_main"}
            loader = LOADERS[str(self.board.processor)][self.board.libc]
            # The start files of a glibc before 2.34 need a part of its static library.
            link = ["-nodefaultlibs", "-lgcc", "-l:libc_nonshared.a", f"-Wl,--dynamic-linker={loader}"]
            if self.board.libc == "uClibc":
                (folder / "start.c").write_text(_UCLIBC_START)
                link += ["-fPIC", "start.c", "-Wl,--wrap=__libc_start_main"]
        # The loader takes a function from whichever library has it, so each stub may have all.
        (folder / "stub.c").write_text("".join(f"void {name}(void) {{}}\n" for name in sorted(functions)))
        for name in names:
            cc(
                "-w",
                "-fno-builtin",
                "-shared",
                "-fPIC",
                "-nostdlib",
                f"-Wl,-soname,{name}",
                "stub.c",
                "-o",
                f"./{name}",
            )
        stubs = [f"./{name}" for name in names]
        # A missing function then shows at the start. uClibc may know only the older hash table.
        cc("-pie", "-s", "-Wl,-z,now,--no-as-needed,--hash-style=both", "all.o", *stubs, *link, "-o", "serve")
        self.shell.upload("serve", folder / "serve")
        self.shell.ask("chmod +x serve")
        return self._starting(libraries)

    def _processor_flags(self) -> list[str]:
        has_neon = self.board.processor == "arm" and self.shell.ask("grep -m 1 -w -e neon -e asimd /proc/cpuinfo")
        return ["-march=armv7-a", "-mfpu=neon"] if has_neon else []

    def _compile_on_board(self, sources: Mapping[str, bytes], libraries: list[str], headers: list[str]) -> list[str]:
        log.info("Compiling the program on the board")
        for name, text in sources.items():
            self.shell.upload(name, text)
        files = [name for name in sources if name.endswith(".c")]
        flags = [*_FLAGS, *self._processor_flags(), *(f"-I{folder}" for folder in headers)]
        linking = [*libraries, "-lm", "-Wl,--allow-shlib-undefined", "-o", "serve"]
        timeout = _COMPILING_IS_SLOWER * self.shell.timeout
        try:
            end = self.shell.finish([str(self.board.compiler), *flags, *files, *linking], timeout)
        except JobHangs:
            raise OnnxportError(f"The board's compiler has not ended in {timeout:g} s.", "Raise --timeout.") from None
        if end.status:
            self.shell.require_room(end.output)
            raise CannotInstall(f"{self.board.compiler} failed.{last_lines(end.output)}")
        return self._starting(libraries)

    def _starting(self, libraries: list[str]) -> list[str]:
        """Return the command for the C program. It gets the very libraries that were looked at."""
        folders = shlex.quote(":".join(dict.fromkeys(map(posixpath.dirname, libraries))))
        path = f"LD_LIBRARY_PATH={folders}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
        return ["sh", "-c", f"{path} exec ./serve {MODEL_FOLDER}"]

    def _in_python(self, code: GeneratedCode) -> Way:
        runtimes = code.deployment.distinct_runtimes
        install = f"python3 -m pip install numpy pillow {' '.join(each.needs for each in runtimes)}"
        version = re.match(r"3\.(\d+)", self.board.python or "")
        if version is None or int(version[1]) < 9:
            raise OnnxportError("The board has no Python 3.9 or newer.", f"Install it there, and then run: {install}")
        modules = ["numpy", *(each.module for each in runtimes)]
        titles = []
        for module in modules:
            script = f"import {module} as m; print('found:', getattr(m, '__version__', ''))"
            said = self.shell.ask(f"ORT_DISABLE_TELEMETRY=1 python3 -B -c {shlex.quote(script)}")
            if (found := re.search(r"^found: ?([\w.+-]{0,40})", said, re.MULTILINE | re.ASCII)) is None:
                raise OnnxportError(f"The board's Python cannot import {module}.", f"On the board, run: {install}")
            titles.append(f"{module} {found[1]}".strip())

        def copy() -> list[str]:
            for name in code.shown:
                self.shell.upload(name, code.files[name].encode())
            self.shell.upload("serve.py", _HERE / "serve.py")
            return ["python3", "-B", "serve.py", MODEL_FOLDER]

        return Way(code, f"Python {self.board.python}", " and ".join(titles[1:]), copy)


def _headers_here(library: Library) -> dict[str, bytes]:
    """Return the library's header and those that it includes, by their names. Empty if this machine lacks it."""
    named = os.environ.get(library.variable)
    folders = [Path(prefix, folder) for prefix in ([named] if named else _PREFIXES) for folder in _HEADER_FOLDERS]
    folder = next((each for each in folders if (each / library.headers[0]).is_file()), None)
    if folder is None:
        return {}
    headers: dict[str, bytes] = {}
    waiting = list(library.headers)
    for name in waiting:
        if name not in headers and not name.startswith(("..", "/")) and (folder / name).is_file():
            headers[name] = (folder / name).read_bytes()
            waiting += _included(name, headers[name])
    return headers


def _included(header: str, text: bytes) -> Iterator[str]:
    for name in re.findall(r'^\s*#\s*include\s*"(.+?)"', text.decode(errors="replace"), re.MULTILINE):
        yield from map(posixpath.normpath, (name, posixpath.join(posixpath.dirname(header), name)))
