"""Finding sources and targets, and the routes between them: a target accepts the kind of model that a source gives."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnxport.core.source import Source
from onnxport.core.target import Target
from onnxport.errors import OnnxportError, did_you_mean
from onnxport.formats.bundle import is_bundle
from onnxport.formats.files import require_content
from onnxport.formats.hub import hub_folder, is_hub_name, likely_hub_name, resolve
from onnxport.keywords import source_keywords
from onnxport.options import Options
from onnxport.options.general import AUTO, ExportOptions
from onnxport.options.parts import load_part
from onnxport.sources import SOURCES
from onnxport.targets import TARGETS


def sources() -> Iterator[Source[Any]]:
    """Yield every source. Each is imported when it is first needed."""
    for module in SOURCES:
        yield load_part(module, "source")


def find_target(name: str) -> Target[Any]:
    """Return the target with this name, in any letter case. Raise if there is none."""
    if name.lower() not in TARGETS:
        raise OnnxportError(
            f"There is no target {name!r}.",
            did_you_mean(name, TARGETS, f"The targets are: {', '.join(TARGETS)}"),
        )
    target: Target[Any] = load_part(TARGETS[name.lower()], "target")
    return target


def all_targets() -> list[Target[Any]]:
    return [find_target(name) for name in TARGETS]


def targets_for(source: Source[Any]) -> list[Target[Any]]:
    """Return the targets that the source can reach. Those that are made for its kind of model come first."""
    reached = [target for target in all_targets() if source.gives in target.accepts]
    return sorted(reached, key=lambda target: target.accepts.index(source.gives))


def keywords_on_route(source: Source[Any], target: Target[Any]) -> set[str]:
    """Return the names of the options that the source takes on the way to the target."""
    keywords = source_keywords(source.options)
    return keywords - {"dynamic"} if target.static_shapes else keywords


def as_path(given: Any) -> Any:
    """Return a `Path` for a path or the name of a hub model, and any other object as it is."""
    if is_hub_name(given):
        return resolve(given)
    return Path(given) if isinstance(given, str | os.PathLike) else given


def find_source(given: Any) -> Source[Any]:
    """Return the source that recognises a path or an object. It goes by the content, and never by the name."""
    for source in sources():
        if source.recognises(given):
            return source
    kinds = f"onnxport reads these kinds of model: {', '.join(source.name for source in sources())}."
    if not isinstance(given, Path):
        raise OnnxportError(f"A {type(given).__name__} is not a model that onnxport knows.", kinds)
    if is_bundle(given):
        raise OnnxportError(f"{given} is a bundle, not a source.", "Name the model file itself.")
    if not given.exists() and (name := likely_hub_name(given)):
        raise OnnxportError(f"{given} does not exist.", f"Check the path. For a Hugging Face model, write: {name}")
    require_content(given)
    raise OnnxportError(f"{given} is not a model that onnxport knows.", kinds)


def check_route(source: Source[Any], target: Target[Any], options: Options) -> None:
    """Raise if there is no such route, or if one of the options does not apply to it."""
    if source.gives not in target.accepts:
        raise OnnxportError(
            f"There is no route from {source.name} to {target.name}.",
            f"This source can be exported to: {', '.join(each.name for each in targets_for(source))}",
        )
    allowed = {*ExportOptions.keywords(), *keywords_on_route(source, target), *target.options.keywords()}
    options.refuse_others(allowed, f"from {source.name} to {target.name}")
    asked = options.select(ExportOptions)
    precisions: list[str] = list(target.precisions)
    if len(precisions) > 1:
        precisions.append(AUTO)
    if asked.precision and asked.precision not in precisions:
        raise OnnxportError(
            f"--precision {asked.precision} is not available for {target.name}.", f"It takes: {', '.join(precisions)}"
        )
    if not asked.verify:
        _refuse_options_for_verification(target, asked)


def _refuse_options_for_verification(target: Target[Any], options: ExportOptions) -> None:
    samples_calibrate = target.calibrates and (options.precision or options.recipe) and not options.calibration
    unused = ["save_samples", "tolerance"]
    if not samples_calibrate and not target.reads_samples:
        unused.insert(0, "samples")
    for name in unused:
        if name in options.given():
            raise OnnxportError(f"{options.flag(name)} has no effect with --no-verify.", "Leave out one of them.")


def name_of(given: Any) -> str:
    """Return what a manifest or a message calls this source."""
    if (folder := hub_folder(given)) and folder.repository:
        return folder.name
    return given.name if isinstance(given, Path) else type(given).__name__
