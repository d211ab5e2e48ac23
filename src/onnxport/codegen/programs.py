"""The list of languages."""

from collections.abc import Callable

from onnxport.codegen.c import c_program
from onnxport.codegen.flow import Flow, flow_of
from onnxport.codegen.program import NoCodeError, Program
from onnxport.codegen.python import python_program
from onnxport.core.manifest import Manifest
from onnxport.core.target import Language, Target
from onnxport.errors import OnnxportError

_WRITERS: dict[Language, Callable[[Flow], Program]] = {"python": python_program, "c": c_program}


def program_for(manifest: Manifest, target: Target, language: Language) -> Program:
    others = " or ".join(f"--language {each}" for each in target.code if each != language)
    hint = f"Use {others}." if others else "The bundle's report.html lists the steps around the model."
    if language not in target.code:
        raise OnnxportError(f"onnxport has no {language.capitalize()} program for the target {target.name}.", hint)
    flow = flow_of(manifest, [target.code[language](manifest, file) for file in manifest.chain])
    try:
        return _WRITERS[language](flow)
    except NoCodeError as error:
        raise OnnxportError(f"onnxport has no {language.capitalize()} code for {error}.", hint) from None


def programs_for(manifest: Manifest, target: Target) -> tuple[list[Program], list[str]]:
    """One in each of the target's languages that has code for all of the bundle, and why the others have none."""
    programs, causes = [], []
    for language in target.code:
        try:
            programs.append(program_for(manifest, target, language))
        except OnnxportError as error:
            causes.append(f"{error.message} {error.hint}")
    return programs, list(dict.fromkeys(causes))
