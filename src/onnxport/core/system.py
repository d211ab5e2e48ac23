"""Errors of the operating system, as messages."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from onnxport.errors import OnnxportError


@contextmanager
def system_errors_explained() -> Iterator[None]:
    """A full disk, a missing permission or a locale that cannot spell a path is the user's to mend, and no bug."""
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
