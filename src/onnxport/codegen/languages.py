"""The languages in which `onnxport code` writes a program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxport.codegen.c import c_code
from onnxport.codegen.c.symbols import DEFAULT_PREFIX, require_prefix
from onnxport.codegen.deployment import Deployment, application_deployment, deployment_of
from onnxport.codegen.printing import GeneratedCode, NoCodeError
from onnxport.codegen.python import python_code
from onnxport.core.manifest import Manifest
from onnxport.core.target import Language, Target
from onnxport.errors import OnnxportError


def generate_code(
    manifest: Manifest, target: Target[Any], language: Language, prefix: str = DEFAULT_PREFIX
) -> GeneratedCode:
    """Return the files of a program that runs the bundle. Raise if the language lacks something that it needs.

    `prefix` starts the names of a C library.
    """
    return _code(lambda: _deployment(manifest, target, language), [target], language, prefix)


def generate_application_code(
    manifest: Manifest, stages: Mapping[str, tuple[Manifest, Target[Any]]], language: Language, prefix: str
) -> GeneratedCode:
    """The same for an application. `stages` has the manifest and the target of each, by its folder."""

    def deployment() -> Deployment:
        deployments = {name: _deployment(*stage, language, name) for name, stage in stages.items()}
        return application_deployment(manifest, deployments)

    return _code(deployment, [target for _, target in stages.values()], language, prefix)


def _deployment(manifest: Manifest, target: Target[Any], language: Language, folder: str = "") -> Deployment:
    runtimes = {file: target.code[language](manifest.of_one_step(), file) for file in manifest.program.order}
    return deployment_of(manifest, runtimes, folder)


def _code(
    deployment: Callable[[], Deployment], targets: Sequence[Target[Any]], language: Language, prefix: str
) -> GeneratedCode:
    if language != "c" and prefix != DEFAULT_PREFIX:
        raise OnnxportError("--prefix names a C library.", "Leave it out, or use --language c.")
    require_prefix(prefix)
    shared = [each for each in targets[0].code if all(each in target.code for target in targets)]
    others = " or ".join(f"--language {each}" for each in shared if each != language)
    hint = f"Use {others}." if others else "The bundle's report.html lists the steps around the model."
    if lacking := [target.name for target in targets if language not in target.code]:
        raise OnnxportError(f"onnxport has no {language.capitalize()} program for the target {lacking[0]}.", hint)
    try:
        return c_code(deployment(), prefix) if language == "c" else python_code(deployment())
    except NoCodeError as error:
        raise OnnxportError(f"onnxport has no {language.capitalize()} code for {error}.", hint) from None


def code_in_every_language(manifest: Manifest, target: Target[Any]) -> tuple[list[GeneratedCode], list[str]]:
    """Return the program in each of the target's languages that has code for it, and why the others have none."""
    programs = []
    causes = []
    for language in target.code:
        try:
            programs.append(generate_code(manifest, target, language))
        except OnnxportError as error:
            causes.append(f"{error.message} {error.hint}")
    return programs, list(dict.fromkeys(causes))
