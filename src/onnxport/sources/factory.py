"""`file.py:factory`, the one kind of source whose code runs, because the user named it."""

import importlib.util
import re
import sys
import traceback
from functools import lru_cache
from pathlib import Path
from typing import Any

from onnxport.errors import OnnxportError, nearest_names
from onnxport.formats.files import require_content
from onnxport.sources.torchvision_ops import prepare_torchvision


def factory_parts(given: Any) -> tuple[Path, str] | None:
    """Split `file.py:factory` into the file and the name. Returns None for any other source."""
    match = re.fullmatch(r"(.+\.py):(\w+)", str(given), re.IGNORECASE) if isinstance(given, Path) else None
    return (Path(match[1]), match[2]) if match else None


def call_factory(given: Path) -> Any:
    """Return what the named function returns. It runs once, although sources ask both to recognise and to load it."""
    parts = factory_parts(given)
    assert parts is not None
    file, name = parts
    require_content(file, "a Python file")
    return _call(file.resolve(), name, file.stat().st_mtime_ns)


def forget_factory() -> None:
    """Drop the cached module once it is loaded, so that the next export builds a fresh one."""
    _call.cache_clear()


@lru_cache(maxsize=1)
def _call(file: Path, name: str, modified: int) -> Any:
    """Run the file, and call its function `name`. `modified` only serves as a part of the cache's key."""
    spec = importlib.util.spec_from_file_location(f"onnxport_factory_{file.stem}", file)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        prepare_torchvision()
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
        if not hasattr(module, name):
            public = [key for key in vars(module) if not key.startswith("_")]
            raise OnnxportError(f"{file} defines no {name}.", nearest_names(name, public, 3))
        factory = getattr(module, name)
        return factory if hasattr(factory, "state_dict") and not isinstance(factory, type) else factory()
    except OnnxportError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f"{file}, line {frames[-1].lineno}" if frames else str(file)
        raise OnnxportError(
            f"{where}: {type(error).__name__}: {error}", f"{name}() must take no arguments and return the module."
        ) from None
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(file.parent))
