"""Putting off an import that a library makes at its top, and that few routes need."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _Deferred(ModuleType):
    """importlib's LazyLoader will not do: a second `import` statement already loads its module."""

    def __getattr__(self, name: str) -> Any:
        if name == "__file__":  # `inspect` asks every module for it.
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)


def defer_sympy() -> None:
    """onnx-ir imports it for arithmetic on open sizes. Only for a process of our own, as it changes `sys.modules`."""
    for name in ("sympy", "onnx_ir._symbolic_shapes"):
        sys.modules.setdefault(name, _Deferred(name))
