"""Typed options. A source, a target, a task and a command each declare a class with the options that they take.

The flags, the Python keywords, the keys of a recipe and the page of options all come from those classes. This package
has the options that several of them share. It imports nothing heavy, since `--help` needs it.
"""

from onnxport.options.declare import EXPORT_ONLY, AnyCase, File, Flag, Options, Section

__all__ = ["EXPORT_ONLY", "AnyCase", "File", "Flag", "Options", "Section"]
