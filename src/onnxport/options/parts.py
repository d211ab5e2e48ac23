"""Finding the pieces of a source, a target or a task in the module that its list names.

A package has them in two files: `options.py`, which is quick to import, and `source.py`, `target.py` or `task.py`.
A single module has both itself.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Literal

from onnxport.options.declare import Options


def load_part(module: str, kind: Literal["source", "target", "task"]) -> Any:
    """The module's `SOURCE`, `TARGET` or `TASK`."""
    return getattr(_file_of(module, kind), kind.upper())


def declared_options(module: str) -> type[Options]:
    """The class of options that the part defines, without importing the part. It has no fields if there is none."""
    file = _file_of(module, "options")
    for value in vars(file).values():
        if isinstance(value, type) and issubclass(value, Options) and value.__module__ == file.__name__:
            return value
    return Options


def _file_of(module: str, name: str) -> ModuleType:
    imported = import_module(module)
    if hasattr(imported, "__path__") and find_spec(f"{module}.{name}"):
        return import_module(f"{module}.{name}")
    return imported
