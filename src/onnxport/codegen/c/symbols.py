"""--prefix: the public header under the library's own names, and a new name for every external symbol."""

import re
from collections.abc import Mapping

from onnxport.errors import OnnxportError

DEFAULT_PREFIX = "model"
PUBLIC_HEADER = f"include/{DEFAULT_PREFIX}.h"

_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_OWN_NAME = re.compile(rf"\b{DEFAULT_PREFIX}_(?=\w)")
_FUNCTION = re.compile(r"^(?!static|typedef|extern)\w[\w ]*[ *](\w+)\(", re.MULTILINE)
_VARIABLE = re.compile(r"^extern const [\w *]*?(\w+)(?:\[\w*\])?;", re.MULTILINE)
# A header, a library or a CMake target of such a name would hide the system's.
_TAKEN = frozenset(
    """
    assert complex ctype errno features fenv float inttypes limits locale malloc math memory pthread sched setjmp signal
    stdarg stdbool stddef stdint stdio stdlib string strings threads time unistd wchar c m dl rt gcc
    all clean debug general help install optimized package test onnxport onnxruntime openvino ncnn litert
    rknn rknnrt rknnmrt
    """.split()  # noqa: SIM905
)


def require_prefix(prefix: str) -> None:
    """Raise unless `prefix` can start a name in C, and can name a header, a library and a CMake target."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", prefix) or len(prefix) > 64:
        raise OnnxportError(
            f"--prefix {prefix!r} cannot start a name in C.",
            "Use up to 64 letters and digits, with a letter first and single underscores between words: face_detector.",
        )
    if prefix.lower() in _TAKEN:
        raise _taken(prefix, "a header, a library or a target of the build")


def with_prefix(files: Mapping[str, str], prefix: str) -> dict[str, str]:
    """Return the files with the public header renamed, and with macros in symbols.h that rename all else.

    The headers are the only list of the symbols. The default prefix renames nothing.
    """
    files = dict(files)
    if prefix == DEFAULT_PREFIX:
        return files
    header = files.pop(PUBLIC_HEADER)
    names = set(re.findall(rf"{_OWN_NAME.pattern}[a-z]\w*", _COMMENT.sub("", header)))
    for text in (_COMMENT.sub("", text) for name, text in files.items() if name.endswith(".h")):
        names.update(_FUNCTION.findall(text), _VARIABLE.findall(text))
    renamed = {name: f"{prefix}_{_OWN_NAME.sub('', name)}" for name in sorted(names)}

    sources = [text for name, text in files.items() if name.endswith((".c", ".cpp", ".h")) and name != "bundle.c"]
    if clashes := set(re.findall(r"\w+", _COMMENT.sub("", "".join(sources)))) & set(renamed.values()):
        raise _taken(prefix, f"{min(clashes)} in the program")
    lines = [
        "/* The public header, and the prefix of each external symbol. Written by `onnxport code`. */",
        f'#include "include/{prefix}.h"',
        "",
        *(f"#define {old} {new}" for old, new in renamed.items()),
    ]
    return files | {f"include/{prefix}.h": _OWN_NAME.sub(f"{prefix}_", header), "symbols.h": "\n".join(lines) + "\n"}


def _taken(prefix: str, by: str) -> OnnxportError:
    return OnnxportError(f"--prefix {prefix} would clash with {by}.", f"Choose another, such as my_{prefix}.")
