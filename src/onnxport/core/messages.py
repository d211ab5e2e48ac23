"""What users read: progress, numbers and lists in sentences, errors of the system, and commands that install extras.

`--help` imports this module, so it must import nothing heavy.
"""

import errno
import logging
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from onnxport.errors import OnnxportError

T = TypeVar("T")
Warn = Callable[[str], None]

log = logging.getLogger("onnxport")
"""The progress: INFO says what is being done, and DEBUG passes on the output of vendors' tools."""


def with_progress(doing: str, items: Sequence[T]) -> Iterator[T]:
    """Yield the items, and log the message `doing` with a count before each."""
    for number, item in enumerate(items, 1):
        log.info("%s", doing, extra={"count": f"{number}/{len(items)}"})
        yield item


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 sample" or "1,200 samples"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some_of(names: Sequence[str]) -> str:
    """Return the first three names, and how many more there are."""
    shown = ", ".join(names[:3])
    return f"{shown} and {len(names) - 3:,} more" if len(names) > 3 else shown


def layer_text(operator: str, name: str | None) -> str:
    """Describe a layer, as in Conv 'stem'. `name` is the source's, and is empty for a layer that the source lacks."""
    return f"{operator} {name!r}" if name else f"{operator} (added in the conversion)"


def output_text(title: str) -> str:
    """Name what was compared, in a sentence. A decoded answer, such as "the detections", is not a tensor's name."""
    return title if title.startswith("the ") else f"output {title!r}"


def measure_text(measure: str | None) -> str:
    """Return a measure's name for use in a sentence. The manifest names one by its formula, which reads badly."""
    return (measure or "agreement").replace("1 - relative L2", "numerical agreement")


def agreement_text(agreement: float | None) -> str:
    """Format an agreement. It is never rounded up to 1, which would say that nothing differs."""
    if agreement is None:
        return "-"
    return "> 0.999999" if 0.999999 < agreement < 1 else f"{agreement:.6g}"


def interval_text(interval: tuple[float, float]) -> str:
    """Format an interval, with as many decimals as it takes to tell its ends apart."""
    low, high = interval
    decimals = next((count for count in (3, 4, 5) if high - low >= 10 ** (1 - count)), 6)
    return f"95% interval {low:.{decimals}f} to {high:.{decimals}f}"


def in_brackets(interval: tuple[float, float] | None) -> str:
    """Return the text that follows a figure with this interval. Released manifests have none."""
    return f" ({interval_text(interval)})" if interval else ""


@contextmanager
def system_errors_explained() -> Iterator[None]:
    """Turn errors of the operating system into `OnnxportError`.

    A full disk, a missing permission or a locale that cannot spell a path is the user's to mend, and no bug.
    """
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, BrokenPipeError):
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        where = f"{error.filename}: " if error.filename else ""
        hint = "Free some space, or write to another disk." if full else "Check the path and its permissions."
        raise OnnxportError(f"{where}{error.strerror}.", hint) from None
    except UnicodeEncodeError as error:
        if (encoding := sys.getfilesystemencoding()) == "utf-8":
            raise
        raise OnnxportError(
            f"The locale's encoding, {encoding}, cannot spell {error.object[:200]!r}.",
            "Use a UTF-8 locale, or set PYTHONUTF8=1.",
        ) from None


def install_extra(extra: str) -> str:
    """Return the command that installs one of onnxport's extras.

    It names the extra's packages and not onnxport, so it works whether that came from a folder, a wheel or git.
    """
    return install_packages(*_packages_of(extra))


def install_packages(*requirements: str) -> str:
    """Return the command that installs these requirements into this environment. One that uv made has no pip."""
    python = shlex.quote(_python_path())
    installer = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return f"{installer} {shlex.join(requirements)}"


def _packages_of(extra: str) -> list[str]:
    """Return the requirements of an extra. The metadata already lists those of the extras that it includes."""
    found = (re.fullmatch(rf"(.*?) *; *extra == ['\"]{extra}['\"]", each) for each in requires("onnxport") or ())
    return [match[1] for match in found if match]


def _python_path() -> str:
    """Return the shortest path to this Python that works from here, as it may end up in a report that is passed on."""
    python = Path(sys.executable)
    if (found := shutil.which("python")) and Path(found).parent == python.parent:
        return "python"
    if python.is_relative_to(Path.cwd()):
        return os.path.join(".", python.relative_to(Path.cwd()))
    return str(python)
