"""The list of languages."""

from collections.abc import Callable
from contextlib import suppress

from onnxport.codegen.flow import Flow, flow_of
from onnxport.codegen.program import Program
from onnxport.codegen.python import python_program
from onnxport.core.errors import OnnxportError
from onnxport.core.manifest import Manifest
from onnxport.core.target import Language, Target

_WRITERS: dict[Language, Callable[[Flow], Program]] = {"python": python_program}


def program_for(manifest: Manifest, target: Target, language: Language) -> Program:
    if language not in target.code:
        others = " or ".join(f"--language {each}" for each in target.code)
        raise OnnxportError(
            f"onnxport has no {language.capitalize()} program for the target {target.name}.",
            f"Use {others}." if others else "The bundle's report.html lists the steps around the model.",
        )
    return _WRITERS[language](flow_of(manifest, [target.code[language](manifest, file) for file in manifest.chain]))


def programs_for(manifest: Manifest, target: Target) -> list[Program]:
    """One in each language that has code for all of the bundle."""
    programs = []
    for language in target.code:
        with suppress(OnnxportError):
            programs.append(program_for(manifest, target, language))
    return programs
